//! The two products of a panel of queries with a tile of keys: one that sums over columns into a line for each key, and
//! one that sums over the keys. Both leave out the keys that a vector of queries does not see.

use std::ops::Range;

use flashcore_runtime::cpu::{ColumnMajor, PANEL_VECTORS, Panel, Rhs, RowMajor, Simd, accum, gemm, tile_rows};

use super::fragment::{AcrossQueries, VECTORS_AT_ONCE};
use super::packed::Packed;
use super::prefetcher::Prefetcher;
use super::rows::TILE_KEYS;
use super::visibility::Tile;

/// Those of a block's `rows` that one panel has.
#[inline(always)]
pub(crate) fn panel_rows(panel: usize, rows: usize, lanes: usize) -> Range<usize> {
    // One vector alone multiplies slowly, so the last two panels share four evenly.
    let first_row = |panel: usize| {
        let first = rows.min(panel * PANEL_VECTORS * lanes);
        let has_one_vector = (1..=lanes).contains(&(rows - first));
        if panel > 0 && has_one_vector { first - lanes } else { first }
    };
    first_row(panel)..first_row(panel + 1)
}

/// The keys of a tile that each vector of a panel takes. Under a causal mask, each takes more than the one before.
#[derive(Clone, Copy)]
pub(crate) struct KeyRanges {
    vectors: usize,
    /// A multiple of the lanes.
    start: usize,
    ends: [usize; PANEL_VECTORS],
}

impl KeyRanges {
    /// The least that hold all of a tile's `keys` which these rows see, if they see any.
    #[inline(always)]
    pub fn new<S: Simd>(tile: &Tile, rows: usize, keys: usize) -> Option<Self> {
        let vectors = rows.div_ceil(S::F32_LANES);
        let Some(visible) = tile.visible else { return Some(Self { vectors, start: 0, ends: [keys; PANEL_VECTORS] }) };
        let mut seen = 0;
        let mut ends = [0; PANEL_VECTORS];
        for (vector, end) in ends.iter_mut().enumerate() {
            let first_row = vector * S::F32_LANES;
            for (lane, &keys) in visible[first_row..first_row + S::F32_LANES].iter().enumerate() {
                seen |= if first_row + lane < rows { keys } else { 0 };
            }
            *end = TILE_KEYS - seen.leading_zeros() as usize;
        }
        if seen == 0 {
            return None;
        }
        let start = seen.trailing_zeros() as usize / S::F32_LANES * S::F32_LANES;
        Some(Self { vectors, start, ends: ends.map(|end| end.max(start)) })
    }

    /// The keys that any vector takes.
    #[inline(always)]
    pub fn keys(self) -> Range<usize> {
        self.start..self.ends[PANEL_VECTORS - 1]
    }

    /// A fragment has whole groups of keys, so a few more are scored, and then hidden.
    #[inline(always)]
    fn scored_end(self, vector: usize) -> usize {
        self.ends[vector].next_multiple_of(VECTORS_AT_ONCE)
    }

    /// One vector's part of `scores`, which has a line for each key of the tile.
    #[inline(always)]
    pub fn fragment<S: Simd>(self, scores: &mut [Panel<S>], vector: usize) -> AcrossQueries<'_, S> {
        AcrossQueries { lines: &mut scores[self.start..self.scored_end(vector)], vector, first_key: self.start }
    }

    /// The steps that a [`Prefetcher`] takes during both products, if the second has this many columns.
    #[inline(always)]
    pub fn prefetch_steps<S: Simd>(self, columns: usize) -> usize {
        (self.scored_end(PANEL_VECTORS - 1) - self.start + columns) / tile_rows(S::F32_LANES)
    }

    /// `Sᵀ = K·Qᵀ`, one range of keys at a time. `queries` has a line for each k step, and this least magnitude.
    ///
    /// # Safety
    /// `S` comes from an instruction set that has the packing of `k`.
    #[inline(always)]
    pub unsafe fn score<S: Simd>(
        self,
        simd: S,
        scores: &mut [Panel<S>],
        k: &Packed<S>,
        (queries, least_magnitude): (&[Panel<S>], f32),
        prefetcher: &Prefetcher,
    ) {
        let mut start = self.start;
        for first_vector in 0..self.vectors {
            let end = self.scored_end(first_vector);
            if start == end {
                continue;
            }
            // SAFETY: the caller's promise.
            unsafe {
                gemm(
                    simd,
                    &mut scores[start..end],
                    self.vectors - first_vector,
                    k.lhs::<RowMajor>(start, least_magnitude),
                    QueryLines { lines: queries, first_vector, prefetcher },
                    accum::Replace,
                );
            }
            start = end;
        }
    }

    /// `Oᵀ = Oᵀ·corrections + Vᵀ·Pᵀ`. `out` has a line for each column of `v`, and `weights` are where the scores were.
    ///
    /// # Safety
    /// `S` comes from an instruction set that has the packing of `v`.
    #[inline(always)]
    pub unsafe fn add_weighted<S: Simd>(
        self,
        simd: S,
        (out, corrections): (&mut [Panel<S>], Panel<S>),
        v: &Packed<S>,
        weights: &[Panel<S>],
        prefetcher: &Prefetcher,
    ) {
        // A weight that is too small to count beside the largest may be flushed.
        const LARGEST_WEIGHT: f32 = 1.0;
        let packing = v.packing();
        let ends = self.ends.map(|end| packing.packed_len(end - self.start));
        // SAFETY: the caller's promise.
        unsafe {
            gemm(
                simd,
                out,
                self.vectors,
                v.lhs::<ColumnMajor>(packing.packed_len(self.start), LARGEST_WEIGHT),
                WeightLines { lines: &weights[self.start..][..ends[PANEL_VECTORS - 1]], ends, prefetcher },
                accum::Rescale(corrections),
            );
        }
    }
}

#[derive(Clone, Copy)]
struct QueryLines<'a, S: Simd> {
    lines: &'a [Panel<S>],
    first_vector: usize,
    prefetcher: &'a Prefetcher<'a>,
}

#[derive(Clone, Copy)]
struct WeightLines<'a, S: Simd> {
    lines: &'a [Panel<S>],
    ends: [usize; PANEL_VECTORS],
    prefetcher: &'a Prefetcher<'a>,
}

impl<S: Simd> Rhs<S> for QueryLines<'_, S> {
    #[inline(always)]
    fn steps(self) -> usize {
        self.lines.len()
    }

    #[inline(always)]
    fn first_vector(self) -> usize {
        self.first_vector
    }

    #[inline(always)]
    unsafe fn line(self, step: usize) -> *const Panel<S> {
        // SAFETY: the caller's promise.
        unsafe { self.lines.as_ptr().add(step) }
    }

    #[inline(always)]
    fn start_rows(self, _: Range<usize>) {
        self.prefetcher.step();
    }
}

impl<S: Simd> Rhs<S> for WeightLines<'_, S> {
    #[inline(always)]
    fn steps(self) -> usize {
        self.lines.len()
    }

    #[inline(always)]
    fn end_of(self, vector: usize) -> usize {
        self.ends[vector]
    }

    #[inline(always)]
    unsafe fn line(self, step: usize) -> *const Panel<S> {
        // SAFETY: the caller's promise.
        unsafe { self.lines.as_ptr().add(step) }
    }

    #[inline(always)]
    fn start_rows(self, _: Range<usize>) {
        self.prefetcher.step();
    }
}
