//! The launches that may come before attention: one that classes the masks, and one that sorts the row tiles.

use std::sync::Arc;

use flashcore_runtime::check::invalid;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Function, Gpu, Specs};
use flashcore_runtime::{Mistake, Result, Run, apply, device_struct};

use super::strategy::Strategy;
use super::tiling::Tiling;
use super::work::{
    CHUNK_CAPACITY, Work, WorkspaceLayout, class_rows, classes_dense_mask, head_tiles_per_kv_head, keys_in_l2,
};
use crate::gpu::{DeviceMasks, FILES};
use crate::problem::{Call, Problem};

const CLASSIFY_THREADS: usize = 256;
/// The device numbers tiles, and the steps of all row tiles, in 31 bits.
const MOST_ITEMS: usize = 1 << 30;

#[apply(device_struct)]
struct ClassifyParams {
    work: Work,
    masks: DeviceMasks,
    steps: Divisor,
    count: u32,
    reads_dense: u32,
}

#[apply(device_struct)]
struct OrderParams {
    work: Work,
    class_rows: u32,
    blocks: u32,
    l2_keys: u32,
    head_tiles_per_kv_head: u32,
    may_halve: u32,
}

/// All that a plan keeps for scheduling its runs.
pub(crate) struct Preparation {
    pub tiling: Tiling,
    specs: Specs,
    layout: WorkspaceLayout,
    classify: Option<Function>,
    order: Option<Function>,
}

fn classify_source(problem: &Problem, tiling: &Tiling) -> Option<Source> {
    if !tiling.classes_masks {
        return None;
    }
    let source = Source::new::<ClassifyParams>("classify_tiles", FILES, CLASSIFY_THREADS, 0);
    Some(DeviceMasks::configure(tiling.configure(source, problem), &problem.scoring))
}

fn order_source(problem: &Problem, tiling: &Tiling) -> Option<Source> {
    let may_be_needed = problem.storage.packed_queries || problem.sizes.query_rows > 1 || !tiling.split_kv;
    if !tiling.sorts || !may_be_needed {
        return None;
    }
    Some(tiling.configure(Source::new::<OrderParams>("order_tiles", FILES, CHUNK_CAPACITY, 0), problem))
}

impl Preparation {
    pub fn sources(problem: &Problem, tiling: &Tiling) -> impl Iterator<Item = Source> + use<> {
        [classify_source(problem, tiling), order_source(problem, tiling)].into_iter().flatten()
    }

    pub fn new(gpu: &Arc<Gpu>, specs: Specs, problem: &Problem, tiling: Tiling) -> Result<Self> {
        let load = |source: Option<Source>| source.map(|source| gpu.function(&source)).transpose();
        Ok(Self {
            tiling,
            specs,
            layout: WorkspaceLayout::new(problem, &tiling, &specs),
            classify: load(classify_source(problem, &tiling))?,
            order: load(order_source(problem, &tiling))?,
        })
    }

    pub fn workspace_bytes(&self) -> usize {
        self.layout.bytes
    }

    /// Decides how to schedule the call's tiles, and queues the launches that this needs.
    ///
    /// # Safety
    /// It was made for a problem that admits the call's, and `run` has its workspace and the call's GPU.
    #[inline]
    pub unsafe fn queue(&self, run: &Run, call: &Call) -> Result<(Strategy, Work)> {
        let mut strategy = Strategy::new(&call.problem, &self.tiling, &self.specs);
        strategy.is_sorted &= self.order.is_some();
        if strategy.whole_tiles > MOST_ITEMS {
            return Err(invalid(Mistake::Shape, "q", "at most 2^30 tiles of queries", strategy.whole_tiles));
        }
        let mut work = Work::new(call, &self.tiling, &strategy, &self.specs, &self.layout, run);
        match &self.classify {
            // SAFETY: the caller's promise.
            Some(classify) if work.classes != 0 => unsafe { self.queue_classify(classify, run, call, work) }?,
            _ => work.classes = 0,
        }
        if let Some(order) = self.order.as_ref().filter(|_| strategy.is_sorted) {
            let params = OrderParams {
                work,
                class_rows: class_rows(call, &self.tiling) as u32,
                blocks: self.tiling.resident_blocks(&self.specs) as u32,
                l2_keys: keys_in_l2(&call.problem, &self.specs) as u32,
                head_tiles_per_kv_head: head_tiles_per_kv_head(&call.problem, &self.tiling) as u32,
                may_halve: (self.tiling.half_positions(&call.problem) > 0).into(),
            };
            // SAFETY: the caller's promise.
            unsafe { order.launch(run.stream, work.order.chunk_count as usize, &params) }?;
        }
        Ok((strategy, work))
    }

    /// # Safety
    /// As for [`Self::queue`], which made `work`.
    unsafe fn queue_classify(&self, classify: &Function, run: &Run, call: &Call, work: Work) -> Result<()> {
        let steps = work.class_stride as usize;
        let count = class_rows(call, &self.tiling).saturating_mul(steps);
        if count > MOST_ITEMS {
            return Err(invalid(Mistake::Shape, "mask", "at most 2^30 pairs of a query tile and a key tile", count));
        }
        if count == 0 || call.problem.sizes.sequences == 0 {
            return Ok(());
        }
        let reads_dense = classes_dense_mask(call, &self.tiling);
        let masks = DeviceMasks::of(call);
        let params = ClassifyParams {
            work,
            masks,
            steps: Divisor::new(steps),
            count: count as u32,
            reads_dense: reads_dense.into(),
        };
        let blocks = if reads_dense { count } else { count.div_ceil(CLASSIFY_THREADS) };
        // SAFETY: the caller's promise.
        unsafe { classify.launch(run.stream, blocks, &params) }
    }
}
