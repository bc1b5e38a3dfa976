//! Builds the release programs, and hands over to them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::places::{built, built_program, library_name, prepended, root};
use crate::{ggml, nvidia, python, yardsticks};

/// Each of these makes the benchmark use the CPU.
const CPU_FLAGS: [&str; 3] = ["--cpu", "--threads", "--isa"];
/// They are built together, so that they share their dependencies' features, and so one build of each.
const PACKAGES: [&str; 4] = ["flashcore-audit", "flashcore-bench", "flashcore-cli", "flashcore-emulator"];
/// Elsewhere only maturin knows how to link the Python module.
const BUILDS_PYTHON_PACKAGE: bool = cfg!(target_os = "linux");
/// All that the emulator can present.
pub const TARGETS: [&str; 7] = ["sm_90a", "sm_80", "sm_86", "sm_89", "sm_100a", "sm_120", "sm_121"];
/// The audit's flags with which it reads no yardstick.
const WITHOUT_YARDSTICKS: [&str; 6] =
    ["--no-yardsticks", "--miscompiles", "--schedules", "--sweep", "--threads", "--case"];
const EVERY_COMPILER: &str = "--compilers";

pub fn build(shell: &Shell) -> Result<()> {
    let mut cargo = cmd!(shell, "cargo build --release").args(PACKAGES.map(|name| format!("--package={name}")));
    if BUILDS_PYTHON_PACKAGE {
        // The module suits every Python. If PyO3 looked for one, each change of PATH would rebuild it.
        cargo = cargo.arg("--package=flashcore-py").env("PYO3_NO_PYTHON", "1");
    }
    Ok(cargo.quiet().run()?)
}

pub fn commit(shell: &Shell) -> String {
    cmd!(shell, "git describe --always --dirty").quiet().ignore_stderr().read().unwrap_or_else(|_| "unknown".into())
}

/// Replaces this process, so that the command's status and signals are its own. It runs in the user's folder.
fn hand_over(command: Cmd) -> Result<()> {
    let mut command = Command::from(command);
    command.current_dir(std::env::current_dir()?);
    let failure = format!("{} does not start", command.get_program().display());
    #[cfg(unix)]
    return Err(std::os::unix::process::CommandExt::exec(&mut command)).context(failure);
    #[cfg(not(unix))]
    std::process::exit(command.status().context(failure)?.code().unwrap_or(1));
}

/// Goes on without a part that could not be set up: the benchmark says what it then lacks.
fn optional(what: &str, outcome: Result<()>) {
    if let Err(error) = outcome {
        eprintln!("warning: going on without {what}: {error:#}");
    }
}

fn set_up_python_peers(shell: &Shell, with_cpu_peers: bool) -> Result<()> {
    let python = python::for_peers(shell)?;
    shell.set_var("FLASHCORE_PYTHON", &python);
    let mut folders = Vec::new();
    if BUILDS_PYTHON_PACKAGE {
        let folder = root().join("target/python");
        python::lay_out_package(shell, &folder)?;
        folders.push(folder);
    }
    if with_cpu_peers {
        optional("OpenVINO and ONNX Runtime", python::cpu_peers(shell, &python).map(|folder| folders.push(folder)));
        optional("ggml", ggml::build(shell, &python).map(|folder| shell.set_var("FLASHCORE_GGML", folder)));
    }
    folders.extend(std::env::var_os("PYTHONPATH").iter().flat_map(std::env::split_paths));
    shell.set_var("PYTHONPATH", std::env::join_paths(folders)?);
    Ok(())
}

/// Peers and yardsticks take minutes to build, and the help needs none of them.
fn asks_for_help(arguments: &[OsString]) -> bool {
    arguments.iter().any(|argument| argument == "--help" || argument == "-h")
}

/// Runs a subcommand of `flashcore-bench`.
pub fn bench(shell: &Shell, subcommand: &str, arguments: &[OsString]) -> Result<()> {
    optional("NVRTC", nvidia::nvrtc_for_driver(shell));
    build(shell)?;
    if arguments.iter().any(|argument| argument == "--peers") && !asks_for_help(arguments) {
        let asks_for_cpu =
            |argument: &OsString| CPU_FLAGS.iter().any(|flag| argument.to_string_lossy().starts_with(flag));
        let on_cpu = nvidia::driver_major().is_none() || arguments.iter().any(asks_for_cpu);
        optional("PyTorch", set_up_python_peers(shell, on_cpu));
        // An older driver would not load what the pinned nvcc builds.
        if nvidia::driver_major() >= Some(13) {
            optional("CUTLASS", yardsticks::cutlass(shell).map(drop));
        }
    }
    let program = built_program("flashcore-bench")?;
    hand_over(cmd!(shell, "{program} {subcommand} {arguments...}").env("FLASHCORE_COMMIT", commit(shell)))
}

