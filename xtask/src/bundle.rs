//! Packs the folder that goes to a GPU machine, and takes in what comes back.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{build_tools, built, commit, root, setup};

const MAX_BYTES: u64 = 48 << 20;
const CALIBRATION: &str = "../shared/calibration";

pub fn pack(shell: &Shell) -> Result<()> {
    setup::cutlass(shell)?;
    build_tools(shell)?;
    let bundle = root().join("target/bundle");
    shell.remove_path(&bundle)?;
    let mut groups = vec![
        ("", vec![built("flashcore-bench")?, "crates/flashcore-bench/python/run.py".into()]),
        ("cutlass", shell.read_dir("target/cutlass")?),
    ];
    match shell.read_dir(CALIBRATION) {
        Ok(files) => groups.push(("calibration", files)),
        Err(_) => eprintln!("warning: there is no {CALIBRATION}, so the bundle has no calibration cases"),
    }
    let mut bytes = 0;
    for (name, files) in groups {
        let folder = shell.create_dir(bundle.join(name))?;
        for file in
            files.iter().map(|file| root().join(file)).filter(|file| file.is_file() && !file.ends_with(".stamp"))
        {
            shell.copy_file(&file, &folder)?;
            bytes += file.metadata()?.len();
        }
    }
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
