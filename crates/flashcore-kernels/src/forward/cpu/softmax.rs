//! The online softmax: weights are taken against the largest logit so far, and earlier sums are corrected as it grows.

use flashcore_runtime::cpu::{Packing, Simd, mul_add, pair_up};

use crate::cpu::{Fragment, VECTORS_AT_ONCE, Weigher};

/// With this many registers, twice [`VECTORS_AT_ONCE`] fit beside the constants.
const WIDE_REGISTERS: usize = 32;

/// In each lane, its row's largest logit so far, and the sum of weights against that.
pub(super) struct Softmax<'a, S: Simd> {
    pub row_max: &'a mut S::f32s,
    pub sum: &'a mut S::f32s,
}

impl<S: Simd> Softmax<'_, S> {
    /// Turns logits into weights, which as pairs take the first half of their vectors.
    /// Returns what the earlier output must be multiplied by.
    #[inline(always)]
    pub fn update(self, simd: S, weigher: Weigher, packing: Packing, scores: &mut impl Fragment<S>) -> S::f32s {
        let row_max = largest(simd, *self.row_max, scores);
        let zero = simd.splat_f32s(0.0);
        // A row that has seen no key would otherwise take -∞ from -∞.
        let base = simd.select_f32s(simd.equal_f32s(row_max, simd.splat_f32s(f32::NEG_INFINITY)), zero, row_max);
        let [correction] = weigher.of_each(simd, [simd.sub_f32s(*self.row_max, base)]);

        let mut sum = zero;
        let mut first = 0;
        while const { S::REGISTER_COUNT >= WIDE_REGISTERS } && first + 2 * VECTORS_AT_ONCE <= scores.len() {
            sum = weigh::<S, { 2 * VECTORS_AT_ONCE }>(simd, weigher, packing, scores, first, base, sum);
            first += 2 * VECTORS_AT_ONCE;
        }
        while first < scores.len() {
            sum = weigh::<S, VECTORS_AT_ONCE>(simd, weigher, packing, scores, first, base, sum);
            first += VECTORS_AT_ONCE;
        }
        *self.row_max = row_max;
        // A whole row's sum is 0 or at least 1, so correcting it cannot underflow. One lane's part of it could.
        *self.sum = mul_add(simd, *self.sum, correction, scores.sum_of_row(simd, sum));
        correction
    }
}

/// Turns `N` vectors of logits from `first` on into weights against `base`, and returns `sum` with those added.
#[inline(always)]
fn weigh<S: Simd, const N: usize>(
    simd: S,
    weigher: Weigher,
    packing: Packing,
    scores: &mut impl Fragment<S>,
    first: usize,
    base: S::f32s,
    mut sum: S::f32s,
) -> S::f32s {
    let mut distances = scores.load::<N>(first);
    for distance in &mut distances {
        *distance = simd.sub_f32s(*distance, base);
    }
    let mut weights = weigher.of_each(simd, distances);
    // The order of these additions does not depend on `N`, so neither do a row's bits.
    for &[a, b, c, d] in weights.as_chunks::<VECTORS_AT_ONCE>().0 {
        sum = simd.add_f32s(sum, simd.add_f32s(simd.add_f32s(a, b), simd.add_f32s(c, d)));
    }
    match packing {
        Packing::F32 => scores.store(first, &weights),
        Packing::Bf16Pairs => {
            for pair in 0..N / 2 {
                weights[pair] = pair_up(simd, weights[2 * pair], weights[2 * pair + 1]);
            }
            scores.store(first / 2, &weights[..N / 2]);
        }
    }
    sum
}

/// The largest of each row's logits and its `row_max`.
#[inline(always)]
fn largest<S: Simd>(simd: S, row_max: S::f32s, scores: &mut impl Fragment<S>) -> S::f32s {
    let mut row_maxes = [row_max; VECTORS_AT_ONCE];
    for group in 0..scores.len() / VECTORS_AT_ONCE {
        for (row_max, logits) in row_maxes.iter_mut().zip(scores.load::<VECTORS_AT_ONCE>(group * VECTORS_AT_ONCE)) {
            *row_max = simd.max_f32s(*row_max, logits);
        }
    }
    let [a, b, c, d] = row_maxes;
    scores.largest_of_row(simd, simd.max_f32s(simd.max_f32s(a, b), simd.max_f32s(c, d)))
}
