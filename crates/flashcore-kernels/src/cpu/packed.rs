//! Rows in the form that a product broadcasts them from, and their way into and out of a panel.

use bytemuck::{cast_slice, cast_slice_mut};
use flashcore_runtime::bf16;
use flashcore_runtime::cpu::{Arena, Layout, Lhs, PANEL_VECTORS, Packing, Panel, Simd, columns_of_square, outlined};

use super::rows::{MAX_ROWS, Rows};

/// Room for [`MAX_ROWS`] rows, whatever type they are stored in.
pub(crate) struct Packed<'a, S: Simd> {
    simd: S,
    packing: Packing,
    memory: &'a mut [S::f32s],
    /// The vectors of a row.
    pitch: usize,
    /// The packed rows that it holds.
    rows: usize,
    /// Its [`Packing::least_magnitude`], which tells a product whether it may flush subnormal numbers.
    pub least_magnitude: f32,
    largest_magnitude: Option<f32>,
}

impl<'a, S: Simd> Packed<'a, S> {
    /// It takes `MAX_ROWS · pitch` vectors.
    #[inline(always)]
    pub fn new(simd: S, packing: Packing, pitch: usize, arena: &mut Arena<'a>) -> Self {
        Self {
            simd,
            packing,
            memory: arena.take(MAX_ROWS * pitch),
            pitch,
            rows: 0,
            least_magnitude: 0.0,
            largest_magnitude: None,
        }
    }

    /// Takes the first `count` of `rows`, for a product that sums over their columns.
    #[inline(always)]
    pub fn pack_along(&mut self, rows: &Rows, count: usize) {
        rows.pack_along(self.simd, self.packing, 0..count, self.memory, self.pitch);
        self.now_holds(count);
    }

    /// Takes `rows`, for a product that sums over them.
    #[inline(always)]
    pub fn pack_across(&mut self, rows: &Rows) {
        outlined(
            self.simd,
            #[inline(always)]
            || {
                rows.pack_across(self.simd, self.packing, self.memory, self.pitch);
                self.now_holds(self.packing.packed_len(rows.len()));
            },
        );
    }

    #[inline(always)]
    fn now_holds(&mut self, rows: usize) {
        self.rows = rows;
        self.least_magnitude = self.packing.least_magnitude(self.values());
        self.largest_magnitude = None;
    }

    #[inline(always)]
    pub fn values(&self) -> &[f32] {
        cast_slice(&self.memory[..self.rows * self.pitch])
    }

    /// Its [`Packing::largest_magnitude`], which is found when it is first wanted.
    #[inline(always)]
    pub fn largest_magnitude(&mut self) -> f32 {
        let largest = match self.largest_magnitude {
            Some(largest) => largest,
            None => self.packing.largest_magnitude(self.values()),
        };
        self.largest_magnitude = Some(largest);
        largest
    }

    /// Multiplies each term by 1, -1 or 0.
    #[inline(always)]
    pub fn apply_sign(&mut self, sign: f32) {
        self.packing.apply_sign(sign, cast_slice_mut(&mut self.memory[..self.rows * self.pitch]));
    }

    /// Replaces each NaN and infinity by 0, for an operand whose hidden rows meet factors of 0.
    #[inline(always)]
    pub fn clear_non_finite(&mut self) {
        let values = &mut self.memory[..self.rows * self.pitch];
        match self.packing {
            Packing::F32 => {
                for term in cast_slice_mut::<_, f32>(values) {
                    *term = if term.is_finite() { *term } else { 0.0 };
                }
            }
            Packing::Bf16Pairs => {
                for term in cast_slice_mut::<_, bf16>(values) {
                    *term = if term.is_finite() { *term } else { bf16::ZERO };
                }
            }
        }
    }

    /// Its packed rows from `first_row` on, for a product with an operand that has this least magnitude.
    #[inline(always)]
    pub fn lhs<L: Layout>(&self, first_row: usize, other_least_magnitude: f32) -> Lhs<'_, L> {
        let pitch = self.pitch * S::F32_LANES;
        let least_product = self.least_magnitude * other_least_magnitude;
        Lhs::packed(&self.values()[first_row * pitch..], pitch, self.packing, least_product)
    }

    #[inline(always)]
    pub fn packing(&self) -> Packing {
        self.packing
    }

    /// Puts each of its rows, which fill whole vectors, into a lane of `panel`. That has a line for each k step.
    #[inline(always)]
    pub fn transpose_into(&self, panel: &mut [Panel<S>]) {
        let lanes = S::F32_LANES;
        for vector in 0..self.rows / lanes {
            for (square, lines) in panel.chunks_exact_mut(lanes).enumerate() {
                let first = (vector * lanes * self.pitch + square) * lanes;
                let columns = columns_of_square(self.simd, &self.values()[first..], self.pitch * lanes);
                for (line, column) in lines.iter_mut().zip(&columns) {
                    line[vector] = *column;
                }
            }
        }
    }

    /// Gives up what it holds to turn each lane of a panel's first `vectors` into a row of f32, and returns those.
    #[inline(always)]
    pub fn transpose_from(&mut self, panel: &[Panel<S>], vectors: usize) -> &mut [S::f32s] {
        let lanes = S::F32_LANES;
        let pitch = self.pitch;
        let values = cast_slice::<_, f32>(panel.as_flattened());
        self.rows = 0;
        for vector in 0..vectors {
            let rows = &mut self.memory[vector * lanes * pitch..][..lanes * pitch];
            for square in 0..pitch {
                let first = (square * lanes * PANEL_VECTORS + vector) * lanes;
                let columns = columns_of_square(self.simd, &values[first..], PANEL_VECTORS * lanes);
                for (lane, column) in columns[..lanes].iter().enumerate() {
                    rows[lane * pitch + square] = *column;
                }
            }
        }
        self.memory
    }
}
