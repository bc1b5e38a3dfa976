//! Widens quantized codes in registers. A further format is one implementation of [`Code`].

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::{Zeroable, cast_slice, pod_read_unaligned};
use flashcore_runtime::Float8;
use flashcore_runtime::cpu::{self, MAX_LANES, Packing, Simd, Stored, load_first, pair_exact, pair_neighbours};
#[cfg(target_arch = "x86_64")]
use flashcore_runtime::cpu::{is_avx2, is_avx512};
use flashcore_runtime::mx::{E2M1_VALUES, widen_e2m1x2};

/// Evaluates `$body` with `$code` as the [`Code`] of a [`Codes`](crate::quantization::Codes).
macro_rules! with_code {
    ($codes:expr, $code:ident => $body:expr) => {
        match $codes {
            $crate::quantization::Codes::E4M3 => {
                type $code = $crate::cpu::codes::E4M3;
                $body
            }
            $crate::quantization::Codes::E2M1(_) => {
                type $code = $crate::cpu::codes::E2M1;
                $body
            }
        }
    };
}
pub(super) use with_code;

/// A type of code. Each of its values is exact in bf16. In all of it, `S` comes from `Isa::run`.
pub(super) trait Code {
    const BITS: usize;
    /// Its least magnitude other than zero.
    const LEAST: f32;
    /// The neighbouring codes that [`Self::load_part`] leaves in one lane, or 1 if it keeps all codes in order.
    const INTERLEAVE: usize;
    /// About what [`Self::load_part`] takes, for the cost model.
    const CYCLES: f64;

    /// The value of the code at `index` in a byte.
    fn value(byte: u8, index: usize) -> f32;

    /// The values of a code for each lane, in order.
    ///
    /// # Safety
    /// They are live host memory.
    unsafe fn load<S: Simd>(simd: S, first: *const u8) -> S::f32s;

    /// One packed vector of the [chunk](chunk_terms) of codes at `first`, in the order that is cheapest to widen to.
    /// With an interleave, term `t` of lane `l` is the code `INTERLEAVE · l + part + t · parts`.
    ///
    /// # Safety
    /// The chunk is live host memory, and has this part.
    unsafe fn load_part<S: Simd>(simd: S, packing: Packing, first: *const u8, part: usize) -> S::f32s;
}

/// The codes that [`Code::load_part`] takes together. They fill a whole number of packed vectors, which are its parts.
#[inline(always)]
pub(super) fn chunk_terms<C: Code>(packing: Packing, lanes: usize) -> usize {
    lanes * C::INTERLEAVE.max(packing.k_per_lane())
}

/// The bytes from `first` on, and then zeros, which are a code of zero in every format.
///
/// # Safety
/// They are live host memory, and fit in a vector.
#[inline(always)]
pub(super) unsafe fn padded<S: Simd>(first: *const u8, bytes: usize) -> S::f32s {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if is_avx512::<S>() {
            return bytemuck::cast(_mm512_maskz_loadu_epi8(_bzhi_u64(u64::MAX, bytes as u32), first.cast()));
        }
        if bytes.is_multiple_of(size_of::<f32>()) {
            return load_first::<S, f32>(first.cast(), bytes / size_of::<f32>());
        }
        let mut vector = S::f32s::zeroed();
        first.copy_to_nonoverlapping(std::ptr::from_mut(&mut vector).cast(), bytes);
        vector
    }
}

/// A vector with `of_lane` of each lane's number.
#[inline(always)]
pub(super) fn lane_table<S: Simd>(of_lane: impl Fn(usize) -> usize) -> S::u32s {
    let mut numbers = [0; MAX_LANES];
    for (lane, number) in numbers.iter_mut().enumerate() {
        *number = of_lane(lane) as u32;
    }
    pod_read_unaligned(cast_slice(&numbers[..S::F32_LANES]))
}

pub(super) struct E4M3;

impl Code for E4M3 {
    const BITS: usize = 8;
    const LEAST: f32 = 1.0 / 512.0;
    const INTERLEAVE: usize = 1;
    const CYCLES: f64 = 2.5;

