//! The program behind `cargo xtask bench`, `tune`, `profile` and `kernels`, and inside the bundle.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use flashcore_api::{Device, Tuner};
use flashcore_bench::case::Case;
use flashcore_bench::device::DeviceChoice;
use flashcore_bench::race::{self, Rules, Track};
use flashcore_bench::report::publish::Findings;
use flashcore_bench::report::{compare, markdown, plot};
use flashcore_bench::results::Results;
use flashcore_bench::suites::{Entry, Scale, select};
use flashcore_bench::workload::Workload;
use flashcore_bench::{machine, nsight, pack};
use flashcore_runtime::compile::{Target, replace_file};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

#[derive(clap::Args)]
struct Selection {
    /// headline, all, a suite of docs/performance.md such as latency, decode, experts or delta, or a case's name
    #[arg(default_value = "headline", value_name = "SUITE")]
    words: Vec<String>,
    #[command(flatten)]
    device: DeviceChoice,
}

impl Selection {
    fn open(&self) -> Result<(Device, Vec<Entry>)> {
        let device = self.device.open()?;
        let mut entries = Vec::new();
        for word in &self.words {
            entries.extend(select(word, Scale::of(&device))?);
        }
        Ok((device, entries))
    }
}

#[derive(clap::Args)]
struct PackOptions {
    /// The targets
    #[arg(long, value_delimiter = ',', default_value = "sm_80,sm_89,sm_90a")]
    arch: Vec<Target>,
    /// Cases and kernels, one a line [default: crates/flashcore-bench/default-pack.txt]
    #[arg(long, value_name = "FILE")]
    list: Option<PathBuf>,
    /// The GPU's SMs [default: those of the target's commonest card]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    sms: Option<u16>,
    /// The folder for FLASHCORE_PACK to name
    #[arg(long, default_value = "target/pack")]
    out: PathBuf,
}

#[derive(Parser)]
enum Command {
    /// Check and time cases, and write results.json, results.md and SVG curves
    Bench {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        rules: Rules,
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
    /// Describe the device, as JSON
    Machine(DeviceChoice),
    /// Compare one kernel with the portable one and with the f64 reference
    Check {
        case: String,
        kernel: String,
        #[command(flatten)]
        device: DeviceChoice,
    },
    /// Run Nsight Compute on a case
    Profile {
        case: String,
        /// The report, for Nsight Compute to open
        #[arg(long, default_value = "target/profile.ncu-rep")]
        out: PathBuf,
    },
    /// Run a case once on the GPU
    Once { case: String, kernel: Option<String> },
    /// Build ahead-of-time packs
    Kernels(PackOptions),
    /// Print the tables and the failures of some archives of the bundle, or files of results, merged
    Report {
        #[arg(required = true)]
        files: Vec<PathBuf>,
        /// Instead, write their merged results to this file
        #[arg(long, value_name = "FILE")]
        json: Option<PathBuf>,
    },
    /// Put the merged figures of such files into a page, and their tunings into FLASHCORE_TUNING
    Import {
        #[arg(required = true)]
        files: Vec<PathBuf>,
        page: PathBuf,
    },
    /// Run contenders for `bench`, which starts it
    #[command(hide = true)]
    Serve,
}

fn progress_bar(cases: usize) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{elapsed:>3} {bar:20} {pos}/{len} {wide_msg}")?;
    Ok(ProgressBar::new(cases as u64).with_style(style).with_finish(ProgressFinish::AndClear))
}

/// The file is written after each race, so that a run can be stopped at any time.
fn race_all(selection: &Selection, rules: Rules, file: &Path) -> Result<Results> {
    let (device, entries) = selection.open()?;
    let mut results = Results::new(machine::describe(&device)?);
    let mut track = Track::new(&device, rules, &mut results.machine)?;
    results.write(file)?;
    let progress = progress_bar(entries.len())?;
    for entry in &entries {
        progress.set_message(entry.to_string());
        results.races.push(track.race(entry));
        results.write(file)?;
        progress.inc(1);
    }
    Ok(results)
}

