//! What kernels need of a vector and `pulp` lacks. In all of it, `S` comes from [`Isa::run`](super::Isa::run).

use std::any::TypeId;

use pulp::{Simd, WithSimd};

/// The f32 lanes of the widest vector.
pub const MAX_LANES: usize = 16;

/// Whether `S` is AVX-512 in hardware.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn is_avx512<S: Simd>() -> bool {
    TypeId::of::<S>() == TypeId::of::<pulp::x86::V4>()
}

/// Whether `S` is AVX2 in hardware.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn is_avx2<S: Simd>() -> bool {
    TypeId::of::<S>() == TypeId::of::<pulp::x86::V3>()
}

/// Whether `S` is NEON in hardware.
#[cfg(target_arch = "aarch64")]
#[inline(always)]
pub(super) fn is_neon<S: Simd>() -> bool {
    TypeId::of::<S>() == TypeId::of::<pulp::aarch64::Neon>()
}

#[inline(always)]
pub(super) fn has_fma<S: Simd>() -> bool {
    let with_fma = [
        #[cfg(target_arch = "x86_64")]
        TypeId::of::<pulp::x86::V4>(),
        #[cfg(target_arch = "x86_64")]
        TypeId::of::<pulp::x86::V3>(),
        #[cfg(target_arch = "aarch64")]
        TypeId::of::<pulp::aarch64::Neon>(),
    ];
    let mut found = false;
    for id in with_fma {
        found |= id == TypeId::of::<S>();
    }
    found
}

/// `a · b + c`, rounded once if the instruction set can. Where it cannot, `pulp`'s own calls `fmaf` for each lane.
#[inline(always)]
pub fn mul_add<S: Simd>(simd: S, a: S::f32s, b: S::f32s, c: S::f32s) -> S::f32s {
    if has_fma::<S>() { simd.mul_add_f32s(a, b, c) } else { simd.add_f32s(simd.mul_f32s(a, b), c) }
}

/// Runs `job`, which must be inlined, in a function of its own that is compiled for `S`. The caller's values then
/// cannot crowd the job's out of the registers, and all callers of one job share its code.
#[inline(never)]
pub fn outlined<S: Simd, Output>(simd: S, job: impl FnOnce() -> Output) -> Output {
    struct Job<F>(F);

    impl<Output, F: FnOnce() -> Output> WithSimd for Job<F> {
        type Output = Output;

        #[inline(always)]
        fn with_simd<S: Simd>(self, _: S) -> Output {
            self.0()
        }
    }

    #[cfg(target_arch = "x86_64")]
    if is_avx2::<S>() {
        // SAFETY: `Isa` offers AVX2 only with all of these features.
        return unsafe { with_avx2(simd, Job(job)) };
    }
    simd.vectorize(Job(job))
}

/// `pulp`'s AVX2 leaves F16C out, which would make each conversion of f16 a call.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,bmi1,bmi2,f16c,fma,lzcnt,popcnt")]
pub(super) fn with_avx2<Job: WithSimd>(simd: impl Simd, job: Job) -> Job::Output {
    job.with_simd(simd)
}

/// The sum of each vector's lanes. Taking eight together shares the shuffles.
#[inline(always)]
pub fn sum_each<S: Simd>(simd: S, vectors: [S::f32s; 8]) -> [f32; 8] {
    #[cfg(target_arch = "x86_64")]
    if is_avx512::<S>() {
        // SAFETY: there is AVX-512.
        return unsafe { x86::sum_each_512(bytemuck::cast(vectors)) };
    } else if is_avx2::<S>() {
        // SAFETY: there is AVX.
        return unsafe { x86::sum_each_256(bytemuck::cast(vectors)) };
    }
    let mut sums = [0.0; 8];
    for (sum, vector) in sums.iter_mut().zip(vectors) {
        *sum = simd.reduce_sum_f32s(vector);
    }
    sums
}

