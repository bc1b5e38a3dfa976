//! The program behind `cargo xtask bench`, `tune`, `profile` and `kernels`, and inside the bundle.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use flashcore_api::{Device, Tuner};
use flashcore_bench::case::Case;
use flashcore_bench::publish::Findings;
use flashcore_bench::race::{Track, check_kernel};
use flashcore_bench::results::{Contender, OURS, Race, Results};
use flashcore_bench::suites::{Scale, select};
use flashcore_bench::workload::Workload;
use flashcore_bench::{compare, machine, markdown, nsight, pack, plot};
use flashcore_runtime::Backend;
use flashcore_runtime::compile::Target;
use flashcore_runtime::cuda::Specs;

#[derive(clap::Args)]
struct Selection {
    /// headline, all, latency, flagship, throughput, decode, sparse, products, features, scaling, or a case's name
    #[arg(default_value = "headline", value_name = "SUITE")]
    words: Vec<String>,
    /// Use the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
    /// CPU threads [default: one for each core]
    #[arg(long)]
    threads: Option<usize>,
    /// Hold the CPU, and PyTorch on it, to this instruction set, such as avx2
    #[arg(long)]
    isa: Option<String>,
}

impl Selection {
    fn open(&self) -> Result<(Device, Vec<(String, Case)>)> {
        let device = match self.threads {
            Some(threads) => Device::cpu_with_threads(threads)?,
            None if self.cpu || self.isa.is_some() => Device::cpu(),
            None => Device::best()?,
        };
        let device = match (Backend::of(&device), &self.isa) {
            (Backend::Cpu(cpu), Some(isa)) => cpu.limited_to(isa)?,
            _ => device,
        };
        let cases = self.words.iter().map(|word| select(word, Scale::of(&device))).collect::<Result<Vec<_>>>()?;
        Ok((device, cases.concat()))
    }
}

#[derive(Parser)]
enum Command {
    /// Check and time cases, and write results.json, results.md and SVG curves
    Bench {
        #[command(flatten)]
        selection: Selection,
        /// Race cuBLASLt, cuSPARSE, CUTLASS, PyTorch and the others too
        #[arg(long)]
        peers: bool,
        /// Flag the changes beyond the noise since this run
        #[arg(long, value_name = "OLD.json")]
        compare: Option<PathBuf>,
        /// The folder for the results
        #[arg(long, default_value = "target/bench")]
        out: PathBuf,
    },
    /// Find and save the fastest kernel of each case
    Tune {
        #[command(flatten)]
        selection: Selection,
        /// Seconds for each case
        #[arg(long, default_value = "10")]
        seconds: u32,
    },
    /// Print each case, as SUITE/CASE
    List {
        #[command(flatten)]
        selection: Selection,
        /// Follow each with the kernels that serve it
        #[arg(long)]
        kernels: bool,
    },
    /// Compare one kernel with the portable one and with the f64 reference
    Check { case: String, kernel: String },
    /// Run Nsight Compute on a case
    Profile { case: String },
    /// Run a case once on the GPU
    Once { case: String },
    /// Build ahead-of-time packs
    Kernels {
        /// The targets
        #[arg(long, value_delimiter = ',', default_value = "sm_80,sm_89,sm_90a")]
        arch: Vec<Target>,
        /// Cases and kernels, one a line [default: crates/flashcore-bench/default-pack.txt]
        #[arg(long, value_name = "FILE")]
        list: Option<PathBuf>,
        /// The GPU's SMs [default: those of an A100, an L4 or an H100 SXM]
        #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
        sms: Option<u16>,
        /// The folder for FLASHCORE_PACK to name
        #[arg(long, default_value = "target/pack")]
        out: PathBuf,
    },
    /// Put the figures of a bundle's archive or a results.json into a page, and its tunings into FLASHCORE_TUNING
    Import { file: PathBuf, page: PathBuf },
}

