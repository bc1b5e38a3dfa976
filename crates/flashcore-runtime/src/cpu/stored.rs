//! Moves a vector of f32 straight from and to the type that values are stored in.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use pulp::Simd;

#[cfg(target_arch = "aarch64")]
use super::vector::is_neon;
#[cfg(target_arch = "x86_64")]
use super::vector::{is_avx2, is_avx512};

/// Evaluates `$body` with `$stored` as the [`Stored`] type of a [`Float`](crate::Float).
#[macro_export]
macro_rules! with_stored {
    ($float:expr, $stored:ident => $body:expr) => {
        match $float {
            $crate::Float::F16 => {
                type $stored = $crate::f16;
                $body
            }
            $crate::Float::BF16 => {
                type $stored = $crate::bf16;
                $body
            }
            $crate::Float::F32 => {
                type $stored = f32;
                $body
            }
        }
    };
}

/// The Rust type of a [`Format`](crate::Format).
pub trait Stored: Copy {
    /// Its value, by steps that a compiler vectorises.
    fn widen(self) -> f32;

    /// The nearest to `value`, ties to even, by steps that a compiler vectorises.
    fn narrow(value: f32) -> Self;

    /// The elements from `first` on, one in each lane.
    ///
    /// # Safety
    /// They are live host memory, and `S` comes from [`Isa::run`](super::Isa::run).
    #[inline(always)]
    unsafe fn load<S: Simd>(first: *const Self) -> S::f32s {
        // SAFETY: the caller's promise.
        unsafe { load_lanes::<S, Self>(first) }
    }

    /// Rounds each lane into an element, from `first` on.
    ///
    /// # Safety
    /// As for [`Self::load`], and no other thread is using the elements, which are writable.
    unsafe fn store<S: Simd>(simd: S, first: *mut Self, vector: S::f32s);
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
        if is_avx512::<S>() || is_avx2::<S>() {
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

impl Stored for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(first: *const Self) -> S::f32s {
        // SAFETY: the caller's promise.
        unsafe { first.cast::<S::f32s>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(_: S, first: *mut Self, vector: S::f32s) {
        // SAFETY: the caller's promise.
        unsafe { first.cast::<S::f32s>().write_unaligned(vector) }
    }
}

impl Stored for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = if value.is_nan() { bits | F32_QUIET } else { bits + 0x7fff + (bits >> 16 & 1) };
        Self::from_bits((rounded >> 16) as u16)
    }

    /// The steps of [`Self::narrow`] in whole vectors, which the compiler does not find for a single one.
    #[inline(always)]
    unsafe fn store<S: Simd>(simd: S, first: *mut Self, vector: S::f32s) {
        let bits = simd.transmute_u32s_f32s(vector);
        let sixteen = simd.splat_u32s(16);
        let is_odd = simd.and_u32s(simd.wrapping_dyn_shr_u32s(bits, sixteen), simd.splat_u32s(1));
        let rounded = simd.add_u32s(simd.add_u32s(bits, simd.splat_u32s(0x7fff)), is_odd);
        let quiet = simd.or_u32s(bits, simd.splat_u32s(F32_QUIET));
        let halves =
            simd.wrapping_dyn_shr_u32s(simd.select_u32s(simd.equal_f32s(vector, vector), rounded, quiet), sixteen);
        // SAFETY: the caller's promise.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if is_avx512::<S>() {
                return _mm256_storeu_si256(first.cast(), _mm512_cvtepi32_epi16(bytemuck::cast(halves)));
            } else if is_avx2::<S>() {
                let [low, high] = bytemuck::cast(halves);
                return _mm_storeu_si128(first.cast(), _mm_packus_epi32(low, high));
            }
            for (lane, &half) in cast_slice::<_, u32>(&[halves]).iter().enumerate() {
                first.add(lane).write_unaligned(Self::from_bits(half as u16));
            }
        }
    }
}

/// The bit that keeps a NaN one when its low bits are dropped.
const F32_QUIET: u32 = 0x40_0000;
/// The fraction bits that f32 has and f16 lacks.
const F16_DROPPED_BITS: u32 = 13;
/// The difference of the two types' exponent biases, in f32's exponent field.
const F16_REBIAS: u32 = (127 - 15) << 23;
/// `2⁻¹⁴`.
const F16_LEAST_NORMAL: f32 = 1.0 / 16384.0;
const F16_INFINITY: u32 = 0x7c00;

