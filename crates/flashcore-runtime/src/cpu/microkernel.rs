//! The GEMM microkernel, on which attention, the products and the delta rule are all built.
//!
//! As in BLIS (Van Zee and van de Geijn, 2015), a microkernel keeps a tile of `C` in registers and adds the product of
//! two micro-panels to it: `C[i, j] += Σₖ A[i, k] · B[k, j]`. `A` is broadcast a lane at a time, so it may have any
//! strides, and each row of `B` is a few vectors. Its callers are the macro-kernels, which cut a product into tiles.
//!
//! A further instruction is one implementation of [`Microkernel`] and one arm of [`with_microkernel`]. One that works
//! within lanes defines [`Microkernel::mul_add`]. A matrix instruction, such as AMX's or BFMMLA, also overrides
//! [`Microkernel::accumulate`], and adds its layout to [`Packing`].

use std::ops::Range;

use pulp::Simd;

use super::packing::{Packing, unpair};
use super::vector::mul_add;

/// The most vectors across a tile, and so in a row of a panel.
pub const PANEL_VECTORS: usize = 3;

/// The k steps in the body of an unrolled loop.
const UNROLLED_STEPS: usize = 4;

/// The dot product flushes subnormal operands and sums to zero. Beside products of 2⁻¹⁰⁰ that is below f32's rounding.
const LEAST_SAFE_PRODUCT: f32 = f32::from_bits((127 - 100) << 23);

/// The accumulators of a microkernel, which stay in registers.
pub type Tile<S, const ROWS: usize, const VECTORS: usize> = [[<S as Simd>::f32s; VECTORS]; ROWS];

/// The rows of a tile of [`PANEL_VECTORS`]. SSE and AVX2 have 16 registers; AVX-512 and NEON have 32.
pub const fn tile_rows(lanes: usize) -> usize {
    if lanes == 16 || (lanes == 4 && cfg!(target_arch = "aarch64")) { 8 } else { 4 }
}

/// The widest vectors in software, which only tests have, get no large or unrolled tiles. Those would take longer to
/// compile than all other instruction sets together.
pub(super) const fn is_tuned<S: Simd>() -> bool {
    S::REGISTER_COUNT >= 16
}

/// Where a microkernel finds its packed operands. Its functions must be inlined.
pub trait MicroPanels<S: Simd>: Copy {
    /// Whether the loop over k is worth unrolling for a tile of full width.
    const UNROLLS: bool = false;

    /// The address of the lane `A[row, step]`.
    ///
    /// # Safety
    /// `A` has that row and that step.
    unsafe fn a(self, row: usize, step: usize) -> *const f32;

    /// The address of the vectors `B[step, ..]`.
    ///
    /// # Safety
    /// `B` has that step.
    unsafe fn b(self, step: usize) -> *const S::f32s;

    /// Called at each step with the bytes of `B` that it reads, to prefetch later ones.
    #[inline(always)]
    fn prefetch(self, _step: usize, _bytes: usize) {}
}

/// A way to multiply packed operands with the instruction set `S`, with sums in f32.
pub trait Microkernel<S: Simd>: Sized {
    /// What each lane of both operands holds.
    const PACKING: Packing;

    /// Whether any instruction set with vectors like those of `S` offers it. The others are spared its code.
    const IS_COMPILED: bool = true;

    /// The rows of its tile of [`PANEL_VECTORS`]. A tile of one vector may have twice as many.
    const TILE_ROWS: usize = tile_rows(S::F32_LANES);

    /// Whether its loop gains from unrolling.
    const UNROLLS: bool = is_tuned::<S>();

