//! `cargo xtask`: sets tools up and starts the programs that do the work.

mod bundle;
mod files;
mod ggml;
mod install;
mod nvidia;
mod places;
mod python;
mod tools;
mod yardsticks;

use std::ffi::OsString;
use std::path::PathBuf;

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

#[derive(clap::Args)]
struct Extras {
    /// Also fetch CUTLASS and build its baselines
    #[arg(long)]
    cutlass: bool,
    /// Also make target/venv, with PyTorch and the Python checkers
    #[arg(long)]
    python: bool,
    /// Also install FlashAttention-4, and compile its kernels for the audit
    #[arg(long)]
    flash_attention: bool,
}

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install the pinned NVIDIA wheels under target/tools
    Setup(Extras),
    /// Run the Rust workspace's tests; GPU kernels run on the emulator unless there is a GPU
    Test {
        /// Also run every mutant, and ten times the random cases
        #[arg(long)]
        full: bool,
    },
    /// Test the candle adapter and the Python package, against pinned versions of their frameworks
    Frameworks {
        /// Also run real models, Inductor, candle's CUDA device, and installs outside the checkout
        #[arg(long)]
        full: bool,
    },
    /// Build the command, the tools, the emulator and the Python module into target/release
    Build,
    /// Run a command with the emulator as its CUDA driver
    Emulate {
        /// The GPU to present
        #[arg(long, default_value = "sm_90a", value_parser = tools::TARGETS)]
        arch: String,
        /// Schedule warps and copies in an order drawn from this seed [default: copies land as late as they can]
        #[arg(long)]
        seed: Option<u64>,
        /// The SMs that it has [default: 4]
        #[arg(long)]
        sms: Option<u32>,
        /// Use the emulator of the last `cargo xtask build`
        #[arg(long)]
        built: bool,
        #[arg(required = true, last = true)]
        command: Vec<OsString>,
    },
    /// Check and time both operations on the best device, with --peers beside the alternatives; or `bench models`, or `bench sweep`
    Bench(Passed),
    /// Find and save the fastest kernel of each case
    Tune(Passed),
    /// Run Nsight Compute on one case
    Profile(Passed),
    /// Build ahead-of-time packs, for machines without NVRTC
    Kernels(Passed),
    /// Check the kernels' machine code and memory traffic, without a GPU
    Audit(Passed),
    /// Pack target/bundle, which checks, tunes and races on a machine with no Rust and no network
    Bundle {
        /// Instead, merge these archives of the bundle, or files of results, into the checkout's figures and tunings
        #[arg(long, value_name = "ARCHIVE", num_args = 1..)]
        import: Vec<PathBuf>,
        /// Leave out the calibration, conformance and feature cases of ../shared, which are most of its size
        #[arg(long, conflicts_with = "import")]
        no_cases: bool,
    },
}

fn set_up(shell: &Shell, extras: &Extras) -> Result<()> {
    nvidia::toolkit(shell)?;
    nvidia::nvrtc_for_driver(shell)?;
    if extras.python {
        python::cpu_peers(shell, &python::venv(shell)?)?;
    }
    if extras.cutlass {
        yardsticks::cutlass(shell)?;
    }
    if extras.flash_attention {
        yardsticks::flash_attention_4(shell)?;
    }
    Ok(())
}

fn test(shell: &Shell, full: bool) -> Result<()> {
    nvidia::nvrtc_for_driver(shell)?;
    shell.set_var("FLASHCORE_FULL_TESTS", if full { "1" } else { "0" });
    let features = (!has_every_vector_kind()).then_some("--features=flashcore-runtime/software-vectors");
    Ok(cmd!(shell, "cargo test --workspace --no-fail-fast {features...}").run()?)
}

fn has_every_vector_kind() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn test_frameworks(shell: &Shell, full: bool) -> Result<()> {
    nvidia::nvrtc_for_driver(shell)?;
    let python = python::venv(shell)?;
    tools::build(shell)?;
    python::install_package(shell, &python)?;
    shell.set_var("PATH", places::prepended("PATH", python.parent().context("an interpreter is in a folder")?)?);
    let flags: &[&str] = if full { &["--full"] } else { &[] };
    Ok(cmd!(shell, "bash .ci/frameworks {flags...}").run()?)
}

fn main() -> Result<()> {
    let task = Task::parse();
    let shell = &Shell::new()?;
    shell.change_dir(places::root());
    match task {
        Task::Setup(extras) => set_up(shell, &extras),
        Task::Test { full } => test(shell, full),
        Task::Frameworks { full } => test_frameworks(shell, full),
        Task::Build => tools::build(shell),
        Task::Emulate { arch, seed, sms, built, command } => {
            if let Some(sms) = sms {
                shell.set_var("FLASHCORE_EMULATOR_SMS", sms.to_string());
            }
            let gpu = seed.map_or(arch.clone(), |seed| format!("{arch}:{seed}"));
            tools::emulate(shell, &gpu, built, &command)
        }
        Task::Bench(passed) if passed.arguments.first().is_some_and(|suite| suite == "models") => {
            tools::bench_models(shell, &passed.arguments[1..])
        }
        Task::Bench(passed) if passed.arguments.first().is_some_and(|suite| suite == "sweep") => {
            tools::bench_sweep(shell, &passed.arguments[1..])
        }
        Task::Bench(passed) => tools::bench(shell, "bench", &passed.arguments),
        Task::Tune(passed) => tools::bench(shell, "tune", &passed.arguments),
        Task::Profile(passed) => tools::bench(shell, "profile", &passed.arguments),
        Task::Kernels(passed) => tools::bench(shell, "kernels", &passed.arguments),
        Task::Audit(passed) => tools::audit(shell, &passed.arguments),
        Task::Bundle { import, no_cases } if import.is_empty() => bundle::pack(shell, !no_cases),
        Task::Bundle { import, .. } => bundle::import(shell, &import),
    }
}
