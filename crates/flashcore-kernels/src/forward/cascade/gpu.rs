//! Cascade attention on a GPU, in four launches: `find_prefixes.cu`, the two passes, and `combine_cascade.cu`, which also
//! combines the splits of both passes. A pass with a wave of prompts sorts its tiles first, as any call does.

use std::sync::Arc;

use flashcore_runtime::check::invalid;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Function, Gpu, MOST_TAGGED_ARRIVALS, Specs, semaphore_tag};
use flashcore_runtime::{Kernel, Mistake, Result, Run, apply, device_struct};

use super::passes::{Between, least_pages, own_problem, packed_queries, prefix_problem};
use crate::forward::gpu::{DeviceResults, Pass, Variant};
use crate::gpu::{DeviceBatch, FILES};
use crate::problem::{Call, Problem, Results};
use crate::schedule::Partials;

const WARPS: usize = 8;
/// The size of a `RowSplits` in `partials.cuh`, and how many of them a block of `find_prefixes.cu` clears.
const ROW_SPLITS_BYTES: usize = 8;
const CLEARED_BY_BLOCK: usize = 2048;
/// Each part of the workspace starts on a line of its own.
const ALIGNMENT: usize = 128;

#[apply(device_struct)]
struct PrefixTables {
    links: u64,
    cu_seqlens_q: u64,
    q_lens: u64,
    prefix_keys: u64,
}

#[apply(device_struct)]
struct FindPrefixesParams {
    batch: DeviceBatch,
    tables: PrefixTables,
    row_splits: u64,
    row_split_count: u64,
    semaphore: u64,
    semaphore_tag: u64,
    least_pages: i32,
}

#[derive(Clone, Copy)]
#[apply(device_struct)]
struct PassResults {
    whole: DeviceResults,
    partials: Partials,
    row_splits: u64,
    slices: u32,
}

#[apply(device_struct)]
struct CombineCascadeParams {
    batch: DeviceBatch,
    prefix_keys: u64,
    prefix: PassResults,
    own: PassResults,
    heads: Divisor,
    rows: Divisor,
    output_rows: u32,
}

/// `find_prefixes.cu` and `combine_cascade.cu`.
fn helper_sources(problem: &Problem, specs: &Specs) -> [Source; 2] {
    let find = Source::new::<FindPrefixesParams>("find_prefixes", FILES, 32 * WARPS, 0);
    let combine = Source::new::<CombineCascadeParams>("combine_cascade", FILES, 32 * WARPS, 0)
        .set_type("Element", problem.storage.float.dtype())
        .set("value_dim", problem.storage.value_dim);
    [find, combine].map(|source| DeviceBatch::configure(source, &problem.storage, false).with_pdl(specs.has_pdl()))
}

/// Offsets in the workspace. The own pass has its start. Both passes' partial results last until the combine.
struct Layout {
    prefix_pass: usize,
    between: usize,
    row_splits: usize,
    semaphore: usize,
    bytes: usize,
}

pub(super) struct Cascade {
    prefix: Pass,
    own: Pass,
    find: Function,
    combine: Function,
    layout: Layout,
}

impl Cascade {
    /// The own pass's attention kernel comes first.
    pub fn sources(problem: &Problem, specs: &Specs, prefix: &Variant, own: &Variant) -> Vec<Source> {
        let mut sources = Pass::sources(&own_problem(problem), own);
        sources.extend(Pass::sources(&prefix_problem(problem), prefix));
        sources.extend(helper_sources(problem, specs));
        sources
    }

