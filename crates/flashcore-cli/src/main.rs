//! The `flashcore` command.

#![deny(clippy::print_stdout, clippy::print_stderr, reason = "they panic on a stream that is closed")]

mod attention;
mod common;
mod convert;
mod info;
mod inspect;
mod list;
mod matrix_file;
mod setup;
mod spmm;
mod tune;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser};
use flashcore_sparse::files::printable;

/// Fused attention and block-sparse matrix products, on NVIDIA GPUs and CPUs.
#[derive(Parser)]
#[command(name = "flashcore", version)]
enum Command {
    Attention(attention::Arguments),
    Spmm(spmm::Arguments),
    Inspect(inspect::Arguments),
    List(list::Arguments),
    Convert(convert::Convert),
    Prune(convert::Prune),
    #[command(subcommand)]
    Tune(tune::Arguments),
    /// Install NVRTC, which compiles the GPU kernels
    Setup,
    /// Show the devices, the kernels that will serve each, the cache, and how to get what is missing
    Info,
    /// Print a script that makes a shell complete this command, as in `source <(flashcore completions bash)`
    Completions {
        shell: clap_complete::Shell,
    },
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<String> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "flashcore", &mut script);
    Ok(String::from_utf8(script)?)
}

/// Prints the warnings of the library.
fn show_warnings() {
    let printer = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(std::io::stderr);
    let fields = tracing_subscriber::fmt::format::debug_fn(|to, field, value| match field.name() {
        "message" => write!(to, "warning: {value:?}"),
        name => write!(to, "; {name}: {value:?}"),
    });
    printer.fmt_fields(fields).without_time().with_level(false).with_target(false).log_internal_errors(false).init();
}

fn print(report: &str) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{}", report.trim_end()) {
        // A reader that has gone away, as `head` does, is no failure.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("the report could not be written"),
    }
}

fn main() -> ExitCode {
    show_warnings();
    let report = match Command::parse() {
        Command::Attention(arguments) => arguments.run(),
        Command::Spmm(arguments) => arguments.run(),
        Command::Inspect(arguments) => arguments.run(),
        Command::List(arguments) => arguments.run(),
        Command::Convert(arguments) => arguments.run(),
        Command::Prune(arguments) => arguments.run(),
        Command::Tune(arguments) => arguments.run(),
        Command::Setup => setup::run(),
        Command::Info => Ok(info::report()),
        Command::Completions { shell } => completions(shell),
    };
    match report.and_then(|report| print(&report)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Its text may come from a file.
            for line in format!("error: {error:#}").lines() {
                common::note(printable(line));
            }
            ExitCode::FAILURE
        }
    }
}
