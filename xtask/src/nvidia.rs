//! NVIDIA's compilers and disassembler, from its wheels.

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use anyhow::Result;
use libloading::Library;
use xshell::Shell;

use crate::install::{SYSTEM_PYTHON, wheels};
use crate::places::root;

const TOOLKIT_WHEELS: [&str; 8] = [
    "nvidia-cuda-nvrtc==13.0.88",
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-cuobjdump==13.2.86",
    "nvidia-cuda-nvdisasm==13.2.86",
];
/// Its machine code runs on every CUDA 12 driver.
const NVRTC_12_WHEEL: &str = "nvidia-cuda-nvrtc-cu12==12.9.86";
const TOOLKIT: &str = "target/tools/nvidia/cu13";
/// Where the wheels of CUDA 13 and of CUDA 12 have their libraries.
const LIBRARIES_13: &str = if cfg!(windows) { "bin/x86_64" } else { "lib" };
const LIBRARIES_12: &str = if cfg!(windows) { "nvidia/cuda_nvrtc/bin" } else { "nvidia/cuda_nvrtc/lib" };
const DRIVER_LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// Installs the CUDA 13 tools, and returns the folder that has their `bin` and `lib`.
pub fn toolkit(shell: &Shell) -> Result<PathBuf> {
    wheels(shell, "tools", Path::new(SYSTEM_PYTHON), &TOOLKIT_WHEELS)?;
    Ok(root().join(TOOLKIT))
}

/// The major CUDA version of this machine's driver, if it has one.
pub fn driver_major() -> Option<c_int> {
    let mut version = 0;
    // SAFETY: a library of this name is a CUDA driver, whose function has this signature and needs no `cuInit`.
    unsafe {
        let driver = Library::new(DRIVER_LIBRARY).ok()?;
        driver.get::<unsafe extern "C" fn(&mut c_int) -> c_int>("cuDriverGetVersion").ok()?(&mut version);
    }
    // It is 1000 · major + 10 · minor.
    Some(version / 1000)
}

/// Installs an NVRTC whose code this machine's driver runs, and names it to the commands that `shell` starts. One that
/// the user has named stands.
pub fn nvrtc_for_driver(shell: &Shell) -> Result<()> {
    // `.cargo/config.toml` sets this default.
    let pinned = root().join(TOOLKIT).join("lib");
    if shell.var_os("FLASHCORE_NVRTC").is_some_and(|chosen| Path::new(&chosen) != pinned) {
        return Ok(());
    }
    // NVIDIA has no wheels for macOS, which has no CUDA.
    if cfg!(target_os = "macos") {
        return Ok(());
    }
    let folder = if driver_major() == Some(12) {
        wheels(shell, "nvrtc-12", Path::new(SYSTEM_PYTHON), &[NVRTC_12_WHEEL])?.join(LIBRARIES_12)
    } else {
        toolkit(shell)?.join(LIBRARIES_13)
    };
    shell.set_var("FLASHCORE_NVRTC", folder);
    Ok(())
}
