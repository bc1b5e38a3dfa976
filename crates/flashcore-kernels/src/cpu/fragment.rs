//! Vectors of a tile's scores that know the row and the key of each lane. The score rules and the softmax are written
//! over this, so they serve both ways to lay scores out.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use flashcore_runtime::cpu::{PANEL_VECTORS, Packing, Panel, Simd, columns_of_square, mul_add, pair_up};
use flashcore_runtime::with_format;

use super::rows::{MAX_ROWS, Rows, TILE_KEYS};
use crate::expression::Strided;

/// The online softmax takes a multiple of this many vectors. Taking them together overlaps their latencies.
pub(crate) const VECTORS_AT_ONCE: usize = 4;

/// Rows are counted from the first of the tile's block, and keys from the tile's first.
pub(crate) trait Fragment<S: Simd> {
    const HAS_KEYS_ALONG_LANES: bool;

    fn first_key(&self) -> usize;

    /// Where its vectors lie.
    fn strided(&mut self) -> Strided<S>;

    /// Its count of vectors.
    fn len(&self) -> usize;

    fn vector(&mut self, index: usize) -> &mut S::f32s;

    /// Its vectors from `first` on.
    fn load<const N: usize>(&self, first: usize) -> [S::f32s; N];

    fn store(&mut self, first: usize, vectors: &[S::f32s]);

    /// The rows that its lanes have, or would have if the block were longer.
    fn rows(&self) -> Range<usize>;

    /// In each lane, the value of its row.
    fn of_rows(&self, simd: S, values: &[f32; MAX_ROWS]) -> S::f32s;

    /// In each lane of a vector, its key.
    fn keys(&self, simd: S, index: usize) -> S::f32s;

    /// Multiplies each score by `scale`, and adds its entry of `bias`. `spare` has a tile's keys for each of its rows.
    fn add_bias(&mut self, simd: S, bias: &Rows, scale: f32, spare: &mut [S::f32s]);

    /// Sets each score to -∞ unless its row has the bit of its key.
    fn hide(&mut self, simd: S, visible: &[u64; MAX_ROWS]);

    /// In each lane, the largest of `values` among the lanes of its row.
    fn largest_of_row(&self, simd: S, values: S::f32s) -> S::f32s;

    /// In each lane, the sum of `values` over the lanes of its row.
    fn sum_of_row(&self, simd: S, values: S::f32s) -> S::f32s;
}

#[inline(always)]
fn from_lanes<S: Simd>(value_of: impl Fn(usize) -> u32) -> S::u32s {
    let mut vector = [S::u32s::zeroed()];
    for (lane, value) in cast_slice_mut::<_, u32>(&mut vector).iter_mut().enumerate() {
        *value = value_of(lane);
    }
    vector[0]
}

/// Selects rather than adds -∞, because a hidden score may be NaN.
#[inline(always)]
fn hide_where_zero<S: Simd>(simd: S, bits: S::u32s, scores: &mut S::f32s) {
    let is_hidden = simd.equal_u32s(bits, simd.splat_u32s(0));
    *scores = simd.select_f32s(is_hidden, simd.splat_f32s(f32::NEG_INFINITY), *scores);
}

#[inline(always)]
fn biased<S: Simd>(simd: S, scores: S::f32s, scale: f32, bias: S::f32s) -> S::f32s {
    let hidden = simd.splat_f32s(f32::NEG_INFINITY);
    // A hidden score may be NaN, so adding -∞ would not do.
    simd.select_f32s(simd.equal_f32s(bias, hidden), hidden, mul_add(simd, scores, simd.splat_f32s(scale), bias))
}

/// One vector of each line of a panel. A lane is a row, and a line a key.
pub(crate) struct AcrossQueries<'a, S: Simd> {
    pub lines: &'a mut [Panel<S>],
    pub vector: usize,
    /// The key of the first line, which is a multiple of the lanes.
    pub first_key: usize,
}

impl<S: Simd> AcrossQueries<'_, S> {
    /// Rounds each two keys' values to a pair. Those take the first half of the lines.
    #[inline(always)]
    pub fn pair_up(&mut self, simd: S) {
        for pair in 0..self.len() / 2 {
            let [first, second] = self.load(2 * pair);
            *self.vector(pair) = pair_up(simd, first, second);
        }
    }
}

