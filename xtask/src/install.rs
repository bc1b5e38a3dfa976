//! Makes folders under `target`. Each has a stamp of what it was made from, and is made again when that changes.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use xshell::{Cmd, Shell, cmd};

use crate::places::root;

pub const STAMP: &str = ".stamp";
pub const SYSTEM_PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };
const SPINNER_TICK: Duration = Duration::from_millis(100);

/// Calls `change` unless `target/NAME` is up to date with `recipe`. Other tasks wait meanwhile.
pub fn update(shell: &Shell, name: &str, recipe: &str, change: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = shell.create_dir(root().join("target"))?.join(name);
    let lock = std::fs::File::create(folder.with_extension("lock"))?;
    lock.lock()?;
    let stamp = folder.join(STAMP);
    if shell.read_file(&stamp).is_ok_and(|stamped| stamped == recipe) {
        return Ok(folder);
    }
    eprintln!("setting up target/{name}");
    let style = ProgressStyle::with_template("{spinner} {elapsed}")?;
    let spinner = ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(SPINNER_TICK);
    change(&folder).with_context(|| format!("target/{name} could not be set up"))?;
    shell.write_file(stamp, recipe)?;
    Ok(folder)
}

/// As [`update`], from nothing.
pub fn afresh(shell: &Shell, name: &str, recipe: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    update(shell, name, recipe, |folder| {
        shell.remove_path(folder)?;
        make(folder)
    })
}

/// Runs a command, and shows its messages only if it fails. Returns those on stderr.
pub fn silently(command: Cmd) -> Result<String> {
    let line = command.to_string();
    let output = command.quiet().ignore_status().output()?;
    let messages = String::from_utf8_lossy(&output.stderr).into_owned();
    ensure!(output.status.success(), "`{line}` failed:\n{messages}");
    Ok(messages)
}

pub fn pip_install<'a>(shell: &'a Shell, python: &Path) -> Cmd<'a> {
    cmd!(shell, "{python} -m pip install --quiet --disable-pip-version-check --no-compile")
}

/// Exactly these wheels, with none that they depend on, in `target/NAME`.
pub fn wheels(shell: &Shell, name: &str, python: &Path, wheels: &[&str]) -> Result<PathBuf> {
    afresh(shell, name, &wheels.join(" "), |folder| {
        let install = pip_install(shell, python).args(["--no-deps", "--target"]).arg(folder).args(wheels);
        silently(install).context("this needs Python with pip, and access to a package index")?;
        Ok(())
    })
}
