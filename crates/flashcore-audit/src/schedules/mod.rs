//! `cargo xtask audit --schedules`: how evenly the real dispatch and the real scheduler load an H100, over many shapes.
//!
//! All of it is counts of work, and none of it a time.

mod attention;
mod backward;
mod balance;
mod published;
mod shapes;
mod sparse;

use anyhow::{Result, ensure};
use flashcore_api::Device;
use flashcore_bench::pack::typical_specs;
use flashcore_runtime::compile::Target;

use self::balance::{Balance, Perfect};

/// The least that a sweep may score.
#[derive(Clone, Copy)]
struct Least {
    /// Against its yardstick: in the geometric mean, and in any one shape.
    mean: f64,
    worst: f64,
    /// Against perfect balance, in the geometric mean of the shapes with a wave of work or more. See [`Perfect`].
    balance: f64,
    useful: f64,
}

const LEAST: Least = Least { mean: 0.97, worst: 0.90, balance: 0.93, useful: 0.0 };
const LEAST_SPARSE: Least = Least { useful: 0.90, ..LEAST };
const FEWEST_SHAPES: usize = 1000;

/// Three kinds of work fall short of 0.93, and are held to what they reach. Their tiles are long, and too few to fill the
/// last wave even when halved.
fn least_forward(sweep: &str) -> Least {
    match sweep {
        shapes::CHUNKS => Least { balance: 0.90, useful: 0.87, ..LEAST },
        shapes::BLOCK_MASKS => Least { balance: 0.91, useful: 0.88, ..LEAST },
        shapes::EQUAL_SEQUENCES => Least { balance: 0.92, useful: 0.79, ..LEAST },
        _ => Least { useful: 0.85, ..LEAST },
    }
}

/// With a quick hand-over and with a slow one, against a kernel that never waits for a semaphore. Only scattered blocks
/// make it wait much.
fn least_backward(sweep: &str) -> [Least; 2] {
    let least = |mean, worst| Least { mean, worst, ..LEAST };
    match sweep {
        shapes::BACKWARD_BLOCK_MASKS => [least(0.93, 0.80), least(0.91, 0.77)],
        _ => [LEAST; 2],
    }
}

/// The shapes of one kind of work.
struct Sweep {
    name: String,
    shapes: Vec<Balance>,
    least: Least,
}

fn geometric_mean(scores: impl Iterator<Item = f64>) -> Option<f64> {
    let logarithms: Vec<f64> = scores.map(f64::ln).collect();
    (!logarithms.is_empty()).then(|| (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp())
}

impl Sweep {
    fn against_yardstick(&self) -> Option<f64> {
        geometric_mean(self.shapes.iter().map(Balance::ratio))
    }

    /// Its balance and its useful work, over the shapes of at least this many waves.
    fn against_perfect(&self, least_waves: f64) -> [Option<f64>; 2] {
        let shapes = || self.shapes.iter().filter_map(|shape| shape.perfect).filter(|shape| shape.waves >= least_waves);
        [geometric_mean(shapes().map(|shape| shape.balance)), geometric_mean(shapes().map(|shape| shape.useful))]
    }

    fn row(&self) -> String {
        let scores = [self.against_perfect(0.0), self.against_perfect(1.0)].concat();
        let cells = scores.into_iter().chain([self.against_yardstick()]);
        let cells: Vec<String> =
            cells.map(|score| score.map_or(String::new(), |score| format!("{score:.3}"))).collect();
        let worst = self.shapes.iter().min_by(|a, b| a.ratio().total_cmp(&b.ratio())).expect("a sweep has shapes");
        format!("| {} | {} | {} | {worst} |", self.name, self.shapes.len(), cells.join(" | "))
    }

    fn faults(&self) -> Vec<String> {
        let [balance, useful] = self.against_perfect(1.0);
        let means = [
            (self.against_yardstick(), self.least.mean, "of longest-first"),
            (balance, self.least.balance, "of perfect balance"),
            (useful, self.least.useful, "of perfect balance of useful work"),
        ];
        let mut faults = Vec::new();
        for (mean, least, against) in means {
            if let Some(mean) = mean.filter(|&mean| mean < least) {
                faults.push(format!("{}: {mean:.3} {against} in the mean, and not {least}", self.name));
            }
        }
        for shape in &self.shapes {
            if shape.ratio() < self.least.worst {
                faults.push(format!("{shape}"));
            }
            faults.extend(shape.broken_rule.iter().map(|rule| format!("{}: {rule}", shape.name)));
        }
        faults
    }

    fn print_shapes(&self) {
        for shape in &self.shapes {
            let against_perfect = shape.perfect.map(|Perfect { waves, balance, useful }| {
                format!("; {waves:.2} waves, balance {balance:.3}, useful {useful:.3}")
            });
            println!("{shape}{}", against_perfect.unwrap_or_default());
        }
    }
}

/// Prints a row for each sweep, and fails if any breaks a rule. `device` is an emulated Hopper GPU. A `filter` keeps the
/// sweeps whose names hold it, and prints each of their shapes.
pub fn audit(device: &Device, filter: &str) -> Result<()> {
    let specs = typical_specs(Target::HOPPER);
    let is_wanted = |name: &str| name.contains(filter);
    let mut sweeps = Vec::new();
    for (name, shapes) in shapes::sweeps().into_iter().filter(|(name, _)| is_wanted(name)) {
        let shapes = shapes.iter().map(|shape| attention::balance(device, specs, shape));
        sweeps.push(Sweep { name: name.into(), shapes: shapes.collect::<Result<_>>()?, least: least_forward(name) });
    }
    for (name, shapes) in shapes::backward_sweeps().into_iter().filter(|(name, _)| is_wanted(name)) {
        let balances = shapes.iter().map(|shape| backward::balances(device, specs, shape));
        let (quick, slow) =
            balances.collect::<Result<Vec<_>>>()?.into_iter().map(|[quick, slow]| (quick, slow)).unzip();
        let [least_quick, least_slow] = least_backward(name);
        sweeps.push(Sweep { name: format!("{name}, hand-over in 0.75 steps"), shapes: quick, least: least_quick });
        sweeps.push(Sweep { name: format!("{name}, hand-over in 1.25 steps"), shapes: slow, least: least_slow });
    }
    let name = "skewed sparse rows";
    if is_wanted(name) {
        sweeps.push(Sweep { name: name.into(), shapes: sparse::sweep(specs)?, least: LEAST_SPARSE });
    }
    ensure!(!sweeps.is_empty(), "no sweep's name holds {filter:?}");

    let count: usize = sweeps.iter().map(|sweep| sweep.shapes.len()).sum();
    let mut faults: Vec<String> = sweeps.iter().flat_map(Sweep::faults).collect();
    faults.extend(published::cost_model_faults(device, specs)?);
    if filter.is_empty() {
        ensure!(count >= FEWEST_SHAPES, "only {count} shapes were swept");
        faults.extend(attention::models_with_too_many_kernels(device, specs)?);
    } else {
        sweeps.iter().for_each(Sweep::print_shapes);
    }
    println!(
        "| work | shapes | balance | useful | balance from one wave | useful from one wave | against longest-first | worst |"
    );
    println!("{}|", "| --- ".repeat(8));
    for sweep in &sweeps {
        println!("{}", sweep.row());
    }
    ensure!(faults.is_empty(), "{} schedules break a rule:\n{}", faults.len(), faults.join("\n"));
    println!("\nAll {count} schedules on {} SMs keep the rules.", specs.multiprocessors);
    Ok(())
}
