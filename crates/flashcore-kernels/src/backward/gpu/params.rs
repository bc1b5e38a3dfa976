//! The host's side of `backward/params.cuh`: run-time arguments, and the settings that are compiled in.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Operand, rows_are_aligned};
use flashcore_runtime::{apply, device_struct};

use super::scheme::Scheme;
use super::tables;
use super::workspace::{Arrays, WorkList, record_stats_bytes};
use crate::backward::call::{BackwardCall, GradientViews};
use crate::backward::problem::coarse_lse;
use crate::expression::MAX_TABLES;
use crate::gpu::DeviceScoring;
use crate::problem::{Problem, extents};
use crate::schedule::Work;

#[derive(Clone, Copy)]
#[apply(device_struct)]
pub(super) struct Params {
    /// `q`, `k`, `v`, `out`, `d_out`, `lse` and `d_lse`.
    q: Operand,
    k: Operand,
    v: Operand,
    out: Operand,
    d_out: Operand,
    lse: Operand,
    d_lse: Operand,
    /// `d_q`, `d_k`, `d_v`, `d_mask` and `d_sinks`.
    d_q: Operand,
    d_k: Operand,
    d_v: Operand,
    d_mask: Operand,
    d_sinks: Operand,
    mask_shape: [u32; 4],
    outputs_are_aligned: u32,
    gradients_are_aligned: u32,
    scoring: DeviceScoring,
    work: Work,
    work_list: WorkList,
    stats: u64,
    sums: u64,
    dq_semaphores: u64,
    accumulators: u32,
    coarse_marks: u64,
    all_table_sums: u64,
    pub table_sums: [u64; MAX_TABLES],
}

impl Params {
    pub fn new(call: &BackwardCall, gradients: &GradientViews, work: Work, arrays: Arrays) -> Self {
        let BackwardCall { forward, out, d_out, lse, d_lse, .. } = call;
        let GradientViews { d_q, d_k, d_v, d_mask, d_sinks, .. } = *gradients;
        let [q, k, v, out_operand, d_out_operand, lse] =
            [forward.q, forward.batch.k, forward.batch.v, *out, *d_out, *lse].map(Operand::of);
        Self {
            q,
            k,
            v,
            out: out_operand,
            d_out: d_out_operand,
            lse,
            d_lse: Operand::of(*d_lse),
            d_q: Operand::of(d_q),
            d_k: Operand::of(d_k),
            d_v: Operand::of(d_v),
            d_mask: Operand::of(d_mask.filter(|view| !view.is_empty())),
            d_sinks: Operand::of(d_sinks),
            mask_shape: d_mask.as_ref().map_or([0; 4], extents).map(|extent| extent as u32),
            outputs_are_aligned: (rows_are_aligned(out) && rows_are_aligned(d_out)).into(),
            gradients_are_aligned: [d_q, d_k, d_v].iter().all(rows_are_aligned).into(),
            scoring: DeviceScoring::of(forward),
            work,
            work_list: arrays.work_list,
            stats: arrays.stats,
            sums: arrays.sums,
            dq_semaphores: arrays.dq_semaphores,
            accumulators: arrays.accumulators as u32,
            coarse_marks: arrays.coarse_marks,
            all_table_sums: arrays.table_sums,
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
            .set("stats_bytes", record_stats_bytes(problem, scheme))
            .set("coarse_lse", coarse_lse(problem))
    }

    /// As [`Self::configure`], for a kernel that takes work tiles.
    pub fn configure_main(source: Source, problem: &Problem, scheme: &Scheme) -> Source {
        Self::configure(source, problem, scheme)
            .set("last_keys_first", scheme.last_keys_first)
            .set("place_values", scheme.place_values)
            .set("for_logits", false)
    }
}
