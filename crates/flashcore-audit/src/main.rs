//! `cargo xtask audit`: one table of every default configuration on every target, and a status that says if all is well.

use std::cmp::Reverse;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use flashcore_audit::cases::{AuditCase, audit_cases, case};
use flashcore_audit::compiler::Compiler;
use flashcore_audit::finding::Finding;
use flashcore_audit::kernels::{Configurations, EmulatedGpu, Rules, Subject};
use flashcore_audit::sweep::{self, Compiled};
use flashcore_audit::{schedules, threads, yardsticks};
use flashcore_bench::report::table::table;
use flashcore_runtime::compile::Target;
use indicatif::ProgressBar;

/// Check the kernels' machine code and memory traffic, without a GPU
#[derive(Parser)]
#[command(bin_name = "cargo xtask audit")]
struct Arguments {
    /// Cover every configuration that the tuner may pick; with --sweep, compile every kernel and not a sample
    #[arg(long)]
    all: bool,
    /// Cover the tuner's configurations whose names hold this text
    #[arg(long, conflicts_with_all = ["all", "sweep", "schedules"])]
    kernel: Option<String>,
    /// Audit this case, such as attention:q=4096,d=128, and not the listed ones. It may be given several times
    #[arg(long, conflicts_with_all = ["filter", "sweep", "schedules"])]
    case: Vec<String>,
    /// For each --case, a small one like it, which is run on the emulator for its counters
    #[arg(long, requires = "case")]
    small: Vec<String>,
    /// The inputs that those should read once
    #[arg(long, requires = "small", value_delimiter = ',')]
    read_once: Vec<String>,
    /// Their main loops stream those inputs from device memory
    #[arg(long, requires = "read_once")]
    streaming: bool,
    /// Also print the SASS of each warp role's loop
    #[arg(long)]
    loops: bool,
    /// Compile into an empty cache, and report each kernel's processor time
    #[arg(long)]
    compile_times: bool,
    /// Instead, count each SM's work over a sweep of shapes on an H100
    #[arg(long, conflicts_with = "all")]
    schedules: bool,
    /// Instead, count the instructions that each of 64 threads of a CPU would run. It needs Valgrind
    #[arg(long, conflicts_with_all = ["all", "kernel", "case", "schedules", "sweep", "miscompiles"])]
    threads: bool,
    /// Instead, look for the portable kernel and for spills over every type, head size, feature and pass
    #[arg(long, conflicts_with_all = ["schedules", "miscompiles"])]
    sweep: bool,
    /// With --sweep, compile nothing
    #[arg(long, requires = "sweep", conflicts_with = "all")]
    dispatch_only: bool,
    /// Only look for miscompiles in the machine code. `--compilers` does so under each NVRTC that PyTorch ships
    #[arg(long, conflicts_with = "schedules")]
    miscompiles: bool,
    /// Of sm_80, sm_86, sm_89, sm_90a, sm_100a, sm_120 and sm_121
    #[arg(long, value_delimiter = ',', default_value = "sm_90a,sm_80,sm_89", conflicts_with = "schedules")]
    arch: Vec<Target>,
    /// Leave out other people's kernels, which take minutes to install
    #[arg(long)]
    no_yardsticks: bool,
    /// Only the cases whose names hold this text
    #[arg(default_value = "")]
    filter: String,
}

fn audit_own_kernels(arguments: &Arguments, gpus: &[EmulatedGpu], compiler: &Compiler) -> Result<Vec<Finding>> {
    let read_once: Vec<&str> = arguments.read_once.iter().map(String::as_str).collect();
    let mut cases = Vec::new();
    for (number, full) in arguments.case.iter().enumerate() {
        let small = arguments.small.get(number).map(String::as_str);
        cases.push(AuditCase { small, is_streaming: arguments.streaming, ..case(full, full, &read_once) });
    }
    if cases.is_empty() {
        cases = audit_cases().filter(|case| case.full.contains(&arguments.filter)).collect();
    }
    ensure!(!cases.is_empty(), "no listed case holds {:?}; give a case of your own with --case", arguments.filter);
    let chosen = match &arguments.kernel {
        Some(text) => Configurations::Named(text),
        None if arguments.all => Configurations::Tunable,
        None => Configurations::Default,
    };
    let rules = if arguments.miscompiles { Rules::Soundness } else { Rules::Speed };
    let mut findings = Vec::new();
    let progress = ProgressBar::new(cases.len() as u64);
    for case in progress.wrap_iter(cases.into_iter()) {
        let subject = Subject::new(case, compiler)?;
        for gpu in gpus {
            let found = subject.audit(gpu, chosen, rules)?;
            // The table may be an hour away.
            for Finding { target, case, kernel, broken, .. } in found.iter().filter(|one| !one.broken.is_empty()) {
                progress.suspend(|| eprintln!("{target} {case} {kernel}: {}", broken.join("; ")));
            }
            findings.extend(found);
        }
    }
    ensure!(!findings.is_empty(), "no configuration's name holds {:?}", arguments.kernel.as_deref().unwrap_or(""));
    Ok(findings)
}

