//! From a panel's dot products to its weights and their gradients. Each function takes a line for each key.

use std::f32::consts::LOG2_E;

use bytemuck::{cast_slice, cast_slice_mut};
use flashcore_runtime::bf16;
use flashcore_runtime::cpu::{
    Exponential, Lhs, PANEL_VECTORS, Packing, Panel, RowMajor, Simd, Stored, mul_add, panel_width, transpose,
};

use super::mask_sums::MaskSums;
use super::panels::Facts;
use crate::cpu::{AcrossQueries, Block, Dropper, Fragment, TILE_KEYS, VECTORS_AT_ONCE};

/// A weight under about `2^-CUTOFF` is 0. That is far below f32's rounding, and keeps a weight times a small gradient
/// from being subnormal, which Intel's cores are slow on.
const CUTOFF: u32 = 64;
/// The share of log₂e that its f32 lacks.
const LOG2_E_SHORTFALL: f32 = (1.0 - LOG2_E as f64 / std::f64::consts::LOG2_E) as f32;

/// No weight is above 1, but the rounding of a large logit can make it seem so. A NaN passes.
#[inline(always)]
fn at_most_zero<S: Simd>(simd: S, mut powers: [S::f32s; VECTORS_AT_ONCE]) -> [S::f32s; VECTORS_AT_ONCE] {
    let zero = simd.splat_f32s(0.0);
    for power in &mut powers {
        *power = simd.select_f32s(simd.greater_than_f32s(*power, zero), zero, *power);
    }
    powers
}

/// The weights of logits that are these distances from their rows' `lse`.
#[inline(always)]
pub(super) fn weights_of<S: Simd>(simd: S, powers: [S::f32s; VECTORS_AT_ONCE]) -> [S::f32s; VECTORS_AT_ONCE] {
    Exponential::<CUTOFF>::new(LOG2_E).of_each(simd, at_most_zero(simd, powers))
}

/// The same to about an ulp, where `powers` is `logits + minus_log_sum`, rounded. Among hundreds of keys that rounding
/// and that of log₂e cost a weight several ulps, so they are added back.
#[inline(always)]
fn compensated_weights_of<S: Simd>(
    simd: S,
    powers: [S::f32s; VECTORS_AT_ONCE],
    logits: [S::f32s; VECTORS_AT_ONCE],
    minus_log_sum: S::f32s,
) -> [S::f32s; VECTORS_AT_ONCE] {
    let zero = simd.splat_f32s(0.0);
    let mut weights = Exponential::<CUTOFF>::new(LOG2_E).of_each_precisely(simd, at_most_zero(simd, powers));
    for (at, weight) in weights.iter_mut().enumerate() {
        let lost = simd.add_f32s(logits[at], simd.sub_f32s(minus_log_sum, powers[at]));
        let lost = mul_add(simd, powers[at], simd.splat_f32s(LOG2_E_SHORTFALL), lost);
        // That is NaN for a hidden key.
        *weight = simd.select_f32s(simd.equal_f32s(*weight, zero), zero, mul_add(simd, *weight, lost, *weight));
    }
    weights
}

/// Turns logits, but for `late_scale`, into weights. Returns whether any is not zero. It `compensates` only with no
/// late scale.
#[inline(always)]
pub(super) fn weigh<S: Simd>(
    simd: S,
    scores: &mut AcrossQueries<S>,
    facts: &Facts<S>,
    late_scale: f32,
    compensates: bool,
) -> bool {
    debug_assert!(!compensates || late_scale == 1.0);
    let scale = simd.splat_f32s(late_scale);
    let row_max = facts.row_max[scores.vector];
    let minus_log_sum = simd.neg_f32s(facts.log_sum[scores.vector]);
    let mut all_bits = simd.splat_f32s(0.0);
    for first in (0..scores.len()).step_by(VECTORS_AT_ONCE) {
        let mut logits = scores.load::<VECTORS_AT_ONCE>(first);
        let mut powers = logits;
        for (logit, power) in logits.iter_mut().zip(&mut powers) {
            *logit = simd.sub_f32s(*logit, row_max);
            *power = mul_add(simd, *logit, scale, minus_log_sum);
        }
        let weights = if compensates {
            compensated_weights_of(simd, powers, logits, minus_log_sum)
        } else {
            weights_of(simd, powers)
        };
        for weight in weights {
            all_bits = simd.or_f32s(all_bits, weight);
        }
        scores.store(first, &weights);
    }
    cast_slice::<_, u32>(&[all_bits]).iter().fold(0, |all, bits| all | bits) != 0
}

