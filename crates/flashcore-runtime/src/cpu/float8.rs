//! Loads vectors of f32 straight from 8-bit values.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::cast_slice;
use half::f16;
use pulp::Simd;

use super::Stored;
use super::vector::MAX_LANES;
#[cfg(target_arch = "x86_64")]
use super::vector::{is_avx2, is_avx512};
use crate::Float8;

/// Evaluates `$body` with `$stored` as the [`Stored`] type of a [`Format`](crate::Format).
#[macro_export]
macro_rules! with_format {
    ($format:expr, $stored:ident => $body:expr) => {
        match $format {
            $crate::Format::Float(float) => $crate::with_stored!(float, $stored => $body),
            $crate::Format::Float8($crate::Float8::E4M3) => {
                type $stored = $crate::cpu::E4M3;
                $body
            }
            $crate::Format::Float8($crate::Float8::E5M2) => {
                type $stored = $crate::cpu::E5M2;
                $body
            }
        }
    };
}

/// A value of [`Float8::E4M3`].
pub type E4M3 = Byte<{ Float8::E4M3 as u8 }>;
/// A value of [`Float8::E5M2`].
pub type E5M2 = Byte<{ Float8::E5M2 as u8 }>;

/// An 8-bit value, whose `TYPE` is a [`Float8`] as a number. Both types are widened by way of f16, which processors
/// convert.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Byte<const TYPE: u8>(u8);

/// An E4M3 value's bits, moved this far up with their sign, are an f16 that is smaller by [`E4M3_REBIAS`].
const E4M3_SHIFT: i32 = 7;
const E4M3_REBIAS: f32 = 256.0;
/// The top bit of the f16's exponent then holds a copy of the sign, and must be set only for a NaN. A NaN alone carries
/// into it when its last place is added.
const TOP_EXPONENT_BIT: i16 = 0x4000;
const LAST_PLACE: i16 = 1 << E4M3_SHIFT;

impl<const TYPE: u8> Byte<TYPE> {
    const FLOAT: Float8 = if TYPE == Float8::E4M3 as u8 { Float8::E4M3 } else { Float8::E5M2 };

    #[inline(always)]
    fn as_f16(self) -> f16 {
        if Self::FLOAT == Float8::E5M2 {
            return f16::from_bits(u16::from(self.0) << 8);
        }
        let moved = i16::from(self.0 as i8) << E4M3_SHIFT;
        f16::from_bits((moved ^ (moved.wrapping_add(LAST_PLACE) & TOP_EXPONENT_BIT)) as u16)
    }

    /// [`Self::as_f16`] of sixteen.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn sixteen_as_f16(bytes: __m128i) -> __m256i {
        // SAFETY: the caller has AVX2.
        unsafe {
            let extended = _mm256_cvtepi8_epi16(bytes);
            if Self::FLOAT == Float8::E5M2 {
                return _mm256_slli_epi16::<8>(extended);
            }
            let moved = _mm256_slli_epi16::<E4M3_SHIFT>(extended);
            let carried = _mm256_add_epi16(moved, _mm256_set1_epi16(LAST_PLACE));
            _mm256_xor_si256(moved, _mm256_and_si256(carried, _mm256_set1_epi16(TOP_EXPONENT_BIT)))
        }
    }

    /// # Safety
    /// As for [`Stored::load`].
    #[inline(always)]
    unsafe fn load_as_f16<S: Simd>(first: *const Self) -> S::f32s {
        // SAFETY: the caller's promise, and `Isa` offers AVX2 only with F16C.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if is_avx512::<S>() {
                return bytemuck::cast(_mm512_cvtph_ps(Self::sixteen_as_f16(_mm_loadu_si128(first.cast()))));
            } else if is_avx2::<S>() {
                let halves = Self::sixteen_as_f16(_mm_loadl_epi64(first.cast()));
                return bytemuck::cast(_mm256_cvtph_ps(_mm256_castsi256_si128(halves)));
            }
            let mut halves = [f16::ZERO; MAX_LANES];
            for (lane, half) in halves[..S::F32_LANES].iter_mut().enumerate() {
                *half = first.add(lane).read().as_f16();
            }
            f16::load::<S>(halves.as_ptr())
        }
    }
}

impl<const TYPE: u8> Stored for Byte<TYPE> {
    #[inline(always)]
    fn widen(self) -> f32 {
        Self::FLOAT.widen(self.0)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        Self(Self::FLOAT.narrow(value))
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(first: *const Self) -> S::f32s {
        // SAFETY: the caller's promise.
        let mut vector = [unsafe { Self::load_as_f16::<S>(first) }];
        if Self::FLOAT == Float8::E4M3 {
            bytemuck::cast_slice_mut::<_, f32>(&mut vector).iter_mut().for_each(|value| *value *= E4M3_REBIAS);
        }
        vector[0]
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(_: S, first: *mut Self, vector: S::f32s) {
        for (lane, &value) in cast_slice::<_, f32>(&[vector]).iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { first.add(lane).write(Self::narrow(value)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use pulp::WithSimd;

    use super::*;
    use crate::cpu::Isa;

    struct LoadAll<const TYPE: u8>;

    impl<const TYPE: u8> WithSimd for LoadAll<TYPE> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, _: S) {
            let all: Vec<_> = (0..=u8::MAX).map(Byte::<TYPE>).collect();
            for bytes in all.chunks(S::F32_LANES) {
                // SAFETY: the chunk has a byte for each lane.
                let vector = [unsafe { Byte::load::<S>(bytes.as_ptr()) }];
                for (got, byte) in cast_slice::<_, f32>(&vector).iter().zip(bytes) {
                    let wanted = byte.widen();
                    assert!(got.to_bits() == wanted.to_bits() || (got.is_nan() && wanted.is_nan()), "{:#x}", byte.0);
                }
            }
        }
    }

    #[test]
    fn every_byte_loads_exactly_at_every_width() {
        for isa in Isa::available() {
            isa.run(LoadAll::<{ Float8::E4M3 as u8 }>);
            isa.run(LoadAll::<{ Float8::E5M2 as u8 }>);
        }
    }
}