fn add_yardsticks(findings: &mut Vec<Finding>, arguments: &Arguments, gpus: &[EmulatedGpu]) -> Result<()> {
    let linear_attention = yardsticks::flash_linear_attention(findings, &arguments.filter)?;
    findings.extend(linear_attention);
    let flash_attention = yardsticks::flash_attention_4()?;
    findings.extend(flash_attention.into_iter().filter(|finding| finding.case.contains(&arguments.filter)));
    for gpu in gpus {
        findings.extend(yardsticks::cutlass(gpu)?);
    }
    Ok(())
}

fn print_loops(findings: &[Finding]) {
    for Finding { target, case, kernel, code, .. } in findings {
        for one in code.loops() {
            println!("{target} {case} {kernel}: {}\n{one}", one.summary(*target));
        }
    }
}

fn audit_kernels(arguments: &Arguments, gpus: &[EmulatedGpu], compiler: &Compiler) -> Result<()> {
    let mut findings = audit_own_kernels(arguments, gpus, compiler)?;
    let audited = findings.len();
    let yardsticks = if arguments.no_yardsticks || arguments.miscompiles || !arguments.case.is_empty() {
        Ok(())
    } else {
        add_yardsticks(&mut findings, arguments, gpus)
    };

    // The newest target first, and a yardstick under FlashCore's kernel for the same case.
    let case_order = |finding: &Finding| audit_cases().position(|case| case.full == finding.case).unwrap_or(usize::MAX);
    findings.sort_by_key(|finding| (Reverse(finding.target.0), case_order(finding)));
    if arguments.loops {
        print_loops(&findings);
    }
    println!("{}", table(&findings.iter().map(Finding::row).collect::<Vec<_>>()));
    yardsticks?;
    let broken = findings.iter().filter(|finding| !finding.broken.is_empty()).count();
    ensure!(broken == 0, "{broken} of {audited} configurations break a rule");
    println!("All {audited} configurations keep the rules.");
    Ok(())
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if arguments.threads {
        return threads::audit(&arguments.filter);
    }
    let empty_cache = arguments.compile_times.then(tempfile::tempdir).transpose()?;
    let mut compiler = Compiler::default();
    if let Some(folder) = &empty_cache {
        // SAFETY: the program has no other thread yet.
        unsafe { std::env::set_var("FLASHCORE_CACHE", folder.path()) };
    }
    flashcore_emulator::install_always();
    if empty_cache.is_some() {
        compiler = Compiler::timed()?;
    }
    if arguments.sweep {
        let compiled = match (arguments.dispatch_only, arguments.all) {
            (true, _) => Compiled::None,
            (false, false) => Compiled::Sample,
            (false, true) => Compiled::All,
        };
        return sweep::audit(&arguments.arch, &arguments.filter, compiled, &compiler);
    }

    let mut gpus = EmulatedGpu::all();
    ensure!(!gpus.is_empty(), "the audit needs the emulator: run `cargo xtask audit`");
    let mut take = |target: Target| {
        let place = gpus.iter().position(|gpu| gpu.specs.target == target);
        place.map(|place| gpus.remove(place)).with_context(|| format!("the emulator has no further {target}"))
    };
    if arguments.schedules {
        return schedules::audit(&take(Target::HOPPER)?.device, &arguments.filter);
    }
    let chosen: Result<Vec<EmulatedGpu>> = arguments.arch.iter().copied().map(take).collect();
    audit_kernels(&arguments, &chosen?, &compiler)
}
