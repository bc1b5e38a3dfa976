//! Runs an attention kernel with the launches around it: its schedule's before, and split-KV's combine after.

use std::sync::Arc;

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Function, Gpu};
use flashcore_runtime::{Kernel, Result, Run, apply, device_struct};

use super::params::{DeviceResults, Params};
use super::variant::{Launch, Variant};
use crate::gpu::FILES;
use crate::problem::{Call, Problem, Results};
use crate::schedule::{Partials, Preparation, Strategy, StreamK, Tiling, Work};

const COMBINE_THREADS: usize = 256;

#[apply(device_struct)]
struct CombineParams {
    stream_k: StreamK,
    results: DeviceResults,
}

/// An attention kernel and the launches that schedule it, without the combine kernel.
pub(crate) struct Pass {
    preparation: Preparation,
    attention: Function,
    launch: Launch,
}

impl Pass {
    /// Attention itself, then the kernels before it.
    pub fn sources(problem: &Problem, variant: &Variant) -> Vec<Source> {
        [variant.source.clone()].into_iter().chain(Preparation::sources(problem, &variant.tiling)).collect()
    }

    pub fn new(gpu: &Arc<Gpu>, problem: &Problem, variant: &Variant) -> Result<Self> {
        Ok(Self {
            preparation: Preparation::new(gpu, gpu.specs, problem, variant.tiling)?,
            attention: gpu.function(&variant.source)?,
            launch: variant.launch,
        })
    }

    pub fn tiling(&self) -> &Tiling {
        &self.preparation.tiling
    }

    pub fn workspace_bytes(&self) -> usize {
        self.preparation.workspace_bytes()
    }

    /// Queues the pass, and leaves its splits for the caller to combine. The entries of their rows are written to the table of
    /// `RowSplits` at `row_splits`, and the other entries are left alone.
    ///
    /// # Safety
    /// As for [`Kernel::run`]. The table has an entry for each row, head and slice of the output.
    pub unsafe fn queue_uncombined(
        &self,
        run: &Run,
        call: &Call,
        results: DeviceResults,
        row_splits: u64,
    ) -> Result<Partials> {
        // SAFETY: the caller's promise.
        let (strategy, mut work) = unsafe { self.preparation.queue(run, call) }?;
        let partials = work.stream_k.defer_combine(self.tiling(), row_splits);
        // SAFETY: as above.
        unsafe { self.queue_attention(run, call, results, &strategy, work) }?;
        Ok(partials)
    }

    /// # Safety
    /// As for [`Kernel::run`], and this pass's preparation gave `strategy` and `work` for the call.
    #[inline]
    unsafe fn queue_attention(
        &self,
        run: &Run,
        call: &Call,
        results: DeviceResults,
        strategy: &Strategy,
        work: Work,
    ) -> Result<()> {
        let params = Params::new(call, results, work);
        // SAFETY: the caller's promise, and the kernel was compiled for the preparation's tiling.
        unsafe { (self.launch)(&self.attention, run.stream, strategy.blocks, call, self.tiling(), params) }
    }
}

fn combine_source(problem: &Problem, tiling: &Tiling) -> Option<Source> {
    if !tiling.split_kv {
        return None;
    }
    let source = Source::new::<CombineParams>("combine_splits", FILES, COMBINE_THREADS, 0);
    Some(DeviceResults::configure(tiling.configure(source, problem), problem, tiling))
}

pub(super) struct Launcher {
    pass: Pass,
    combine: Option<Function>,
    may_find_faults: bool,
}

impl Launcher {
    /// Attention itself, then the kernels around it.
    pub fn sources(problem: &Problem, variant: &Variant) -> Vec<Source> {
        let mut sources = Pass::sources(problem, variant);
        sources.extend(combine_source(problem, &variant.tiling));
        sources
    }

    pub fn new(gpu: &Arc<Gpu>, problem: &Problem, variant: Variant) -> Result<Self> {
        Ok(Self {
            pass: Pass::new(gpu, problem, &variant)?,
            combine: combine_source(problem, &variant.tiling).map(|source| gpu.function(&source)).transpose()?,
            may_find_faults: problem.may_find_faults(),
        })
    }
}

impl Kernel<Problem> for Launcher {
    unsafe fn run(&self, run: &Run, call: &Call, results: &Results) -> Result<()> {
        if call.is_empty() {
            return Ok(());
        }
        let results = DeviceResults::of(call, results);
        // SAFETY: the caller's promise, and all kernels were made for one problem and one tiling.
        unsafe {
            let (strategy, work) = self.pass.preparation.queue(run, call)?;
            self.pass.queue_attention(run, call, results, &strategy, work)?;
            let stream_k = work.stream_k;
            match (&self.combine, stream_k.combining_blocks()) {
                (Some(combine), blocks @ 1..) => {
                    combine.launch(run.stream, blocks, &CombineParams { stream_k, results })
                }
                _ => Ok(()),
            }
        }
    }

    fn workspace_bytes(&self) -> usize {
        self.pass.workspace_bytes()
    }

    fn reports_faults(&self) -> bool {
        self.may_find_faults
    }
}
