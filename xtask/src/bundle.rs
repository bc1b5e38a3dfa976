//! Packs the folder that goes to a GPU machine, and takes in what comes back.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::files::{copy_folder, files_under};
use crate::places::{built, built_program, root};
use crate::{python, tools, yardsticks};

/// A borrowed machine may take 64 MiB, which must also hold the checkout and an archive to resume from.
const MAX_MIB: u64 = 48;
const PROGRAMS: [&str; 2] = ["flashcore-bench", "flashcore"];
/// The crates whose `cuda` folders hold FlashCore's kernels.
const KERNEL_CRATES: [&str; 3] = ["flashcore-runtime", "flashcore-kernels", "flashcore-sparse"];
/// Folders of `../shared`, which go along if they are there.
const SHARED_CASES: [&str; 3] = ["calibration", "conformance", "feature-cases"];

pub fn pack(shell: &Shell) -> Result<()> {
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
    // Compressed, they take a third of the room. `run.py` unpacks them.
    let programs = built("")?;
    cmd!(shell, "tar --create --gzip --file {bundle}/programs.tar.gz --directory {programs} {PROGRAMS...}")
        .quiet()
        .run()?;
    shell.copy_file("crates/flashcore-py/examples/beside_pytorch.py", bundle.join("python"))?;
    for name in SHARED_CASES {
        let cases = Path::new("../shared").join(name);
        if shell.path_exists(&cases) {
            copy_folder(shell, &cases, &bundle.join(name))?;
        } else {
            eprintln!("warning: there is no {}, so the bundle lacks its cases", cases.display());
        }
    }
    shell.write_file(bundle.join("commit"), tools::commit(shell))?;

    let mut bytes = 0;
    for file in files_under(shell, &bundle)? {
        bytes += bundle.join(file).metadata()?.len();
    }
    let mib = bytes.div_ceil(1 << 20);
    ensure!(mib <= MAX_MIB, "the bundle takes {mib} MiB, and must stay within {MAX_MIB}");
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
