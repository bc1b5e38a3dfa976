//! What the lanes of a product's operands hold.
//!
//! AVX-512's bf16 dot product multiplies two terms in each lane and sums in f32. Its operands are kept in the same
//! slices of f32 as widened ones, so kernels share all their code but the packing.

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::Simd;

use super::{HostArray, mul_add};

const HIGH: u32 = 0xffff_0000;
/// The dot product flushes subnormal operands and sums to zero. Beside products of 2⁻¹⁰⁰ that is below f32's rounding.
pub(super) const LEAST_SAFE_PRODUCT: f32 = f32::from_bits((127 - 100) << 23);

/// The meaning of 32 bits of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// An f32.
    Single,
    /// The bf16 values of two neighbouring terms, the earlier in the low half.
    Pair,
}

impl Word {
    /// The terms in each.
    #[inline(always)]
    pub fn terms(self) -> usize {
        1 << self as usize
    }

    /// How many hold this many terms.
    #[inline(always)]
    pub fn count(self, terms: usize) -> usize {
        (terms + self as usize) >> self as usize
    }

    /// Its part of a kernel's name.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Single => "",
            Self::Pair => "_pairs",
        }
    }

    /// Fills the start of `into` with the `terms` elements at `offset`, `offset + stride` and so on.
    ///
    /// # Safety
    /// As for [`HostArray::read`], and pairs come from bf16.
    #[inline(always)]
    pub unsafe fn read_along(self, array: HostArray, offset: usize, stride: usize, terms: usize, into: &mut [f32]) {
        let into = &mut into[..self.count(terms)];
        // SAFETY: the caller's promise.
        unsafe {
            if self == Self::Single {
                return array.read(offset, stride, into);
            }
            let first = array.at::<u16>(offset);
            let (halves, padding) = cast_slice_mut(into).split_at_mut(terms);
            if stride == 1 {
                let (chunks, rest) = halves.as_chunks_mut::<32>();
                for (at, chunk) in chunks.iter_mut().enumerate() {
                    *chunk = first.add(32 * at).cast::<[u16; 32]>().read_unaligned();
                    // Keeps the loop from becoming a call to `memcpy`, which costs more than a short row.
                    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
                }
                for (at, half) in (32 * chunks.len()..).zip(rest) {
                    *half = first.add(at).read_unaligned();
                }
            } else {
                for (at, half) in halves.iter_mut().enumerate() {
                    *half = first.add(at * stride).read_unaligned();
                }
            }
            if let Some(half) = padding.first_mut() {
                *half = 0;
            }
        }
    }

    /// Gives each word of `into` one term from `first`, whose elements are `stride` apart. A pair's other term is the
    /// same element of `second`, or zero.
    ///
    /// # Safety
    /// As for [`Self::read_along`], of both arrays.
    #[inline(always)]
    pub unsafe fn read_across(self, first: HostArray, second: Option<HostArray>, stride: usize, into: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            if self == Self::Single {
                return first.read(0, stride, into);
            }
            let (other, kept) = second.map_or((first, 0), |second| (second, HIGH));
            let half = |array: HostArray, at: usize| u32::from(array.at::<u16>(at).read_unaligned());
            let pair = |at: usize| f32::from_bits(half(first, at) | half(other, at) << 16 & kept);
            match stride {
                1 => into.iter_mut().enumerate().for_each(|(at, word)| *word = pair(at)),
                _ => into.iter_mut().enumerate().for_each(|(at, word)| *word = pair(at * stride)),
            }
        }
    }

    /// The least magnitude other than zero among the terms of pairs, or 0 if that is subnormal.
    #[inline(always)]
    pub fn least_term(self, words: &[f32]) -> f32 {
        // The bits of bf16's largest finite value, and of its least normal one.
        const LARGEST: u16 = 0x7f7f;
        const LEAST_NORMAL: u16 = 0x80;
        let halves: &[u16] = if self == Self::Pair { cast_slice(words) } else { &[] };
        // Taking 1 away turns a zero into the largest number, so that it does not count.
        let least = 1 + halves.iter().fold(LARGEST - 1, |least, half| (half & 0x7fff).wrapping_sub(1).min(least));
        if least < LEAST_NORMAL { 0.0 } else { f32::from_bits(u32::from(least) << 16) }
    }

    /// The largest magnitude among the terms, or a NaN if there is one.
    #[inline(always)]
    pub fn largest_term(self, words: &[f32]) -> f32 {
        // Magnitudes are ordered as their bits are, with the NaNs last.
        f32::from_bits(match self {
            Self::Single => words.iter().fold(0, |largest, word| word.abs().to_bits().max(largest)),
            Self::Pair => {
                let halves: &[u16] = cast_slice(words);
                u32::from(halves.iter().fold(0, |largest, half| (half & 0x7fff).max(largest))) << 16
            }
        })
    }

    /// Multiplies each term by `sign`, which is 1, -1 or 0.
    #[inline(always)]
    pub fn apply_sign(self, sign: f32, words: &mut [f32]) {
        let sign_bits: u32 = match self {
            Self::Single => 0x8000_0000,
            Self::Pair => 0x8000_8000,
        };
        if sign == 0.0 {
            words.fill(0.0);
        } else if sign < 0.0 {
            for word in cast_slice_mut::<_, u32>(words) {
                *word ^= sign_bits;
            }
        }
    }
}