impl Stored for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let exponent = bits & F16_INFINITY;
        let normal = ((bits & 0x7fff) << F16_DROPPED_BITS) + F16_REBIAS;
        // A subnormal is read as if it had a leading 1, which is then taken away.
        let subnormal = (f32::from_bits(normal + (1 << 23)) - F16_LEAST_NORMAL).to_bits();
        let magnitude = match exponent {
            0 => subnormal,
            F16_INFINITY => normal | f32::INFINITY.to_bits(),
            _ => normal,
        };
        f32::from_bits(magnitude | (bits & 0x8000) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        const QUIET: u32 = 0x200;
        // The last place of 1/2 in f32 is that of a subnormal f16, so adding it rounds one.
        const ALIGNER: f32 = 0.5;
        let bits = value.abs().to_bits();
        let half_place = (1 << (F16_DROPPED_BITS - 1)) - 1 + (bits >> F16_DROPPED_BITS & 1);
        let magnitude = if value.is_nan() {
            F16_INFINITY | QUIET
        } else if value.abs() < F16_LEAST_NORMAL {
            (value.abs() + ALIGNER).to_bits() - ALIGNER.to_bits()
        } else {
            ((bits - F16_REBIAS + half_place) >> F16_DROPPED_BITS).min(F16_INFINITY)
        };
        Self::from_bits((magnitude | value.to_bits() >> 16 & 0x8000) as u16)
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(first: *const Self) -> S::f32s {
        // SAFETY: the caller's promise, and `Isa` offers AVX2 only with F16C.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if is_avx512::<S>() {
                return bytemuck::cast(_mm512_cvtph_ps(_mm256_loadu_si256(first.cast())));
            } else if is_avx2::<S>() {
                return bytemuck::cast(_mm256_cvtph_ps(_mm_loadu_si128(first.cast())));
            }
            #[cfg(target_arch = "aarch64")]
            if is_neon::<S>() {
                return bytemuck::cast(neon::widen(first.cast::<[f16; 4]>().read_unaligned()));
            }
            load_lanes::<S, Self>(first)
        }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(_: S, first: *mut Self, vector: S::f32s) {
        // SAFETY: the caller's promise, and `Isa` offers AVX2 only with F16C.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if is_avx512::<S>() {
                let halves = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(vector));
                return _mm256_storeu_si256(first.cast(), halves);
            } else if is_avx2::<S>() {
                let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(vector));
                return _mm_storeu_si128(first.cast(), halves);
            }
            #[cfg(target_arch = "aarch64")]
            if is_neon::<S>() {
                return first.cast::<[f16; 4]>().write_unaligned(neon::narrow(bytemuck::cast(vector)));
            }
            for (lane, &value) in cast_slice::<_, f32>(&[vector]).iter().enumerate() {
                first.add(lane).write_unaligned(Self::narrow(value));
            }
        }
    }
}

/// Every 64-bit Arm core converts f16, but the intrinsics for it are newer than the oldest Rust that this builds with.
#[cfg(target_arch = "aarch64")]
pub(super) mod neon {
    use std::arch::aarch64::{float32x4_t, uint16x4_t};
    use std::arch::asm;

    use bytemuck::cast;
    use half::f16;

    #[inline(always)]
    pub fn widen(halves: [f16; 4]) -> [f32; 4] {
        let singles: float32x4_t;
        // SAFETY: it touches only these registers.
        unsafe {
            asm!(
                "fcvtl {:v}.4s, {:v}.4h", lateout(vreg) singles, in(vreg) cast::<_, uint16x4_t>(halves),
                options(pure, nomem, nostack),
            );
        }
        cast(singles)
    }

    #[inline(always)]
    pub fn narrow(singles: [f32; 4]) -> [f16; 4] {
        let halves: uint16x4_t;
        // SAFETY: it touches only these registers.
        unsafe {
            asm!(
                "fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) cast::<_, float32x4_t>(singles),
                options(pure, nomem, nostack),
            );
        }
        cast(halves)
    }
}

#[cfg(test)]
mod tests {
    use pulp::WithSimd;

    use super::*;
    use crate::Float;
    use crate::cpu::{Isa, from_bytes, to_bytes};

    /// Stores values as a type and loads them again, a vector at a time.
    struct RoundTrip<'a>(Float, &'a mut [f32]);

    impl WithSimd for RoundTrip<'_> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) {
            let mut memory = [0_u32; super::super::MAX_LANES];
            for vector in S::as_mut_simd_f32s(self.1).0 {
                // SAFETY: the memory has room for a vector of any type.
                unsafe {
                    with_stored!(self.0, T => {
                        T::store(simd, memory.as_mut_ptr().cast(), *vector);
                        *vector = T::load::<S>(memory.as_ptr().cast());
                    });
                }
            }
        }
    }

    /// Each value of both 16-bit types, each tie between two of them, and the neighbours of all those.
    fn values_and_ties() -> Vec<f32> {
        let mut values = Vec::new();
        for bits in (0..=u16::MAX).step_by(if cfg!(miri) { 4099 } else { 1 }) {
            let half = f16::from_bits(bits).to_f32();
            let next_half = f16::from_bits(bits.wrapping_add(1)).to_f32().clamp(-65536.0, 65536.0);
            let brain = u32::from(bits) << 16;
            for middle in [half.to_bits(), half.midpoint(next_half).to_bits(), brain, brain | 0x8000] {
                values.extend([-1, 0, 1, 2].map(|step| f32::from_bits(middle.wrapping_add_signed(step))));
            }
        }
        values
    }

    #[test]
    fn every_conversion_rounds_to_nearest_even_and_widens_exactly() {
        let values = values_and_ties();
        for float in [Float::F16, Float::BF16] {
            let wanted: Vec<f32> = values.iter().map(|&value| float.round(value)).collect();
            let check = |way: &str, got: &[f32]| {
                for ((got, wanted), value) in got.iter().zip(&wanted).zip(&values) {
                    let is_same = got.to_bits() == wanted.to_bits() || (got.is_nan() && wanted.is_nan());
                    assert!(is_same, "{way} gives {got} for {value} as {float}");
                }
            };
            check("a row", &from_bytes(float.dtype(), &to_bytes(float.dtype(), &values).unwrap()).unwrap());
            for isa in Isa::available() {
                let mut got = values.clone();
                isa.run(RoundTrip(float, &mut got));
                check(isa.name(), &got);
            }
        }
    }
}
