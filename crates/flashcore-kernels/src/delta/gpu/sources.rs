//! The compile-time settings that all the kernels share.

use flashcore_runtime::Float;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;

use super::grid::{Grid, Launch};
use super::params::DeltaParams;
use crate::delta::problem::{Decay, Problem, StateLayout, States};
use crate::gpu::FILES;

pub(super) const WARP: usize = 32;
const FINISH_WARPS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    Forward,
    Backward,
}

/// Makes the sources of one problem. The numbers of heads, sequences and tokens are never compiled in.
pub(super) struct Sources<'a> {
    pub problem: &'a Problem,
    pub specs: &'a Specs,
    /// The type of the rows that a backward pass keeps in its workspace.
    pub partial: Float,
}

impl Sources<'_> {
    pub fn kernel(&self, entry: &'static str, warps: usize, shared_bytes: usize) -> Source {
        let problem = self.problem;
        Source::new::<DeltaParams>(entry, FILES, WARP * warps, shared_bytes)
            .with_pdl(self.specs.has_pdl())
            .set_type("Element", problem.float.dtype())
            .set_type("Gate", problem.g_float.dtype())
            .set_type("Beta", problem.beta_float.dtype())
            .set_type("Partial", self.partial.dtype())
            .set("key_dim", problem.key_dim)
            .set("value_dim", problem.value_dim)
            .set("decay_per_key", problem.decay == Decay::PerKey)
            .set("l2_norm", problem.l2_norm)
            .set("value_first", problem.state_layout == StateLayout::ValueFirst)
            .set("packed", problem.packed)
            .set("pooled", problem.states != States::PerSequence)
            .set("state_per_token", problem.states == States::PoolPerToken)
            .set("aligned", problem.aligned)
    }

    /// The last launch of every backward pass, after one that leaves its sums over the key columns in `key_parts` parts.
    pub fn finish(&self, key_parts: usize) -> Launch {
        let source = self.kernel("delta_finish", FINISH_WARPS, 0).set("key_parts", key_parts);
        Launch { source, grid: Grid::KeyRows { tokens: FINISH_WARPS } }
    }
}
