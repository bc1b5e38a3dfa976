//! Machines and caches that are broken: each gives a clear error or a recovery.
// They start the program through `sh`, on an emulator that Linux's loader finds.
#![cfg(target_os = "linux")]

mod common;

use common::{Folder, PRODUCT, SPMM, array};
use flashcore_sparse::files::write_tensors;

const NO_NVRTC: &str = "FLASHCORE_NVRTC=/nowhere";

fn on_gpu() -> String {
    format!("{SPMM} --device cuda")
}

fn entries(folder: &Folder) -> Vec<std::path::PathBuf> {
    let files = std::fs::read_dir(folder.path("cache")).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|extension| extension == "kernel")).collect()
}

#[test]
fn without_a_usable_gpu_auto_takes_the_cpu_and_cuda_says_why() {
    let folder = Folder::new();
    for (failure, cause) in [("no-gpu", "NO_DEVICE"), ("old-driver", "update it to 12.0"), ("old-gpu", "below 8.0")] {
        let machine = format!("FLASHCORE_EMULATOR_INJECT={failure}");
        folder.refuses(&machine, &on_gpu(), 1, cause);
        assert!(folder.succeeds(&machine, "info").contains(cause));
        assert!(folder.succeeds(&machine, SPMM).contains("on cpu"));
    }
    for name in ["libcuda.so", "libcuda.so.1"] {
        std::fs::remove_file(folder.path(name)).unwrap();
        std::fs::write(folder.path(name), "").unwrap();
    }
    folder.refuses("", &on_gpu(), 1, "comes with the NVIDIA driver");
}

#[test]
fn a_toolkits_stub_does_not_hide_the_driver() {
    let folder = Folder::new();
    // Any library that loads and is no driver will do.
    let stub = &flashcore_runtime::compile::Nvrtc::get().unwrap().path;
    std::fs::remove_file(folder.path("libcuda.so")).unwrap();
    std::os::unix::fs::symlink(stub, folder.path("libcuda.so")).unwrap();
    folder.succeeds("", &on_gpu());
    assert_eq!(folder.values("c.safetensors", "c"), PRODUCT);
}

#[test]
fn a_gpu_that_cannot_work_is_an_error_and_not_a_move_to_the_cpu() {
    let folder = Folder::new();
    folder.refuses(NO_NVRTC, SPMM, 1, "cargo xtask setup");
    assert!(folder.succeeds(NO_NVRTC, "info").contains("flashcore setup"));
    folder.refuses("FLASHCORE_EMULATOR_INJECT=broken-driver", SPMM, 1, "SYSTEM_DRIVER_MISMATCH");
    assert!(folder.succeeds("FLASHCORE_EMULATOR_INJECT=broken-driver", "info").contains("SYSTEM_DRIVER_MISMATCH"));
    folder.refuses("FLASHCORE_EMULATOR_INJECT=no-memory", SPMM, 1, "out of memory");
    folder.refuses("FLASHCORE_EMULATOR_INJECT=refuse:matmul_csr", SPMM, 1, "cuLaunchKernel failed");
}

#[test]
fn a_cache_that_is_unwritable_or_full_only_costs_time() {
    let folder = Folder::new();
    for before in ["FLASHCORE_CACHE=/proc/flashcore", "FLASHCORE_CACHE=a.mtx", "trap '' XFSZ; ulimit -f 8;"] {
        folder.succeeds(before, &on_gpu());
        assert_eq!(folder.values("c.safetensors", "c"), PRODUCT);
    }
    assert_eq!(std::fs::read_dir(folder.path("cache")).unwrap().count(), 0);
}

#[test]
fn a_process_killed_while_writing_leaves_no_entry() {
    let folder = Folder::new();
    // The signal for a file past this limit comes in the middle of the write.
    assert!(!folder.command("ulimit -c 0; ulimit -f 8; exec", &on_gpu()).status().unwrap().success());
    assert_eq!(std::fs::read_dir(folder.path("cache")).unwrap().count(), 0);
    folder.succeeds("", &on_gpu());
    folder.succeeds(NO_NVRTC, &on_gpu());
}

#[test]
fn a_damaged_or_untrusted_entry_is_never_run() {
    let folder = Folder::new();
    folder.succeeds("", &on_gpu());
    let entry = entries(&folder).remove(0);
    let whole = std::fs::read(&entry).unwrap();
    for damaged in [whole[..whole.len() / 2].to_vec(), [&whole[..999], b"x", &whole[1000..]].concat()] {
        std::fs::write(&entry, damaged).unwrap();
        folder.refuses(NO_NVRTC, &on_gpu(), 1, "NVRTC is needed");
        folder.succeeds("", &on_gpu());
        folder.succeeds(NO_NVRTC, &on_gpu());
    }
    folder.refuses(&format!("chmod o+w cache; {NO_NVRTC}"), &on_gpu(), 1, "NVRTC is needed");
}

#[test]
fn a_stored_kernel_that_does_not_load_is_compiled_again() {
    let folder = Folder::new();
    folder.succeeds("", &on_gpu());
    let machine = "FLASHCORE_EMULATOR_INJECT=bad-module,no-pools";
    folder.refuses(&format!("{machine} {NO_NVRTC}"), &on_gpu(), 1, "NVRTC is needed");
    folder.succeeds(machine, &on_gpu());
    assert_eq!(folder.values("c.safetensors", "c"), PRODUCT);
}

#[test]
fn a_kernel_with_fewer_registers_than_it_moves_is_refused_before_it_can_hang() {
    let folder = Folder::new();
    let x = array(&[0.5; 128 * 64], &[1, 1, 128, 64]);
    write_tensors(&folder.path("qkv.safetensors"), &[("q", &x), ("k", &x), ("v", &x)]).unwrap();
    let command = "attention qkv.safetensors -o out.safetensors --kernel sm90_attention_128x128";
    folder.refuses("FLASHCORE_EMULATOR_INJECT=few-registers", command, 1, "setmaxnreg counts on 168");
    folder.succeeds("", command);
}

#[test]
fn an_edited_source_replaces_the_embedded_one() {
    let folder = Folder::new();
    folder.refuses("FLASHCORE_CUDA_SOURCES=edited", &on_gpu(), 1, "not a folder");
    std::fs::create_dir_all(folder.path("edited/flashcore")).unwrap();
    folder.succeeds("FLASHCORE_CUDA_SOURCES=edited", &on_gpu());
    std::fs::write(folder.path("edited/flashcore/common.cuh"), "#error the edit is in use").unwrap();
    folder.refuses("FLASHCORE_CUDA_SOURCES=edited", &on_gpu(), 1, "the edit is in use");
}

#[test]
fn sixteen_processes_fill_one_cache() {
    let folder = Folder::new();
    let start = |at| {
        folder
            .command("", &format!("spmm a.mtx b.npy -o c{at}.safetensors"))
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap()
    };
    for (at, mut child) in (0..16).map(start).collect::<Vec<_>>().into_iter().enumerate() {
        assert!(child.wait().unwrap().success());
        assert_eq!(folder.values(&format!("c{at}.safetensors"), "c"), PRODUCT);
    }
    assert_eq!(std::fs::read_dir(folder.path("cache")).unwrap().count(), 1);
    folder.succeeds(NO_NVRTC, &on_gpu());
}
