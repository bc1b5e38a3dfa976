//! The steps between QKᵀ and the weights that both tuned paths share.

use std::f32::consts::LOG2_E;

use flashcore_runtime::cpu::{Simd, exp2, exp2_each};

use crate::problem::{MaskType, Scoring};

/// The base that a row's exponents are taken from: its peak, unless it has seen no key.
#[inline(always)]
pub(super) fn finite_or_zero(peak: f32) -> f32 {
    if peak == f32::NEG_INFINITY { 0.0 } else { peak }
}

/// How dot products become logits.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    /// What the queries are multiplied by: the scale's sign, or 0.
    pub query_factor: f32,
    /// What the dot products are multiplied by, if a cap or a bias needs them scaled.
    early_scale: Option<f32>,
    /// What is left of the scale for the softmax to apply. It is positive.
    pub late_scale: f32,
    softcap: Option<f32>,
    pub alibi: bool,
    /// The distances from a query's own place at which it sees keys.
    seen: [i32; 2],
    pub has_masks: bool,
}

impl Rules {
    pub fn new(scoring: &Scoring) -> Self {
        let (scale, softcap) = (scoring.scale(), scoring.softcap());
        let magnitude = if scale == 0.0 { 1.0 } else { scale.abs() };
        let early = softcap.is_some() || scoring.alibi || matches!(scoring.mask, Some(MaskType::Additive(_)));
        let [before, after] = scoring.window.map(|side| side.map_or(i32::MAX, |side| side as i32));
        Self {
            query_factor: scale / magnitude,
            early_scale: early.then_some(magnitude),
            late_scale: if early { 1.0 } else { magnitude },
            softcap,
            alibi: scoring.alibi,
            seen: [-before, after],
            has_masks: scoring.mask.is_some() || scoring.block_mask.is_some(),
        }
    }

    #[inline(always)]
    pub fn scale_and_cap<S: Simd>(&self, simd: S, scores: &mut [S::f32s]) {
        let Some(scale) = self.early_scale else { return };
        let scale = simd.splat_f32s(scale / self.softcap.unwrap_or(1.0));
        for score in scores {
            *score = simd.mul_f32s(*score, scale);
            if let Some(cap) = self.softcap {
                *score = simd.mul_f32s(simd.splat_f32s(cap), tanh(simd, *score));
            }
        }
    }

    /// Applies ALiBi and the window. `place` gives each score's slope and its key's distance from its query.
    #[inline(always)]
    pub fn position(&self, scores: &mut [f32], place: impl Iterator<Item = (f32, i32)>) {
        for (score, (slope, distance)) in scores.iter_mut().zip(place) {
            let seen = (distance >= self.seen[0]) & (distance <= self.seen[1]);
            *score = if seen { *score - slope * distance.abs() as f32 } else { f32::NEG_INFINITY };
        }
    }

    /// The weights of scores, against a base at least as large. Subtracting first keeps huge scores finite.
    #[inline(always)]
    pub fn weights<S: Simd, const N: usize>(&self, simd: S, mut scores: [S::f32s; N], base: S::f32s) -> [S::f32s; N] {
        let rate = simd.splat_f32s((self.late_scale * LOG2_E).min(f32::MAX));
        for score in &mut scores {
            *score = simd.mul_f32s(simd.sub_f32s(*score, base), rate);
        }
        exp2_each(simd, scores)
    }

    /// A row's log-sum-exp, for those who want it, and the factor that normalises its output.
    #[inline(always)]
    pub fn finish(&self, peak: f32, sum: f32, sink: Option<f32>) -> (impl Fn() -> f32, f32) {
        let peak = if sum == 0.0 { f64::NEG_INFINITY } else { f64::from(peak) * f64::from(self.late_scale) };
        let (base, share, total) = match sink.map(f64::from).filter(|&sink| sink != f64::NEG_INFINITY) {
            None => (peak, 1.0, sum.into()),
            Some(sink) => {
                let (base, share) = (peak.max(sink), (peak - peak.max(sink)).exp());
                (base, share, share * f64::from(sum) + (sink - base).exp())
            }
        };
        (move || (base + total.ln()) as f32, if total == 0.0 { 0.0 } else { (share / total) as f32 })
    }
}

/// Selects rather than adds where a key is hidden, because its score may be NaN.
#[inline(always)]
pub(super) fn biased(score: f32, bias: f32) -> f32 {
    if bias == f32::NEG_INFINITY { bias } else { score + bias }
}

#[inline(always)]
fn tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Near zero the quotient loses its digits to cancellation, and the Taylor series takes over.
    const SERIES: [f32; 6] =
        [21_844.0 / 6_081_075.0, -1382.0 / 155_925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0];
    let (magnitude, square, one) = (simd.abs_f32s(x), simd.mul_f32s(x, x), simd.splat_f32s(1.0));
    let decay = exp2(simd, simd.mul_f32s(magnitude, simd.splat_f32s(-2.0 * LOG2_E)));
    let far = simd.div_f32s(simd.sub_f32s(one, decay), simd.add_f32s(one, decay));
    let far = simd.or_f32s(far, simd.and_f32s(x, simd.splat_f32s(-0.0)));
    let mut series = simd.splat_f32s(SERIES[0]);
    for &coefficient in &SERIES[1..] {
        series = simd.mul_add_e_f32s(series, square, simd.splat_f32s(coefficient));
    }
    let near = simd.mul_add_e_f32s(simd.mul_f32s(series, square), x, x);
    simd.select_f32s(simd.less_than_f32s(magnitude, simd.splat_f32s(0.4)), near, far)
}
