//! The command lines of the two workers.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::device::DeviceChoice;

macro_rules! embedded {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../python/peers/", $name)))),*]
    };
}

/// The program carries them, so that it works wherever it is copied.
const SCRIPTS: &[(&str, &str)] = embedded!(
    "serve.py",
    "peer.py",
    "entrant.py",
    "attention.py",
    "cpu_engines.py",
    "delta.py",
    "ggml.py",
    "grouped.py",
    "openvino_product.py",
    "product.py",
    "rules.py",
    "serving.py",
    "training.py",
    "wheels.py"
);
const ONLY_AVX2: [(&str, &str); 3] =
    [("ATEN_CPU_CAPABILITY", "avx2"), ("ONEDNN_MAX_CPU_ISA", "AVX2"), ("MKL_ENABLE_INSTRUCTIONS", "AVX2")];

pub fn write_scripts(folder: &Path) -> Result<()> {
    for (name, text) in SCRIPTS {
        std::fs::write(folder.join(name), text)?;
    }
    Ok(())
}

/// `FLASHCORE_PYTHON`, or `python3`, on one of the scripts.
fn script(folder: &Path, name: &str) -> Command {
    let mut command = Command::new(std::env::var_os("FLASHCORE_PYTHON").unwrap_or("python3".into()));
    command.arg(folder.join(name));
    command
}

pub fn python(scripts: &Path, device: &DeviceChoice) -> Command {
    let mut command = script(scripts, "serve.py");
    if device.isa.as_deref() == Some("avx2") {
        command.envs(ONLY_AVX2);
    }
    command
}

/// This program again. Given the scripts, it also gets to see cuBLASLt and cuSPARSE.
pub fn native(scripts: Option<&Path>) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("serve");
    if let Some(scripts) = scripts {
        command.env("LD_LIBRARY_PATH", library_path(scripts)?);
    }
    Ok(command)
}

/// The user's own folders, then those of pip's wheels, then a toolkit's. Python must not get these: a toolkit's
/// libraries would replace some of those that PyTorch was built with.
fn library_path(scripts: &Path) -> Result<OsString> {
    let own = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let mut folders: Vec<PathBuf> = std::env::split_paths(&own).filter(|folder| folder != Path::new("")).collect();
    if let Ok(wheels) = script(scripts, "wheels.py").output() {
        folders.extend(String::from_utf8_lossy(&wheels.stdout).lines().map(PathBuf::from));
    }
    let toolkit = std::env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into());
    folders.push(Path::new(&toolkit).join("lib64"));
    Ok(std::env::join_paths(folders)?)
}
