//! The launches of `cuda/prefix`, around the two passes.

use std::sync::Arc;

use flashcore_runtime::check::invalid;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Function, Gpu, Operand, Specs};
use flashcore_runtime::{Kernel, Mistake, Result, Run, apply, device_struct};

use super::passes::{Between, Passes, least_pages, packed_queries};
use crate::gpu::{DeviceBatch, FILES};
use crate::problem::{Call, Problem, Results};

const WARPS: usize = 4;

#[apply(device_struct)]
struct PrefixTables {
    links: u64,
    cu_seqlens_q: u64,
    q_lens: u64,
    prefix_keys: u64,
}

#[apply(device_struct)]
struct PrefixParams {
    batch: DeviceBatch,
    tables: PrefixTables,
    least_pages: i32,
}

#[apply(device_struct)]
struct MergePrefixParams {
    batch: DeviceBatch,
    prefix_keys: u64,
    /// The `out` and `lse` of the prefix, then of the sequences' own keys.
    prefix_out: Operand,
    prefix_lse: Operand,
    out: Operand,
    lse: Operand,
    heads: Divisor,
    rows: Divisor,
    warps: u32,
    columns: u32,
}

pub(super) fn sources(problem: &Problem, specs: &Specs) -> [Source; 3] {
    let merge = Source::new::<MergePrefixParams>("merge_prefix", FILES, 32 * WARPS, 0);
    let sources = [
        Source::new::<PrefixParams>("link_sequences", FILES, 32 * WARPS, 0),
        Source::new::<PrefixParams>("group_sequences", FILES, 32 * WARPS, 0),
        merge.set_type("Element", problem.storage.float.dtype()),
    ];
    sources.map(|source| DeviceBatch::configure(source, &problem.storage, false).with_pdl(specs.has_pdl()))
}

pub(super) struct Sharing {
    passes: Passes,
    link: Function,
    group: Function,
    merge: Function,
    /// The start of the workspace, which the passes use in turn.
    passes_bytes: usize,
    between_bytes: usize,
}

impl Sharing {
    pub fn new(gpu: &Arc<Gpu>, problem: &Problem, passes: Passes) -> Result<Self> {
        let [link, group, merge] = sources(problem, &gpu.specs).map(|source| gpu.function(&source));
        Ok(Self {
            link: link?,
            group: group?,
            merge: merge?,
            passes_bytes: passes.prefix.workspace_bytes().max(passes.own.workspace_bytes()),
            between_bytes: Between::bytes(problem),
            passes,
        })
    }
}

impl Kernel<Problem> for Sharing {
    unsafe fn run(&self, run: &Run, call: &Call, results: &Results) -> Result<()> {
        let problem = &call.problem;
        let sequences = problem.sizes.sequences;
        let warps = problem.output_rows();
        if call.is_empty() {
            return Ok(());
        }
        if warps > i32::MAX as usize {
            return Err(invalid(Mistake::Shape, "q", "fewer than 2^31 rows in all heads, to share prefixes", warps));
        }
        // SAFETY: the workspace has room for the plan's problem, which is no smaller.
        let between = &unsafe { Between::new(run.device, problem, run.workspace as usize + self.passes_bytes) }?;
        if sequences == 0 {
            // SAFETY: the caller's promise, and no table has an entry.
            return unsafe { self.passes.run_own(run, call, between, results) };
        }
        let q = packed_queries(call);
        let batch = DeviceBatch::of(&call.batch, run.fault_word);
        let tables = [between.links, between.query_starts, between.query_counts, between.prefix_keys];
        let least_pages = if q.is_some() { least_pages(problem) as i32 } else { i32::MAX };
        let [links, cu_seqlens_q, q_lens, prefix_keys] = tables.map(|table| table.as_ptr() as u64);
        let params =
            PrefixParams { batch, tables: PrefixTables { links, cu_seqlens_q, q_lens, prefix_keys }, least_pages };
        // SAFETY: the caller's promise, and each launch follows those that fill what it reads.
        unsafe {
            self.link.launch(run.stream, sequences, &params)?;
            self.group.launch(run.stream, sequences.div_ceil(WARPS), &params)?;
            let Some(q) = q else { return self.passes.run_own(run, call, between, results) };
            let own = self.passes.run(run, call, q, between, results)?;
            let params = MergePrefixParams {
                batch,
                prefix_keys: between.prefix_keys.as_ptr() as u64,
                prefix_out: Operand::of(between.prefix.out),
                prefix_lse: Operand::of(between.prefix.lse),
                out: Operand::of(own.out),
                lse: Operand::of(own.lse),
                heads: Divisor::new(problem.query_heads),
                rows: Divisor::new(problem.sizes.query_rows),
                warps: warps as u32,
                columns: problem.storage.value_dim as u32,
            };
            self.merge.launch(run.stream, warps.div_ceil(WARPS), &params)
        }
    }

    fn workspace_bytes(&self) -> usize {
        self.passes_bytes.saturating_add(self.between_bytes)
    }

    fn reports_faults(&self) -> bool {
        true
    }
}
