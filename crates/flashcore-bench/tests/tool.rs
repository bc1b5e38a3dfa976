//! The benchmark's reports and the ahead-of-time packs.
// They start the program on an emulator that Linux's loader finds.
#![cfg(target_os = "linux")]

use std::io::Write;
use std::path::Path;
use std::process::Command;

use flashcore_api::Device;
use flashcore_bench::report::publish::Findings;
use flashcore_bench::report::{compare, markdown, plot};
use flashcore_bench::results::{Contender, Results, Times};
use flashcore_bench::workload::Workload;

/// Format 1, as it was first written. It must always open.
const FORMAT_1: &str = include_str!("results_format_1.json");

/// The tool on the emulator. Returns whether it succeeded, and all that it printed.
fn run(folder: &Path, variables: &[(&str, &str)], arguments: &[&str]) -> (bool, String) {
    for link in ["libcuda.so", "libcuda.so.1"].map(|name| folder.join(name)).iter().filter(|link| !link.exists()) {
        std::os::unix::fs::symlink(flashcore_emulator::library_path().unwrap(), link).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_flashcore-bench"));
    let output = command
        .args(arguments)
        .current_dir(folder)
        .env("LD_LIBRARY_PATH", folder)
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn useful_flops_count_only_what_is_inside_the_matrix() {
    let flops = |case: &str| Workload::generate(&case.parse().unwrap()).unwrap().work().useful_flops;
    assert_eq!(flops("spmm:m=512,n=10,k=128,block=512x112,per_row=2"), 2.0 * 512.0 * 128.0 * 10.0);
    assert_eq!(flops("spgemm:m=64,n=128,k=64,block=64,per_row=1"), 2.0 * 64.0 * 64.0 * 128.0);
    assert_eq!(flops("attention:b=2,h=3,q=4,d=8,causal"), 4.0 * 6.0 * 10.0 * 8.0);
}

/// The sample is computed apart from the library, so each is a check of the other, and of the case's layout.
#[test]
fn the_exact_sample_is_what_the_portable_kernel_gives() {
    for case in [
        "attention:b=2,h=4,kv=2,q=9,k=40,length=33,d=8,dv=4,causal,window=5,biased",
        "attention:h=1,q=300,d=4,blocks=2",
        "attention:h=2,q=9,k=3,d=4,causal",
        "attention:h=2,q=3x1..30,d=8,causal",
        "attention:h=4,kv=2,q=1,k=70+3x1..9,d=8",
        "attention:h=4,kv=2,q=7+2x1,k=20+2x3..50,d=8,page=4,causal",
        "spmm:m=50,n=7,k=30,block=8x7,percent=50,skewed",
        "linear:m=50,n=7,k=30,block=8x7,percent=50",
        "sampled:m=50,n=30,k=7,block=8x7,percent=50",
        "spgemm:m=50,n=200,k=30,block=8x7,per_row=2",
    ] {
        let workload = Workload::on(&Device::cpu(), &format!("{case},f32").parse().unwrap()).unwrap();
        let out = workload.result_of(&mut workload.plan(Some("portable")).unwrap()).unwrap();
        let sample = workload.exact_sample();
        assert!(sample.values.iter().any(|&value| value != 0.0), "{case}");
        for (&place, exact) in sample.places.iter().zip(&sample.values) {
            assert!((f64::from(out[place]) - exact).abs() < 1e-5, "{case}: {} is not {exact}", out[place]);
        }
    }
}

#[test]
fn eager_times_are_compared_within_one_language() {
    let mut race = Results::parse(FORMAT_1.as_bytes()).unwrap().races.remove(0);
    let ours = race.contenders[0].clone();
    let entry = |name: &str, in_python, p50_us| {
        let eager = ours.device.map(|times| Times { p50_us, ..times });
        Contender { name: name.into(), in_python, eager, ..ours.clone() }
    };
    race.contenders = vec![entry("FlashCore", false, 5.0), entry("PyTorch", true, 20.0)];
    assert!(race.eagerly(false).is_none() && race.eagerly(true).is_none());
    race.contenders.extend([entry("FlashCore from Python", true, 10.0), entry("cuBLASLt", false, 6.0)]);
    assert_eq!(race.eagerly(true).unwrap().ratio(), 2.0);
    assert_eq!(race.eagerly(false).unwrap().ratio(), 1.2);
}

#[test]
fn runs_merge_and_the_later_race_stands() {
    let folder = tempfile::tempdir().unwrap();
    let files = ["first.zip", "second.json"].map(|name| folder.path().join(name));
    // An archive as the first release wrote it.
    let mut archive = zip::ZipWriter::new(std::fs::File::create(&files[0]).unwrap());
    let steps = r#"[{"name": "check k", "outcome": "failed", "log": "noise\nError: k is off\nmore"}]"#;
    for (name, text) in [("steps.json", steps), ("results.json", FORMAT_1)] {
        archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(text.as_bytes()).unwrap();
    }
    archive.finish().unwrap();

    let mut second = Results::parse(FORMAT_1.as_bytes()).unwrap();
    second.machine.commit = "later".into();
    second.races[0].suite = "serving".into();
    second.races[1].contenders[0].detail = "edited".into();
    second.write(&files[1]).unwrap();
    let findings = Findings::read(&files).unwrap();
    let merged = findings.results().unwrap();
    let races = Vec::from_iter(merged.races.iter().map(|race| (&*race.suite, &*race.contenders[0].detail)));
    assert_eq!(races, [("latency", "kernel"), ("latency", "edited"), ("serving", "kernel")]);
    assert_eq!(merged.machine.commit, "none and later");
    assert!(findings.report().ends_with("- check k: failed. Error: k is off\n"));

    second.machine.device = "another".into();
    second.write(&files[1]).unwrap();
    assert!(format!("{:#}", Findings::read(&files).err().unwrap()).contains("another"));
}

#[test]
fn stored_results_give_tables_curves_and_changes() {
    let old = Results::parse(FORMAT_1.as_bytes()).unwrap();
    let summary = markdown::summary(&old);
    for part in ["| 100 | 12.5 |", "| peer | 150 | 1.50× |", "0.75×", "1.06× in the geometric mean", "a \\| \\<b\\>"]
    {
        assert!(summary.contains(part), "{part} is not in {summary}");
    }
    let charts = plot::charts(&old).unwrap();
    assert!(charts.len() == 1 && charts[0].1.contains("sequence length") && !charts[0].1.contains("<x>"));

    let new =
        FORMAT_1.replace("\"p50_us\": 100.0", "\"p50_us\": 103.0").replace("\"p50_us\": 400.0", "\"p50_us\": 600.0");
    let changes = compare::changes(&old, &Results::parse(new.as_bytes()).unwrap());
    assert!(changes.contains("1 of the 2 cases") && changes.contains("1.50× SLOWER"), "{changes}");
    assert!(Results::parse(FORMAT_1.replace("\"format\": 1", "\"format\": 2").as_bytes()).is_err());
}

#[test]
fn figures_replace_only_their_own_part_of_the_page() {
    let folder = tempfile::tempdir().unwrap();
    let results = folder.path().join("results.json");
    let page = folder.path().join("page.md");
    std::fs::write(&results, FORMAT_1).unwrap();
    std::fs::write(&page, "method\n<!-- gpu figures -->\nold\n<!-- end of gpu figures -->\nrest").unwrap();
    Findings::read(&[results]).unwrap().publish(&page).unwrap();
    let text = std::fs::read_to_string(&page).unwrap();
    assert!(
        text.starts_with("method\n") && text.ends_with("-->\nrest") && text.contains("1.50×") && !text.contains("old")
    );
}

#[test]
fn a_cpus_page_gets_a_summary_and_its_rows_go_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    let results = folder.path().join("results.json");
    let page = folder.path().join("page.md");
    std::fs::write(&results, FORMAT_1.replace("\"kind\": \"gpu\"", "\"kind\": \"cpu\"")).unwrap();
    std::fs::write(&page, "<!-- cpu figures -->\n<!-- end of cpu figures -->").unwrap();
    Findings::read(&[results]).unwrap().publish(&page).unwrap();
    let text = std::fs::read_to_string(&page).unwrap();
    assert!(text.contains("| 2 | 1.06× | 1 | 0.75× |") && !text.contains("µs a call"), "{text}");
    assert!(std::fs::read_to_string(folder.path().join("cpu-results.md")).unwrap().contains("µs a call"));
    assert_eq!(std::fs::read_to_string(folder.path().join("cpu-ratios.svg")).unwrap().matches("<circle").count(), 2);
}

#[test]
fn an_emulated_run_prints_no_time_and_a_wrong_kernel_fails_it() {
    let folder = tempfile::tempdir().unwrap();
    let arguments = ["bench", "latency", "--out", "."];
    let (passed, text) = run(folder.path(), &[], &arguments);
    assert!(passed && text.contains("sm90_attention") && !text.contains("µs") && !text.contains("TFLOPS"), "{text}");
    assert!(
        Findings::read(&[folder.path().join("results.json")])
            .unwrap()
            .publish(Path::new("page.md"))
            .unwrap_err()
            .to_string()
            .contains("emulator")
    );
    let (passed, text) = run(folder.path(), &[("FLASHCORE_EMULATOR_INJECT", "skip:attention_sm90")], &arguments);
    assert!(!passed && text.contains("its result is wrong"), "{text}");
}

#[test]
fn a_pack_runs_without_nvrtc_and_a_miss_names_the_line_to_add() {
    let folder = tempfile::tempdir().unwrap();
    let case = "attention:h=1,q=4,d=64";
    let deployed = [("FLASHCORE_NVRTC", "/nowhere"), ("FLASHCORE_CACHE", "empty"), ("FLASHCORE_PACK", "pack")];
    let build = |list: &str| {
        std::fs::write(folder.path().join("list.txt"), list).unwrap();
        let (passed, text) = run(
            folder.path(),
            &[],
            &["kernels", "--arch", "sm_90a", "--sms", "4", "--list", "list.txt", "--out", "pack"],
        );
        assert!(passed, "{text}");
    };
    build(case);
    assert!(run(folder.path(), &deployed, &["once", case]).0);
    let other = ["once", "attention:h=1,q=4,d=64,bf16"];
    let (passed, text) = run(folder.path(), &deployed, &other);
    assert!(!passed);
    build(text.lines().find(|line| line.starts_with("attention_sm90 ")).expect(&text));
    assert!(run(folder.path(), &deployed, &other).0);
}
