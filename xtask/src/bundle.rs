//! Packs the folder that goes to a GPU machine, and takes in what comes back.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::files::{copy_folder, files_under};
use crate::places::{built_program, root};
use crate::{python, tools, yardsticks};

/// A borrowed machine may take 64 MiB, which must also hold the checkout and an archive to resume from.
const MAX_MIB: u64 = 32;
const PROGRAMS: [&str; 2] = ["flashcore-bench", "flashcore"];
/// The crates whose `cuda` folders hold FlashCore's kernels.
const KERNEL_CRATES: [&str; 3] = ["flashcore-runtime", "flashcore-kernels", "flashcore-sparse"];
/// Folders of `../shared`, which go along if they are there.
const SHARED_CASES: [&str; 3] = ["calibration", "conformance", "feature-cases"];
/// The programs share most of their code, which a dictionary larger than any of them finds.
const COMPRESSOR: &str = "xz --threads=1 --lzma2=preset=1,dict=32MiB";
/// What the `python` phase runs.
const PYTHON_PROGRAMS: [&str; 2] = ["beside_pytorch.py", "host_time.py"];
const CUDA_TENSOR_TESTS: &str = "../shared/acceptance/test_cuda_tensors.py";

/// Whether something of `../shared` is there.
fn is_there(shell: &Shell, path: &Path) -> bool {
    let exists = shell.path_exists(path);
    if !exists {
        eprintln!("warning: there is no {}, so the bundle lacks it", path.display());
    }
    exists
}

/// Moves these members of the bundle into one file, which `run.py` unpacks.
fn compress(shell: &Shell, bundle: &Path, members: &[&str]) -> Result<()> {
    let tar = cmd!(shell, "tar --create --use-compress-program {COMPRESSOR} --file {bundle}/packed.tar.xz");
    tar.args(["--remove-files", "--directory"])
        .arg(bundle)
        .args(members)
        .quiet()
        .run()
        .context("packing needs tar and xz")
}

pub fn pack(shell: &Shell, with_cases: bool) -> Result<()> {
    let cutlass = yardsticks::cutlass(shell)?;
    tools::build(shell)?;
    let bundle = root().join("target/bundle");
    shell.remove_path(&bundle)?;
    copy_folder(shell, Path::new("crates/flashcore-bench/python/bundle"), &bundle)?;
    copy_folder(shell, &cutlass, &bundle.join("cutlass"))?;
    for name in KERNEL_CRATES {
        copy_folder(shell, &Path::new("crates").join(name).join("cuda"), &bundle.join("cuda"))?;
    }
    python::lay_out_package(shell, &bundle.join("python"))?;
    for name in PYTHON_PROGRAMS {
        shell.copy_file(Path::new("crates/flashcore-py/examples").join(name), bundle.join("python"))?;
    }
    if is_there(shell, Path::new(CUDA_TENSOR_TESTS)) {
        shell.write_file(bundle.join("python/test_cuda_tensors.py"), shell.read_file(CUDA_TENSOR_TESTS)?)?;
    }
    let mut packed = Vec::new();
    for name in PROGRAMS {
        shell.copy_file(built_program(name)?, &bundle)?;
        packed.push(name);
    }
    packed.extend(["python/flashcore/_native.abi3.so", "cutlass"]);
    for name in SHARED_CASES {
        let cases = Path::new("../shared").join(name);
        if with_cases && is_there(shell, &cases) {
            copy_folder(shell, &cases, &bundle.join(name))?;
            packed.push(name);
        }
    }
    compress(shell, &bundle, &packed)?;
    shell.write_file(bundle.join("commit"), tools::commit(shell))?;

    let mut bytes = 0;
    for file in files_under(shell, &bundle)? {
        bytes += bundle.join(file).metadata()?.len();
    }
    let mib = bytes.div_ceil(1 << 20);
    ensure!(mib <= MAX_MIB, "the bundle takes {mib} MiB, and must stay within {MAX_MIB}: try --no-cases");
    println!("{} holds {mib} MiB. On the GPU's machine: python3 bundle/run.py --minutes 8", bundle.display());
    Ok(())
}

pub fn import(shell: &Shell, archives: &[PathBuf]) -> Result<()> {
    tools::build(shell)?;
    // The shell's folder is the checkout, and the user's may be another.
    let archives = archives.iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>()?;
    let program = built_program("flashcore-bench")?;
    let shipped = root().join("crates/flashcore-api/tables/shipped.tsv");
    let import = cmd!(shell, "{program} import {archives...} docs/performance.md").env("FLASHCORE_TUNING", &shipped);
    let outcome = import.quiet().run();
    shell.remove_path(shipped.with_file_name(".shipped.tsv.lock"))?;
    Ok(outcome?)
}
