//! Keeps a schedule on the device, and runs a product kernel and then the sum of its split jobs.

use std::sync::Arc;

use flashcore_runtime::check::invalid;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Allocation, Function, Gpu, Operand};
use flashcore_runtime::{DType, Kernel, Mistake, Result, Run, Stream, View};

use super::{LAUNCH_PLAIN, Launch, Params, Tiling, Variant, portable};
use crate::schedule::{Job, Schedule};
use crate::{Call, Operands, Problem};

/// One launch over a list of jobs.
struct Pass {
    function: Function,
    launch: Launch,
    tiling: Tiling,
    jobs: Allocation,
    job_count: usize,
}

impl Pass {
    fn new(gpu: &Arc<Gpu>, source: &Source, launch: Launch, tiling: Tiling, jobs: &[Job]) -> Result<Self> {
        // A smaller run may round its panels up further, but never to twice as much on each side.
        let units = tiling.work(&tiling.product, jobs.len(), &gpu.specs).units;
        if units > 1 << 29 {
            return Err(invalid(Mistake::Shape, "a and b", "at most 2^29 tiles of output", units));
        }
        let job_count = jobs.len();
        Ok(Self {
            function: gpu.function(source)?,
            launch,
            tiling,
            jobs: Allocation::from_slice(gpu, jobs)?,
            job_count,
        })
    }
}

pub(super) struct Launcher {
    passes: Vec<Pass>,
    steps: Allocation,
    /// The bytes of the sums of split jobs, and how many parts those have.
    parts: Option<(usize, usize)>,
}

/// The kernel that adds up split jobs, if `tiling` has any.
pub(super) fn summing(tiling: &Tiling) -> Option<(Tiling, Source)> {
    tiling.step_limit.map(|_| portable::elementwise(tiling.product, "sum_parts"))
}

impl Launcher {
    pub fn new(gpu: &Arc<Gpu>, schedule: Schedule, Variant { tiling, source, launch, .. }: Variant) -> Result<Self> {
        let (product, mut schedule) = (tiling.product, schedule.oriented(tiling.product.swapped));
        let cut = schedule.balance(tiling.step_limit.unwrap_or(usize::MAX));
        let (mut passes, mut parts) = (vec![Pass::new(gpu, &source, launch, tiling, &schedule.jobs)?], None);
        if let Some(((tiling, source), last)) = summing(&tiling).zip(cut.last()) {
            let count = last.end_step as usize;
            let bytes = product.batches * count * product.sides[0].extent * product.sides[1].extent * size_of::<f32>();
            passes.push(Pass::new(gpu, &source, LAUNCH_PLAIN, tiling, &cut)?);
            parts = Some((bytes, count));
        }
        Ok(Self { passes, steps: Allocation::from_slice(gpu, &schedule.steps)?, parts })
    }

    /// # Safety
    /// As for [`Kernel::run`], and `parts` is this launcher's workspace, lent to `stream`.
    unsafe fn queue(&self, stream: &Stream, operands: &Operands, parts: Operand) -> Result<()> {
        for Pass { function, launch, tiling, jobs, job_count } in &self.passes {
            let work = tiling.work(&operands.product, *job_count, &function.gpu().specs);
            let params = Params::new(operands, parts, (jobs.address(), *job_count), self.steps.address(), &work)?;
            // SAFETY: the caller's promise; the schedule was made from the patterns that the operands have.
            unsafe { launch(function, stream, work.blocks, operands, tiling, params) }?;
        }
        Ok(())
    }
}

impl Kernel<Problem> for Launcher {
    fn workspace_bytes(&self) -> usize {
        self.parts.map_or(0, |(bytes, _)| bytes)
    }

    unsafe fn run(&self, run: &Run, _: &Call, operands: &Operands) -> Result<()> {
        if operands.out.is_empty() {
            return Ok(());
        }
        let operands = operands.oriented(self.passes[0].tiling.product.swapped)?;
        // SAFETY: the caller's promise. The workspace was sized for a problem that admits the operands'.
        unsafe {
            let Some((_, count)) = self.parts else {
                return self.queue(run.stream, &operands, Operand::default());
            };
            let [rows, columns] = operands.product.sides.map(|side| side.extent);
            let shape = [operands.product.batches, count, rows, columns];
            let strides = [count * rows * columns, rows * columns, columns, 1];
            let parts = View::from_raw_parts(run.device, run.workspace as *const _, DType::F32, &shape, &strides)?;
            self.queue(run.stream, &operands, Operand::of(parts))
        }
    }
}
