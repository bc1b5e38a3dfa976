//! The commands, as a user types them.
// They start the program through `sh`, on an emulator that Linux's loader finds.
#![cfg(target_os = "linux")]

mod common;

use common::{ATTENTION, Folder, PRODUCT, SPMM, array};
use flashcore_sparse::files::write_tensors;
use serde_json::Value;

#[test]
fn both_operations_write_their_results_and_say_what_ran() {
    let folder = Folder::new();
    for device in ["cpu", "cuda"] {
        let report: Value =
            serde_json::from_str(&folder.succeeds("", &format!("{SPMM} --device {device} --json"))).unwrap();
        assert!(report["device"] == device && report["kernel"].as_str().unwrap().contains("_matmul"), "{report}");
        assert_eq!(folder.values("c.safetensors", "c"), PRODUCT);
        assert!(
            folder
                .succeeds("", &format!("{ATTENTION} --causal --device {device} --kernel portable"))
                .starts_with(&format!("portable on {device}"))
        );
        assert_eq!(folder.values("out.safetensors", "out"), [2.0, 3.0]);
    }
}

#[test]
fn a_cpu_gives_times_and_the_emulator_none() {
    let folder = Folder::new();
    let report: Value =
        serde_json::from_str(&folder.succeeds("", &format!("{SPMM} --device cpu --threads 2 --repeat 5 --json")))
            .unwrap();
    let times = ["p50_us", "p95_us", "p99_us"].map(|name| report[name].as_f64().unwrap());
    assert!(times[0] > 0.0 && times.is_sorted());
    assert!(!folder.succeeds("", &format!("{SPMM} --repeat 2")).contains("µs"));
}

#[test]
fn refusals_name_their_cause_and_leave_no_file() {
    let folder = Folder::new();
    let (one, two) = (array(&[0.0], &[1, 1, 1, 1]), array(&[0.0; 2], &[1, 1, 2, 1]));
    write_tensors(&folder.path("uneven.safetensors"), &[("q", &one), ("k", &two), ("v", &two)]).unwrap();
    folder.refuses("", "attention uneven.safetensors --causal -o x.npy", 1, "--align");
    folder.refuses("", "spmm a.mtx b.npy -o c.txt", 1, ".safetensors or .npy");
    folder.refuses("", "spmm a.mtx b.npy -o c.npy --out-dtype bf16", 1, "cannot hold bf16");
    folder.refuses("", "spmm a.mtx b.npy -o nowhere/c.npy --device cpu", 1, "no folder nowhere");
    folder.refuses("", "spmm absent.mtx b.npy -o c.npy", 1, "absent.mtx");
    folder.refuses("", &format!("{SPMM} --kernel fastest"), 1, "portable, got \"fastest\"");
    folder.refuses("", &format!("{SPMM} --threads 0"), 1, "threads");
    folder.refuses("", &format!("{SPMM} --repeat 0"), 2, "--repeat");
    folder.refuses("", &format!("{ATTENTION} --softcap -1"), 1, "softcap");
    folder.refuses("", &format!("{ATTENTION} --mask-block 2x2"), 1, "block_mask");
    folder.refuses("", "prune a.mtx -o p.npz --density 30", 1, "0 to 1");
    folder.refuses("", "tune spmm a.mtx b.npy", 1, "emulator");
}

#[test]
fn an_overflow_of_the_output_is_a_warning() {
    let folder = Folder::new();
    write_tensors(&folder.path("b.npy"), &[("b", &array(&[6e4; 3], &[3]))]).unwrap();
    assert!(
        folder
            .succeeds("", &format!("{SPMM} --device cpu --out-dtype f16"))
            .contains("1 results are infinite or NaN: they overflow f16")
    );
    assert_eq!(folder.values("c.safetensors", "c"), [6e4, f64::INFINITY]);
}

#[test]
fn convert_prune_and_inspect_work_together() {
    let folder = Folder::new();
    folder.succeeds("", "convert a.mtx -o a.npz");
    folder.succeeds("", "prune a.npz -o p.safetensors --block 1x3 --density 0.5 --dtype f16");
    assert_eq!(folder.values("p.safetensors", "values"), [0.0, 0.0, 3.0]);
    let report = folder.succeeds("", "inspect p.safetensors");
    for part in
        ["2 x 3, 1 stored blocks of 1x3", "1 non-zero values of f16", "0 to 1 blocks", "--block 1x1", "···\n··█"]
    {
        assert!(report.contains(part), "{report}");
    }
}

#[test]
fn a_tuning_is_saved_used_and_moved_to_another_machine() {
    let (folder, other) = (Folder::new(), Folder::new());
    assert!(folder.succeeds("", "tune spmm a.mtx b.npy --device cpu --seconds 1").contains("times the speed"));
    folder.succeeds("", "tune attention qkv.safetensors --causal --device cpu --seconds 1");
    assert!(folder.succeeds("", "tune export moved.tsv").starts_with("2 tunings"));
    // No search picks this kernel, so only the table can.
    let line = |line: &str| {
        if line.contains("matmul") {
            format!("{}\tportable\t2\n", line.rsplitn(3, '\t').last().unwrap())
        } else {
            format!("{line}\n")
        }
    };
    std::fs::write(
        other.path("moved.tsv"),
        std::fs::read_to_string(folder.path("moved.tsv")).unwrap().lines().map(line).collect::<String>(),
    )
    .unwrap();
    other.succeeds("", "tune import moved.tsv");
    assert!(other.succeeds("", &format!("{SPMM} --device cpu")).starts_with("portable"));
    other.refuses("", "tune import a.mtx", 1, "line 1");

    std::fs::write(other.path("cache/tuning.tsv"), "damaged").unwrap();
    assert!(!other.succeeds("", &format!("{SPMM} --device cpu")).starts_with("portable"));
    assert!(other.succeeds("", "info").contains("tunings: not used"));
}

#[test]
fn bash_completes_an_option() {
    let script = Folder::new().succeeds("", "completions bash");
    let typed = "COMP_WORDS=(flashcore attention --cau); COMP_CWORD=2; _flashcore flashcore --cau attention";
    let bash = std::process::Command::new("bash").args(["-c", &format!("{script}\n{typed}; echo $COMPREPLY")]).output();
    assert_eq!(bash.unwrap().stdout, b"--causal\n");
}
