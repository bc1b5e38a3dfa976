//! Runs an attention kernel with the launches around it: its schedule's before, and the merge of cut tiles after.

use std::sync::Arc;

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Function, Gpu};
use flashcore_runtime::{Kernel, Result, Run, apply, device_struct};

use super::params::{DeviceResults, Params};
use super::variant::{Launch, Variant};
use crate::gpu::FILES;
use crate::problem::{Call, Problem, Results};
use crate::schedule::{Preparation, StreamK, Tiling};

const MERGE_THREADS: usize = 256;

#[apply(device_struct)]
struct MergePartsParams {
    stream_k: StreamK,
    results: DeviceResults,
}

fn merge_source(problem: &Problem, tiling: &Tiling) -> Option<Source> {
    if !tiling.split_kv {
        return None;
    }
    let source = Source::new::<MergePartsParams>("merge_parts", FILES, MERGE_THREADS, 0);
    Some(DeviceResults::configure(tiling.configure(source, problem), problem, tiling))
}

pub(super) struct Launcher {
    preparation: Preparation,
    attention: Function,
    launch: Launch,
    merge: Option<Function>,
    may_find_faults: bool,
}

impl Launcher {
    /// Attention itself, then the kernels around it.
    pub fn sources(problem: &Problem, variant: &Variant) -> Vec<Source> {
        let mut sources = vec![variant.source.clone()];
        sources.extend(Preparation::sources(problem, &variant.tiling));
        sources.extend(merge_source(problem, &variant.tiling));
        sources
    }

    pub fn new(gpu: &Arc<Gpu>, problem: &Problem, variant: Variant) -> Result<Self> {
        Ok(Self {
            preparation: Preparation::new(gpu, gpu.specs, problem, variant.tiling)?,
            attention: gpu.function(&variant.source)?,
            launch: variant.launch,
            merge: merge_source(problem, &variant.tiling).map(|source| gpu.function(&source)).transpose()?,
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
        // SAFETY: the caller's promise, and all three were made for one problem and one tiling.
        unsafe {
            let (strategy, work) = self.preparation.queue(run, call)?;
            let params = Params::new(call, results, work);
            (self.launch)(&self.attention, run.stream, strategy.blocks, call, &self.preparation.tiling, params)?;
            match &self.merge {
                Some(merge) if strategy.shares > 0 => merge.launch(
                    run.stream,
                    2 * strategy.shares,
                    &MergePartsParams { stream_k: work.stream_k, results },
                ),
                _ => Ok(()),
            }
        }
    }

    fn workspace_bytes(&self) -> usize {
        self.preparation.workspace_bytes()
    }

    fn reports_faults(&self) -> bool {
        self.may_find_faults
    }
}
