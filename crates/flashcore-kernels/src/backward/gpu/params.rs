//! The host's side of `backward/params.cuh`: run-time arguments, and the settings that are compiled in.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Operand, rows_are_aligned};

use super::tables;
use super::variant::Scheme;
use super::workspace::{Arrays, record_facts_bytes};
use crate::backward::problem::coarse_lse;
use crate::backward::{BackwardCall, GradientViews};
use crate::device::DeviceScoring;
use crate::expression::MAX_TABLES;
use crate::problem::{Problem, extents};
use crate::schedule::Work;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Params {
    /// `q`, `k`, `v`, `out`, `d_out`, `lse` and `d_lse`.
    inputs: [Operand; 7],
    /// `d_q`, `d_k`, `d_v`, `d_mask` and `d_sinks`.
    gradients: [Operand; 5],
    mask_shape: [u32; 4],
    outputs_are_aligned: u32,
    gradients_are_aligned: u32,
    scoring: DeviceScoring,
    work: Work,
    arrays: Arrays,
    pub table_sums: [u64; MAX_TABLES],
}

impl Params {
    pub fn new(call: &BackwardCall, gradients: &GradientViews, work: Work, arrays: Arrays) -> Self {
        let BackwardCall { forward, out, d_out, lse, d_lse, .. } = call;
        let GradientViews { d_q, d_k, d_v, d_mask, d_sinks, .. } = *gradients;
        let [q, k, v, out_operand, d_out_operand, lse] =
            [forward.q, forward.batch.k, forward.batch.v, *out, *d_out, *lse].map(Operand::of);
        Self {
            inputs: [q, k, v, out_operand, d_out_operand, lse, Operand::of(*d_lse)],
            gradients: [Some(d_q), Some(d_k), Some(d_v), d_mask.filter(|view| !view.is_empty()), d_sinks]
                .map(Operand::of),
            mask_shape: d_mask.as_ref().map_or([0; 4], extents).map(|extent| extent as u32),
            outputs_are_aligned: (rows_are_aligned(out) && rows_are_aligned(d_out)).into(),
            gradients_are_aligned: [d_q, d_k, d_v].iter().all(rows_are_aligned).into(),
            scoring: DeviceScoring::of(forward),
            work,
            arrays,
            table_sums: tables::lay_out(gradients, arrays.table_sums),
        }
    }

    /// Adds the settings that the shared headers read.
    pub fn configure(source: Source, problem: &Problem, scheme: &Scheme) -> Source {
        DeviceScoring::configure(scheme.tiling.configure(source, problem), &problem.scoring)
            .set_type("Element", problem.storage.float.dtype())
            .set("head_dim", problem.storage.head_dim)
            .set("value_dim", problem.storage.value_dim)
            .set("exact", scheme.is_exact)
            .set("facts_bytes", record_facts_bytes(problem, scheme))
            .set("coarse_lse", coarse_lse(problem))
    }

    /// As [`Self::configure`], for a kernel that takes units.
    pub fn configure_main(source: Source, problem: &Problem, scheme: &Scheme) -> Source {
        Self::configure(source, problem, scheme)
            .set("last_keys_first", scheme.last_keys_first)
            .set("place_values", scheme.place_values)
            .set("for_logits", false)
    }
}