fn bench(selection: &Selection, peers: bool, old: Option<Results>, out: PathBuf) -> Result<()> {
    let (device, cases) = selection.open()?;
    let mut results = Results::new(machine::describe(&device)?);
    let mut track = Track::new(&device, peers, &mut results.machine);
    results.write(&out.join("results.json"))?;
    for (at, (suite, case)) in cases.iter().enumerate() {
        eprintln!("[{}/{}] {suite}/{}", at + 1, cases.len(), case.name);
        results.races.push(track.race(suite, case).unwrap_or_else(|error| {
            let ours = Contender { name: OURS.into(), failure: Some(format!("{error:#}")), ..Contender::default() };
            Race { suite: suite.clone(), case: case.name.clone(), contenders: vec![ours], ..Race::default() }
        }));
        if cases.get(at + 1).is_none_or(|next| next.0 != *suite) {
            machine::raise_peaks(&mut results.machine, &device);
        }
        results.write(&out.join("results.json"))?;
    }
    let summary = markdown::summary(&results) + &old.map(|old| compare::changes(&old, &results)).unwrap_or_default();
    std::fs::write(out.join("results.md"), summary.clone() + &markdown::details(&results))?;
    plot::charts(&results)?.into_iter().try_for_each(|(name, svg)| std::fs::write(out.join(name), svg))?;
    println!("{summary}\nEvery contender's P50, P95 and P99, the JSON and the curves are in {}.", out.display());
    let ours =
        results.races.iter().flat_map(|race| &race.contenders).filter(|contender| contender.name.starts_with(OURS));
    ensure!(ours.filter(|contender| contender.failure.is_some()).count() == 0, "FlashCore failed a case");
    Ok(())
}

fn tune(selection: &Selection, seconds: u32) -> Result<()> {
    let (device, cases) = selection.open()?;
    for (_, case) in cases {
        let tuner = Tuner::within(Duration::from_secs(seconds.into())).on_trial(|trial| eprintln!("  {trial}"));
        let report = Workload::generate(&case)?.to(&device)?.tune(tuner)?;
        println!("{}: {report}", case.name);
        ensure!(report.unsaved.is_none(), "the tuning was not saved");
    }
    Ok(())
}

/// A case by its name, or a suite's first.
fn one_case(word: &str) -> Result<Case> {
    Ok(select(word, Scale::Gpu)?.remove(0).1)
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Bench { selection, peers, compare, out } => {
            bench(&selection, peers, compare.map(|old| Results::read(&old)).transpose()?, out)?
        }
        Command::Tune { selection, seconds } => tune(&selection, seconds)?,
        Command::List { selection, kernels } => {
            let (device, cases) = selection.open()?;
            for (suite, case) in cases {
                let names = if kernels { Workload::generate(&case)?.to(&device)?.kernels()? } else { Vec::new() };
                println!("{}", [vec![format!("{suite}/{}", case.name)], names].concat().join(" "));
            }
        }
        Command::Check { case, kernel } => check_kernel(&Device::best()?, &one_case(&case)?, &kernel)?,
        Command::Profile { case } => println!("{}", nsight::profile(&one_case(&case)?.name)?),
        Command::Once { case } => {
            let workload = Workload::generate(&one_case(&case)?)?.to(&Device::cuda(0)?)?;
            let mut planned = workload.plan(None)?;
            workload.runner()(&mut planned, &workload.device.default_stream())?;
            workload.device.synchronize()?;
        }
        Command::Kernels { arch, list, sms, out } => {
            let read = |path: PathBuf| std::fs::read_to_string(&path).with_context(|| path.display().to_string());
            let list = list.map_or(Ok(pack::DEFAULT_LIST.into()), read)?;
            for specs in arch.into_iter().map(pack::typical_specs) {
                let count = pack::build(
                    &list,
                    Specs { multiprocessors: sms.map_or(specs.multiprocessors, Into::into), ..specs },
                    &out,
                )?;
                println!("{count} kernels for {} in {}", specs.target, out.display());
            }
        }
        Command::Import { file, page } => {
            let findings = Findings::read(&file)?;
            println!("{}", findings.report());
            findings.publish(&page)?;
            if let Some(tunings) = findings.tunings {
                let table = tempfile::NamedTempFile::new()?;
                std::fs::write(&table, tunings)?;
                println!("{} tunings imported", Tuner::import(&table)?);
            }
        }
    }
    Ok(())
}