impl<S: Simd> Fragment<S> for AcrossQueries<'_, S> {
    const HAS_KEYS_ALONG_LANES: bool = false;

    #[inline(always)]
    fn first_key(&self) -> usize {
        self.first_key
    }

    #[inline(always)]
    fn strided(&mut self) -> Strided<S> {
        assert!(self.vector < PANEL_VECTORS);
        Strided::new(self.lines.as_mut_ptr().cast::<S::f32s>().wrapping_add(self.vector), PANEL_VECTORS)
    }

    #[inline(always)]
    fn len(&self) -> usize {
        self.lines.len()
    }

    #[inline(always)]
    fn vector(&mut self, index: usize) -> &mut S::f32s {
        &mut self.lines[index][self.vector]
    }

    #[inline(always)]
    fn load<const N: usize>(&self, first: usize) -> [S::f32s; N] {
        let lines = &self.lines[first..first + N];
        std::array::from_fn(|at| lines[at][self.vector])
    }

    #[inline(always)]
    fn store(&mut self, first: usize, vectors: &[S::f32s]) {
        for (line, &vector) in self.lines[first..first + vectors.len()].iter_mut().zip(vectors) {
            line[self.vector] = vector;
        }
    }

    #[inline(always)]
    fn rows(&self) -> Range<usize> {
        self.vector * S::F32_LANES..(self.vector + 1) * S::F32_LANES
    }

    #[inline(always)]
    fn of_rows(&self, _: S, values: &[f32; MAX_ROWS]) -> S::f32s {
        bytemuck::pod_read_unaligned(cast_slice(&values[self.rows()]))
    }

    #[inline(always)]
    fn keys(&self, simd: S, index: usize) -> S::f32s {
        simd.splat_f32s((self.first_key + index) as i32 as f32)
    }

    #[inline(always)]
    fn add_bias(&mut self, simd: S, bias: &Rows, scale: f32, spare: &mut [S::f32s]) {
        bias.pack_along(simd, Packing::F32, self.rows(), spare, TILE_KEYS / S::F32_LANES);
        for first in (0..self.len()).step_by(S::F32_LANES) {
            let biases = columns_of_square(simd, &cast_slice(spare)[self.first_key + first..], TILE_KEYS);
            for (at, &bias) in biases[..S::F32_LANES].iter().enumerate() {
                if first + at < self.len() {
                    let scores = self.vector(first + at);
                    *scores = biased(simd, *scores, scale, bias);
                }
            }
        }
    }

    #[inline(always)]
    fn hide(&mut self, simd: S, visible: &[u64; MAX_ROWS]) {
        if self.lines.is_empty() {
            return;
        }
        let visible = &visible[self.rows()];
        let seen_by_all = visible.iter().fold(u64::MAX, |all, bits| all & bits);
        let own_keys = u64::MAX >> (TILE_KEYS - self.lines.len()) << self.first_key;
        // A lane holds 32 bits, so it takes each half of the tile in turn.
        for half in [0, 32] {
            let unseen = ((own_keys & !seen_by_all) >> half) as u32;
            if unseen == 0 {
                continue;
            }
            let keys = half + unseen.trailing_zeros() as usize..half + 32 - unseen.leading_zeros() as usize;
            let bits = from_lanes::<S>(|lane| (visible[lane] >> half) as u32);
            let mut own_bit = simd.splat_u32s(1 << unseen.trailing_zeros());
            for line in &mut self.lines[keys.start - self.first_key..keys.end - self.first_key] {
                hide_where_zero(simd, simd.and_u32s(bits, own_bit), &mut line[self.vector]);
                own_bit = simd.add_u32s(own_bit, own_bit);
            }
        }
    }

    #[inline(always)]
    fn largest_of_row(&self, _: S, values: S::f32s) -> S::f32s {
        values
    }

    #[inline(always)]
    fn sum_of_row(&self, _: S, values: S::f32s) -> S::f32s {
        values
    }
}

/// One row's scores for a whole tile. A lane is a key.
pub(crate) struct AlongKeys<'a, S: Simd> {
    pub scores: &'a mut [S::f32s],
    pub row: usize,
}

impl<S: Simd> Fragment<S> for AlongKeys<'_, S> {
    const HAS_KEYS_ALONG_LANES: bool = true;

    #[inline(always)]
    fn first_key(&self) -> usize {
        0
    }

    #[inline(always)]
    fn strided(&mut self) -> Strided<S> {
        Strided::new(self.scores[..TILE_KEYS / S::F32_LANES].as_mut_ptr(), 1)
    }

    #[inline(always)]
    fn len(&self) -> usize {
        TILE_KEYS / S::F32_LANES
    }

    #[inline(always)]
    fn vector(&mut self, index: usize) -> &mut S::f32s {
        &mut self.scores[index]
    }

    #[inline(always)]
    fn load<const N: usize>(&self, first: usize) -> [S::f32s; N] {
        let scores = &self.scores[first..first + N];
        std::array::from_fn(|at| scores[at])
    }

    #[inline(always)]
    fn store(&mut self, first: usize, vectors: &[S::f32s]) {
        self.scores[first..first + vectors.len()].copy_from_slice(vectors);
    }

    #[inline(always)]
    fn rows(&self) -> Range<usize> {
        self.row..self.row + 1
    }

    #[inline(always)]
    fn of_rows(&self, simd: S, values: &[f32; MAX_ROWS]) -> S::f32s {
        simd.splat_f32s(values[self.row])
    }

    #[inline(always)]
    fn keys(&self, simd: S, index: usize) -> S::f32s {
        simd.transmute_f32s_u32s(from_lanes::<S>(|lane| ((index * S::F32_LANES + lane) as i32 as f32).to_bits()))
    }

    #[inline(always)]
    fn add_bias(&mut self, simd: S, bias: &Rows, scale: f32, _: &mut [S::f32s]) {
        with_format!(bias.format(), T => for (index, scores) in self.scores.iter_mut().enumerate() {
            // SAFETY: the rows hold `T`.
            *scores = biased(simd, *scores, scale, unsafe { bias.vector::<S, T>(simd, self.row, index * S::F32_LANES) });
        });
    }

    #[inline(always)]
    fn hide(&mut self, simd: S, visible: &[u64; MAX_ROWS]) {
        let own_bit = from_lanes::<S>(|lane| 1 << lane);
        for index in 0..self.len() {
            let bits = simd.splat_u32s((visible[self.row] >> (index * S::F32_LANES)) as u32);
            hide_where_zero(simd, simd.and_u32s(bits, own_bit), self.vector(index));
        }
    }

    #[inline(always)]
    fn largest_of_row(&self, simd: S, values: S::f32s) -> S::f32s {
        simd.splat_f32s(simd.reduce_max_f32s(values))
    }

    #[inline(always)]
    fn sum_of_row(&self, simd: S, values: S::f32s) -> S::f32s {
        simd.splat_f32s(simd.reduce_sum_f32s(values))
    }
}