/// Turns `d_out · V` into the logits' gradients, and zeroes the weights that dropout drops.
#[inline(always)]
pub(super) fn differentiate<S: Simd>(
    simd: S,
    weights: &mut AcrossQueries<S>,
    gradients: &mut AcrossQueries<S>,
    facts: &Facts<S>,
    dropout: Option<(&Dropper, f32)>,
) {
    let vector = weights.vector;
    let minus_delta = simd.neg_f32s(facts.delta[vector]);
    let lines = weights.lines.iter_mut().zip(gradients.lines.iter_mut());
    let Some((dropper, gain)) = dropout else {
        for (weight, gradient) in lines {
            gradient[vector] = simd.mul_f32s(weight[vector], simd.add_f32s(gradient[vector], minus_delta));
        }
        return;
    };
    let words = facts.dropout_words[vector];
    for (key, (weight, gradient)) in (weights.first_key..).zip(lines) {
        let kept_weight = dropper.kept(simd, words, key, weight[vector]);
        let by_value = simd.mul_f32s(kept_weight, simd.splat_f32s(gain));
        gradient[vector] = mul_add(simd, by_value, gradient[vector], simd.mul_f32s(weight[vector], minus_delta));
        weight[vector] = kept_weight;
    }
}

/// Multiplies the logits' gradients by derivatives, which may be anything where a score is hidden.
#[inline(always)]
pub(super) fn chain<S: Simd>(simd: S, gradients: &mut AcrossQueries<S>, derivatives: &AcrossQueries<S>) {
    let zero = simd.splat_f32s(0.0);
    let vector = gradients.vector;
    for (line, derivatives) in gradients.lines.iter_mut().zip(derivatives.lines.iter()) {
        let product = simd.mul_f32s(line[vector], derivatives[vector]);
        line[vector] = simd.select_f32s(simd.equal_f32s(line[vector], zero), zero, product);
    }
}

/// Adds the logits' gradients to the mask's. The first line is that of the sequence's `first_key`, and `spare` has a
/// tile's lines.
///
/// # Safety
/// The sequence has a key for each line, and no other thread is using the block's entries for those.
#[inline(always)]
pub(super) unsafe fn add_to_mask<S: Simd>(
    simd: S,
    d_mask: MaskSums,
    (block, first_key): (&Block, usize),
    gradients: &[Panel<S>],
    spare: &mut [Panel<S>],
) {
    let keys = gradients.len();
    let rows = cast_slice_mut(spare.as_flattened_mut());
    let lines = (cast_slice(gradients.as_flattened()), panel_width(S::F32_LANES));
    transpose(simd, [keys, block.len()], lines, (rows, TILE_KEYS));
    block.for_each(
        #[inline(always)]
        // SAFETY: the caller's promise.
        |row, query| unsafe { d_mask.add(&query, first_key, &rows[row * TILE_KEYS..][..keys]) },
    );
}

/// `lines` as the broadcast operand of a product over queries. Pairs of neighbouring lanes are rounded into `spare`.
#[inline(always)]
pub(super) fn along_queries<'a, S: Simd>(
    simd: S,
    lines: &'a [Panel<S>],
    packing: Packing,
    least_product: f32,
    spare: &'a mut [Panel<S>],
) -> Lhs<'a, RowMajor> {
    let pitch = packing.packed_len(PANEL_VECTORS * S::F32_LANES);
    if packing == Packing::F32 {
        return Lhs::packed(cast_slice(lines.as_flattened()), pitch, packing, least_product);
    }
    let halves = cast_slice_mut::<_, bf16>(spare.as_flattened_mut());
    for (&vector, halves) in lines.as_flattened().iter().zip(halves.chunks_exact_mut(S::F32_LANES)) {
        // SAFETY: the chunk has a value for each lane.
        unsafe { bf16::store(simd, halves.as_mut_ptr(), vector) };
    }
    Lhs::packed(cast_slice(spare.as_flattened()), pitch, packing, least_product)
}
