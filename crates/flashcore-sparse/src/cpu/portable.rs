//! The plain kernel: each output on its own, in f64.

use flashcore_runtime::cpu::HostArray;
use flashcore_runtime::{Kernel, Result, Run};

use super::pack::{factor_place, job_size, output_place, step_depth};
use crate::reference::{activate, get, offset};
use crate::schedule::Schedule;
use crate::{Call, Operands, Problem};

pub(super) struct Portable {
    pub schedule: Schedule,
}

impl Kernel<Problem> for Portable {
    unsafe fn run(&self, run: &Run, _: &Call, operands: &Operands) -> Result<()> {
        let (Operands { product, factors, bias, out, alpha, beta }, jobs) = (operands, &self.schedule.jobs);
        run.cpu().for_each(product.batches * jobs.len(), |task| {
            let (batch, job) = (task / jobs.len(), &jobs[task % jobs.len()]);
            let [rows, columns] = job_size(product, job);
            for within in (0..rows).flat_map(|row| (0..columns).map(move |column| [row, column])) {
                let (place, mut sum) = (output_place(product, batch, job, within), 0.0);
                // SAFETY: this kernel's device is the host, and no other job has this output.
                unsafe {
                    for step in &self.schedule.steps[job.steps()] {
                        let factor = |side: usize, k| {
                            get(&factors[side], factor_place(product, side, batch, job, step, [within[side], k]))
                        };
                        sum += (0..step_depth(product, step)).map(|k| factor(0, k) * factor(1, k)).sum::<f64>();
                    }
                    let kept = if product.reads_output { f64::from(*beta) * get(out, place) } else { 0.0 };
                    let value = f64::from(*alpha) * sum + kept + bias.map_or(0.0, |bias| get(&bias, place));
                    HostArray::of(out).write(
                        offset(out, place),
                        0,
                        &[activate(product.activation, value) as f32 + 0.0],
                    );
                }
            }
        });
        Ok(())
    }
}
