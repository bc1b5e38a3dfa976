//! NVIDIA's compilers and disassembler, from its wheels.

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use anyhow::Result;
use libloading::Library;
use xshell::Shell;

use crate::install::{SYSTEM_PYTHON, wheels};
use crate::places::root;

/// NVRTC is the one that `flashcore setup` installs. nvcc builds only the yardsticks, whose PTX a 13.0 driver must load.
const TOOLKIT_WHEELS: [&str; 8] = [
    "nvidia-cuda-nvrtc==13.4.92",
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-cuobjdump==13.4.92",
    "nvidia-cuda-nvdisasm==13.4.92",
];
/// Their machine code runs on every CUDA 12 driver. The first predates the miscompile of nested divergence, and only
/// the second knows Blackwell. The runtime takes the first that serves the GPU.
const NVRTC_12_VERSIONS: [&str; 2] = ["12.6.85", "12.9.86"];
/// Those that the CUDA builds of PyTorch 2.10 to 2.16 bring.
pub const PYTORCH_NVRTC_VERSIONS: [&str; 7] =
    ["12.6.77", "12.6.85", "12.8.93", "12.9.86", "13.0.88", "13.2.78", "13.2.86"];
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
    if driver_major() == Some(12) {
        let folders = NVRTC_12_VERSIONS.iter().map(|version| nvrtc(shell, version)).collect::<Result<Vec<_>>>()?;
        shell.set_var("FLASHCORE_NVRTC", "");
        shell.set_var("FLASHCORE_NVRTC_PATH", std::env::join_paths(folders)?);
    } else {
        shell.set_var("FLASHCORE_NVRTC", toolkit(shell)?.join(LIBRARIES_13));
    }
    Ok(())
}

/// Installs one version of NVRTC, and returns the folder of its library.
pub fn nvrtc(shell: &Shell, version: &str) -> Result<PathBuf> {
    let (package, libraries) = if version.starts_with("12.") {
        ("nvidia-cuda-nvrtc-cu12", PathBuf::from(LIBRARIES_12))
    } else {
        ("nvidia-cuda-nvrtc", Path::new("nvidia/cu13").join(LIBRARIES_13))
    };
    let name = format!("nvrtc-{}", version.replace('.', "-"));
    Ok(wheels(shell, &name, Path::new(SYSTEM_PYTHON), &[&format!("{package}=={version}")])?.join(libraries))
}
