//! Packs the folder that goes to a GPU machine, and takes in what comes back.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{TOOLS, build_tools, built, commit, root, setup};

const MAX_BYTES: u64 = 48 << 20;
const CALIBRATION: &str = "../shared/calibration";

pub fn pack(shell: &Shell) -> Result<()> {
    setup::cutlass(shell)?;
    build_tools(shell)?;
    // With the tools' features, so that their dependencies are not built again.
    cmd!(shell, "cargo build --release {TOOLS...} -p flashcore-py").quiet().run()?;
    let bundle = root().join("target/bundle");
    shell.remove_path(&bundle)?;
    let mut groups = vec![
        ("", vec![built("flashcore-bench")?, "crates/flashcore-bench/python/run.py".into()]),
        ("python", vec!["crates/flashcore-py/examples/beside_pytorch.py".into()]),
        ("python/flashcore", shell.read_dir("crates/flashcore-py/python/flashcore")?),
        ("cutlass", shell.read_dir("target/cutlass")?),
    ];
    match shell.read_dir(CALIBRATION) {
        Ok(files) => groups.push(("calibration", files)),
        Err(_) => eprintln!("warning: there is no {CALIBRATION}, so the bundle has no calibration cases"),
    }
    let (native, mut bytes) = (built("libflashcore_py.so")?, 0);
    for (name, files) in groups {
        let folder = shell.create_dir(bundle.join(name))?;
        for file in
            files.iter().map(|file| root().join(file)).filter(|file| file.is_file() && !file.ends_with(".stamp"))
        {
            shell.copy_file(&file, &folder)?;
            bytes += file.metadata()?.len();
        }
    }
    shell.copy_file(&native, bundle.join("python/flashcore/_native.abi3.so"))?;
    bytes += native.metadata()?.len();
    shell.write_file(bundle.join("commit"), commit(shell))?;
    ensure!(bytes < MAX_BYTES, "the bundle takes {bytes} bytes, and must stay under 48 MiB");
    println!(
        "{} holds {} MiB. On the GPU's machine: python3 bundle/run.py --minutes 8",
        bundle.display(),
        bytes.div_ceil(1 << 20)
    );
    Ok(())
}

pub fn import(shell: &Shell, archive: &Path) -> Result<()> {
    build_tools(shell)?;
    let (tool, shipped) = (built("flashcore-bench")?, root().join("crates/flashcore-api/tables/shipped.tsv"));
    let imported =
        cmd!(shell, "{tool} import {archive} docs/performance.md").env("FLASHCORE_TUNING", &shipped).quiet().run();
    shell.remove_path(shipped.with_extension("lock"))?;
    Ok(imported?)
}
