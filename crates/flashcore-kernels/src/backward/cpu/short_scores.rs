//! A block's scores with a tile of keys, with keys along the vector lanes: from dot products to weights and their
//! gradients. A mask's rows and those of its gradient lie the same way, so nothing is transposed.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use flashcore_runtime::bf16;
use flashcore_runtime::cpu::{Arena, MAX_LANES, Packing, Simd, Stored, mul_add, outlined, pair_up};

use super::facts::BlockFacts;
use super::mask_sums::MaskSums;
use super::scores::weights_of;
use crate::backward::rows::{HostRows, RowFacts};
use crate::cpu::{Block, CpuInputs, MAX_ROWS, Rows, TILE_KEYS, VECTORS_AT_ONCE};

/// The rows and the keys of a [`Trapezoid`]'s parts are multiples of this.
const GRAIN: usize = MAX_LANES;
const LANE_BITS: [u32; MAX_LANES] = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768];

/// The scores of a tile that are computed: runs of rows, each with more of the first keys than the one before. Under a
/// causal mask that leaves out most of what is hidden.
pub(super) struct Trapezoid {
    /// Where each part's rows and keys end.
    ends: [[usize; 2]; MAX_ROWS / GRAIN],
    count: usize,
}

impl Trapezoid {
    #[inline(always)]
    pub fn whole(rows: usize, keys: usize) -> Self {
        Self { ends: [[rows, keys]; _], count: 1 }
    }

    /// The least that holds every visible score. `visible` has a bit for each of the `keys`, for each row.
    #[inline(always)]
    pub fn around(visible: &[u64], keys: usize) -> Self {
        let mut trapezoid = Self { ends: [[0; 2]; _], count: 0 };
        let mut seen = 0;
        let mut rows = 0;
        for run in visible.chunks(GRAIN) {
            seen = run.iter().fold(seen, |seen, bits| seen | bits);
            rows += run.len();
            let own_keys = keys.min((TILE_KEYS - seen.leading_zeros() as usize).next_multiple_of(GRAIN));
            if trapezoid.count == 0 || own_keys > trapezoid.keys() {
                trapezoid.count += 1;
            }
            trapezoid.ends[trapezoid.count - 1] = [rows, own_keys];
        }
        trapezoid
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.ends[self.count - 1][0]
    }

    /// The keys that any row has.
    #[inline(always)]
    pub fn keys(&self) -> usize {
        self.ends[self.count - 1][1]
    }

    /// The rows and the keys of each part.
    #[inline(always)]
    pub fn parts(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let first_row = |part: usize| if part == 0 { 0 } else { self.ends[part - 1][0] };
        (0..self.count).map(move |part| (first_row(part)..self.ends[part][0], self.ends[part][1]))
    }
}

/// Dropout's random words for a block and a tile.
pub(super) struct DropoutWords {
    queries: [u32; MAX_ROWS],
    keys: [u32; TILE_KEYS],
    threshold: u32,
    gain: f32,
}

impl DropoutWords {
    #[inline(always)]
    pub fn new(inputs: &CpuInputs, block: &Block, first_key: usize) -> Option<Self> {
        let (dropout, seed) = inputs.dropout()?;
        let mut keys = [0; TILE_KEYS];
        for (key, word) in keys.iter_mut().enumerate() {
            *word = seed.key_word(block.sequence.skipped_keys + first_key + key);
        }
        let queries = block.map(|query| seed.query_word(query.sequence.index, query.head, query.position));
        Some(Self { queries, keys, threshold: dropout.threshold, gain: inputs.dropout_gain() })
    }
}

/// What turns a tile's dot products into weights.
pub(super) struct Softmax<'a> {
    pub rows: usize,
    pub scale: f32,
    /// A bit for each key that each row sees. A row past the block's has none.
    pub visible: &'a [u64; MAX_ROWS],
    pub bias: Option<&'a Rows>,
    pub dropout: Option<&'a DropoutWords>,
    pub facts: &'a BlockFacts,
    /// Whether the weights before dropout are wanted, for exact deltas.
    pub keeps_weights: bool,
}

/// Each row's sums of its weights and of its logits' gradients, which give its exact delta.
pub(super) struct RowSums([[f32; 2]; MAX_ROWS]);

impl RowSums {
    pub const ZERO: Self = Self([[0.0; 2]; MAX_ROWS]);

    /// What each row's delta exceeds the exact one by.
    pub fn delta_errors(&self, rows: &HostRows, block: &Block, facts: &BlockFacts) -> [f32; MAX_ROWS] {
        let mut errors = [0.0; MAX_ROWS];
        block.for_each(|row, query| {
            let own = RowFacts { row_max: 0.0, log_sum: facts.log_sums[row].into(), delta: facts.deltas[row].into() };
            let [weights, gradients] = self.0[row];
            errors[row] = (own.delta - rows.exact_delta(&query, &own, weights.into(), gradients.into())) as f32;
        });
        errors
    }
}

