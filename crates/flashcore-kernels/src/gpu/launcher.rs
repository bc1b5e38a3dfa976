//! Runs an attention kernel with the launches around it: the check of a page table before, the merge of splits after.

use std::sync::Arc;

use flashcore_runtime::check::invalid;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Allocation, Function, Gpu, Workspace};
use flashcore_runtime::{DType, Mistake, Result, Stream, ViewMut};

use super::params::{Batch, Params};
use super::{FILES, Launch, Tiling, Variant, append, merge};
use crate::sequence::Culprit;
use crate::{Append, Call, Kernel, Merge, Problem, Results};

#[repr(C)]
struct CheckParams {
    batch: Batch,
    checked_key_counts: u64,
}

pub(super) struct Launcher {
    attention: Function,
    check_pages: Option<Function>,
    merge: Option<Function>,
    append: Option<Function>,
    launch: Launch,
    tiling: Tiling,
    /// The checked lengths of paged sequences, then from `parts_at` the results of the splits.
    workspace: Option<Workspace>,
    parts_at: usize,
    /// Zero, or `(sequence + 1) << 2 | culprit`.
    status: Option<Allocation>,
}

impl Launcher {
    /// Attention itself, then the kernels that check pages, merge and append, where the problem has a use for them.
    pub fn sources(problem: &Problem, variant: &Variant) -> [Option<Source>; 4] {
        let storage = &problem.storage;
        let check_pages = || Batch::configure(Source::new::<CheckParams>("check_pages", FILES, 256, 0), storage, false);
        [
            Some(variant.source.clone()),
            storage.page_size.is_some().then(check_pages),
            (variant.tiling.splits > 1).then(|| merge::source(DType::F32, storage.dtype)),
            storage.key_counts.then(|| append::source(storage)),
        ]
    }

    pub fn new(gpu: &Arc<Gpu>, problem: &Problem, variant: Variant) -> Result<Self> {
        let Variant { tiling, launch, .. } = variant;
        let units = tiling.work(problem, &gpu.specs).units;
        if units > i32::MAX as usize / 2 {
            return Err(invalid(Mistake::Shape, "q", "at most 2^30 tiles of queries", units));
        }
        let [_, check_pages, merge, append] = Self::sources(problem, &variant);
        let load = |source: Option<Source>| source.map(|source| gpu.function(&source)).transpose();
        let parts_at =
            check_pages.as_ref().map_or(0, |_| (size_of::<i32>() * problem.sizes.sequences).next_multiple_of(256));
        let parts = merge
            .as_ref()
            .map_or(0, |_| Merge::split_bytes(tiling.splits, problem.output_rows(), problem.storage.value_dim));
        Ok(Self {
            attention: gpu.function(&variant.source)?,
            check_pages: load(check_pages)?,
            merge: load(merge)?,
            append: load(append)?,
            launch,
            tiling,
            workspace: (parts_at + parts > 0).then(|| Workspace::new(gpu, parts_at + parts)).transpose()?,
            parts_at,
            status: problem.is_ragged().then(|| Allocation::from_slice(gpu, &[0_u32])).transpose()?,
        })
    }

    fn status_address(&self) -> u64 {
        self.status.as_ref().map_or(0, Allocation::address)
    }

    /// # Safety
    /// As for [`Kernel::run`], and `workspace` is this launcher's, lent to `stream`.
    unsafe fn queue(&self, stream: &Stream, call: &Call, results: &Results, workspace: u64) -> Result<()> {
        // A run may have far fewer keys than its plan.
        let splits = self.tiling.splits.min(call.problem.sizes.max_keys.div_ceil(self.tiling.keys)).max(1);
        let tiling = Tiling { splits, ..self.tiling };
        let work = tiling.work(&call.problem, &self.attention.gpu().specs);
        let mut batch = Batch::of(&call.batch, self.status_address());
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
            let (parts, merge) = Merge::of_splits(stream, scratch, tiling.splits, *results, row_starts)?;
            attend(parts)?;
            merge::launch(function, stream, &merge)
        }
    }
}

impl Kernel for Launcher {
    fn workspace_bytes(&self) -> usize {
        self.workspace.as_ref().map_or(0, Workspace::bytes)
    }

    unsafe fn run(&self, stream: &Stream, call: &Call, results: &Results, substitute: Option<&ViewMut>) -> Result<()> {
        if call.problem.output_rows() == 0 || call.problem.sizes.sequences == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise, and the workspace is lent to this stream.
        let queue = |workspace| unsafe { self.queue(stream, call, results, workspace) };
        self.workspace.as_ref().map_or_else(|| queue(0), |workspace| workspace.lend(stream, substitute, queue))
    }

    unsafe fn append(&self, stream: &Stream, append: &Append) -> Result<()> {
        let function = self.append.as_ref().expect("a problem that admits an append has lengths");
        // SAFETY: the caller's promise.
        unsafe { append::launch(function, stream, append, self.status_address()) }
    }

    fn check(&self) -> Result<()> {
        let Some(status) = &self.status else { return Ok(()) };
        let mut word = [0; 4];
        status.read(&mut word)?;
        match u32::from_ne_bytes(word) as usize {
            0 => Ok(()),
            word => status.zero().and(Err(Culprit::ALL[word % 4].error(word / 4 - 1, "a value out of range"))),
        }
    }
}