    pub fn new(gpu: &Arc<Gpu>, problem: &Problem, prefix: &Variant, own: &Variant) -> Result<Self> {
        let slices = prefix.tiling.value_slices(problem) + own.tiling.value_slices(problem);
        let prefix = Pass::new(gpu, &prefix_problem(problem), prefix)?;
        let own = Pass::new(gpu, &own_problem(problem), own)?;
        let mut bytes = 0_usize;
        let mut end_after = |more: usize| {
            bytes = bytes.saturating_add(more.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT));
            bytes
        };
        let layout = Layout {
            prefix_pass: end_after(own.workspace_bytes()),
            between: end_after(prefix.workspace_bytes()),
            row_splits: end_after(Between::bytes(problem)),
            semaphore: end_after(problem.output_rows().saturating_mul(slices * ROW_SPLITS_BYTES)),
            bytes: end_after(size_of::<u64>()),
        };
        let [find, combine] = helper_sources(problem, &gpu.specs).map(|source| gpu.function(&source));
        Ok(Self { prefix, own, find: find?, combine: combine?, layout })
    }

    /// # Safety
    /// As for [`Kernel::run`], and `between` lies in the run's workspace.
    unsafe fn find_prefixes(&self, run: &Run, call: &Call, between: &Between, may_share: bool) -> Result<()> {
        let problem = &call.problem;
        let slices = self.prefix.tiling().value_slices(problem) + self.own.tiling().value_slices(problem);
        let row_split_count = problem.output_rows() * slices;
        let tables = [between.links, between.query_starts, between.query_counts, between.prefix_keys];
        let [links, cu_seqlens_q, q_lens, prefix_keys] = tables.map(|table| table.as_ptr() as u64);
        let params = FindPrefixesParams {
            batch: DeviceBatch::of(&call.batch, run.fault_word),
            tables: PrefixTables { links, cu_seqlens_q, q_lens, prefix_keys },
            row_splits: run.workspace + self.layout.row_splits as u64,
            row_split_count: row_split_count as u64,
            semaphore: run.workspace + self.layout.semaphore as u64,
            semaphore_tag: semaphore_tag(),
            least_pages: if may_share { least_pages(problem) as i32 } else { i32::MAX },
        };
        let blocks = problem.sizes.sequences.max(row_split_count.div_ceil(CLEARED_BY_BLOCK));
        // SAFETY: the caller's promise.
        unsafe { self.find.launch(run.stream, blocks.min(MOST_TAGGED_ARRIVALS), &params) }
    }
}

/// # Safety
/// As for [`Pass::queue_uncombined`].
unsafe fn queue_pass(pass: &Pass, run: &Run, call: &Call, results: &Results, row_splits: u64) -> Result<PassResults> {
    let whole = DeviceResults::of(call, results);
    // SAFETY: the caller's promise.
    let partials = unsafe { pass.queue_uncombined(run, call, whole, row_splits) }?;
    Ok(PassResults { whole, partials, row_splits, slices: pass.tiling().value_slices(&call.problem) as u32 })
}

impl Kernel<Problem> for Cascade {
    unsafe fn run(&self, run: &Run, call: &Call, results: &Results) -> Result<()> {
        let problem = &call.problem;
        let output_rows = problem.output_rows();
        if call.is_empty() {
            return Ok(());
        }
        if output_rows > i32::MAX as usize {
            let expected = "fewer than 2^31 rows in all heads, to share prefixes";
            return Err(invalid(Mistake::Shape, "q", expected, output_rows));
        }
        // SAFETY: the workspace has room for the plan's problem, which is no smaller.
        let between = &unsafe { Between::new(run.device, problem, run.workspace as usize + self.layout.between) }?;
        let own_call = between.own_call(call);
        let own_splits = run.workspace + self.layout.row_splits as u64;
        if problem.sizes.sequences == 0 {
            // SAFETY: the caller's promise. No table has an entry, and the pass only fills the padding.
            return unsafe { queue_pass(&self.own, run, &own_call, results, own_splits) }.map(drop);
        }
        let q = packed_queries(call);
        let prefix_run = Run { workspace: run.workspace + self.layout.prefix_pass as u64, ..*run };
        // SAFETY: the caller's promise, and each launch follows those that fill what it reads.
        unsafe {
            self.find_prefixes(run, call, between, q.is_some())?;
            let own = queue_pass(&self.own, run, &own_call, &between.own_results(results), own_splits)?;
            let prefix_splits = own_splits + (output_rows * own.slices as usize * ROW_SPLITS_BYTES) as u64;
            let prefix = match q {
                Some(q) => queue_pass(
                    &self.prefix,
                    &prefix_run,
                    &between.prefix_call(call, q),
                    &between.prefix,
                    prefix_splits,
                )?,
                // No sequence has a prefix, so the combine never reads this.
                None => own,
            };
            let params = CombineCascadeParams {
                batch: DeviceBatch::of(&call.batch, run.fault_word),
                prefix_keys: between.prefix_keys.as_ptr() as u64,
                prefix,
                own,
                heads: Divisor::new(problem.query_heads),
                rows: Divisor::new(problem.sizes.query_rows),
                output_rows: output_rows as u32,
            };
            self.combine.launch(run.stream, output_rows.div_ceil(WARPS), &params)
        }
    }

    fn workspace_bytes(&self) -> usize {
        self.layout.bytes
    }

    fn reports_faults(&self) -> bool {
        true
    }
}
