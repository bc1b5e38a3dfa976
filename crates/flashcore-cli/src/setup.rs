//! `flashcore setup`.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use flashcore_api::Device;
use flashcore_runtime::Backend;
use flashcore_runtime::compile::{Nvrtc, Target, create_private, installation_folder};
use flashcore_runtime::cuda::gpu_count;

/// That of this machine's newest GPU, which asks the most of NVRTC.
pub fn newest_target() -> Target {
    let target = |ordinal| match Backend::of(&Device::cuda(ordinal).ok()?) {
        Backend::Cuda(gpu) => Some(gpu.specs.target),
        Backend::Cpu(_) => None,
    };
    (0..gpu_count().unwrap_or(0)).filter_map(target).max_by_key(|target| target.0).unwrap_or(Target::HOPPER)
}

/// Lines on what NVIDIA says that it gets wrong, and on the remedy.
pub fn miscompiles(nvrtc: &Nvrtc) -> String {
    let mut lines: String = nvrtc.version.miscompiles().iter().map(|effect| format!("\n  it {effect}")).collect();
    if let Some(sounder) = nvrtc.sounder(newest_target()) {
        lines += &format!("\n  without FLASHCORE_NVRTC, `flashcore setup` installs {sounder}");
    }
    lines
}

/// Installs NVIDIA's own wheel of the soundest NVRTC that the driver can run, unless one as sound is found already.
pub fn run() -> Result<String> {
    let target = newest_target();
    let is_chosen = std::env::var_os("FLASHCORE_NVRTC").is_some_and(|path| !path.is_empty());
    let ready =
        |nvrtc: &Nvrtc| format!("NVRTC {} is ready: {}{}", nvrtc.version, nvrtc.path.display(), miscompiles(nvrtc));
    match Nvrtc::for_target(target) {
        Ok(nvrtc) if is_chosen || nvrtc.sounder(target).is_none() => return Ok(ready(nvrtc)),
        Ok(_) => {}
        Err(error) => ensure!(!is_chosen, "unset FLASHCORE_NVRTC first, since it would hide the new library. {error}"),
    }
    let folder = installation_folder().context("there is no cache folder to install into: set FLASHCORE_CACHE")?;
    create_private(&folder).with_context(|| folder.display().to_string())?;
    let version = Nvrtc::recommended(target);
    let wheel = version.wheel();
    let mut pip = Command::new(if cfg!(windows) { "python" } else { "python3" });
    pip.args(["-m", "pip", "install", "--disable-pip-version-check", "--no-deps", "--upgrade", &wheel, "--target"])
        .arg(&folder);
    let installed = pip.stdout(std::io::stderr()).status().is_ok_and(|status| status.success());
    ensure!(installed, "could not install {wheel}: this needs Python with pip, and access to a package index");
    // This process keeps any library that it found before, so it cannot try the new one.
    Ok(format!("NVRTC {version} is ready: {}", folder.display()))
}
