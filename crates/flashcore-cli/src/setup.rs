//! `flashcore setup`.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use flashcore_runtime::compile::{Nvrtc, create_private, installation_folder};
use flashcore_runtime::cuda::driver_version;

/// Installs NVIDIA's own wheel of NVRTC, of a version that the driver can run, unless one is found already.
pub fn run() -> Result<String> {
    let found =
        |nvrtc: &Nvrtc| format!("NVRTC {}.{} is ready: {}", nvrtc.version.0, nvrtc.version.1, nvrtc.path.display());
    match Nvrtc::get() {
        Ok(nvrtc) => return Ok(found(nvrtc)),
        Err(error) => ensure!(
            std::env::var_os("FLASHCORE_NVRTC").is_none_or(|path| path.is_empty()),
            "unset FLASHCORE_NVRTC first, since it would hide the new library. {error}"
        ),
    }
    let folder = installation_folder().context("there is no cache folder to install into: set FLASHCORE_CACHE")?;
    create_private(&folder).with_context(|| folder.display().to_string())?;
    let wheel = if driver_version().is_ok_and(|version| version < 13_000) {
        "nvidia-cuda-nvrtc-cu12==12.8.93"
    } else {
        "nvidia-cuda-nvrtc==13.0.88"
    };
    let mut pip = Command::new(if cfg!(windows) { "python" } else { "python3" });
    pip.args(["-m", "pip", "install", "--disable-pip-version-check", "--no-deps", "--upgrade", wheel, "--target"])
        .arg(&folder);
    let installed = pip.stdout(std::io::stderr()).status().is_ok_and(|status| status.success());
    ensure!(installed, "could not install {wheel}: this needs Python with pip, and access to a package index");
    Ok(found(Nvrtc::get()?))
}
