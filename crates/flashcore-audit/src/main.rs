//! `cargo xtask audit`: one table of every default configuration on every target, and a status that says if all is well.

use std::cmp::Reverse;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use flashcore_audit::cases::CASES;
use flashcore_audit::finding::Finding;
use flashcore_audit::kernels::{EmulatedGpu, Subject};
use flashcore_audit::{schedules, yardsticks};
use flashcore_bench::report::table::table;
use flashcore_runtime::compile::Target;
use indicatif::ProgressIterator;

/// Check the kernels' machine code and memory traffic, without a GPU
#[derive(Parser)]
#[command(bin_name = "cargo xtask audit")]
struct Arguments {
    /// Cover every configuration that the tuner may pick
    #[arg(long)]
    all: bool,
    /// Instead, count each SM's work over a sweep of shapes on an H100
    #[arg(long, conflicts_with = "all")]
    schedules: bool,
    /// Only look for miscompiles in the machine code. `--compilers` does so under each NVRTC that PyTorch ships
    #[arg(long, conflicts_with = "schedules")]
    miscompiles: bool,
    /// Of sm_80, sm_86, sm_89, sm_90a, sm_100a, sm_120 and sm_121
    #[arg(long, value_delimiter = ',', default_value = "sm_90a,sm_80,sm_89", conflicts_with = "schedules")]
    arch: Vec<Target>,
    /// Leave out CUTLASS and FlashAttention-4, which take minutes to install
    #[arg(long)]
    no_yardsticks: bool,
    /// Only the cases whose names hold this text
    #[arg(default_value = "")]
    filter: String,
}

fn audit_own_kernels(arguments: &Arguments, gpus: &[EmulatedGpu]) -> Result<Vec<Finding>> {
    let cases: Vec<_> = CASES.iter().filter(|case| case.full.contains(&arguments.filter)).collect();
    let mut findings = Vec::new();
    for case in cases.into_iter().progress() {
        let subject = Subject::new(case)?;
        for gpu in gpus {
            findings.extend(subject.audit(gpu, arguments.all, !arguments.miscompiles)?);
        }
    }
    Ok(findings)
}

fn add_yardsticks(findings: &mut Vec<Finding>, arguments: &Arguments, gpus: &[EmulatedGpu]) -> Result<()> {
    let flash_attention = yardsticks::flash_attention_4()?;
    findings.extend(flash_attention.into_iter().filter(|finding| finding.case.contains(&arguments.filter)));
    for gpu in gpus {
        findings.extend(yardsticks::cutlass(gpu)?);
    }
    Ok(())
}

fn audit_kernels(arguments: &Arguments, gpus: &[EmulatedGpu]) -> Result<()> {
    let mut findings = audit_own_kernels(arguments, gpus)?;
    let audited = findings.len();
    let yardsticks = if arguments.no_yardsticks || arguments.miscompiles {
        Ok(())
    } else {
        add_yardsticks(&mut findings, arguments, gpus)
    };

    // The newest target first, and a yardstick under FlashCore's kernel for the same case.
    let case_order = |finding: &Finding| CASES.iter().position(|case| case.full == finding.case).unwrap_or(CASES.len());
    findings.sort_by_key(|finding| (Reverse(finding.target.0), case_order(finding)));
    println!("{}", table(&findings.iter().map(Finding::row).collect::<Vec<_>>()));
    yardsticks?;
    let broken = findings.iter().filter(|finding| !finding.broken.is_empty()).count();
    ensure!(broken == 0, "{broken} of {audited} configurations break a rule");
    println!("All {audited} configurations keep the rules.");
    Ok(())
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    flashcore_emulator::install_always();
    let mut gpus = EmulatedGpu::all();
    ensure!(!gpus.is_empty(), "the audit needs the emulator: run `cargo xtask audit`");
    let mut take = |target: Target| {
        let place = gpus.iter().position(|gpu| gpu.specs.target == target);
        place.map(|place| gpus.remove(place)).with_context(|| format!("the emulator has no further {target}"))
    };
    if arguments.schedules {
        return schedules::audit(&take(Target::HOPPER)?.device);
    }
    let chosen: Result<Vec<EmulatedGpu>> = arguments.arch.iter().copied().map(take).collect();
    audit_kernels(&arguments, &chosen?)
}
