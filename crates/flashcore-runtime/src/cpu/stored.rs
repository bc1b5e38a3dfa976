//! Loads a vector of f32 straight from the type that values are stored in.

use bytemuck::{Zeroable, cast_slice_mut};
use half::{bf16, f16};
use pulp::Simd;

/// f16, bf16 or f32.
pub trait Stored: Copy {
    /// Its value, by steps that a compiler vectorises.
    fn widen(self) -> f32;

    /// The elements from `first` on, one in each lane.
    ///
    /// # Safety
    /// They are live host memory, and `S` comes from [`Isa::run`](super::Isa::run).
    #[inline(always)]
    unsafe fn load<S: Simd>(first: *const Self) -> S::f32s {
        // SAFETY: the caller's promise.
        unsafe { load_lanes::<S, Self>(first) }
    }
}

#[inline(always)]
unsafe fn load_lanes<S: Simd, T: Stored>(first: *const T) -> S::f32s {
    let mut vector = [S::f32s::zeroed()];
    for (lane, value) in cast_slice_mut::<_, f32>(&mut vector).iter_mut().enumerate() {
        // SAFETY: as for `Stored::load`.
        *value = unsafe { first.add(lane).read_unaligned() }.widen();
    }
    vector[0]
}

impl Stored for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

impl Stored for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

impl Stored for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        // Multiplying by 2^112 moves the exponent's bias, and normalises a subnormal.
        const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
        let bits = u32::from(self.to_bits());
        let finite = (f32::from_bits((bits & 0x7fff) << 13) * REBIAS).to_bits();
        let special = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
        f32::from_bits(finite | special | (bits & 0x8000) << 16)
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(first: *const Self) -> S::f32s {
        // SAFETY: the caller's promise, and `Isa` offers these two only with F16C.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if super::isa::has_avx2::<S>() {
                use std::arch::x86_64::*;
                return match S::F32_LANES {
                    8 => bytemuck::cast(_mm256_cvtph_ps(_mm_loadu_si128(first.cast()))),
                    _ => bytemuck::cast(_mm512_cvtph_ps(_mm256_loadu_si256(first.cast()))),
                };
            }
            load_lanes::<S, Self>(first)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_exactly() {
        for value in (0..=u16::MAX).map(f16::from_bits) {
            let (got, wanted) = (value.widen(), value.to_f32());
            assert!(got.to_bits() == wanted.to_bits() || (got.is_nan() && wanted.is_nan()), "{value}");
        }
    }
}
