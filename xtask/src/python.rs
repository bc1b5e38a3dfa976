//! The pinned Python environment, and FlashCore's own package.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::files::copy_folder;
use crate::install::{SYSTEM_PYTHON, pip_install, silently, update, wheels};
use crate::places::{built, library_name};

const REQUIREMENTS: &str = ".ci/requirements.txt";
const VENV_PYTHON: &str = if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" };

/// OpenVINO and ONNX Runtime, with all that they need but NumPy. OpenVINO's telemetry package is left out.
const CPU_PEERS: &[&str] = &[
    "openvino==2026.5.1",
    "onnxruntime==1.32.0",
    "onnx==1.24.0",
    "flatbuffers==26.12.11",
    "ml_dtypes==0.7.0",
    "packaging==26.4",
    "protobuf==7.37.1",
];

/// Installs them for `python`, and returns the folder for its `PYTHONPATH`.
pub fn cpu_peers(shell: &Shell, python: &Path) -> Result<PathBuf> {
    wheels(shell, "cpu-peers", python, CPU_PEERS)
}

/// Makes `target/venv`, and returns its interpreter. It is updated in place, since PyTorch takes gigabytes.
pub fn venv(shell: &Shell) -> Result<PathBuf> {
    let folder = update(shell, "venv", &shell.read_file(REQUIREMENTS)?, |folder| {
        silently(cmd!(shell, "{SYSTEM_PYTHON} -m venv --system-site-packages {folder}"))?;
        silently(pip_install(shell, &folder.join(VENV_PYTHON)).args(["--requirement", REQUIREMENTS]))?;
        Ok(())
    })?;
    Ok(folder.join(VENV_PYTHON))
}

/// `FLASHCORE_PYTHON`, or the user's own if it has PyTorch, since it may have FlashAttention too.
pub fn for_peers(shell: &Shell) -> Result<PathBuf> {
    if let Some(chosen) = shell.var_os("FLASHCORE_PYTHON") {
        return Ok(chosen.into());
    }
    if silently(cmd!(shell, "{SYSTEM_PYTHON} -c 'import torch'")).is_ok() {
        return Ok(SYSTEM_PYTHON.into());
    }
    venv(shell)
}

/// Lays the package out in `folder` as its wheel would, from the build of the tools. Maturin would build it all again.
pub fn lay_out_package(shell: &Shell, folder: &Path) -> Result<()> {
    let package = folder.join("flashcore");
    shell.remove_path(&package)?;
    copy_folder(shell, Path::new("crates/flashcore-py/python/flashcore"), &package)?;
    Ok(shell.copy_file(built(&library_name("flashcore_py"))?, package.join("_native.abi3.so"))?)
}

/// Puts the package into the environment of `python`.
pub fn install_package(shell: &Shell, python: &Path) -> Result<()> {
    let program = "import sysconfig; print(sysconfig.get_path('platlib'))";
    let packages = cmd!(shell, "{python} -c {program}").quiet().read()?;
    lay_out_package(shell, Path::new(&packages))
}
