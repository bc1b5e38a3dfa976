//! A product of two small matrices whose result may lie anywhere, such as in the gradient itself.
//!
//! The runtime's `gemm` works within panels. Here a tile spans up to four vectors, which is a usual head's whole row, and
//! the strides are values, so all five products share one copy of the code.

use std::ops::Range;

use flashcore_runtime::cpu::{MicroPanels, Microkernel, PANEL_VECTORS, Packing, Simd, Stored, outlined};
use flashcore_runtime::with_microkernel;

use crate::cpu::Prefetcher;

/// The vectors of the widest tile, and the registers that it needs.
const WIDE_VECTORS: usize = 4;
const WIDE_REGISTERS: usize = 32;

/// Rows of f32, with any alignment.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub first: *mut f32,
    /// The values from one row to the next.
    pub pitch: usize,
}

impl Matrix {
    /// `pitch` counts vectors.
    #[inline(always)]
    pub fn of<S: Simd>(vectors: &mut [S::f32s], pitch: usize) -> Self {
        Self { first: vectors.as_mut_ptr().cast(), pitch: pitch * S::F32_LANES }
    }

    #[inline(always)]
    pub fn skip_rows(self, rows: usize) -> Self {
        Self { first: self.first.wrapping_add(rows * self.pitch), ..self }
    }

    #[inline(always)]
    pub fn vector<S: Simd>(self, row: usize, vector: usize) -> *mut f32 {
        self.first.wrapping_add(row * self.pitch + vector * S::F32_LANES)
    }
}

/// `A`, which is broadcast, and `B`, which has a row for each k step. Both are packed, and their strides count lanes.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub a: *const f32,
    pub row_stride: usize,
    pub step_stride: usize,
    pub b: *const f32,
    pub b_pitch: usize,
    pub packing: Packing,
    /// As for `Lhs::packed`.
    pub least_product: f32,
}

/// `new = (old + A·B) · factor`.
#[derive(Clone, Copy)]
pub(super) struct Epilogue {
    pub old: Option<Matrix>,
    pub new: Matrix,
    pub factor: f32,
}

impl<S: Simd> MicroPanels<S> for Operands {
    #[inline(always)]
    unsafe fn a(self, row: usize, step: usize) -> *const f32 {
        self.a.wrapping_add(row * self.row_stride).wrapping_add(step * self.step_stride)
    }

    #[inline(always)]
    unsafe fn b(self, step: usize) -> *const S::f32s {
        self.b.wrapping_add(step * self.b_pitch).cast()
    }
}

/// A part of a product: some rows of the result, their first `vectors`, and the k steps that are summed.
pub(super) struct Extent {
    pub rows: Range<usize>,
    pub vectors: usize,
    pub steps: Range<usize>,
}

/// With no steps it reads neither operand. The prefetcher takes a step for each tile.
///
/// # Safety
/// `S` comes from an instruction set that has the packing. All matrices have the extent, and the rows of `B` are aligned
/// as vectors. No other thread is using the result.
#[inline(always)]
pub(super) unsafe fn multiply<S: Simd>(
    simd: S,
    operands: &Operands,
    epilogue: &Epilogue,
    extent: &Extent,
    prefetcher: &Prefetcher,
) {
    let product = Product { simd, operands, epilogue, extent, prefetcher };
    with_microkernel!(S, operands.packing, operands.least_product, M => outlined(
        simd,
        #[inline(always)]
        // SAFETY: the caller's promise.
        || unsafe { product.for_each_strip::<M>() },
    ));
}

struct Product<'a, S: Simd> {
    simd: S,
    operands: &'a Operands,
    epilogue: &'a Epilogue,
    extent: &'a Extent,
    prefetcher: &'a Prefetcher<'a>,
}

impl<S: Simd> Product<'_, S> {
    /// # Safety
    /// As for [`multiply`].
    #[inline(always)]
    unsafe fn for_each_strip<M: Microkernel<S>>(&self) {
        let most = if S::REGISTER_COUNT >= WIDE_REGISTERS { WIDE_VECTORS } else { PANEL_VECTORS };
        let mut first = 0;
        while first < self.extent.vectors {
            let left = self.extent.vectors - first;
            // One vector alone multiplies slowly, so none is left for the last strip.
            let vectors = if left == most + 1 { most - 1 } else { left.min(most) };
            // SAFETY: the caller's promise.
            unsafe {
                match vectors {
                    1 => self.strip::<M, 1>(first),
                    2 => self.strip::<M, 2>(first),
                    WIDE_VECTORS if const { S::REGISTER_COUNT >= WIDE_REGISTERS } => {
                        self.strip::<M, WIDE_VECTORS>(first);
                    }
                    _ => self.strip::<M, PANEL_VECTORS>(first),
                }
            }
            first += vectors;
        }
    }

    /// # Safety
    /// As for [`multiply`], and the extent has these vectors.
    #[inline(always)]
    unsafe fn strip<M: Microkernel<S>, const VECTORS: usize>(&self, first_vector: usize) {
        let mut row = self.extent.rows.start;
        macro_rules! tiles_of {
            ($rows:literal) => {
                while self.extent.rows.end - row >= $rows {
                    // SAFETY: the caller's promise.
                    unsafe { self.tile::<M, $rows, VECTORS>(row, first_vector) };
                    row += $rows;
                }
            };
        }
        if const { VECTORS == WIDE_VECTORS } {
            tiles_of!(6);
        } else if const { S::REGISTER_COUNT >= WIDE_REGISTERS || (S::REGISTER_COUNT >= 16 && VECTORS == 1) } {
            tiles_of!(8);
        }
        tiles_of!(4);
        if const { S::REGISTER_COUNT >= 16 } {
            tiles_of!(2);
        }
        tiles_of!(1);
    }

    /// # Safety
    /// As for [`multiply`], and the extent has this tile.
    #[inline(always)]
    unsafe fn tile<M: Microkernel<S>, const ROWS: usize, const VECTORS: usize>(&self, row: usize, vector: usize) {
        let Self { simd, operands, extent, .. } = *self;
        self.prefetcher.step();
        let a = operands.a.wrapping_add(row * operands.row_stride);
        let b = operands.b.wrapping_add(vector * S::F32_LANES);
        let mut tile = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        // SAFETY: the caller's promise.
        unsafe {
            M::accumulate::<ROWS, VECTORS, 0, _>(simd, &mut tile, Operands { a, b, ..*operands }, extent.steps.clone());
            let Epilogue { old, new, factor } = *self.epilogue;
            if let Some(old) = old {
                for (below, sums) in tile.iter_mut().enumerate() {
                    for (at, sum) in sums.iter_mut().enumerate() {
                        *sum = simd.add_f32s(*sum, f32::load::<S>(old.vector::<S>(row + below, vector + at)));
                    }
                }
            }
            let factor = simd.splat_f32s(factor);
            for (below, sums) in tile.iter().enumerate() {
                for (at, &sum) in sums.iter().enumerate() {
                    f32::store(simd, new.vector::<S>(row + below, vector + at), simd.mul_f32s(sum, factor));
                }
            }
        }
    }
}
