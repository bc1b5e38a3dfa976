//! Installs tools under `target`. Each has a stamp of what it was made from, and is made again when that changes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::root;

const NVIDIA_WHEELS: [&str; 8] = [
    "nvidia-cuda-nvrtc==13.0.88",
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-cuobjdump==13.2.86",
    "nvidia-cuda-nvdisasm==13.2.86",
];
const PYTHON_PACKAGES: [&str; 6] = ["torch", "numpy", "scipy", "safetensors", "ruff", "mypy"];
const CUTLASS_PACKAGE: &str = "cutlass=4.3.5";
const CUTLASS_WHEEL: &str = "nvidia-cutlass==4.2.0.0";
const CUTLASS_SOURCES: &str = "crates/flashcore-baselines/cuda";
/// Each build's name, source, architecture and settings.
const CUTLASS_BUILDS: [(&str, &str, &str, &[&str]); 3] = [
    ("sm90_example", "cutlass_sm90", "90a", &["-DTILE_N=128", "-DCLUSTER_M=4", "-DCLUSTER_N=2"]),
    ("sm90_tuned", "cutlass_sm90", "90a", &["-DTILE_N=256", "-DCLUSTER_M=2", "-DCLUSTER_N=1"]),
    ("sm80", "cutlass_sm80", "80", &[]),
];

/// Makes `folder` afresh unless it was made from `recipe`. Other tasks wait meanwhile.
fn once(shell: &Shell, folder: &str, recipe: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = root().join(folder);
    shell.create_dir(folder.parent().context("a tool's folder has a parent")?)?;
    let (stamp, lock) = (folder.join(".stamp"), std::fs::File::create(folder.with_extension("lock"))?);
    lock.lock()?;
    if shell.read_file(&stamp).ok().as_deref() != Some(recipe) {
        eprintln!("setting up {}", folder.display());
        shell.remove_path(&folder)?;
        make(&folder)?;
        shell.write_file(stamp, recipe)?;
    }
    Ok(folder)
}

fn pip_install(shell: &Shell, folder: &Path, packages: &[&str]) -> Result<()> {
    let install = cmd!(
        shell,
        "python3 -m pip install --quiet --disable-pip-version-check --no-deps --target {folder} {packages...}"
    );
    install
        .env("PIP_ROOT_USER_ACTION", "ignore")
        .quiet()
        .run()
        .context("this needs python3 with pip, and access to a package index")
}

pub fn nvidia(shell: &Shell) -> Result<()> {
    once(shell, "target/tools", &NVIDIA_WHEELS.join(" "), |folder| pip_install(shell, folder, &NVIDIA_WHEELS)).map(drop)
}

pub fn venv(shell: &Shell) -> Result<PathBuf> {
    let packages = PYTHON_PACKAGES;
    let folder = once(shell, "target/venv", &packages.join(" "), |folder| {
        cmd!(shell, "python3 -m venv --system-site-packages {folder}").quiet().run()?;
        Ok(cmd!(
            shell,
            "{folder}/bin/python -m pip install --quiet --disable-pip-version-check --no-compile {packages...}"
        )
        .quiet()
        .run()?)
    });
    Ok(folder?.join("bin/python"))
}

/// The user's own Python if it has what the peers need, since it may have FlashAttention too.
pub fn python_for_peers(shell: &Shell) -> Result<PathBuf> {
    let has_peers = cmd!(shell, "python3 -c 'import torch, scipy, safetensors'").quiet().ignore_stderr().run().is_ok();
    if has_peers { Ok("python3".into()) } else { venv(shell) }
}

/// `CUTLASS_DIR`, else conda-forge's package, else NVIDIA's wheel, which stops at 4.2.
fn cutlass_headers(shell: &Shell) -> Result<PathBuf> {
    if let Some(folder) = std::env::var_os("CUTLASS_DIR") {
        return Ok(std::path::absolute(folder)?.join("include"));
    }
    if cmd!(shell, "micromamba --version").quiet().ignore_stderr().read().is_ok() {
        let create = |folder: &Path| {
            Ok(cmd!(shell, "micromamba create --quiet --yes --no-deps -c conda-forge -p {folder} {CUTLASS_PACKAGE}")
                .quiet()
                .ignore_stdout()
                .run()?)
        };
        return Ok(once(shell, "target/cutlass-headers", CUTLASS_PACKAGE, create)?.join("include"));
    }
    let folder =
        once(shell, "target/cutlass-headers", CUTLASS_WHEEL, |folder| pip_install(shell, folder, &[CUTLASS_WHEEL]))?;
    Ok(folder.join("cutlass_library/source/include"))
}

pub fn cutlass(shell: &Shell) -> Result<()> {
    nvidia(shell)?;
    let headers = &cutlass_headers(shell)?;
    let sources =
        shell.read_dir(CUTLASS_SOURCES)?.iter().map(|source| shell.read_file(source)).collect::<Result<String, _>>()?;
    let build_all = |folder: &Path| {
        let outcomes = std::thread::scope(|scope| {
            CUTLASS_BUILDS
                .map(|build| scope.spawn(move || build_cutlass(headers, folder, build)))
                .map(|thread| thread.join())
        });
        outcomes.into_iter().try_for_each(|outcome| outcome.ok().context("a build panicked")?)
    };
    once(shell, "target/cutlass", &format!("{headers:?} {CUTLASS_BUILDS:?} {sources}"), build_all).map(drop)
}

/// One run of nvcc gives the host's library, and on the way the kernel's PTX and machine code.
fn build_cutlass(
    headers: &Path,
    folder: &Path,
    (name, source, arch, settings): (&str, &str, &str, &[&str]),
) -> Result<()> {
    let (shell, toolkit, output) = (Shell::new()?, root().join("target/tools/nvidia/cu13"), folder.join(name));
    let (kept, file) = (shell.create_dir(&output)?, root().join(CUTLASS_SOURCES).join(source));
    let flags = [
        "-std=c++17",
        "-O3",
        "-DNDEBUG",
        "--expt-relaxed-constexpr",
        "-Xptxas=-v",
        "-shared",
        "-Xcompiler=-fPIC",
        "--keep",
    ];
    let nvcc = cmd!(
        shell,
        "{toolkit}/bin/nvcc {flags...} {settings...} -I{headers} -L{toolkit}/lib --keep-dir {kept} -o {output}.so {file}.cu"
    );
    let done = nvcc.arg(format!("-gencode=arch=compute_{arch},code=sm_{arch}")).quiet().ignore_status().output()?;
    ensure!(
        done.status.success(),
        "nvcc, which needs g++, failed on {source}.cu:\n{}",
        String::from_utf8_lossy(&done.stderr)
    );
    shell.write_file(output.with_extension("log"), done.stderr)?;
    for extension in ["ptx", "cubin"] {
        shell.copy_file(kept.join(source).with_extension(extension), output.with_extension(extension))?;
    }
    Ok(shell.remove_path(kept)?)
}
