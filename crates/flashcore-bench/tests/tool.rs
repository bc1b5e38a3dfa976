//! The benchmark's reports and the ahead-of-time packs.

use std::path::Path;
use std::process::Command;

use flashcore_bench::publish::Findings;
use flashcore_bench::results::Results;
use flashcore_bench::workload::Workload;
use flashcore_bench::{compare, markdown, plot};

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
    let flops = |case: &str| Workload::generate(&case.parse().unwrap()).unwrap().flops();
    assert_eq!(flops("spmm:m=512,n=10,k=128,block=512x112,per_row=2"), 2.0 * 512.0 * 128.0 * 10.0);
    assert_eq!(flops("spgemm:m=64,n=128,k=64,block=64,per_row=1"), 2.0 * 64.0 * 64.0 * 128.0);
    assert_eq!(flops("attention:b=2,h=3,q=4,d=8,causal"), 4.0 * 6.0 * 10.0 * 8.0);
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
    let (results, page) = (folder.path().join("results.json"), folder.path().join("page.md"));
    std::fs::write(&results, FORMAT_1).unwrap();
    std::fs::write(&page, "method\n<!-- gpu figures -->\nold\n<!-- end of gpu figures -->\nrest").unwrap();
    Findings::read(&results).unwrap().publish(&page).unwrap();
    let text = std::fs::read_to_string(&page).unwrap();
    assert!(
        text.starts_with("method\n") && text.ends_with("-->\nrest") && text.contains("1.50×") && !text.contains("old")
    );
}

#[test]
fn an_emulated_run_prints_no_time_and_a_wrong_kernel_fails_it() {
    let (folder, arguments) = (tempfile::tempdir().unwrap(), ["bench", "latency", "--out", "."]);
    let (passed, text) = run(folder.path(), &[], &arguments);
    assert!(passed && text.contains("sm90_attention") && !text.contains("µs") && !text.contains("TFLOPS"), "{text}");
    assert!(
        Findings::read(&folder.path().join("results.json"))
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
    let (folder, case) = (tempfile::tempdir().unwrap(), "attention:h=1,q=4,d=64");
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