    /// `sum + a · b`, lane by lane.
    ///
    /// # Safety
    /// `S` comes from an [`Isa`](super::Isa) that offers [`Self::PACKING`].
    unsafe fn mul_add(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s;

    /// Adds the products of `steps` to the tile's vectors from `FIRST` on. A triangular `B` skips the earlier ones.
    ///
    /// # Safety
    /// As for [`Self::mul_add`], and the panels have the tile's rows and vectors at each of these steps.
    #[inline(always)]
    unsafe fn accumulate<const ROWS: usize, const VECTORS: usize, const FIRST: usize, P: MicroPanels<S>>(
        simd: S,
        tile: &mut Tile<S, ROWS, VECTORS>,
        panels: P,
        steps: Range<usize>,
    ) {
        let mut done = steps.start;
        // SAFETY: the caller's promise.
        unsafe {
            if const { Self::UNROLLS && P::UNROLLS && VECTORS == PANEL_VECTORS && ROWS > 1 && FIRST == 0 } {
                for _ in 0..steps.len() / UNROLLED_STEPS {
                    rank_1_update::<S, Self, ROWS, VECTORS, FIRST, P>(simd, tile, panels, done);
                    rank_1_update::<S, Self, ROWS, VECTORS, FIRST, P>(simd, tile, panels, done + 1);
                    rank_1_update::<S, Self, ROWS, VECTORS, FIRST, P>(simd, tile, panels, done + 2);
                    rank_1_update::<S, Self, ROWS, VECTORS, FIRST, P>(simd, tile, panels, done + 3);
                    done += UNROLLED_STEPS;
                }
            }
            for step in done..steps.end {
                rank_1_update::<S, Self, ROWS, VECTORS, FIRST, P>(simd, tile, panels, step);
            }
        }
    }
}

/// # Safety
/// As for [`Microkernel::accumulate`], of this step.
#[inline(always)]
unsafe fn rank_1_update<
    S: Simd,
    M: Microkernel<S>,
    const ROWS: usize,
    const VECTORS: usize,
    const FIRST: usize,
    P: MicroPanels<S>,
>(
    simd: S,
    tile: &mut Tile<S, ROWS, VECTORS>,
    panels: P,
    step: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let b = panels.b(step).cast::<[S::f32s; VECTORS]>().read();
        panels.prefetch(step, size_of_val(&b));
        for (row, sums) in tile.iter_mut().enumerate() {
            let a = simd.splat_f32s(panels.a(row, step).read());
            for vector in FIRST..VECTORS {
                sums[vector] = M::mul_add(simd, a, b[vector], sums[vector]);
            }
            if S::REGISTER_COUNT <= 16 || (P::UNROLLS && M::PACKING == Packing::F32) {
                settle::<S>(sums);
            }
        }
    }
}

/// Keeps later loads behind the making of these sums. AVX2's tile takes every register, so a scalar that is loaded
/// early spills a sum, and that halves the speed. With AVX-512 the compiler spills when it hoists the broadcasts of a
/// whole unrolled loop of FMAs.
#[inline(always)]
fn settle<S: Simd>(_sums: &[S::f32s]) {
    #[cfg(target_arch = "x86_64")]
    if super::vector::is_avx2::<S>() {
        #[inline]
        #[target_feature(enable = "avx")]
        fn observe(sum: std::arch::x86_64::__m256) {
            // SAFETY: it is only a comment.
            unsafe { std::arch::asm!("/* {} */", in(ymm_reg) sum, options(nostack, preserves_flags)) }
        }
        for &sum in _sums {
            // SAFETY: there is AVX.
            unsafe { observe(bytemuck::cast(sum)) };
        }
    } else if super::vector::is_avx512::<S>() {
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn observe(sum: std::arch::x86_64::__m512) {
            // SAFETY: it is only a comment.
            unsafe { std::arch::asm!("/* {} */", in(zmm_reg) sum, options(nostack, preserves_flags)) }
        }
        for &sum in _sums {
            // SAFETY: there is AVX-512.
            unsafe { observe(bytemuck::cast(sum)) };
        }
    }
}

/// One FMA on f32.
pub struct F32Fma;

/// The bf16 dot product, `vdpbf16ps`, which flushes subnormal numbers.
pub struct Bf16Dot;

/// Two FMAs that give the bits of [`Bf16Dot`], but keep subnormal numbers.
pub struct Bf16Fma;

impl Bf16Dot {
    /// Whether it is accurate for operands whose [least magnitudes](Packing::least_magnitude) have this product.
    #[inline(always)]
    pub fn suits(least_product: f32) -> bool {
        least_product >= LEAST_SAFE_PRODUCT
    }
}

impl<S: Simd> Microkernel<S> for F32Fma {
    const PACKING: Packing = Packing::F32;

    #[inline(always)]
    unsafe fn mul_add(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        mul_add(simd, a, b, sum)
    }
}

