//! The plain kernel: each output on its own, in f64.

use flashcore_runtime::cpu::HostArray;

use super::weights::Weights;
use super::work::{Threads, Work};
use crate::call::Operands;
use crate::definition::{activate, get, offset};
use crate::schedule::Job;

/// # Safety
/// The operands are host memory, and the schedule is theirs.
pub(super) unsafe fn multiply(work: &Work, threads: Threads) {
    let Operands { product, out, .. } = &work.operands;
    let jobs = work.schedule.job_count();
    threads.for_each(product.batches * jobs, |task| {
        let batch = task / jobs;
        let job = work.schedule.job(task % jobs);
        let [rows, columns] = work.size_of(&job);
        for row in 0..rows {
            for column in 0..columns {
                let element = Element { work, batch, job: &job, within: [row, column] };
                // SAFETY: the caller's promise, and no other job has this output.
                unsafe {
                    let mut value =
                        activate(product.activation, element.before_activation(&work.operands, &work.weights[0]));
                    if let Some(gated) = &work.gated {
                        value *= element.before_activation(gated, &work.weights[1]);
                    }
                    // Adding zero turns -0 into the 0 that the other kernels give.
                    HostArray::of(out).write(offset(out, element.place()), 0, &[value as f32 + 0.0]);
                }
            }
        }
    });
}

struct Element<'a> {
    work: &'a Work<'a>,
    batch: usize,
    job: &'a Job,
    within: [usize; 2],
}

impl Element<'_> {
    fn place(&self) -> [usize; 4] {
        self.work.output_place(self.batch, self.job, self.within)
    }

    /// # Safety
    /// The operands are host memory, and have the work's shapes.
    unsafe fn before_activation(&self, operands: &Operands, weights: &Option<Weights>) -> f64 {
        let Operands { product, factors, bias, out, alpha, beta, .. } = operands;
        // SAFETY: the caller's promise.
        let read = |view, place| unsafe { get(view, place) };
        let mut sum = 0.0;
        for step in self.job.steps.clone() {
            let indices = self.work.schedule.steps().map(|side| side.get(step));
            // Between two sparse factors it is the padding that is zero.
            let dense_side = product.sides.iter().position(|side| !side.blocked);
            let inside = dense_side.map_or(product.depth, |side| product.inner - indices[side] * product.depth);
            for k in 0..inside.min(product.depth) {
                let [left, right] = [0, 1].map(|side| self.factor_place(side, indices[side], k));
                // SAFETY: the caller's promise.
                let a =
                    weights.as_ref().map_or_else(|| read(&factors[0], left), |weights| unsafe { weights.get(left) });
                sum += a * read(&factors[1], right);
            }
        }
        let mut value = f64::from(*alpha) * sum;
        if product.reads_output {
            value += f64::from(*beta) * read(out, self.place());
        }
        if let Some(bias) = bias {
            value += read(bias, self.place());
        }
        value
    }

    fn factor_place(&self, side: usize, index: usize, k: usize) -> [usize; 4] {
        let product = &self.work.operands.product;
        if product.sides[side].blocked {
            return [self.batch, index, self.within[side], k];
        }
        let outer = self.job.place[side] * product.sides[side].extent + self.within[side];
        let line = if side == 1 { self.work.right_line(outer) } else { outer };
        [self.batch, 0, line, index * product.depth + k]
    }
}