    #[inline(always)]
    fn value(byte: u8, _: usize) -> f32 {
        Float8::E4M3.widen(byte)
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(_: S, first: *const u8) -> S::f32s {
        // SAFETY: the caller's promise.
        unsafe { cpu::E4M3::load::<S>(first.cast()) }
    }

    #[inline(always)]
    unsafe fn load_part<S: Simd>(simd: S, packing: Packing, first: *const u8, _: usize) -> S::f32s {
        // SAFETY: the caller's promise.
        unsafe {
            if packing == Packing::F32 {
                return Self::load(simd, first);
            }
            #[cfg(target_arch = "x86_64")]
            if is_avx512::<S>() {
                return bytemuck::cast(e4m3_as_bf16(_mm256_loadu_si256(first.cast())));
            }
            pair_neighbours(simd, Self::load(simd, first), Self::load(simd, first.add(S::F32_LANES)))
        }
    }
}

/// Normal codes only move their fields. The subnormal ones and the NaN are looked up.
///
/// # Safety
/// There is AVX-512.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn e4m3_as_bf16(bytes: __m256i) -> __m512i {
    /// The difference of the two types' exponent biases, in bf16's exponent field.
    const REBIAS: i16 = (127 - 7) << 7;
    const MAGNITUDE: i16 = 0x7f << 4;
    /// By a code's low five bits: the fifteen least magnitudes, and last the NaN.
    const LOOKED_UP: [u16; 32] = {
        let mut table = [(f32::NAN.to_bits() >> 16) as u16; 32];
        let mut code = 0;
        while code < 15 {
            table[code] = ((code as f32 * E4M3::LEAST).to_bits() >> 16) as u16;
            code += 1;
        }
        table
    };
    // SAFETY: the caller's promise, and this touches only registers.
    unsafe {
        let codes = _mm512_cvtepi8_epi16(bytes);
        let moved = _mm512_and_si512(_mm512_slli_epi16::<4>(codes), _mm512_set1_epi16(MAGNITUDE));
        let normal = _mm512_add_epi16(moved, _mm512_set1_epi16(REBIAS));
        // Adding 1 wraps the NaN round to below the least magnitudes.
        let is_listed = _mm512_testn_epi16_mask(_mm512_add_epi16(codes, _mm512_set1_epi16(1)), _mm512_set1_epi16(0x70));
        let magnitudes = _mm512_mask_permutexvar_epi16(normal, is_listed, codes, bytemuck::cast(LOOKED_UP));
        _mm512_or_si512(magnitudes, _mm512_and_si512(codes, _mm512_set1_epi16(i16::MIN)))
    }
}

pub(super) struct E2M1;

impl E2M1 {
    /// The value of the code in the low four bits of each lane. The other bits may be anything.
    #[inline(always)]
    fn widen<S: Simd>(simd: S, codes: S::u32s) -> S::f32s {
        let on_top = simd.wrapping_dyn_shl_u32s(codes, simd.splat_u32s(28));
        // SAFETY: each branch has its instruction set, and touches only registers.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            use bytemuck::cast;
            if is_avx512::<S>() {
                return cast(_mm512_permutexvar_ps(cast(codes), cast(E2M1_VALUES)));
            } else if is_avx2::<S>() {
                // The table has only the magnitudes. Each entry cancels the bits that come with the sign.
                const MAGNITUDES: [u32; 8] = {
                    let mut table = [0; 8];
                    let mut code = 0;
                    while code < 8 {
                        table[code] = E2M1_VALUES[code].to_bits() ^ (code as u32) << 28;
                        code += 1;
                    }
                    table
                };
                return cast(_mm256_xor_si256(
                    _mm256_permutevar8x32_epi32(cast(MAGNITUDES), cast(codes)),
                    cast(on_top),
                ));
            }
        }
        // Read as a normal number `x`, a subnormal code is below 1 and means `2x − 1`.
        let fields = simd.wrapping_dyn_shr_u32s(simd.and_u32s(on_top, simd.splat_u32s(7 << 28)), simd.splat_u32s(6));
        let normal = simd.transmute_f32s_u32s(simd.add_u32s(fields, simd.splat_u32s(E2M1_VALUES[1].to_bits())));
        let subnormal = simd.sub_f32s(simd.add_f32s(normal, normal), simd.splat_f32s(1.0));
        let magnitude = simd.select_f32s(simd.less_than_f32s(subnormal, normal), subnormal, normal);
        simd.or_f32s(magnitude, simd.transmute_f32s_u32s(simd.and_u32s(on_top, simd.splat_u32s(1 << 31))))
    }
}

impl Code for E2M1 {
    const BITS: usize = 4;
    const LEAST: f32 = 0.5;
    const INTERLEAVE: usize = 8;
    const CYCLES: f64 = 0.75;