impl<S: Simd> Microkernel<S> for Bf16Dot {
    const PACKING: Packing = Packing::Bf16Pairs;
    const IS_COMPILED: bool = <Bf16Fma as Microkernel<S>>::IS_COMPILED && is_tuned::<S>();

    #[inline(always)]
    unsafe fn mul_add(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        #[cfg(target_arch = "x86_64")]
        if super::vector::is_avx512::<S>() {
            use std::arch::x86_64::__m512;

            /// The intrinsic would not be inlined into code that is compiled for plain AVX-512.
            #[inline]
            #[target_feature(enable = "avx512f")]
            unsafe fn dot(a: __m512, b: __m512, mut sum: __m512) -> __m512 {
                // SAFETY: as for `mul_add`, and it touches only these registers.
                unsafe {
                    std::arch::asm!(
                        "vdpbf16ps {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
                        options(pure, nomem, nostack, preserves_flags),
                    );
                }
                sum
            }
            // SAFETY: the caller's promise.
            return bytemuck::cast(unsafe { dot(bytemuck::cast(a), bytemuck::cast(b), bytemuck::cast(sum)) });
        }
        // SAFETY: the caller's promise.
        unsafe { Bf16Fma::mul_add(simd, a, b, sum) }
    }
}

impl<S: Simd> Microkernel<S> for Bf16Fma {
    const PACKING: Packing = Packing::Bf16Pairs;
    /// It works at any width, but so far only AVX-512 has a dot product for it to stand in for.
    const IS_COMPILED: bool = size_of::<S::f32s>() == 64;
    const UNROLLS: bool = false;

    #[inline(always)]
    unsafe fn mul_add(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        let [a_low, a_high] = unpair(simd, a);
        let [b_low, b_high] = unpair(simd, b);
        mul_add(simd, a_low, b_low, mul_add(simd, a_high, b_high, sum))
    }
}

/// Evaluates `$body` with `$kernel` as the fastest accurate [`Microkernel`] of `$simd` for operands in `$packing`,
/// which its instruction set offers. `$least_product` is as for [`Bf16Dot::suits`], and is evaluated only if needed.
#[macro_export]
macro_rules! with_microkernel {
    ($simd:ty, $packing:expr, $least_product:expr, $kernel:ident => $body:expr) => {{
        use $crate::cpu::{Bf16Dot, Bf16Fma, F32Fma, Microkernel, Packing};
        if const { !<Bf16Fma as Microkernel<$simd>>::IS_COMPILED } || $packing == Packing::F32 {
            type $kernel = F32Fma;
            $body
        } else if const { <Bf16Dot as Microkernel<$simd>>::IS_COMPILED } && Bf16Dot::suits($least_product) {
            type $kernel = Bf16Dot;
            $body
        } else {
            type $kernel = Bf16Fma;
            $body
        }
    }};
}

#[cfg(test)]
mod tests {
    use pulp::WithSimd;

    use super::*;
    use crate::Float;
    use crate::cpu::Isa;

    /// Batch invariance needs this, since a tile's other values decide which of the two a row gets.
    #[test]
    fn the_dot_product_and_the_fmas_give_the_same_bits() {
        struct Compare;
        impl WithSimd for Compare {
            type Output = ();

            #[inline(always)]
            fn with_simd<S: Simd>(self, simd: S) {
                let mut random = fastrand::Rng::with_seed(0);
                for _ in 0..10_000 {
                    let [a, b, sum] = [(); 3].map(|()| f32::from_bits(random.u32(..) & 0x87ff_87ff | 0x3800_3800));
                    let (a, b, sum) = (simd.splat_f32s(a), simd.splat_f32s(b), simd.splat_f32s(sum * sum));
                    // SAFETY: it runs only on instruction sets that offer pairs.
                    let both = unsafe { [Bf16Dot::mul_add(simd, a, b, sum), Bf16Fma::mul_add(simd, a, b, sum)] };
                    assert_eq!(bytemuck::bytes_of(&both[0]), bytemuck::bytes_of(&both[1]));
                }
            }
        }
        let paired = Isa::available().into_iter().filter(|isa| isa.packings(Float::BF16).contains(&Packing::Bf16Pairs));
        assert!(paired.map(|isa| isa.run(Compare)).count() > 0);
    }
}