/// Three matrices with a row for each query.
pub(super) struct Scores<'a, S: Simd> {
    simd: S,
    /// The vectors of a row.
    pub pitch: usize,
    /// `S`, and then `P` after dropout.
    pub weights: &'a mut [S::f32s],
    /// `dP`, and then `dS`.
    pub gradients: &'a mut [S::f32s],
    /// The bias; then `P` before dropout, if that is kept; and in the end `dS` in pairs along the keys.
    pub spare: &'a mut [S::f32s],
}

impl<'a, S: Simd> Scores<'a, S> {
    const MATRIX_VECTORS: usize = MAX_ROWS * TILE_KEYS / S::F32_LANES;
    /// What it takes of an arena.
    pub const VECTORS: usize = 3 * Self::MATRIX_VECTORS;

    #[inline(always)]
    pub fn new(simd: S, arena: &mut Arena<'a>) -> Self {
        let weights = arena.take(Self::MATRIX_VECTORS);
        let gradients = arena.take(Self::MATRIX_VECTORS);
        Self { simd, pitch: 0, weights, gradients, spare: arena.take(Self::MATRIX_VECTORS) }
    }

    /// Turns `S` and `dP` into `P` and `dS`. Lanes past the keys, and rows up to a whole group, get zeros.
    #[inline(always)]
    pub fn differentiate(&mut self, softmax: &Softmax, trapezoid: &Trapezoid) {
        let Self { simd, pitch, .. } = *self;
        if let Some(bias) = softmax.bias {
            bias.pack_along(simd, Packing::F32, 0..softmax.rows, self.spare, pitch);
        }
        outlined(
            simd,
            #[inline(always)]
            || {
                let padding = softmax.rows * pitch..softmax.rows.next_multiple_of(VECTORS_AT_ONCE) * pitch;
                self.weights[padding.clone()].fill(simd.splat_f32s(0.0));
                self.gradients[padding].fill(simd.splat_f32s(0.0));
                for (rows, keys) in trapezoid.parts() {
                    for row in rows.step_by(VECTORS_AT_ONCE) {
                        self.differentiate_rows(softmax, row, keys.div_ceil(S::F32_LANES));
                    }
                }
            },
        );
    }

    /// One vector of each of a group of rows at a time, so that their latencies overlap.
    #[inline(always)]
    fn differentiate_rows(&mut self, softmax: &Softmax, first_row: usize, vectors: usize) {
        let Self { simd, pitch, .. } = *self;
        let zero = simd.splat_f32s(0.0);
        let hidden = simd.splat_f32s(f32::NEG_INFINITY);
        let scale = simd.splat_f32s(softmax.scale);
        let lane_bits: S::u32s = pod_read_unaligned(cast_slice(&LANE_BITS[..S::F32_LANES]));
        let rows = first_row..first_row + VECTORS_AT_ONCE;
        let visible = &softmax.visible[rows.clone()];
        let log_sums = &softmax.facts.log_sums[rows.clone()];
        let deltas = &softmax.facts.deltas[rows.clone()];
        assert!(vectors <= pitch);
        let places = rows.start * pitch..rows.end * pitch;
        let weights = self.weights[places.clone()].as_mut_ptr();
        let gradients = self.gradients[places.clone()].as_mut_ptr();
        let spare = self.spare[places].as_mut_ptr();
        for vector in 0..vectors {
            let mut powers = [zero; VECTORS_AT_ONCE];
            for (at, power) in powers.iter_mut().enumerate() {
                // SAFETY: each matrix has this vector of the group's rows.
                let (score, bias) = unsafe { (*weights.add(at * pitch + vector), spare.add(at * pitch + vector)) };
                let log_sum = simd.splat_f32s(log_sums[at]);
                *power = if softmax.bias.is_some() {
                    // SAFETY: as above.
                    let bias = unsafe { *bias };
                    // A hidden score may be NaN, so adding -∞ would not do.
                    let logit = mul_add(simd, score, scale, bias);
                    simd.select_f32s(simd.equal_f32s(bias, hidden), hidden, simd.sub_f32s(logit, log_sum))
                } else {
                    mul_add(simd, score, scale, simd.neg_f32s(log_sum))
                };
                let bits = simd.and_u32s(simd.splat_u32s((visible[at] >> (vector * S::F32_LANES)) as u32), lane_bits);
                *power = simd.select_f32s(simd.equal_u32s(bits, simd.splat_u32s(0)), hidden, *power);
            }
            for (at, &weight) in weights_of(simd, powers).iter().enumerate() {
                let place = at * pitch + vector;
                let delta = simd.splat_f32s(deltas[at]);
                // SAFETY: as above.
                let (kept_weight, gradient) = unsafe { (&mut *weights.add(place), &mut *gradients.add(place)) };
                if let Some(dropout) = softmax.dropout {
                    let key_words =
                        pod_read_unaligned(cast_slice(&dropout.keys[vector * S::F32_LANES..][..S::F32_LANES]));
                    let products = simd.mul_u32s(key_words, simd.splat_u32s(dropout.queries[first_row + at]));
                    let is_kept = simd.greater_than_u32s(products, simd.splat_u32s(dropout.threshold));
                    *kept_weight = simd.select_f32s(is_kept, weight, zero);
                    let by_value = simd.mul_f32s(*kept_weight, simd.splat_f32s(dropout.gain));
                    *gradient = mul_add(simd, by_value, *gradient, simd.mul_f32s(weight, simd.neg_f32s(delta)));
                } else {
                    *kept_weight = weight;
                    *gradient = simd.mul_f32s(weight, simd.sub_f32s(*gradient, delta));
                }
                if softmax.keeps_weights {
                    // SAFETY: as above.
                    unsafe { *spare.add(place) = weight };
                }
            }
        }
    }