fn bench(selection: &Selection, rules: Rules, old_file: Option<PathBuf>, out: &Path) -> Result<()> {
    // It is read first, since it may be the file that this run replaces.
    let old = match old_file {
        Some(file) => Some(Results::read(&file)?),
        None => None,
    };
    let results = race_all(selection, rules, &out.join("results.json"))?;
    let mut summary = markdown::summary(&results);
    if let Some(old) = old {
        summary += &compare::changes(&old, &results);
    }
    replace_file(&out.join("results.md"), (summary.clone() + &markdown::details(&results)).as_bytes())?;
    for (name, svg) in plot::charts(&results)? {
        replace_file(&out.join(name), svg.as_bytes())?;
    }
    println!("{summary}\nEvery contender's P50, P95 and P99, the JSON and the curves are in {}.", out.display());
    let mut contenders = results.races.iter().flat_map(|race| &race.contenders);
    ensure!(!contenders.any(|contender| contender.is_ours() && contender.went_wrong()), "FlashCore failed a case");
    Ok(())
}

fn tune(selection: &Selection, seconds: u32) -> Result<()> {
    let (device, entries) = selection.open()?;
    let progress = progress_bar(entries.len())?;
    for Entry { case, .. } in entries {
        progress.set_message(case.name.clone());
        let tuner = Tuner::within(Duration::from_secs(seconds.into()));
        let tuner = tuner.on_trial(|trial| progress.suspend(|| eprintln!("  {trial}")));
        let report = Workload::on(&device, &case)?.tune(tuner)?;
        progress.suspend(|| println!("{}: {report}", case.name));
        ensure!(report.unsaved.is_none(), "the tuning was not saved");
        progress.inc(1);
    }
    Ok(())
}

fn list(selection: &Selection, with_kernels: bool) -> Result<()> {
    let (device, entries) = selection.open()?;
    for entry in entries {
        let mut words = vec![entry.to_string()];
        if with_kernels {
            words.extend(Workload::on(&device, &entry.case)?.kernels()?);
        }
        println!("{}", words.join(" "));
    }
    Ok(())
}

/// A case by its name, or a suite's first.
fn one_case(word: &str) -> Result<Case> {
    Ok(select(word, Scale::Gpu)?.remove(0).case)
}

fn run_once(case: &Case, kernel: Option<&str>) -> Result<()> {
    let device = Device::cuda(0)?;
    let workload = Workload::on(&device, case)?;
    let mut planned = workload.plan(kernel)?;
    workload.runner()(&mut planned, &device.default_stream())?;
    Ok(device.synchronize()?)
}

fn build_packs(options: PackOptions) -> Result<()> {
    let list = match options.list {
        Some(path) => std::fs::read_to_string(&path).with_context(|| path.display().to_string())?,
        None => pack::DEFAULT_LIST.into(),
    };
    for target in options.arch {
        let mut specs = pack::typical_specs(target);
        if let Some(sms) = options.sms {
            specs.multiprocessors = sms.into();
        }
        let count = pack::build(&list, specs, &options.out)?;
        println!("{count} kernels for {target} in {}", options.out.display());
    }
    Ok(())
}

fn report(files: &[PathBuf], json: Option<PathBuf>) -> Result<()> {
    let findings = Findings::read(files)?;
    match json {
        Some(path) => findings.results().context("these files hold no results")?.write(&path)?,
        None => print!("{}", findings.report()),
    }
    Ok(())
}

fn import(files: &[PathBuf], page: &Path) -> Result<()> {
    let findings = Findings::read(files)?;
    println!("{}", findings.report());
    findings.publish(page)?;
    for tunings in findings.tunings {
        let table = tempfile::NamedTempFile::new()?;
        std::fs::write(&table, tunings)?;
        println!("{} tunings imported", Tuner::import(&table)?);
    }
    Ok(())
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Bench { selection, rules, compare, out } => bench(&selection, rules, compare, &out)?,
        Command::Tune { selection, seconds } => tune(&selection, seconds)?,
        Command::List { selection, kernels } => list(&selection, kernels)?,
        Command::Machine(device) => println!("{}", serde_json::json!(machine::describe(&device.open()?)?)),
        Command::Check { case, kernel, device } => {
            Workload::generate(&one_case(&case)?)?.check_kernel(&device.open()?, &kernel)?;
        }
        Command::Profile { case, out } => {
            let summary = nsight::profile(&one_case(&case)?.name, &out)?;
            println!("{summary}\nThe whole report is {}.", out.display());
        }
        Command::Once { case, kernel } => run_once(&one_case(&case)?, kernel.as_deref())?,
        Command::Kernels(options) => build_packs(options)?,
        Command::Report { files, json } => report(&files, json)?,
        Command::Import { files, page } => import(&files, &page)?,
        Command::Serve => race::serve()?,
    }
    Ok(())
}
