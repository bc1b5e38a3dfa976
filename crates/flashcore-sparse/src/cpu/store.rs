//! Rounds contiguous lines of f32 into the output.
//!
//! A task writes a few cache lines of each of many rows. An ordinary store first reads its line, and no prefetcher
//! follows such rows, so a large output takes non-temporal stores where it can.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

#[cfg(target_arch = "x86_64")]
use bytemuck::Zeroable;
#[cfg(target_arch = "x86_64")]
use flashcore_runtime::cpu::{CACHE_LINE, is_avx2, is_avx512};
use flashcore_runtime::cpu::{Simd, Stored};

/// Stores for one task. Dropping it orders its non-temporal stores before all later ones.
#[derive(Default)]
pub(super) struct LineWriter {
    #[cfg(target_arch = "x86_64")]
    has_streamed: bool,
}

impl LineWriter {
    /// Each side comes with the distance between its lines. With `_streams`, whole cache lines bypass the caches.
    ///
    /// # Safety
    /// The output's lines are at least a vector long. Nothing else uses them until this is dropped, on this thread.
    #[inline(always)]
    pub unsafe fn write<S: Simd, T: Stored>(
        &mut self,
        simd: S,
        [lines, length]: [usize; 2],
        (from, from_pitch): (&[f32], usize),
        (to, to_pitch): (*mut T, usize),
        _streams: bool,
    ) {
        #[cfg(target_arch = "x86_64")]
        if _streams
            && (is_avx512::<S>() || is_avx2::<S>())
            && (to.addr() | ((to_pitch | length) * size_of::<T>())).is_multiple_of(CACHE_LINE)
        {
            self.has_streamed = true;
            for line in 0..lines {
                let from = from[line * from_pitch..][..length].as_ptr();
                for at in (0..length / S::F32_LANES).map(|vector| vector * S::F32_LANES) {
                    // SAFETY: the caller's promise, and lines are whole cache lines, so each vector is aligned.
                    unsafe { stream(simd, to.add(line * to_pitch + at), f32::load::<S>(from.add(at))) };
                }
            }
            return;
        }
        for line in 0..lines {
            let from = from[line * from_pitch..][..length].as_ptr();
            for vector in 0..length.div_ceil(S::F32_LANES) {
                // The last one moves back to end with the line.
                let at = (vector * S::F32_LANES).min(length - S::F32_LANES);
                // SAFETY: the caller's promise, and the vector ends within both lines.
                unsafe { T::store(simd, to.add(line * to_pitch + at), f32::load::<S>(from.add(at))) };
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for LineWriter {
    fn drop(&mut self) {
        if self.has_streamed {
            // SAFETY: every x86-64 processor has it.
            unsafe { _mm_sfence() };
        }
    }
}

/// As [`Stored::store`], but non-temporal.
///
/// # Safety
/// As for that. `S` is AVX2 or AVX-512, the elements are aligned to their whole size, and a fence follows.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn stream<S: Simd, T: Stored>(simd: S, to: *mut T, vector: S::f32s) {
    let mut rounded = S::f32s::zeroed();
    let rounded = std::ptr::from_mut(&mut rounded);
    // SAFETY: the caller's promise, and a vector has room for its lanes in any type.
    unsafe {
        T::store(simd, rounded.cast(), vector);
        match S::F32_LANES * size_of::<T>() {
            64 => _mm512_stream_si512(to.cast(), rounded.cast::<__m512i>().read_unaligned()),
            32 => _mm256_stream_si256(to.cast(), rounded.cast::<__m256i>().read_unaligned()),
            _ => _mm_stream_si128(to.cast(), rounded.cast::<__m128i>().read_unaligned()),
        }
    }
}
