//! The macro-kernel for dense operands that are in cache: it cuts `C = A·B` into the microkernel's tiles.
//!
//! `B` and `C` are panels, which are matrices a few vectors wide. `A` is broadcast, so it never needs transposing.

use std::marker::PhantomData;
use std::ops::Range;

use pulp::Simd;

use super::accum::{Accum, With};
use super::microkernel::{F32Fma, MicroPanels, Microkernel, PANEL_VECTORS, Tile, is_tuned};
use super::packing::Packing;
use super::vector::outlined;

/// A row of a panel.
pub type Panel<S> = [<S as Simd>::f32s; PANEL_VECTORS];

/// The f32 values in a row of a panel.
pub const fn panel_width(lanes: usize) -> usize {
    PANEL_VECTORS * lanes
}

/// The order of an [`Lhs`] in memory.
pub trait Layout: Copy {
    /// The distance of `A[row, step]` from the first lane.
    fn offset(pitch: usize, row: usize, step: usize) -> usize;
}

/// Each row is contiguous.
#[derive(Clone, Copy)]
pub struct RowMajor;

/// Each k step is contiguous.
#[derive(Clone, Copy)]
pub struct ColumnMajor;

impl Layout for RowMajor {
    #[inline(always)]
    fn offset(pitch: usize, row: usize, step: usize) -> usize {
        row * pitch + step
    }
}

impl Layout for ColumnMajor {
    #[inline(always)]
    fn offset(pitch: usize, row: usize, step: usize) -> usize {
        step * pitch + row
    }
}

/// The left operand, `A`, which is broadcast.
#[derive(Clone, Copy)]
pub struct Lhs<'a, L> {
    values: &'a [f32],
    pitch: usize,
    packing: Packing,
    least_product: f32,
    layout: PhantomData<L>,
}

impl<'a, L: Layout> Lhs<'a, L> {
    /// A matrix of f32 whose contiguous runs are `pitch` apart.
    #[inline(always)]
    pub fn new(values: &'a [f32], pitch: usize) -> Self {
        Self::packed(values, pitch, Packing::F32, 0.0)
    }

    /// One in any packing, which `B` shares. `least_product` is the product of both operands'
    /// [`Packing::least_magnitude`].
    #[inline(always)]
    pub fn packed(values: &'a [f32], pitch: usize, packing: Packing, least_product: f32) -> Self {
        Self { values, pitch, packing, least_product, layout: PhantomData }
    }
}

/// The right operand, `B`, which has a row of vectors for each k step. Its functions must be inlined.
pub trait Rhs<S: Simd>: Copy {
    /// The rows that the product sums over.
    fn steps(self) -> usize;

    /// The first vector of each of its rows, and of each row of `C`, that the product takes.
    #[inline(always)]
    fn first_vector(self) -> usize {
        0
    }

    /// The step from which this vector of the rows counts as zero, and is not used. No vector ends before an earlier
    /// one, and the last ends with the steps.
    #[inline(always)]
    fn end_of(self, _vector: usize) -> usize {
        self.steps()
    }

    /// # Safety
    /// `step` is below [`Self::steps`].
    unsafe fn line(self, step: usize) -> *const Panel<S>;

    /// Called before each tile with its rows of `C`, to prefetch a little of what comes next.
    #[inline(always)]
    fn start_rows(self, _rows: Range<usize>) {}
}

impl<S: Simd> Rhs<S> for &[Panel<S>] {
    #[inline(always)]
    fn steps(self) -> usize {
        self.len()
    }

    #[inline(always)]
    unsafe fn line(self, step: usize) -> *const Panel<S> {
        // SAFETY: the caller's promise.
        unsafe { self.as_ptr().add(step) }
    }
}

/// Some neighbouring vectors of each row of a wider matrix.
#[derive(Clone, Copy)]
pub struct StridedRhs<'a, S: Simd> {
    rows: &'a [S::f32s],
    pitch: usize,
    steps: usize,
}

impl<'a, S: Simd> StridedRhs<'a, S> {
    /// `steps` rows that start `pitch` vectors apart.
    #[inline(always)]
    pub fn new(rows: &'a [S::f32s], pitch: usize, steps: usize) -> Self {
        Self { rows, pitch, steps }
    }
}

impl<S: Simd> Rhs<S> for StridedRhs<'_, S> {
    #[inline(always)]
    fn steps(self) -> usize {
        self.steps
    }

    #[inline(always)]
    unsafe fn line(self, step: usize) -> *const Panel<S> {
        self.rows.as_ptr().wrapping_add(step * self.pitch).cast()
    }
}