    /// The weights were kept.
    #[inline(always)]
    pub fn add_to_sums(&self, sums: &mut RowSums, trapezoid: &Trapezoid) {
        let Self { simd, pitch, .. } = *self;
        outlined(
            simd,
            #[inline(always)]
            || {
                for (rows, keys) in trapezoid.parts() {
                    for row in rows {
                        for (sum, matrix) in sums.0[row].iter_mut().zip([&self.spare, &self.gradients]) {
                            let mut lanes = simd.splat_f32s(0.0);
                            for &vector in &matrix[row * pitch..][..keys.div_ceil(S::F32_LANES)] {
                                lanes = simd.add_f32s(lanes, vector);
                            }
                            *sum += simd.reduce_sum_f32s(lanes);
                        }
                    }
                }
            },
        );
    }

    /// Adds `dS` to the mask's gradient, with exact deltas if there are `delta_errors`. The weights were then kept.
    ///
    /// # Safety
    /// The scores are those of the block from `first_key` on, and no other thread is using their entries.
    #[inline(always)]
    pub unsafe fn add_to_mask(
        &mut self,
        d_mask: MaskSums,
        (block, first_key): (&Block, usize),
        trapezoid: &Trapezoid,
        delta_errors: Option<&[f32; MAX_ROWS]>,
    ) {
        let Self { simd, pitch, .. } = *self;
        outlined(
            simd,
            #[inline(always)]
            || {
                for (rows, keys) in trapezoid.parts() {
                    block.part(rows.clone()).for_each(
                        #[inline(always)]
                        |row, query| {
                            let row = rows.start + row;
                            let places = row * pitch..row * pitch + keys.div_ceil(S::F32_LANES);
                            let mut gradients = &self.gradients[places.clone()];
                            if let Some(errors) = delta_errors {
                                let exact = &mut self.spare[places];
                                for (exact, &rough) in exact.iter_mut().zip(gradients) {
                                    *exact = mul_add(simd, *exact, simd.splat_f32s(errors[row]), rough);
                                }
                                gradients = exact;
                            }
                            // SAFETY: the caller's promise.
                            unsafe { d_mask.add(&query, first_key, &cast_slice(gradients)[..keys]) };
                        },
                    );
                }
            },
        );
    }

    /// Rounds `dS` into `spare` in pairs of keys, and then `P` and `dS` in their own places to pairs of rows.
    #[inline(always)]
    pub fn pair_up(&mut self, trapezoid: &Trapezoid) {
        let Self { simd, pitch, .. } = *self;
        outlined(
            simd,
            #[inline(always)]
            || {
                let halves = cast_slice_mut::<_, bf16>(self.spare);
                for (rows, keys) in trapezoid.parts() {
                    for row in rows.step_by(2) {
                        for vector in 0..keys.div_ceil(S::F32_LANES) {
                            let [first, second] = [row * pitch + vector, (row + 1) * pitch + vector];
                            for place in [first, second] {
                                let halves = &mut halves[place * S::F32_LANES..][..S::F32_LANES];
                                // SAFETY: the slice has a value for each lane.
                                unsafe { bf16::store(simd, halves.as_mut_ptr(), self.gradients[place]) };
                            }
                            for matrix in [&mut *self.weights, &mut *self.gradients] {
                                matrix[row / 2 * pitch + vector] = pair_up(simd, matrix[first], matrix[second]);
                            }
                        }
                    }
                }
            },
        );
    }
}
