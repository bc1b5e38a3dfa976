//! `cargo xtask audit --schedules`: how evenly the real dispatch and the real scheduler load an H100, over many shapes.
//!
//! All of it is counts of work, and none of it a time.

mod attention;
mod backward;
mod balance;
mod shapes;
mod sparse;

use anyhow::{Result, ensure};
use flashcore_api::Device;
use flashcore_bench::pack::typical_specs;
use flashcore_runtime::compile::Target;

use self::balance::Balance;

/// How far behind longest-first the busiest SM may be: in each sweep's geometric mean, and in any one shape.
#[derive(Clone, Copy)]
struct Least {
    mean: f64,
    worst: f64,
}

const LEAST: Least = Least { mean: 0.97, worst: 0.90 };
/// The backward pass is held against one that never waits for a turn. Scattered blocks make it wait most.
const LEAST_BACKWARD: Least = Least { mean: 0.92, worst: 0.75 };
const LEAST_BACKWARD_MASKED: Least = Least { mean: 0.78, worst: 0.65 };
const FEWEST_SHAPES: usize = 1000;

/// The shapes of one kind of work.
struct Sweep {
    name: &'static str,
    shapes: Vec<Balance>,
    least: Least,
}

impl Sweep {
    fn geometric_mean(&self) -> f64 {
        (self.shapes.iter().map(|shape| shape.ratio().ln()).sum::<f64>() / self.shapes.len() as f64).exp()
    }

    fn worst(&self) -> &Balance {
        self.shapes.iter().min_by(|a, b| a.ratio().total_cmp(&b.ratio())).expect("a sweep has shapes")
    }

    fn faults(&self) -> Vec<String> {
        let mut faults = Vec::new();
        if self.geometric_mean() < self.least.mean {
            faults.push(format!("{}: {:.3} of longest-first in the mean", self.name, self.geometric_mean()));
        }
        for shape in &self.shapes {
            if shape.ratio() < self.least.worst {
                faults.push(format!("{shape}"));
            }
            faults.extend(shape.broken_rule.iter().map(|rule| format!("{}: {rule}", shape.name)));
        }
        faults
    }
}

/// Prints a row for each sweep, and fails if any breaks a rule. `device` is an emulated Hopper GPU.
pub fn audit(device: &Device) -> Result<()> {
    let specs = typical_specs(Target::HOPPER);
    let mut sweeps = Vec::new();
    for (name, shapes) in shapes::sweeps() {
        let shapes = shapes.iter().map(|shape| attention::balance(device, specs, shape));
        sweeps.push(Sweep { name, shapes: shapes.collect::<Result<_>>()?, least: LEAST });
    }
    for (name, shapes) in shapes::backward_sweeps() {
        let least = if shapes[0].block_mask.is_some() { LEAST_BACKWARD_MASKED } else { LEAST_BACKWARD };
        let shapes = shapes.iter().map(|shape| backward::balance(device, specs, shape));
        sweeps.push(Sweep { name, shapes: shapes.collect::<Result<_>>()?, least });
    }
    sweeps.push(Sweep { name: "skewed sparse rows", shapes: sparse::sweep(specs)?, least: LEAST });

    println!(
        "| work | shapes | longest-first over the busiest SM: geometric mean | worst |\n| --- | --- | --- | --- |"
    );
    for sweep in &sweeps {
        println!("| {} | {} | {:.3} | {} |", sweep.name, sweep.shapes.len(), sweep.geometric_mean(), sweep.worst());
    }
    let mut faults: Vec<String> = sweeps.iter().flat_map(Sweep::faults).collect();
    faults.extend(attention::models_with_too_many_kernels(device, specs)?);
    ensure!(faults.is_empty(), "{} schedules break a rule:\n{}", faults.len(), faults.join("\n"));
    let count: usize = sweeps.iter().map(|sweep| sweep.shapes.len()).sum();
    ensure!(count >= FEWEST_SHAPES, "only {count} shapes were swept");
    println!("\nAll {count} schedules on {} SMs keep the rules.", specs.multiprocessors);
    Ok(())
}
