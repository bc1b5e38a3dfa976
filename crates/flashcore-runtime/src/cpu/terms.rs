//! Single steps of an inner loop, for kernels that bring their own.

use bytemuck::Zeroable;
use pulp::Simd;

use super::word::{LEAST_SAFE_PRODUCT, add_halves, add_pairs};
use super::{Stored, mul_add};

/// A way to add the products of two vectors of words to a vector of sums.
pub trait Arithmetic {
    /// # Safety
    /// `S` comes from an [`Isa`](super::Isa) that has this kind of word among its own.
    unsafe fn add<S: Simd>(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s;
}

/// One FMA.
pub struct Singles;

/// The bf16 dot product, which flushes subnormal numbers.
pub struct Pairs;

/// Two FMAs that give the bits of [`Pairs`], but keep subnormal numbers.
pub struct Halves;

impl Pairs {
    /// Whether it is accurate for factors with these [least terms](super::Word::least_term).
    pub fn suits(least_terms: [f32; 2]) -> bool {
        least_terms[0] * least_terms[1] >= LEAST_SAFE_PRODUCT
    }
}

impl Arithmetic for Singles {
    #[inline(always)]
    unsafe fn add<S: Simd>(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        mul_add(simd, a, b, sum)
    }
}

impl Arithmetic for Pairs {
    #[inline(always)]
    unsafe fn add<S: Simd>(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        // SAFETY: the caller's promise.
        unsafe { add_pairs(simd, a, b, sum) }
    }
}

impl Arithmetic for Halves {
    #[inline(always)]
    unsafe fn add<S: Simd>(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        add_halves(simd, a, b, sum)
    }
}

/// Asks for a cache line in L1.
#[inline(always)]
pub fn prefetch_near(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
    }
}

/// `count` elements from `first` on in the first lanes, and zeros in the rest. Nothing past them is read.
///
/// # Safety
/// As for [`Stored::load`], of `count` elements, which is at most the lanes.
#[inline(always)]
pub unsafe fn load_first<S: Simd, T: Stored>(first: *const T, count: usize) -> S::f32s {
    // Room for a vector of any stored type, in which zero bits are the value zero.
    let mut room = S::f32s::zeroed();
    // SAFETY: the caller's promise, and only `count` elements are read or written.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if super::vector::is_avx512::<S>() || super::vector::is_avx2::<S>() {
            use std::arch::x86_64::*;
            let lanes = ((1_u32 << count) - 1) as u16;
            match (S::F32_LANES, size_of::<T>()) {
                (16, 4) => return bytemuck::cast(_mm512_maskz_loadu_ps(lanes, first.cast())),
                (16, 2) => {
                    return T::load::<S>(std::ptr::from_ref(&_mm256_maskz_loadu_epi16(lanes, first.cast())).cast());
                }
                _ if (count * size_of::<T>()).is_multiple_of(4) => {
                    let words = _mm256_set1_epi32((count * size_of::<T>() / 4) as i32);
                    let mask = _mm256_cmpgt_epi32(words, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
                    return T::load::<S>(std::ptr::from_ref(&_mm256_maskload_ps(first.cast(), mask)).cast());
                }
                _ => {}
            }
        }
        let values = std::ptr::from_mut(&mut room).cast::<T>();
        for lane in (0..S::F32_LANES).filter(|&lane| lane < count) {
            values.add(lane).write(first.add(lane).read_unaligned());
        }
        T::load::<S>(values)
    }
}
