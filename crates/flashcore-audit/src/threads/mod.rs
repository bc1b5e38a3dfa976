//! Checks by counts that each CPU operation would keep 64 threads busy.
//!
//! A recording device cuts a call as for 64 threads, and runs the tasks one after another under Callgrind. Their
//! instructions give the critical path, and a run for one thread gives the work without any that splitting adds.
//! Callgrind has no AVX-512 and is very slow at FMA, so it runs the kernels for SSE2. Wider vectors make larger tasks, so the
//! tasks are also counted natively. Caches, bandwidth and contention are not modelled.

mod callgrind;
mod calls;
mod cases;
mod trace;

use std::cell::{Cell, RefCell};
use std::ffi::CStr;

use anyhow::{Context, Result, bail, ensure};
use flashcore_api::Device;
use flashcore_bench::report::table::{Row, figure, table};
use flashcore_runtime::Backend;
use flashcore_runtime::cpu::Cpu;
use indicatif::ProgressIterator;

use self::cases::{Case, cases};
use self::trace::Trace;

const THREADS: usize = 64;
/// With one task more than there are threads, a second wave halves the speed-up. Nothing should be worse than that.
const LEAST_SPEED_UP: f64 = THREADS as f64 / 2.0;
/// The instructions that may run on one thread: those that check a call's arguments, and a share of all that costs 64
/// threads a tenth of their time.
const FIXED_SERIAL: u64 = 30_000;
const SERIAL_SHARE: u64 = 10 * THREADS as u64;

/// The labels of the stretches that end with the start of a loop, with a task, and with a run.
const LOOP: &CStr = c"loop";
const TASK: &CStr = c"task";
const RUN: &str = "run";

thread_local! {
    static IS_IN_TASK: Cell<bool> = const { Cell::new(false) };
    /// The tasks of each loop.
    static LOOPS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    static IS_COUNTED: Cell<bool> = const { Cell::new(false) };
}

/// A loop inside a task stays with that task's thread, as it does on PyTorch's threads.
fn record(count: usize, task: &dyn Fn(usize)) {
    if !IS_COUNTED.get() || IS_IN_TASK.replace(true) {
        return (0..count).for_each(task);
    }
    LOOPS.with_borrow_mut(|loops| loops.push(count));
    callgrind::mark(LOOP);
    for index in 0..count {
        task(index);
        callgrind::mark(TASK);
    }
    IS_IN_TASK.set(false);
}

fn cpu_of(device: &Device) -> &Cpu {
    let Backend::Cpu(cpu) = Backend::of(device) else { unreachable!("it is a CPU") };
    cpu
}

/// Runs a case on each device, and returns the tasks of each loop on the first. That device runs it twice, since a
/// first run also allocates, and lists what a pattern keeps for later ones.
fn run_case(case: &Case, devices: &[Device]) -> Result<Vec<usize>> {
    let mut first_loops = None;
    case.run_on(devices, &mut |run| {
        if first_loops.is_none() {
            run()?;
        }
        IS_COUNTED.set(true);
        callgrind::count(RUN, run)??;
        IS_COUNTED.set(false);
        first_loops.get_or_insert(LOOPS.take());
        Ok(())
    })?;
    Ok(first_loops.unwrap_or_default())
}

fn run_under_callgrind(name: &str) -> Result<()> {
    let case = cases().find(|case| case.name == name).context("under Valgrind, give one case's whole name")?;
    let plain = cpu_of(&Device::cpu_with_threads(1)?).limited_to("software128")?;
    let devices = [cpu_of(&plain).recorded(THREADS, record)?, plain];
    run_case(&case, &devices).map(drop)
}

fn traces_of(stretches: Vec<(String, u64)>) -> Vec<Trace> {
    let mut traces = Vec::new();
    let mut trace = Trace::default();
    for (label, instructions) in stretches {
        if label == RUN {
            trace.serial += instructions;
            traces.push(std::mem::take(&mut trace));
        } else if label.as_bytes() == LOOP.to_bytes() {
            trace.serial += instructions;
            trace.loops.push(Vec::new());
        } else {
            trace.loops.last_mut().expect("a task is in a loop").push(instructions);
        }
    }
    traces
}

/// What a case's counts come to.
struct Finding {
    work: u64,
    /// The work of all threads over that of one.
    growth: f64,
    serial: u64,
    loops: usize,
    /// Those of the main loop, with this processor's widest vectors.
    tasks: usize,
    speed_up: f64,
}

impl Finding {
    fn new(shared: &Trace, alone: &Trace, native_loops: &[usize]) -> Self {
        // Where wider vectors lead to other loops, the longest stands for the main one.
        let main_loop = shared.main_loop().filter(|_| native_loops.len() == shared.loops.len());
        let tasks = main_loop.map_or(native_loops.iter().copied().max().unwrap_or(1), |at| native_loops[at]);
        let work = alone.total();
        Self {
            work,
            growth: shared.total() as f64 / work as f64,
            serial: shared.on_one_thread(),
            loops: shared.loops.iter().filter(|tasks| tasks.len() > 1).count(),
            tasks,
            speed_up: (work as f64 / shared.span(THREADS) as f64).min(tasks as f64),
        }
    }

    fn broken_rule(&self, case: &Case) -> Option<String> {
        let most_serial = FIXED_SERIAL + self.work / SERIAL_SHARE;
        let least = case.shortfall.map_or(LEAST_SPEED_UP, |shortfall| shortfall.least_speed_up);
        if self.speed_up < least {
            Some(format!("a speed-up under {least}"))
        } else if self.serial > most_serial && case.shortfall.is_none() {
            Some(format!("over {most_serial} serial instructions"))
        } else {
            None
        }
    }

    fn row(&self, case: &Case) -> Row {
        vec![
            ("case", case.name.into()),
            ("M instructions", figure(self.work as f64 / 1e6)),
            ("growth", figure(self.growth)),
            ("k serial", figure(self.serial as f64 / 1e3)),
            ("loops", self.loops.to_string()),
            ("tasks", self.tasks.to_string()),
            ("speed-up", figure(self.speed_up)),
            ("known shortfall", case.shortfall.map_or("", |shortfall| shortfall.cause).into()),
            ("broken", self.broken_rule(case).unwrap_or_default()),
        ]
    }
}

/// Prints the counts of the cases whose names hold `filter`, and fails if one breaks a rule.
pub fn audit(filter: &str) -> Result<()> {
    if callgrind::is_running() {
        return run_under_callgrind(filter);
    }
    let cases: Vec<Case> = cases().filter(|case| case.name.contains(filter)).collect();
    ensure!(!cases.is_empty(), "no case's name holds {filter:?}");
    let native = [cpu_of(&Device::cpu_with_threads(1)?).recorded(THREADS, record)?];
    let mut rows = Vec::new();
    let mut broken = 0;
    for case in cases.iter().progress() {
        // Each has a process of its own, since a mark takes longer the more code Callgrind has seen.
        let traces = traces_of(callgrind::run_again(&["--threads", case.name])?);
        let [shared, alone] = &traces[..] else { bail!("Callgrind counted {} runs of {}", traces.len(), case.name) };
        let finding = Finding::new(shared, alone, &run_case(case, &native)?);
        broken += usize::from(finding.broken_rule(case).is_some());
        rows.push(finding.row(case));
    }
    println!("{}", table(&rows));
    ensure!(broken == 0, "{broken} of {} cases break a rule", cases.len());
    let short = cases.iter().filter(|case| case.shortfall.is_some()).count();
    println!("On {THREADS} threads, {} cases keep the rules, and {short} have a known shortfall.", cases.len() - short);
    Ok(())
}
