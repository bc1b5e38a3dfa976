//! Other people's kernels, which the audit reads and the benchmark races.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::install::{SYSTEM_PYTHON, afresh, silently, wheels};
use crate::places::root;
use crate::{nvidia, python};

const CUTLASS_PACKAGE: &str = "cutlass=4.3.5";
const CUTLASS_WHEEL: &str = "nvidia-cutlass==4.2.0.0";
const CUTLASS_SOURCES: &str = "crates/flashcore-baselines/cuda";
/// The host's half only fills in parameters, so it is not optimised.
const NVCC_FLAGS: [&str; 7] =
    ["-std=c++17", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xptxas=-v", "-shared", "-Xcompiler=-fPIC", "--keep"];

/// With all that it needs beyond what `target/venv` has.
const FLASH_ATTENTION_WHEELS: [&str; 9] = [
    "flash-attn-4==4.0.0b43",
    "nvidia-cutlass-dsl==4.9.0",
    "nvidia-cutlass-dsl-libs-base==4.9.0",
    "nvidia-cutlass-dsl-libs-core==4.9.0",
    "nvidia-cutlass-dsl-libs-cu13==4.9.0",
    "apache-tvm-ffi==0.1.16",
    "einops==0.8.2",
    "quack-kernels==0.6.5",
    "torch-c-dlpack-ext==0.1.5",
];
const FLASH_ATTENTION_SCRIPT: &str = "crates/flashcore-audit/python/flash_attention_4.py";
/// Triton comes with PyTorch.
const FLASH_LINEAR_ATTENTION_WHEELS: [&str; 2] = ["fla-core==0.6.2", "einops==0.8.2"];
const FLASH_LINEAR_ATTENTION_SCRIPT: &str = "crates/flashcore-audit/python/flash_linear_attention.py";

#[derive(Debug)]
struct CutlassBuild {
    name: &'static str,
    source: &'static str,
    arch: &'static str,
    settings: &'static [&'static str],
}

const CUTLASS_BUILDS: [CutlassBuild; 3] = [
    CutlassBuild {
        name: "sm90_example",
        source: "cutlass_sm90",
        arch: "90a",
        settings: &["-DTILE_N=128", "-DCLUSTER_M=4", "-DCLUSTER_N=2"],
    },
    CutlassBuild {
        name: "sm90_tuned",
        source: "cutlass_sm90",
        arch: "90a",
        settings: &["-DTILE_N=256", "-DCLUSTER_M=2", "-DCLUSTER_N=1"],
    },
    CutlassBuild { name: "sm80", source: "cutlass_sm80", arch: "80", settings: &[] },
];

/// `CUTLASS_DIR`, else conda-forge's package, else NVIDIA's wheel, which stops at 4.2.
fn cutlass_headers(shell: &Shell) -> Result<PathBuf> {
    if let Some(folder) = std::env::var_os("CUTLASS_DIR") {
        return Ok(std::path::absolute(folder)?.join("include"));
    }
    if silently(cmd!(shell, "micromamba --version")).is_err() {
        let folder = wheels(shell, "cutlass-headers", Path::new(SYSTEM_PYTHON), &[CUTLASS_WHEEL])?;
        return Ok(folder.join("cutlass_library/source/include"));
    }
    let folder = afresh(shell, "cutlass-headers", CUTLASS_PACKAGE, |folder| {
        silently(cmd!(
            shell,
            "micromamba create --quiet --yes --no-deps -c conda-forge -p {folder} {CUTLASS_PACKAGE}"
        ))?;
        Ok(())
    })?;
    Ok(folder.join("include"))
}

/// Builds CUTLASS's dense products in `target/cutlass`.
pub fn cutlass(shell: &Shell) -> Result<PathBuf> {
    let toolkit = nvidia::toolkit(shell)?;
    let headers = cutlass_headers(shell)?;
    let mut recipe = format!("{CUTLASS_BUILDS:?} {NVCC_FLAGS:?}");
    recipe += &shell.read_file(headers.join("cutlass/version.h"))?;
    for source in shell.read_dir(CUTLASS_SOURCES)? {
        recipe += &shell.read_file(source)?;
    }
    afresh(shell, "cutlass", &recipe, |folder| {
        std::thread::scope(|scope| {
            let threads = CUTLASS_BUILDS.each_ref().map(|build| scope.spawn(|| build.run(&toolkit, &headers, folder)));
            for thread in threads {
                thread.join().expect("a build does not panic")?;
            }
            Ok(())
        })
    })
}

impl CutlassBuild {
    /// One run of nvcc gives the host's library, and on the way the kernel's PTX and machine code.
    fn run(&self, toolkit: &Path, headers: &Path, folder: &Path) -> Result<()> {
        let Self { name, source, arch, settings } = *self;
        let shell = Shell::new()?;
        let output = folder.join(name);
        let intermediates = shell.create_dir(&output)?;
        let file = root().join(CUTLASS_SOURCES).join(source);
        let nvcc = cmd!(shell, "{toolkit}/bin/nvcc {NVCC_FLAGS...} {settings...} -I{headers} -L{toolkit}/lib")
            .arg(format!("-gencode=arch=compute_{arch},code=sm_{arch}"))
            .args([Path::new("--keep-dir"), &intermediates])
            .args([Path::new("-o"), &output.with_extension("so"), &file.with_extension("cu")]);
        let log = silently(nvcc).context("nvcc, which needs g++, failed")?;
        shell.write_file(output.with_extension("log"), log)?;
        for extension in ["ptx", "cubin"] {
            shell.copy_file(intermediates.join(source).with_extension(extension), output.with_extension(extension))?;
        }
        Ok(shell.remove_path(intermediates)?)
    }
}

/// Installs a Python package, and runs the script that compiles its kernels into `target/NAME`.
fn compile_package(shell: &Shell, name: &str, pinned: &[&str], script: &str) -> Result<PathBuf> {
    let recipe = pinned.join(" ") + &shell.read_file(script)?;
    afresh(shell, name, &recipe, |folder| {
        let python = python::venv(shell)?;
        let packages = wheels(shell, &format!("{name}-packages"), &python, pinned)?;
        silently(cmd!(shell, "{python} {script} {packages} {folder}"))?;
        Ok(())
    })
}

/// Leaves FlashAttention-4's machine code for some of the audit's cases in `target/flash-attention-4`.
pub fn flash_attention_4(shell: &Shell) -> Result<PathBuf> {
    compile_package(shell, "flash-attention-4", &FLASH_ATTENTION_WHEELS, FLASH_ATTENTION_SCRIPT)
}

/// Leaves Flash Linear Attention's machine code and traffic in `target/flash-linear-attention`.
pub fn flash_linear_attention(shell: &Shell) -> Result<PathBuf> {
    compile_package(shell, "flash-linear-attention", &FLASH_LINEAR_ATTENTION_WHEELS, FLASH_LINEAR_ATTENTION_SCRIPT)
}
