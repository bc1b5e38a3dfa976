//! Runs an attention kernel with the launches around it: the check of a page table before, the merge of splits after.

use std::sync::Arc;

use flashcore_runtime::check::invalid;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Function, Gpu};
use flashcore_runtime::{Float, Kernel, Mistake, Result, Run};

use super::params::Params;
use super::{FILES, Launch, Tiling, Variant};
use crate::device::DeviceBatch as Batch;
use crate::merge::{MergeCall, gpu as merge};
use crate::{Call, Problem, Results};

#[repr(C)]
struct CheckParams {
    batch: Batch,
    checked_key_counts: u64,
}

pub(super) struct Launcher {
    attention: Function,
    check_pages: Option<Function>,
    merge: Option<Function>,
    launch: Launch,
    tiling: Tiling,
    /// The checked lengths of paged sequences, then from `parts_at` the results of the splits.
    workspace_bytes: usize,
    parts_at: usize,
    is_ragged: bool,
}

impl Launcher {
    /// Attention itself, then the kernels that check pages and merge, where the problem has a use for them.
    pub fn sources(problem: &Problem, variant: &Variant) -> [Option<Source>; 3] {
        let storage = &problem.storage;
        let check_pages = || Batch::configure(Source::new::<CheckParams>("check_pages", FILES, 256, 0), storage, false);
        [
            Some(variant.source.clone()),
            storage.page_size.is_some().then(check_pages),
            (variant.tiling.splits > 1).then(|| merge::source(Float::F32, storage.float)),
        ]
    }

    pub fn new(gpu: &Arc<Gpu>, problem: &Problem, variant: Variant) -> Result<Self> {
        let Variant { tiling, launch, .. } = variant;
        let units = tiling.work(problem, &gpu.specs).units;
        if units > i32::MAX as usize / 2 {
            return Err(invalid(Mistake::Shape, "q", "at most 2^30 tiles of queries", units));
        }
        let [_, check_pages, merge] = Self::sources(problem, &variant);
        let load = |source: Option<Source>| source.map(|source| gpu.function(&source)).transpose();
        let parts_at =
            check_pages.as_ref().map_or(0, |_| (size_of::<i32>() * problem.sizes.sequences).next_multiple_of(256));
        let parts = merge
            .as_ref()
            .map_or(0, |_| MergeCall::split_bytes(tiling.splits, problem.output_rows(), problem.storage.value_dim));
        Ok(Self {
            attention: gpu.function(&variant.source)?,
            check_pages: load(check_pages)?,
            merge: load(merge)?,
            launch,
            tiling,
            workspace_bytes: parts_at + parts,
            parts_at,
            is_ragged: problem.is_ragged(),
        })
    }
}

impl Kernel<Problem> for Launcher {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    fn reports_faults(&self) -> bool {
        self.is_ragged
    }

    unsafe fn run(&self, run: &Run, call: &Call, results: &Results) -> Result<()> {
        if call.problem.output_rows() == 0 || call.problem.sizes.sequences == 0 {
            return Ok(());
        }
        let Run { stream, workspace, .. } = *run;
        // A run may have far fewer keys than its plan.
        let splits = self.tiling.splits.min(call.problem.sizes.max_keys.div_ceil(self.tiling.keys)).max(1);
        let tiling = Tiling { splits, ..self.tiling };
        let work = tiling.work(&call.problem, &self.attention.gpu().specs);
        let mut batch = Batch::of(&call.batch, run.fault_word);
        // SAFETY: the workspace was sized for a problem that admits the call's.
        unsafe {
            if let Some(check_pages) = &self.check_pages {
                check_pages.launch(
                    stream,
                    call.problem.sizes.sequences,
                    &CheckParams { batch, checked_key_counts: workspace },
                )?;
                batch.key_counts = workspace;
            }
            let attend = |results| {
                let params = Params::new(call, &results, batch, &tiling, &work);
                (self.launch)(&self.attention, stream, work.blocks, call, &tiling, params)
            };
            let Some(function) = &self.merge else { return attend(*results) };
            let (scratch, row_starts) = (workspace as usize + self.parts_at, call.batch.tables.cu_seqlens_q);
            let (parts, merge) = MergeCall::of_splits(run.device, scratch, tiling.splits, results, row_starts)?;
            attend(parts)?;
            merge::launch(function, stream, &merge, results)
        }
    }
}