/// Puts `Σₖ a[i, k] · b[k]` into `vectors` vectors of each row `c[i]`, as `accum` says.
///
/// # Safety
/// `S` comes from an [`Isa`](super::Isa) that offers `a`'s packing, and each row of `b` has those vectors.
#[inline(always)]
pub unsafe fn gemm<S: Simd, L: Layout>(
    simd: S,
    c: &mut [Panel<S>],
    vectors: usize,
    a: Lhs<L>,
    b: impl Rhs<S>,
    accum: impl Accum<S>,
) {
    assert!(b.first_vector() + vectors.clamp(1, PANEL_VECTORS) <= PANEL_VECTORS);
    assert!(c.is_empty() || b.steps() == 0 || L::offset(a.pitch, c.len() - 1, b.steps() - 1) < a.values.len());
    let panels = Operands::<L, _> { a: a.values.as_ptr(), pitch: a.pitch, b, layout: PhantomData };
    crate::with_microkernel!(S, a.packing, a.least_product, M => outlined(
        simd,
        #[inline(always)]
        // SAFETY: the caller's promise, and the assertions.
        move || unsafe {
            panel::<S, M>(simd, (c.as_mut_ptr().cast(), PANEL_VECTORS), [c.len(), vectors], panels, accum)
        },
    ))
}

/// As [`gemm`] on f32, for row-major matrices of any width. `C` has `[rows, vectors]`, and `B` has `steps` rows of as
/// many vectors. Each comes with the distance between its rows, in vectors.
#[inline(always)]
pub fn gemm_f32<S: Simd, L: Layout>(
    simd: S,
    [rows, vectors, steps]: [usize; 3],
    (c, c_pitch): (&mut [S::f32s], usize),
    a: Lhs<L>,
    (b, b_pitch): (&[S::f32s], usize),
    accum: impl Accum<S>,
) {
    if rows == 0 {
        return;
    }
    assert!(a.packing == Packing::F32 && (rows - 1) * c_pitch + vectors <= c.len());
    assert!(steps == 0 || (steps - 1) * b_pitch + vectors <= b.len());
    assert!(steps == 0 || L::offset(a.pitch, rows - 1, steps - 1) < a.values.len());
    outlined(
        simd,
        #[inline(always)]
        move || {
            // The panels are as even as can be, since one vector alone multiplies slowly.
            let count = vectors.div_ceil(PANEL_VECTORS);
            for index in 0..count {
                let first = index * vectors / count;
                let size = [rows, (index + 1) * vectors / count - first];
                let b = StridedRhs::<S>::new(b.get(first..).unwrap_or_default(), b_pitch, steps);
                let panels = Operands::<L, _> { a: a.values.as_ptr(), pitch: a.pitch, b, layout: PhantomData };
                let accum = With(
                    #[inline(always)]
                    move |old, product, [row, vector]: [usize; 2]| {
                        accum.apply(simd, old, product, [row, first + vector])
                    },
                );
                // SAFETY: the assertions, and every instruction set offers f32.
                unsafe { panel::<S, F32Fma>(simd, (c[first..].as_mut_ptr(), c_pitch), size, panels, accum) };
            }
        },
    );
}

/// # Safety
/// As for [`for_each_tile`], with at most [`PANEL_VECTORS`] vectors.
#[inline(always)]
unsafe fn panel<S: Simd, M: Microkernel<S>>(
    simd: S,
    c: (*mut S::f32s, usize),
    [rows, vectors]: [usize; 2],
    panels: Operands<impl Layout, impl Rhs<S>>,
    accum: impl Accum<S>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match vectors {
            0 | 1 => for_each_tile::<S, M, 1>(simd, c, rows, panels, accum),
            2 => for_each_tile::<S, M, 2>(simd, c, rows, panels, accum),
            _ => for_each_tile::<S, M, PANEL_VECTORS>(simd, c, rows, panels, accum),
        }
    }
}

/// `A` from a tile's first row on, and `B`.
#[derive(Clone, Copy)]
struct Operands<L, B> {
    a: *const f32,
    pitch: usize,
    b: B,
    layout: PhantomData<L>,
}

impl<S: Simd, L: Layout, B: Rhs<S>> MicroPanels<S> for Operands<L, B> {
    const UNROLLS: bool = true;

    #[inline(always)]
    unsafe fn a(self, row: usize, step: usize) -> *const f32 {
        // SAFETY: the caller's promise.
        unsafe { self.a.add(L::offset(self.pitch, row, step)) }
    }

    #[inline(always)]
    unsafe fn b(self, step: usize) -> *const S::f32s {
        // SAFETY: the caller's promise, and `gemm` checked that a row has its first vector.
        unsafe { self.b.line(step).cast::<S::f32s>().add(self.b.first_vector()) }
    }
}

/// # Safety
/// `S` offers the packing of `M`. `A` and `C` have `rows`, and the rows of `B` and of `C` have `VECTORS` vectors from
/// `B`'s first on.
#[inline(always)]
unsafe fn for_each_tile<S: Simd, M: Microkernel<S>, const VECTORS: usize>(
    simd: S,
    (c, pitch): (*mut S::f32s, usize),
    rows: usize,
    mut panels: Operands<impl Layout, impl Rhs<S>>,
    accum: impl Accum<S>,
) {
    let mut row = 0;
    macro_rules! tiles_of {
        ($rows:literal) => {
            while rows - row >= $rows {
                panels.b.start_rows(row..row + $rows);
                // SAFETY: the caller's promise.
                unsafe {
                    for sums in panels.product::<S, M, $rows, VECTORS>(simd) {
                        for at in 0..VECTORS {
                            let vector = panels.b.first_vector() + at;
                            let place = c.add(row * pitch + vector);
                            *place = accum.apply(simd, *place, sums[at], [row, vector]);
                        }
                        row += 1;
                    }
                }
                panels.skip_rows($rows);
            }
        };
    }
    if const { is_tuned::<S>() && (M::TILE_ROWS >= 8 || VECTORS == 1) } {
        tiles_of!(8);
    }
    tiles_of!(4);
    tiles_of!(1);
}

