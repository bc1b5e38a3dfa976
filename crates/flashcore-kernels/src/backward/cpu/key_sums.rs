//! The sums that become `d_k` or `d_v`, and the product over queries that adds to them.
//!
//! Here a row's columns lie along the vector lanes, in strips of up to a panel's width. A tile has a line for each of
//! its keys in one strip, and then in the next.

use std::ops::Range;

use flashcore_runtime::cpu::{Lhs, PANEL_VECTORS, Panel, RowMajor, Simd, StridedRhs, accum, gemm};

use crate::cpu::TILE_KEYS;

/// How rows of `pitch` vectors are cut.
#[derive(Clone, Copy)]
pub(super) struct Strips {
    pub pitch: usize,
    count: usize,
}

impl Strips {
    #[inline(always)]
    pub fn new(columns: usize, lanes: usize) -> Self {
        let pitch = columns.div_ceil(lanes);
        Self { pitch, count: pitch.div_ceil(PANEL_VECTORS) }
    }

    /// The lines of one tile of keys.
    #[inline(always)]
    pub fn lines(self) -> usize {
        self.count * TILE_KEYS
    }

    /// The vectors of each. They are as even as can be, since one vector alone multiplies slowly.
    #[inline(always)]
    fn each(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |strip| strip * self.pitch / self.count..(strip + 1) * self.pitch / self.count)
    }

    /// Adds `factors · rows` to these keys of a tile. `factors` has a run for each of the keys, and `rows` a packed
    /// row for each k step.
    ///
    /// # Safety
    /// `S` comes from an instruction set that has the packing of `factors`.
    #[inline(always)]
    pub unsafe fn add_product<S: Simd>(
        self,
        simd: S,
        (tile, keys): (&mut [Panel<S>], Range<usize>),
        factors: Lhs<RowMajor>,
        rows: &[S::f32s],
    ) {
        let steps = rows.len() / self.pitch;
        for (vectors, sums) in self.each().zip(tile.chunks_exact_mut(TILE_KEYS)) {
            let strip = StridedRhs::<S>::new(&rows[vectors.start..], self.pitch, steps);
            // SAFETY: the caller's promise, and each step's row has the strip's vectors.
            unsafe { gemm(simd, &mut sums[keys.clone()], vectors.len(), factors, strip, accum::Add) };
        }
    }

    /// Copies a tile's sums to `rows`, which has one for each of its keys.
    #[inline(always)]
    pub fn copy_to_rows<S: Simd>(self, tile: &[Panel<S>], rows: &mut [S::f32s]) {
        for (vectors, sums) in self.each().zip(tile.chunks_exact(TILE_KEYS)) {
            for (row, sums) in rows.chunks_exact_mut(self.pitch).zip(sums) {
                let row = &mut row[vectors.clone()];
                // A constant count keeps the loop from becoming a call to `memcpy`, which costs more than a short row.
                for (at, &sum) in sums.iter().enumerate() {
                    if let Some(place) = row.get_mut(at) {
                        *place = sum;
                    }
                }
            }
        }
    }
}
