//! The host's side of `forward/params.cuh`: run-time arguments, and the settings that are compiled in.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Operand;
use flashcore_runtime::{apply, device_struct};

use super::factors::Factors;
use crate::gpu::DeviceScoring;
use crate::problem::{Access, Call, Problem, Results, access};
use crate::schedule::{Tiling, Work};

/// `Results` in `results.cuh`.
#[derive(Clone, Copy)]
#[apply(device_struct)]
pub(crate) struct DeviceResults {
    out: Operand,
    lse: Operand,
    out_is_aligned: u32,
    fills_padding: u32,
}

impl DeviceResults {
    pub fn of(call: &Call, results: &Results) -> Self {
        let out_is_aligned = (access(&results.out) >= Access::Aligned).into();
        let fills_padding = call.fills_padding.into();
        Self { out: Operand::of(results.out), lse: Operand::of(results.lse), out_is_aligned, fills_padding }
    }

    /// Adds the settings of a kernel that writes them.
    pub fn configure(source: Source, problem: &Problem, tiling: &Tiling) -> Source {
        source
            .set_type("Element", problem.storage.float.dtype())
            .set("value_dim", problem.storage.value_dim)
            .set("value_columns", tiling.value_columns)
    }
}

#[derive(Clone, Copy)]
#[apply(device_struct)]
pub(crate) struct Params {
    q: Operand,
    k: Operand,
    v: Operand,
    results: DeviceResults,
    scoring: DeviceScoring,
    work: Work,
}

impl Params {
    pub fn new(call: &Call, results: DeviceResults, work: Work) -> Self {
        let [q, k, v] = [call.q, call.batch.k, call.batch.v].map(Operand::of);
        Self { q, k, v, results, scoring: DeviceScoring::of(call), work }
    }

    /// Adds the settings that the shared headers read. `polynomial_pairs` is how many of each eight pairs of
    /// exponentials a polynomial computes.
    pub(super) fn configure(
        source: Source,
        problem: &Problem,
        tiling: &Tiling,
        factors: Factors,
        polynomial_pairs: usize,
    ) -> Source {
        let source = DeviceScoring::configure(tiling.configure_scheduler(source, problem), &problem.scoring);
        DeviceResults::configure(factors.configure(source), problem, tiling)
            .set_type("QueryElement", problem.storage.query.dtype())
            .set_type("CacheElement", problem.storage.cache.dtype())
            .set("key_slices", tiling.key_slices)
            .set("column_slices", tiling.column_slices)
            .set("head_dim", problem.storage.head_dim)
            .set("blocks_per_sm", tiling.blocks_per_sm)
            .set("polynomial_pairs", polynomial_pairs)
    }
}