    #[inline(always)]
    fn value(byte: u8, index: usize) -> f32 {
        widen_e2m1x2(byte)[index]
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, first: *const u8) -> S::f32s {
        // SAFETY: the caller's promise, and each branch reads half a byte for each lane.
        let words = unsafe {
            let word = |at: usize| simd.splat_u32s(u32::from_le(first.cast::<u32>().add(at).read_unaligned()));
            match S::F32_LANES {
                4 => simd.splat_u32s(u16::from_le(first.cast::<u16>().read_unaligned()).into()),
                8 => word(0),
                _ => simd.select_u32s(
                    simd.less_than_u32s(lane_table::<S>(|lane| lane), simd.splat_u32s(8)),
                    word(0),
                    word(1),
                ),
            }
        };
        Self::widen(simd, simd.wrapping_dyn_shr_u32s(words, lane_table::<S>(|lane| lane % 8 * Self::BITS)))
    }

    #[inline(always)]
    unsafe fn load_part<S: Simd>(simd: S, packing: Packing, first: *const u8, part: usize) -> S::f32s {
        // SAFETY: the caller's promise.
        let chunk = unsafe { first.cast::<S::u32s>().read_unaligned() };
        let codes = simd.wrapping_dyn_shr_u32s(chunk, simd.splat_u32s((part * Self::BITS) as u32));
        if packing == Packing::F32 {
            return Self::widen(simd, codes);
        }
        #[cfg(target_arch = "x86_64")]
        if is_avx512::<S>() {
            // The lookup takes five bits, so the table has each value twice.
            const AS_BF16: [u16; 32] = {
                let mut table = [0; 32];
                let mut index = 0;
                while index < 32 {
                    table[index] = (E2M1_VALUES[index % 16].to_bits() >> 16) as u16;
                    index += 1;
                }
                table
            };
            // SAFETY: there is AVX-512, and this touches only registers.
            return bytemuck::cast(unsafe { _mm512_permutexvar_epi16(bytemuck::cast(codes), bytemuck::cast(AS_BF16)) });
        }
        let later = simd.wrapping_dyn_shr_u32s(codes, simd.splat_u32s(16));
        pair_exact(simd, Self::widen(simd, codes), Self::widen(simd, later))
    }
}

#[cfg(test)]
mod tests {
    use std::marker::PhantomData;

    use flashcore_runtime::cpu::WithSimd;
    use flashcore_runtime::{Device, Hardware};

    use super::*;

    struct LoadAll<C>(PhantomData<C>);

    impl<C: Code> WithSimd for LoadAll<C> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) {
            // Each byte comes at each place in a chunk.
            let bytes = Vec::from_iter((0..256 + size_of::<S::f32s>()).map(|at| (37 * at) as u8));
            let per_byte = 8 / C::BITS;
            for first in bytes.windows(size_of::<S::f32s>()) {
                let expect = |bits: u32, index: usize| {
                    let wanted = C::value(first[index / per_byte], index % per_byte);
                    assert!(bits == wanted.to_bits() || (f32::from_bits(bits).is_nan() && wanted.is_nan()), "{wanted}");
                };
                // SAFETY: a chunk is at most a vector's bytes.
                let in_order = [unsafe { C::load(simd, first.as_ptr()) }];
                for (lane, &bits) in cast_slice::<_, u32>(&in_order).iter().enumerate() {
                    expect(bits, lane);
                }
                for packing in [Packing::F32, Packing::Bf16Pairs] {
                    let per_lane = chunk_terms::<C>(packing, S::F32_LANES) / S::F32_LANES;
                    let parts = packing.packed_len(per_lane);
                    for part in 0..parts {
                        // SAFETY: as above.
                        let vector = [unsafe { C::load_part(simd, packing, first.as_ptr(), part) }];
                        for (lane, &bits) in cast_slice::<_, u32>(&vector).iter().enumerate() {
                            if packing == Packing::F32 {
                                expect(bits, per_lane * lane + part);
                            } else {
                                expect(bits << 16, per_lane * lane + part);
                                expect(bits & 0xffff_0000, per_lane * lane + part + parts);
                            }
                        }
                    }
                }
            }
        }
    }

    #[test]
    fn every_code_widens_exactly_in_every_lane_of_every_instruction_set() {
        let device = Device::cpu();
        let Hardware::Cpu(cpu) = Hardware::of(&device) else { panic!("it is a CPU") };
        for isa in cpu.isas() {
            isa.run(LoadAll::<E4M3>(PhantomData));
            isa.run(LoadAll::<E2M1>(PhantomData));
        }
    }
}