/// Two vectors of values that were bf16, as one of pairs.
#[inline(always)]
pub fn join<S: Simd>(simd: S, first: S::f32s, second: S::f32s) -> S::f32s {
    let low = simd.wrapping_dyn_shr_u32s(simd.transmute_u32s_f32s(first), simd.splat_u32s(16));
    let high = simd.and_u32s(simd.transmute_u32s_f32s(second), simd.splat_u32s(HIGH));
    simd.transmute_f32s_u32s(simd.or_u32s(low, high))
}

/// Two vectors of values that bf16 holds, as one of pairs in which each value keeps its place.
#[inline(always)]
pub fn pair_neighbours<S: Simd>(simd: S, first: S::f32s, second: S::f32s) -> S::f32s {
    let both = [first, second];
    let mut pairs = [simd.splat_f32s(0.0)];
    for (half, &bits) in cast_slice_mut::<_, u16>(&mut pairs).iter_mut().zip(cast_slice::<_, u32>(&both)) {
        *half = (bits >> 16) as u16;
    }
    pairs[0]
}

/// Rounds two vectors of weights to one of pairs. Ties go away from zero.
#[inline(always)]
pub fn pair_up<S: Simd>(simd: S, first: S::f32s, second: S::f32s) -> S::f32s {
    let half_place = simd.splat_u32s(0x8000);
    let first = simd.add_u32s(simd.transmute_u32s_f32s(first), half_place);
    let second = simd.add_u32s(simd.transmute_u32s_f32s(second), half_place);
    join(simd, simd.transmute_f32s_u32s(first), simd.transmute_f32s_u32s(second))
}

/// Adds the two products of each lane's pairs to `sum`.
///
/// # Safety
/// `S` comes from an [`Isa`](super::Isa) that has [`Word::Pair`] among its words.
#[inline(always)]
pub(super) unsafe fn add_pairs<S: Simd>(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
    #[cfg(target_arch = "x86_64")]
    if super::vector::is_avx512::<S>() {
        use std::arch::x86_64::__m512;

        /// The intrinsic would not be inlined into code that is compiled for plain AVX-512.
        #[inline]
        #[target_feature(enable = "avx512f")]
        unsafe fn dot(a: __m512, b: __m512, mut sum: __m512) -> __m512 {
            // SAFETY: as for `add_pairs`, and it touches only these registers.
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
    add_halves(simd, a, b, sum)
}

/// As [`add_pairs`], in the same order, but with FMAs, which keep subnormal numbers.
#[inline(always)]
pub(super) fn add_halves<S: Simd>(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
    let [a_low, a_high] = halves(simd, a);
    let [b_low, b_high] = halves(simd, b);
    mul_add(simd, a_low, b_low, mul_add(simd, a_high, b_high, sum))
}

#[inline(always)]
fn halves<S: Simd>(simd: S, pairs: S::f32s) -> [S::f32s; 2] {
    let bits = simd.transmute_u32s_f32s(pairs);
    let low = simd.wrapping_dyn_shl_u32s(bits, simd.splat_u32s(16));
    let high = simd.and_u32s(bits, simd.splat_u32s(HIGH));
    [simd.transmute_f32s_u32s(low), simd.transmute_f32s_u32s(high)]
}

#[cfg(test)]
mod tests {
    use pulp::WithSimd;

    use super::*;
    use crate::Float;
    use crate::cpu::Isa;

    #[test]
    fn the_least_term_ignores_zeros_and_signs() {
        let least = |words: &[u32]| Word::Pair.least_term(cast_slice(words));
        assert_eq!(least(&[0x4000_8000, 0xbf00_0000, 0x7fc0_7f80]), 0.5);
        assert_eq!(least(&[0x4000_0080]), f32::MIN_POSITIVE);
        assert_eq!(least(&[0x807f_4000]), 0.0);
        assert!(least(&[0]) > 1e38);
    }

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
                    // SAFETY: it runs only on instruction sets that have pairs.
                    let both = [unsafe { add_pairs(simd, a, b, sum) }, add_halves(simd, a, b, sum)];
                    assert_eq!(bytemuck::bytes_of(&both[0]), bytemuck::bytes_of(&both[1]));
                }
            }
        }
        let paired = Isa::available().into_iter().filter(|isa| isa.words(Float::BF16).contains(&Word::Pair));
        assert!(paired.map(|isa| isa.run(Compare)).count() > 0);
    }
}
