//! Packing: how a microkernel's operands lie in the 32-bit lanes of its vectors.
//!
//! Packed operands of every type are kept in slices of f32, so kernels share all their code but the packing.

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::Simd;

use super::convert::HostArray;

const HIGH: u32 = 0xffff_0000;

/// The packed type: what one lane of an operand holds. A term is one value along k.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// An f32.
    F32,
    /// The bf16 values of two neighbouring terms, the earlier in the low half.
    Bf16Pairs,
}

impl Packing {
    /// The terms in each lane.
    #[inline(always)]
    pub fn k_per_lane(self) -> usize {
        1 << self as usize
    }

    /// How many lanes hold this many terms.
    #[inline(always)]
    pub fn packed_len(self, terms: usize) -> usize {
        (terms + self as usize) >> self as usize
    }

    /// Its part of a kernel's name.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::F32 => "",
            Self::Bf16Pairs => "_pairs",
        }
    }

    /// Fills the start of `into` with the `terms` elements at `offset`, `offset + stride` and so on.
    ///
    /// # Safety
    /// As for [`HostArray::read`], and pairs come from bf16.
    #[inline(always)]
    pub unsafe fn read_along(self, array: HostArray, offset: usize, stride: usize, terms: usize, into: &mut [f32]) {
        let into = &mut into[..self.packed_len(terms)];
        // SAFETY: the caller's promise.
        unsafe {
            if self == Self::F32 {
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

    /// Gives each lane of `into` one term from `first`, whose elements are `stride` apart. A pair's other term is the
    /// same element of `second`, or zero.
    ///
    /// # Safety
    /// As for [`Self::read_along`], of both arrays.
    #[inline(always)]
    pub unsafe fn read_across(self, first: HostArray, second: Option<HostArray>, stride: usize, into: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            if self == Self::F32 {
                return first.read(0, stride, into);
            }
            let (other, kept) = second.map_or((first, 0), |second| (second, HIGH));
            let half = |array: HostArray, at: usize| u32::from(array.at::<u16>(at).read_unaligned());
            let pair = |at: usize| f32::from_bits(half(first, at) | half(other, at) << 16 & kept);
            match stride {
                1 => into.iter_mut().enumerate().for_each(|(at, lane)| *lane = pair(at)),
                _ => into.iter_mut().enumerate().for_each(|(at, lane)| *lane = pair(at * stride)),
            }
        }
    }

    /// The least magnitude other than zero among the terms of pairs, or 0 if that is subnormal.
    #[inline(always)]
    pub fn least_magnitude(self, packed: &[f32]) -> f32 {
        // The bits of bf16's largest finite value, and of its least normal one.
        const LARGEST: u16 = 0x7f7f;
        const LEAST_NORMAL: u16 = 0x80;
        let halves: &[u16] = if self == Self::Bf16Pairs { cast_slice(packed) } else { &[] };
        // Taking 1 away turns a zero into the largest number, so that it does not count.
        let least = 1 + halves.iter().fold(LARGEST - 1, |least, half| (half & 0x7fff).wrapping_sub(1).min(least));
        if least < LEAST_NORMAL { 0.0 } else { f32::from_bits(u32::from(least) << 16) }
    }

    /// The largest magnitude among the terms, or a NaN if there is one.
    #[inline(always)]
    pub fn largest_magnitude(self, packed: &[f32]) -> f32 {
        // Magnitudes are ordered as their bits are, with the NaNs last.
        f32::from_bits(match self {
            Self::F32 => packed.iter().fold(0, |largest, lane| lane.abs().to_bits().max(largest)),
            Self::Bf16Pairs => {
                let halves: &[u16] = cast_slice(packed);
                u32::from(halves.iter().fold(0, |largest, half| (half & 0x7fff).max(largest))) << 16
            }
        })
    }

    /// Multiplies each term by `sign`, which is 1, -1 or 0.
    #[inline(always)]
    pub fn apply_sign(self, sign: f32, packed: &mut [f32]) {
        let sign_bits: u32 = match self {
            Self::F32 => 0x8000_0000,
            Self::Bf16Pairs => 0x8000_8000,
        };
        if sign == 0.0 {
            packed.fill(0.0);
        } else if sign < 0.0 {
            for lane in cast_slice_mut::<_, u32>(packed) {
                *lane ^= sign_bits;
            }
        }
    }
}

/// Two vectors of values that were bf16, as one of pairs.
#[inline(always)]
pub fn pair_exact<S: Simd>(simd: S, first: S::f32s, second: S::f32s) -> S::f32s {
    let low = simd.wrapping_dyn_shr_u32s(simd.transmute_u32s_f32s(first), simd.splat_u32s(16));
    let high = simd.and_u32s(simd.transmute_u32s_f32s(second), simd.splat_u32s(HIGH));
    simd.transmute_f32s_u32s(simd.or_u32s(low, high))
}

/// Two vectors of values that bf16 holds, as one of pairs in which each value keeps its place.
#[inline(always)]
pub fn pair_neighbours<S: Simd>(simd: S, first: S::f32s, second: S::f32s) -> S::f32s {
    #[cfg(target_arch = "x86_64")]
    if super::vector::is_avx512::<S>() {
        use bytemuck::cast;
        const HIGH_HALVES: [u16; 32] = [
            1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31, 33, 35, 37, 39, 41, 43, 45, 47, 49, 51, 53, 55,
            57, 59, 61, 63,
        ];
        // SAFETY: there is AVX-512, and this touches only registers.
        return cast(unsafe {
            std::arch::x86_64::_mm512_permutex2var_epi16(cast(first), cast(HIGH_HALVES), cast(second))
        });
    }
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
    pair_exact(simd, simd.transmute_f32s_u32s(first), simd.transmute_f32s_u32s(second))
}

/// The earlier and the later terms of pairs, as f32.
#[inline(always)]
pub(super) fn unpair<S: Simd>(simd: S, pairs: S::f32s) -> [S::f32s; 2] {
    let bits = simd.transmute_u32s_f32s(pairs);
    let low = simd.wrapping_dyn_shl_u32s(bits, simd.splat_u32s(16));
    let high = simd.and_u32s(bits, simd.splat_u32s(HIGH));
    [simd.transmute_f32s_u32s(low), simd.transmute_f32s_u32s(high)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_magnitude_ignores_zeros_and_signs() {
        let least = |packed: &[u32]| Packing::Bf16Pairs.least_magnitude(cast_slice(packed));
        assert_eq!(least(&[0x4000_8000, 0xbf00_0000, 0x7fc0_7f80]), 0.5);
        assert_eq!(least(&[0x4000_0080]), f32::MIN_POSITIVE);
        assert_eq!(least(&[0x807f_4000]), 0.0);
        assert!(least(&[0]) > 1e38);
    }
}
