//! The passes of a panel over its keys. All but the last refine its rows' facts, and most panels need none of those.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use flashcore_runtime::cpu::{PANEL_VECTORS, Panel, Simd};

use super::panels::Facts;
use crate::backward::rows::HostRows;
use crate::cpu::{AcrossQueries, Block, Query};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    /// For rows whose `lse` is coarse: the largest logit, and then the sum of the weights against it.
    RowMaxes,
    LogSums,
    Deltas,
    Gradients,
}

impl Pass {
    pub fn needed(has_coarse_lse: bool, refines_deltas: bool) -> impl Iterator<Item = Self> {
        [Self::RowMaxes, Self::LogSums, Self::Deltas, Self::Gradients].into_iter().filter(move |pass| match pass {
            Self::RowMaxes | Self::LogSums => has_coarse_lse,
            Self::Deltas => refines_deltas,
            Self::Gradients => true,
        })
    }

    #[inline(always)]
    pub fn start<S: Simd>(self, simd: S, facts: &mut Facts<S>) {
        if self == Self::RowMaxes {
            *facts.row_max = [simd.splat_f32s(f32::NEG_INFINITY); PANEL_VECTORS];
        }
        *facts.weight_sum = Zeroable::zeroed();
        *facts.gradient_sum = Zeroable::zeroed();
    }

    /// Turns what it has summed into facts.
    pub fn finish<S: Simd>(self, rows: &HostRows, block: &Block, facts: &mut Facts<S>, late_scale: f32) {
        let lane = |line: &Panel<S>, row: usize| f64::from(cast_slice::<_, f32>(line)[row]);
        let set = |line: &mut Panel<S>, row: usize, value: f64| cast_slice_mut(line)[row] = value as f32;
        let is_coarse = |query: &Query| rows.is_coarse(rows.lse(query));
        match self {
            Self::RowMaxes => {
                let row_maxes = std::mem::replace(facts.row_max, Zeroable::zeroed());
                block.for_each(|row, query| {
                    if is_coarse(&query) && lane(&row_maxes, row).is_finite() {
                        set(facts.row_max, row, lane(&row_maxes, row));
                        set(facts.log_sum, row, 0.0);
                    }
                });
            }
            Self::LogSums => block.for_each(|row, query| {
                let weights = lane(facts.weight_sum, row);
                if is_coarse(&query) && weights > 0.0 {
                    let row_max = lane(facts.row_max, row) * f64::from(late_scale);
                    set(facts.log_sum, row, rows.refined_log_sum(&query, row_max, weights));
                }
            }),
            Self::Deltas => block.for_each(|row, query| {
                let own = facts.of_row(row, late_scale);
                let exact = rows.exact_delta(&query, &own, lane(facts.weight_sum, row), lane(facts.gradient_sum, row));
                set(facts.delta_error, row, own.delta - exact);
            }),
            Self::Gradients => {}
        }
    }
}

/// Raises each row's maximum to its largest of `logits`.
#[inline(always)]
pub(super) fn update_row_max<S: Simd>(simd: S, row_maxes: &mut Panel<S>, logits: &AcrossQueries<S>) {
    let vector = logits.vector;
    for line in logits.lines.iter() {
        row_maxes[vector] = simd.max_f32s(row_maxes[vector], line[vector]);
    }
}

/// Adds each row's `values` to its sum.
#[inline(always)]
pub(super) fn add_up<S: Simd>(simd: S, sums: &mut Panel<S>, values: &AcrossQueries<S>) {
    let vector = values.vector;
    let mut of_tile = simd.splat_f32s(0.0);
    for line in values.lines.iter() {
        of_tile = simd.add_f32s(of_tile, line[vector]);
    }
    sums[vector] = simd.add_f32s(sums[vector], of_tile);
}
