//! The two passes of attention around a shared prefix, and the memory between them.

use flashcore_runtime::{DType, Device, Kernel, Result, Run, View};

use crate::problem::{Call, Problem, Results, Scoring, Sizes, Storage, Tables, access, extents};

/// A shorter prefix is not worth a tile of its own.
const LEAST_PREFIX_KEYS: usize = 64;
/// Each array starts on a line of its own.
const ALIGNMENT: usize = 128;

/// The fewest pages that link two sequences.
pub(super) fn least_pages(problem: &Problem) -> usize {
    LEAST_PREFIX_KEYS.div_ceil(problem.storage.page_size.unwrap_or(1))
}

/// The queries of all sequences.
fn packed_rows(problem: &Problem) -> usize {
    problem.query_batches() * problem.sizes.query_rows
}

/// It keeps all sequences, and so the page table. Only the first of a group has queries.
pub(super) fn prefix_problem(problem: &Problem) -> Problem {
    let rows = packed_rows(problem);
    Problem {
        storage: Storage { packed_queries: true, has_q_lens: true, ..problem.storage },
        scoring: Scoring { window: [None; 2], sinks: false, draft_mask: false, ..problem.scoring },
        sizes: Sizes { query_rows: rows, max_queries: rows, ..problem.sizes },
        shares_prefixes: false,
        ..*problem
    }
}

pub(super) fn own_problem(problem: &Problem) -> Problem {
    Problem { storage: Storage { has_kv_starts: true, ..problem.storage }, shares_prefixes: false, ..*problem }
}

/// The queries of all sequences as one packed tensor, if this run can share. It cannot if that needs a copy, or if the
/// sequences have scales of their own.
pub(super) fn packed_queries<'a>(call: &Call<'a>) -> Option<View<'a>> {
    let scales = &call.serving.scales;
    if [scales.q, scales.k, scales.v].iter().flatten().any(|scale| scale.strides()[0] != 0) {
        return None;
    }
    let [batches, heads, rows, columns] = extents(&call.q);
    let strides = call.q.strides();
    let row_stride = if rows == 1 { strides[0] } else { strides[2] };
    if batches > 1 && strides[0] != rows * row_stride {
        return None;
    }
    let packed =
        call.q.with_strides(&[1, heads, batches * rows, columns], &[0, strides[1], row_stride, strides[3]]).ok()?;
    (access(&packed) >= call.problem.access).then_some(packed)
}

/// `PrefixTables` in `find_prefixes.cu`, and the results that wait for the merge.
pub(super) struct Between<'a> {
    pub links: View<'a>,
    pub query_starts: View<'a>,
    pub query_counts: View<'a>,
    pub prefix_keys: View<'a>,
    pub prefix: Results<'a>,
    /// For a caller who wants none.
    spare_lse: View<'a>,
}

/// The type, the shape and the strides of each of those.
fn arrays(problem: &Problem) -> [(DType, [usize; 4], [usize; 4]); 7] {
    let Sizes { sequences, query_rows, .. } = problem.sizes;
    let heads = problem.query_heads;
    let table = (DType::I32, [sequences + 1, 1, 1, 1], [1; 4]);
    let rows = |dtype, batches, rows: usize, columns: usize| {
        (dtype, [batches, heads, rows, columns], [rows * heads * columns, columns, heads * columns, 1])
    };
    let out = rows(problem.storage.float.dtype(), 1, packed_rows(problem), problem.storage.value_dim);
    let lse = rows(DType::F32, 1, packed_rows(problem), 1);
    [table, table, table, table, out, lse, rows(DType::F32, problem.query_batches(), query_rows, 1)]
}

fn bytes_of(dtype: DType, shape: &[usize]) -> usize {
    let bytes = shape.iter().fold(dtype.size(), |bytes, &extent| bytes.saturating_mul(extent));
    bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT)
}

impl<'a> Between<'a> {
    pub fn bytes(problem: &Problem) -> usize {
        arrays(problem).iter().fold(0, |sum, (dtype, shape, _)| sum.saturating_add(bytes_of(*dtype, shape)))
    }

    /// # Safety
    /// `memory` is [`Self::bytes`] of the device's memory, at a multiple of 16, and free for `'a`.
    pub unsafe fn new(device: &Device, problem: &Problem, mut memory: usize) -> Result<Self> {
        let [links, query_starts, query_counts, prefix_keys, out, lse, spare_lse] =
            arrays(problem).map(|(dtype, shape, strides)| {
                let start = memory;
                memory += bytes_of(dtype, &shape);
                // SAFETY: the caller's promise, and the arrays lie one after another.
                unsafe { View::from_raw_parts(device, start as *const _, dtype, &shape, &strides) }
            });
        let prefix = Results { out: out?, lse: Some(lse?) };
        Ok(Self {
            links: links?,
            query_starts: query_starts?,
            query_counts: query_counts?,
            prefix_keys: prefix_keys?,
            prefix,
            spare_lse: spare_lse?,
        })
    }

    /// The pass over the prefixes. `q` is the call's [`packed_queries`].
    pub fn prefix_call(&self, call: &Call<'a>, q: View<'a>) -> Call<'a> {
        let mut prefix = *call;
        prefix.problem = prefix_problem(&call.problem);
        prefix.q = q;
        prefix.batch.storage = prefix.problem.storage;
        prefix.batch.sizes = prefix.problem.sizes;
        prefix.batch.tables = Tables {
            cu_seqlens_q: Some(self.query_starts),
            q_lens: Some(self.query_counts),
            kv_lens: Some(self.prefix_keys),
            ..call.batch.tables
        };
        prefix.fills_padding = false;
        prefix.sinks = None;
        prefix.serving.draft_mask = None;
        prefix
    }

    /// The pass over the sequences' own keys.
    pub fn own_call(&self, call: &Call<'a>) -> Call<'a> {
        let mut own = *call;
        own.problem = own_problem(&call.problem);
        own.batch.storage = own.problem.storage;
        own.batch.tables.kv_starts = Some(self.prefix_keys);
        own
    }

    /// Where that pass leaves its results for the merge, which needs an `lse`.
    pub fn own_results(&self, results: &Results<'a>) -> Results<'a> {
        Results { out: results.out, lse: results.lse.or(Some(self.spare_lse)) }
    }
}

/// The two passes on the CPU, where each is a whole kernel.
pub(super) struct Passes {
    pub prefix: Box<dyn Kernel<Problem>>,
    pub own: Box<dyn Kernel<Problem>>,
}

impl Passes {
    /// Runs both, and returns where the sequences' own pass has left its results.
    ///
    /// # Safety
    /// As for [`Kernel::run`], of the problem that the passes were made for. `q` is the call's [`packed_queries`], and the
    /// tables of `between` have been filled for the call.
    pub unsafe fn run<'a>(
        &self,
        run: &Run,
        call: &Call,
        q: View,
        between: &Between<'a>,
        results: &Results<'a>,
    ) -> Result<Results<'a>> {
        let own_results = between.own_results(results);
        // SAFETY: the caller's promise. Each call is its pass's problem, at the sizes of the caller's.
        unsafe {
            self.prefix.run(run, &between.prefix_call(call, q), &between.prefix)?;
            self.run_own(run, call, between, &own_results)?;
        }
        Ok(own_results)
    }

    /// # Safety
    /// As for [`Self::run`], but only `prefix_keys` must have been filled.
    pub unsafe fn run_own(&self, run: &Run, call: &Call, between: &Between, results: &Results) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.own.run(run, &between.own_call(call), results) }
    }
}
