//! How [`gemm`](super::gemm()) puts a product into `C`. Each way is a type, so that it compiles to no branch.

use pulp::Simd;

use super::microkernel::PANEL_VECTORS;
use super::vector::mul_add;

/// The epilogue of a GEMM, a vector at a time.
pub trait Accum<S: Simd>: Copy {
    /// The new value of a vector of `C`, whose place is `[row, vector]`. It must be inlined.
    fn apply(self, simd: S, old: S::f32s, product: S::f32s, place: [usize; 2]) -> S::f32s;
}

/// `C = A·B`.
#[derive(Clone, Copy)]
pub struct Replace;

/// `C += A·B`.
#[derive(Clone, Copy)]
pub struct Add;

/// `C = C·diag(factors) + A·B`, as in the online softmax. It holds a factor for each column.
#[derive(Clone, Copy)]
pub struct Rescale<Vector>(pub [Vector; PANEL_VECTORS]);

/// Any other epilogue, as an inlined function of the old vector, the product and their place.
#[derive(Clone, Copy)]
pub struct With<F>(pub F);

impl<S: Simd> Accum<S> for Replace {
    #[inline(always)]
    fn apply(self, _: S, _: S::f32s, product: S::f32s, _: [usize; 2]) -> S::f32s {
        product
    }
}

impl<S: Simd> Accum<S> for Add {
    #[inline(always)]
    fn apply(self, simd: S, old: S::f32s, product: S::f32s, _: [usize; 2]) -> S::f32s {
        simd.add_f32s(old, product)
    }
}

impl<S: Simd> Accum<S> for Rescale<S::f32s> {
    #[inline(always)]
    fn apply(self, simd: S, old: S::f32s, product: S::f32s, [_, vector]: [usize; 2]) -> S::f32s {
        mul_add(simd, old, self.0[vector], product)
    }
}

impl<S: Simd, F: Fn(S::f32s, S::f32s, [usize; 2]) -> S::f32s + Copy> Accum<S> for With<F> {
    #[inline(always)]
    fn apply(self, _: S, old: S::f32s, product: S::f32s, place: [usize; 2]) -> S::f32s {
        self.0(old, product, place)
    }
}
