//! The plain kernel, `attention_portable.cu`.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{PORTABLE, Rank};

use super::factors::Factors;
use super::params::Params;
use super::variant::Variant;
use crate::gpu::FILES;
use crate::problem::Problem;
use crate::schedule::Tiling;

/// Each has one row.
const WARPS: usize = 4;

pub(super) fn variant(problem: &Problem, specs: &Specs) -> Variant {
    let plain = Tiling::new(problem, specs, [WARPS, 1], problem.storage.value_dim);
    let tiling = Tiling { packed_heads: 1, classes_masks: false, sorts: false, split_kv: false, pdl: false, ..plain };
    let source = Source::new::<Params>("attention_portable", FILES, 32 * WARPS, 0);
    let source = Params::configure(source, problem, &tiling, Factors::of(&problem.storage), 0);
    Variant::plain(PORTABLE.into(), Rank::PORTABLE, tiling, source)
}
