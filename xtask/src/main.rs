//! `cargo xtask`: sets tools up and starts the programs that do the work.

mod bundle;
mod setup;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::Parser;
use xshell::{Shell, cmd};

/// Arguments for another program, whose `--help` lists them.
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
struct Passed {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install the pinned NVIDIA wheels under target/tools
    Setup {
        /// Also fetch CUTLASS and build its baselines
        #[arg(long)]
        cutlass: bool,
        /// Also make target/venv, with PyTorch and the Python checkers
        #[arg(long)]
        python: bool,
    },
    /// Run all tests, with the candle adapter and the Python package; GPU kernels run on the emulator unless there is a GPU
    Test {
        /// Also run every mutant, many more random cases, real models, and installs outside the checkout
        #[arg(long)]
        full: bool,
    },
    /// Run a command with the emulator as its CUDA driver
    Emulate {
        /// The GPU to present
        #[arg(long, default_value = "sm_90a", value_parser = ["sm_80", "sm_89", "sm_90a"])]
        arch: String,
        /// Schedule warps and copies in an order drawn from this seed [default: copies land as late as they can]
        #[arg(long)]
        seed: Option<u64>,
        #[arg(required = true, last = true)]
        command: Vec<OsString>,
    },
    /// Check and time both operations on the best device, with --peers beside the alternatives
    Bench(Passed),
    /// Find and save the fastest kernel of each case
    Tune(Passed),
    /// Run Nsight Compute on one case
    Profile(Passed),
    /// Build ahead-of-time packs, for machines without NVRTC
    Kernels(Passed),
    /// Check the kernels' machine code and memory traffic, without a GPU
    Audit(Passed),
    /// Pack target/bundle, which checks, races and tunes on a machine with no Rust and no network
    Bundle {
        /// Instead, put the figures and tunings of a bundle's archive, or of a results.json, into the checkout
        #[arg(long, value_name = "ARCHIVE")]
        import: Option<PathBuf>,
    },
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// Where Cargo puts release builds, which is where this program is.
fn built(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

/// The tools and the command are built together, so that they share their dependencies' features and one build of each.
const TOOLS: [&str; 3] = ["--package=flashcore-audit", "--package=flashcore-bench", "--package=flashcore-cli"];

fn build_tools(shell: &Shell) -> Result<()> {
    Ok(cmd!(shell, "cargo build --release {TOOLS...}").quiet().run()?)
}

fn commit(shell: &Shell) -> String {
    cmd!(shell, "git describe --always --dirty").quiet().ignore_stderr().read().unwrap_or_else(|_| "unknown".into())
}

fn emulated(shell: &Shell, program: &OsString, gpus: &str) -> Result<Command> {
    // A folder of its own keeps builds with other features from replacing the library while it is in use.
    let folder = root().join("target/emulator");
    cmd!(shell, "cargo build --quiet --release -p flashcore-emulator --target-dir {folder}").quiet().run()?;
    // Some loaders try the first name before the second, and a toolkit's stub has it.
    for link in ["libcuda.so", "libcuda.so.1"].map(|name| folder.join(name)).iter().filter(|link| !link.is_symlink()) {
        std::os::unix::fs::symlink("release/libflashcore_emulator.so", link)?;
    }
    let others = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders =
        [folder].into_iter().chain(std::env::split_paths(&others).filter(|other| !other.as_os_str().is_empty()));
    let mut command = Command::new(program);
    command.env("LD_LIBRARY_PATH", std::env::join_paths(folders)?).env("FLASHCORE_EMULATOR_ARCH", gpus);
    Ok(command)
}

/// Replaces this process, so that the command's status and signals are its own.
fn become_command(command: &mut Command) -> Result<()> {
    Err(command.exec()).with_context(|| format!("{} does not start", command.get_program().display()))
}

fn run_bench_tool(shell: &Shell, subcommand: &str, arguments: &[OsString]) -> Result<()> {
    let mut command = Command::new(built("flashcore-bench")?);
    let optional = |what: &str, outcome: Result<()>| {
        outcome.unwrap_or_else(|error| eprintln!("warning: going on without {what}: {error:#}"))
    };
    optional("NVRTC", setup::nvidia(shell));
    if arguments.iter().any(|argument| argument == "--peers") {
        if std::env::var_os("FLASHCORE_PYTHON").is_none() {
            optional(
                "PyTorch",
                setup::python_for_peers(shell).map(|python| _ = command.env("FLASHCORE_PYTHON", python)),
            );
        }
        if cmd!(shell, "nvidia-smi -L").quiet().ignore_stderr().read().is_ok() {
            optional("CUTLASS", setup::cutlass(shell));
        }
    }
    build_tools(shell)?;
    become_command(command.env("FLASHCORE_COMMIT", commit(shell)).arg(subcommand).args(arguments))
}

fn test_frameworks(shell: &Shell, full: bool) -> Result<()> {
    let (python, others) = (setup::venv(shell)?, std::env::var_os("PATH").unwrap_or_default());
    let folders = python.parent().map(Path::to_owned).into_iter().chain(std::env::split_paths(&others));
    let flag = full.then_some("--full");
    Ok(cmd!(shell, "bash .ci/frameworks {flag...}").env("PATH", std::env::join_paths(folders)?).run()?)
}

fn main() -> Result<()> {
    let (task, shell) = (Task::parse(), &Shell::new()?);
    shell.change_dir(root());
    match task {
        Task::Setup { cutlass, python } => {
            setup::nvidia(shell)?;
            cutlass.then(|| setup::cutlass(shell)).transpose()?;
            python.then(|| setup::venv(shell)).transpose().map(drop)
        }
        Task::Test { full } => {
            setup::nvidia(shell)?;
            cmd!(shell, "cargo test --workspace --no-fail-fast")
                .env("FLASHCORE_FULL_TESTS", u8::from(full).to_string())
                .run()?;
            test_frameworks(shell, full)
        }
        Task::Emulate { arch, seed, command } => {
            setup::nvidia(shell)?;
            let gpu = seed.map_or(arch.clone(), |seed| format!("{arch}:{seed}"));
            become_command(emulated(shell, &command[0], &gpu)?.args(&command[1..]))
        }
        Task::Bench(passed) => run_bench_tool(shell, "bench", &passed.arguments),
        Task::Tune(passed) => run_bench_tool(shell, "tune", &passed.arguments),
        Task::Profile(passed) => run_bench_tool(shell, "profile", &passed.arguments),
        Task::Kernels(passed) => run_bench_tool(shell, "kernels", &passed.arguments),
        Task::Audit(passed) => {
            setup::cutlass(shell)?;
            build_tools(shell)?;
            become_command(
                Command::new(built("flashcore-audit")?)
                    .env("FLASHCORE_EMULATOR_ARCH", "sm_90a,sm_80,sm_89")
                    .args(passed.arguments),
            )
        }
        Task::Bundle { import: None } => bundle::pack(shell),
        Task::Bundle { import: Some(archive) } => bundle::import(shell, &std::path::absolute(archive)?),
    }
}
