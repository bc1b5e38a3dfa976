//! Runs a product kernel: after the listing of its groups, and before the reduction of split-K, if it has those.

use std::sync::Arc;

use flashcore_runtime::check::invalid;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Function, Gpu, Operand, Specs};
use flashcore_runtime::{DType, Kernel, Mistake, Result, Run, View};

use super::grid::Grid;
use super::jobs::{JobList, Jobs, Listing, Steps};
use super::params::{Memory, Params};
use super::tiling::Tiling;
use super::variant::{Launch, Queue, Variant, queue_plain};
use super::{list_groups, portable};
use crate::call::{Call, Operands};
use crate::problem::Problem;
use crate::schedule::Schedule;

/// A cluster's blocks are then still counted in 31 bits.
const MOST_UNITS: usize = 1 << 29;

/// One launch over a list of jobs.
struct Pass {
    function: Function,
    queue: Queue,
    tiling: Tiling,
}

impl Pass {
    fn grid(&self, operands: &Operands, jobs: &JobList) -> Grid {
        let product = &operands.product;
        let count = if product.has_row_groups() { list_groups::most_spans(&self.tiling, product) } else { jobs.count };
        Grid::new(&self.tiling, product, count, &self.function.gpu().specs)
    }

    /// # Safety
    /// As for [`Kernel::run`], and the jobs and the memory are those of the operands' patterns.
    unsafe fn queue(&self, run: &Run, operands: &Operands, jobs: &JobList, memory: Memory) -> Result<()> {
        let grid = self.grid(operands, jobs);
        if grid.units() > MOST_UNITS {
            return Err(invalid(Mistake::Shape, "a and b", "at most 2^29 tiles of output", grid.units()));
        }
        let Self { function, tiling, .. } = self;
        let params = Params::new(operands, &Memory { jobs: jobs.memory.address(), ..memory }, &grid)?;
        let blocks = grid.blocks(tiling, &function.gpu().specs);
        // SAFETY: the caller's promise.
        unsafe { (self.queue)(&Launch { function, stream: run.stream, blocks, operands, tiling, params }) }
    }
}

pub(super) struct Launcher {
    listing: Option<Function>,
    product: Pass,
    summing: Option<Pass>,
    jobs: Arc<Jobs>,
    steps: Arc<Steps>,
}

/// The kernel that adds up the parts of split-K.
fn summing(tiling: &Tiling) -> (Tiling, Source) {
    let (plain, source) = portable::elementwise(tiling.product, "sum_parts");
    (plain, Params::configure(source, &plain))
}

/// All that a variant compiles, its own kernel first.
pub(super) fn sources(variant: &Variant, specs: &Specs) -> Vec<Source> {
    let tiling = &variant.estimate.tiling;
    let mut sources = vec![variant.source.clone()];
    if tiling.split_k.is_some() {
        sources.push(summing(tiling).1);
    }
    if tiling.product.has_row_groups() {
        sources.push(list_groups::source(tiling, specs));
    }
    sources
}

impl Launcher {
    pub fn new(gpu: &Arc<Gpu>, schedule: &Schedule, variant: &Variant) -> Result<Self> {
        let tiling = variant.estimate.tiling;
        let listing = Listing { gpu, schedule, windows: variant.windows.as_deref() };
        let mut launcher = Self {
            listing: None,
            product: Pass { function: gpu.function(&variant.source)?, queue: variant.queue, tiling },
            summing: None,
            jobs: listing.jobs(tiling.split_k)?,
            steps: listing.steps()?,
        };
        if launcher.jobs.cut_parts > 0 {
            let (tiling, source) = summing(&tiling);
            launcher.summing = Some(Pass { function: gpu.function(&source)?, queue: queue_plain, tiling });
        }
        if tiling.product.has_row_groups() {
            launcher.listing = Some(gpu.function(&list_groups::source(&tiling, &gpu.specs))?);
        }
        Ok(launcher)
    }

    /// The partial sums of split-K, in the workspace. They lie in the output's order.
    fn parts(&self, run: &Run, operands: &Operands) -> Result<Operand> {
        let [rows, columns] = operands.product.sides.map(|side| side.extent);
        let shape = [operands.product.batches, self.jobs.cut_parts, rows, columns];
        let [row_stride, column_stride] = if operands.product.swapped { [1, rows] } else { [columns, 1] };
        let strides = [self.jobs.cut_parts * rows * columns, rows * columns, row_stride, column_stride];
        // SAFETY: the workspace was sized for a problem that admits the operands', and only its address is used.
        unsafe { View::from_raw_parts(run.device, run.workspace as *const _, DType::F32, &shape, &strides) }
            .map(Operand::of)
    }
}

impl Kernel<Problem> for Launcher {
    fn workspace_bytes(&self) -> usize {
        let tiling = &self.product.tiling;
        if self.listing.is_some() {
            return list_groups::workspace_bytes(tiling);
        }
        let [rows, columns] = tiling.product.sides.map(|side| side.extent);
        self.jobs.cut_parts * tiling.product.batches * rows * columns * size_of::<f32>()
    }

    fn reports_faults(&self) -> bool {
        self.product.tiling.product.groups.is_some()
    }

    fn owns_memory(&self) -> bool {
        true
    }

    unsafe fn run(&self, run: &Run, _: &Call, operands: &Operands) -> Result<()> {
        if operands.out.is_empty() {
            return Ok(());
        }
        let tiling = &self.product.tiling;
        let mut operands = operands.oriented(tiling.product.swapped)?;
        operands.product = tiling.adapt(operands.product);
        let mut memory = Memory {
            steps: self.steps.0.address(),
            spans: run.workspace,
            fault_word: run.fault_word,
            ..Memory::default()
        };
        if self.summing.is_some() {
            memory.parts = self.parts(run, &operands)?;
        }
        // SAFETY: the caller's promise, and the schedule was made from the patterns that the operands have.
        unsafe {
            if let Some(listing) = &self.listing {
                list_groups::queue(listing, run, &operands)?;
            }
            self.product.queue(run, &operands, &self.jobs.parts, memory)?;
            if let Some(summing) = &self.summing {
                summing.queue(run, &operands, &self.jobs.cut, memory)?;
            }
        }
        Ok(())
    }
}