/// In each lane, the lane of `values` that `sources` names. All must exist.
#[inline(always)]
pub fn shuffle<S: Simd>(_: S, values: S::f32s, sources: S::u32s) -> S::f32s {
    // SAFETY: each branch has its instruction set, and touches only registers.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::*;

        use bytemuck::cast;
        if is_avx512::<S>() {
            return cast(_mm512_permutexvar_ps(cast(sources), cast(values)));
        } else if is_avx2::<S>() {
            return cast(_mm256_permutevar8x32_ps(cast(values), cast(sources)));
        }
    }
    // SAFETY: there is NEON, and this touches only registers.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        use std::arch::aarch64::*;

        use bytemuck::cast;
        if is_neon::<S>() {
            // NEON names bytes.
            let bytes = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), cast(sources), 0x0404_0404);
            return cast(vqtbl1q_u8(cast(values), cast(bytes)));
        }
    }
    shuffle_each_lane::<S>(values, sources)
}

/// No shipped kernel runs this, and inlining it would slow every build.
#[inline(never)]
fn shuffle_each_lane<S: Simd>(values: S::f32s, sources: S::u32s) -> S::f32s {
    use bytemuck::{cast_slice, cast_slice_mut};
    let mut shuffled = [values];
    for (lane, &source) in cast_slice_mut::<_, f32>(&mut shuffled).iter_mut().zip(cast_slice::<_, u32>(&[sources])) {
        *lane = cast_slice(&[values])[source as usize % S::F32_LANES];
    }
    shuffled[0]
}

/// A bit for each of at most 64 bytes, the first lowest, which is set unless the byte is zero.
#[inline(always)]
pub fn nonzero_bits<S: Simd>(_: S, bytes: &[u8]) -> u64 {
    assert!(bytes.len() <= 64);
    #[cfg(target_arch = "x86_64")]
    if is_avx512::<S>() {
        // SAFETY: there is AVX-512, and the length was checked.
        return unsafe { x86::nonzero_bits_512(bytes) };
    }
    const LOW_BITS: u64 = 0x7f7f_7f7f_7f7f_7f7f;
    // Multiplying by this moves the top bit of each byte to a bit of the top byte.
    const GATHER: u64 = 0x0002_0408_1020_4081;
    let (eights, rest) = bytes.as_chunks::<8>();
    let mut bits = 0;
    for (at, &eight) in eights.iter().enumerate() {
        let eight = u64::from_le_bytes(eight);
        let top_bits = (((eight & LOW_BITS) + LOW_BITS) | eight) & !LOW_BITS;
        bits |= top_bits.wrapping_mul(GATHER) >> 56 << (8 * at);
    }
    for (at, &byte) in rest.iter().enumerate() {
        bits |= u64::from(byte != 0) << (8 * eights.len() + at);
    }
    bits
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    #[inline]
    #[target_feature(enable = "avx512f,avx512dq")]
    pub fn sum_each_512([a, b, c, d, e, f, g, h]: [__m512; 8]) -> [f32; 8] {
        let two = |a, b| _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
        let four = |ab, cd| _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
        // Each quarter of these holds a part of each of four sums.
        let first = four(two(a, b), two(c, d));
        let second = four(two(e, f), two(g, h));
        let halves =
            _mm512_add_ps(_mm512_shuffle_f32x4::<0x44>(first, second), _mm512_shuffle_f32x4::<0xee>(first, second));
        let even = _mm512_castps512_ps256(_mm512_shuffle_f32x4::<0x08>(halves, halves));
        let odd = _mm512_castps512_ps256(_mm512_shuffle_f32x4::<0x0d>(halves, halves));
        bytemuck::cast(_mm256_add_ps(even, odd))
    }

    #[inline]
    #[target_feature(enable = "avx")]
    pub fn sum_each_256([a, b, c, d, e, f, g, h]: [__m256; 8]) -> [f32; 8] {
        let two = |a, b| _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
        let four = |ab, cd| _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
        // Each half of these holds a part of each of four sums.
        let first = four(two(a, b), two(c, d));
        let second = four(two(e, f), two(g, h));
        let low = _mm256_permute2f128_ps::<0x20>(first, second);
        let high = _mm256_permute2f128_ps::<0x31>(first, second);
        bytemuck::cast(_mm256_add_ps(low, high))
    }

    /// # Safety
    /// There are at most 64 bytes.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,bmi2")]
    pub unsafe fn nonzero_bits_512(bytes: &[u8]) -> u64 {
        let present = _bzhi_u64(u64::MAX, bytes.len() as u32);
        // SAFETY: the mask keeps the load within the slice.
        let vector = unsafe { _mm512_maskz_loadu_epi8(present, bytes.as_ptr().cast()) };
        _mm512_test_epi8_mask(vector, vector)
    }
}