impl<L: Layout, B> Operands<L, B> {
    #[inline(always)]
    fn skip_rows(&mut self, rows: usize) {
        self.a = self.a.wrapping_add(L::offset(self.pitch, rows, 0));
    }

    /// # Safety
    /// As for [`for_each_tile`], of `ROWS` rows.
    #[inline(always)]
    unsafe fn product<S: Simd, M: Microkernel<S>, const ROWS: usize, const VECTORS: usize>(
        self,
        simd: S,
    ) -> Tile<S, ROWS, VECTORS>
    where
        B: Rhs<S>,
    {
        let mut tile = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        let end_of = |vector: usize| self.b.end_of(self.b.first_vector() + vector).min(self.b.steps());
        // SAFETY: the caller's promise, and each step is one of `B`'s.
        unsafe {
            M::accumulate::<ROWS, VECTORS, 0, _>(simd, &mut tile, self, 0..end_of(0));
            if const { VECTORS > 1 } {
                M::accumulate::<ROWS, VECTORS, 1, _>(simd, &mut tile, self, end_of(0)..end_of(1));
            }
            if const { VECTORS > 2 } {
                M::accumulate::<ROWS, VECTORS, 2, _>(simd, &mut tile, self, end_of(1)..end_of(2));
            }
        }
        tile
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::{cast_slice, cast_slice_mut};
    use pulp::WithSimd;

    use super::*;
    use crate::cpu::{Bf16Fma, Isa, accum};

    /// Small integers, whose products and sums are exact.
    fn element(row: usize, column: usize) -> f32 {
        ((3 * row + 5 * column) % 7) as f32 - 3.0
    }

    fn matrix<S: Simd>(simd: S, rows: usize, pitch: usize, lane: impl Fn(usize, usize) -> f32) -> Vec<S::f32s> {
        let mut vectors = vec![simd.splat_f32s(0.0); rows * pitch];
        let width = pitch * S::F32_LANES;
        for (at, value) in cast_slice_mut::<_, f32>(&mut vectors).iter_mut().enumerate() {
            *value = lane(at / width, at % width);
        }
        vectors
    }

    #[test]
    fn strided_matrices_and_bf16_pairs_multiply_at_every_width() {
        const ROWS: usize = 13;
        const TERMS: usize = 10;
        struct Check;
        impl WithSimd for Check {
            type Output = ();

            #[inline(always)]
            fn with_simd<S: Simd>(self, simd: S) {
                let expect = |c: &[S::f32s], pitch: usize, vectors: usize| {
                    for (at, &got) in cast_slice::<_, f32>(c).iter().enumerate() {
                        let [row, column] = [at / (pitch * S::F32_LANES), at % (pitch * S::F32_LANES)];
                        let terms = if column < vectors * S::F32_LANES { TERMS } else { 0 };
                        assert_eq!(got, 1.0 + (0..terms).map(|k| element(row, k) * element(k, column)).sum::<f32>());
                    }
                };
                let a = Vec::from_iter((0..TERMS * ROWS).map(|at| element(at % ROWS, at / ROWS)));
                let b = matrix(simd, TERMS, 6, element);
                let mut c = matrix(simd, ROWS, 7, |_, _| 1.0);
                gemm_f32(simd, [ROWS, 5, TERMS], (&mut c, 7), Lhs::<ColumnMajor>::new(&a, ROWS), (&b, 6), accum::Add);
                expect(&c, 7, 5);

                let pair = |low: f32, high: f32| f32::from_bits(low.to_bits() >> 16 | high.to_bits());
                let a_pair = |row: usize, step: usize| pair(element(row, 2 * step), element(row, 2 * step + 1));
                let a = Vec::from_iter((0..ROWS * TERMS / 2).map(|at| a_pair(at % ROWS, at / ROWS)));
                let b = matrix(simd, TERMS / 2, 1, |step, at| pair(element(2 * step, at), element(2 * step + 1, at)));
                let b = StridedRhs::<S>::new(&b, 1, TERMS / 2);
                let mut c = matrix(simd, ROWS, 1, |_, _| 1.0);
                let panels = Operands::<ColumnMajor, _> { a: a.as_ptr(), pitch: ROWS, b, layout: PhantomData };
                // SAFETY: the operands have these sizes, and this microkernel needs no instruction of its own.
                unsafe { for_each_tile::<S, Bf16Fma, 1>(simd, (c.as_mut_ptr(), 1), ROWS, panels, accum::Add) };
                expect(&c, 1, 1);
            }
        }
        for isa in Isa::available() {
            isa.run(Check);
        }
    }
}