/// Races whole models, which needs the Python package and the pinned Transformers.
pub fn bench_models(shell: &Shell, arguments: &[OsString]) -> Result<()> {
    optional("NVRTC", nvidia::nvrtc_for_driver(shell));
    build(shell)?;
    let python = python::venv(shell)?;
    python::install_package(shell, &python)?;
    let program = root().join("crates/flashcore-bench/python/models/race_models.py");
    hand_over(cmd!(shell, "{python} {program} {arguments...}"))
}

/// Races every public function through each face, on the CPU. The Python that runs it needs the pinned Transformers.
pub fn bench_sweep(shell: &Shell, arguments: &[OsString]) -> Result<()> {
    build(shell)?;
    let python = python::venv(shell)?;
    shell.set_var("FLASHCORE_PYTHON", &python);
    let races = !asks_for_help(arguments);
    set_up_python_peers(shell, races)?;
    let target = root().join("target/candle");
    let manifest = "crates/flashcore-candle/Cargo.toml";
    if races {
        cmd!(shell, "cargo build --manifest-path {manifest} --target-dir {target} --profile sweep --example sweep")
            .run()?;
    }
    let candle = target.join("sweep/examples/sweep");
    let bench = built_program("flashcore-bench")?;
    let program = root().join("crates/flashcore-bench/python/sweep/sweep.py");
    hand_over(cmd!(shell, "{python} {program} --bench {bench} --candle {candle} {arguments...}"))
}

pub fn audit(shell: &Shell, arguments: &[OsString]) -> Result<()> {
    shell.set_var("FLASHCORE_CUDA_TOOLS", nvidia::toolkit(shell)?.join("bin"));
    if arguments.contains(&EVERY_COMPILER.into()) {
        return audit_compilers(shell, arguments);
    }
    if !asks_for_help(arguments) && !WITHOUT_YARDSTICKS.iter().any(|flag| arguments.contains(&flag.into())) {
        yardsticks::cutlass(shell)?;
        yardsticks::flash_attention_4(shell)?;
        shell.set_var("FLASHCORE_FLASH_LINEAR_ATTENTION", yardsticks::flash_linear_attention(shell)?);
    }
    build(shell)?;
    let program = built_program("flashcore-audit")?;
    hand_over(cmd!(shell, "{program} {arguments...}").env("FLASHCORE_EMULATOR_ARCH", TARGETS.join(",")))
}

/// Looks for miscompiles on Hopper under each NVRTC that users may bring, and fails once all have been tried.
fn audit_compilers(shell: &Shell, arguments: &[OsString]) -> Result<()> {
    build(shell)?;
    let program = built_program("flashcore-audit")?;
    let mut failed = Vec::new();
    for version in nvidia::PYTORCH_NVRTC_VERSIONS {
        println!("NVRTC {version}");
        let others = arguments.iter().filter(|argument| *argument != EVERY_COMPILER);
        let audit = cmd!(shell, "{program} --miscompiles --arch sm_90a {others...}");
        if audit.env("FLASHCORE_NVRTC", nvidia::nvrtc(shell, version)?).quiet().run().is_err() {
            failed.push(version);
        }
    }
    ensure!(failed.is_empty(), "the audit fails under NVRTC {}", failed.join(", "));
    Ok(())
}

/// A folder in which the loader finds `library`, a path within it, under the driver's names.
fn driver_folder(shell: &Shell, folder: PathBuf, library: &Path) -> Result<PathBuf> {
    ensure!(cfg!(target_os = "linux"), "the emulator stands in for the driver only on Linux");
    shell.create_dir(&folder)?;
    // Some loaders try the first name before the second, and a toolkit's stub has it.
    #[cfg(unix)]
    for name in ["libcuda.so", "libcuda.so.1"] {
        if let Err(error) = std::os::unix::fs::symlink(library, folder.join(name)) {
            ensure!(error.kind() == std::io::ErrorKind::AlreadyExists, error);
        }
    }
    ensure!(folder.join(library).is_file(), "the emulator has not been built: run `cargo xtask build`");
    Ok(folder)
}

/// Runs `command` on the emulator, which presents `gpus`.
pub fn emulate(shell: &Shell, gpus: &str, is_built: bool, command: &[OsString]) -> Result<()> {
    nvidia::toolkit(shell)?;
    let library = library_name("flashcore_emulator");
    let folder = if is_built {
        driver_folder(shell, built("driver")?, &Path::new("..").join(library))?
    } else {
        // A folder of its own spares the tools' build, and keeps theirs from replacing the library while it is in use.
        let folder = root().join("target/emulator");
        cmd!(shell, "cargo build --quiet --release -p flashcore-emulator --target-dir {folder}").quiet().run()?;
        driver_folder(shell, folder, &Path::new("release").join(library))?
    };
    let emulated = shell.cmd(&command[0]).args(&command[1..]).env("FLASHCORE_EMULATOR_ARCH", gpus);
    hand_over(emulated.env("LD_LIBRARY_PATH", prepended("LD_LIBRARY_PATH", &folder)?))
}
