//! Reads and writes host memory of any type as f32.

use half::{bf16, f16};

use super::{E4M3, E5M2, Stored};
use crate::check::try_zeroed;
use crate::{DType, Result, View};

/// The bytes that caches move at a time.
pub const CACHE_LINE: usize = 64;

/// The address and type of a view's elements, for threads to share.
#[derive(Clone, Copy)]
pub struct HostArray {
    address: usize,
    dtype: DType,
}

impl HostArray {
    /// The memory of `view`.
    #[inline]
    pub fn of(view: &View) -> Self {
        Self { address: view.as_ptr() as usize, dtype: view.dtype() }
    }

    /// The elements from `first` on.
    #[inline]
    pub fn new(first: *const u8, dtype: DType) -> Self {
        Self { address: first as usize, dtype }
    }

    /// Fills `into` from the elements at `offset`, `offset + stride` and so on.
    ///
    /// # Safety
    /// Those elements are live host memory that no thread is writing.
    #[inline(always)]
    pub unsafe fn read(self, offset: usize, stride: usize, into: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.dtype, stride) {
                #[cfg(target_arch = "x86_64")]
                (DType::F16, 1) if is_x86_feature_detected!("f16c") => f16c::widen(self.at(offset), into),
                #[cfg(target_arch = "aarch64")]
                (DType::F16, 1) => neon::widen(self.at(offset), into),
                (DType::BF16, 1) => gather(self.at(offset), 1, into, bf16::widen),
                (DType::F32, 1) => {
                    self.at::<u8>(4 * offset).copy_to_nonoverlapping(into.as_mut_ptr().cast(), size_of_val(into))
                }
                _ => self.read_any(offset, stride, into),
            }
        }
    }

    /// Apart from `read`, so that each of its many copies in the kernels stays small.
    #[inline(never)]
    unsafe fn read_any(self, offset: usize, stride: usize, into: &mut [f32]) {
        // SAFETY: as for `read`.
        unsafe {
            match self.dtype {
                DType::F16 => gather(self.at(offset), stride, into, f16::widen),
                DType::BF16 => gather(self.at(offset), stride, into, bf16::widen),
                DType::F32 => gather(self.at(offset), stride, into, |value: f32| value),
                DType::I32 => gather(self.at(offset), stride, into, |value: i32| value as f32),
                DType::Bool => gather(self.at(offset), stride, into, |byte: u8| (byte != 0).into()),
                DType::E4M3 => gather(self.at(offset), stride, into, E4M3::widen),
                DType::E5M2 => gather(self.at(offset), stride, into, E5M2::widen),
                DType::E8M0 => gather(self.at(offset), stride, into, crate::mx::widen_e8m0),
                // A pair has no single value, so this is the number of its byte.
                DType::E2M1x2 => gather(self.at(offset), stride, into, |pair: u8| pair.into()),
            }
        }
    }

    /// Asks for `count` elements from `offset` on to be brought into cache. They need not exist.
    #[inline(always)]
    pub fn prefetch(self, offset: usize, count: usize) {
        prefetch(self.at(offset.wrapping_mul(self.dtype.size())), count * self.dtype.size());
    }

    /// The element at `offset`.
    ///
    /// # Safety
    /// As for [`Self::read`].
    #[inline(always)]
    pub unsafe fn get(self, offset: usize) -> f32 {
        let mut value = [0.0];
        // SAFETY: the caller's promise.
        unsafe { self.read(offset, 0, &mut value) };
        value[0]
    }

    /// Rounds `from` into the elements at `offset`, `offset + stride` and so on.
    ///
    /// # Safety
    /// Those elements are live, writable host memory that no other thread is using.
    #[inline(always)]
    pub unsafe fn write(self, offset: usize, stride: usize, from: &[f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.dtype, stride) {
                #[cfg(target_arch = "x86_64")]
                (DType::F16, 1) if is_x86_feature_detected!("f16c") => f16c::narrow(self.at(offset), from),
                #[cfg(target_arch = "aarch64")]
                (DType::F16, 1) => neon::narrow(self.at(offset), from),
                (DType::BF16, 1) => scatter(self.at(offset), 1, from, bf16::narrow),
                (DType::F32, 1) => {
                    self.at::<u8>(4 * offset).copy_from_nonoverlapping(from.as_ptr().cast(), size_of_val(from))
                }
                _ => self.write_any(offset, stride, from),
            }
        }
    }

    #[inline(never)]
    unsafe fn write_any(self, offset: usize, stride: usize, from: &[f32]) {
        // SAFETY: as for `write`.
        unsafe {
            match self.dtype {
                DType::F16 => scatter(self.at(offset), stride, from, f16::narrow),
                DType::BF16 => scatter(self.at(offset), stride, from, bf16::narrow),
                DType::F32 => scatter(self.at(offset), stride, from, |value| value),
                DType::I32 => scatter(self.at(offset), stride, from, |value| value.round_ties_even() as i32),
                DType::Bool => scatter(self.at(offset), stride, from, |value| value != 0.0),
                DType::E4M3 => scatter(self.at(offset), stride, from, E4M3::narrow),
                DType::E5M2 => scatter(self.at(offset), stride, from, E5M2::narrow),
                DType::E8M0 => scatter(self.at(offset), stride, from, crate::mx::narrow_e8m0),
                DType::E2M1x2 => scatter(self.at(offset), stride, from, |pair| pair as u8),
            }
        }
    }

    /// The elements from `offset` on.
    #[inline(always)]
    pub fn skip(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset.wrapping_mul(self.dtype.size())), ..self }
    }

    #[inline(always)]
    pub(super) fn at<T>(self, offset: usize) -> *mut T {
        (self.address as *mut T).wrapping_add(offset)
    }
}

/// Asks for these bytes to be brought into cache. They need not exist.
#[inline(always)]
pub fn prefetch(first: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(CACHE_LINE) {
        prefetch_line(first.wrapping_add(line * CACHE_LINE));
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
    // SAFETY: as above.
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _line.addr(), options(nomem, nostack, preserves_flags));
    }
}

/// Asks for the line to be brought as near as L2. Intel's cores can wait for many more lines there than in L1.
#[inline(always)]
fn prefetch_line(_address: *const u8) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
    // SAFETY: as above.
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address.addr(), options(nomem, nostack, preserves_flags));
    }
}

#[inline(always)]
unsafe fn gather<T>(first: *const T, stride: usize, into: &mut [f32], widen: impl Fn(T) -> f32) {
    // SAFETY: as for `HostArray::read`. The compiler vectorises the loop for stride 1. It may leave a `for_each` out of
    // line, and so without the caller's instruction set.
    unsafe {
        if stride == 1 {
            for (at, to) in into.iter_mut().enumerate() {
                *to = widen(first.add(at).read_unaligned());
            }
        } else {
            for (at, to) in into.iter_mut().enumerate() {
                *to = widen(first.add(at * stride).read_unaligned());
            }
        }
    }
}

#[inline(always)]
unsafe fn scatter<T>(first: *mut T, stride: usize, from: &[f32], narrow: impl Fn(f32) -> T) {
    // SAFETY: as for `HostArray::write`.
    unsafe {
        if stride == 1 {
            for (at, &value) in from.iter().enumerate() {
                first.add(at).write_unaligned(narrow(value));
            }
        } else {
            for (at, &value) in from.iter().enumerate() {
                first.add(at * stride).write_unaligned(narrow(value));
            }
        }
    }
}

/// `half` makes a function call for every eight values, which costs more than converting them.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::*;

    use half::f16;

    use super::Stored;

    #[inline]
    #[target_feature(enable = "avx,f16c")]
    pub unsafe fn widen(first: *const f16, into: &mut [f32]) {
        let (chunks, rest) = into.as_chunks_mut::<8>();
        // SAFETY: as for `HostArray::read`, with stride 1.
        unsafe {
            for (at, chunk) in chunks.iter_mut().enumerate() {
                *chunk = bytemuck::cast(_mm256_cvtph_ps(_mm_loadu_si128(first.add(8 * at).cast())));
            }
            for (at, to) in (8 * chunks.len()..).zip(rest) {
                *to = _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(first.add(at).read_unaligned().to_bits().into())));
            }
        }
    }

    #[inline]
    #[target_feature(enable = "avx,f16c")]
    pub unsafe fn narrow(first: *mut f16, from: &[f32]) {
        let (chunks, rest) = from.as_chunks::<8>();
        // SAFETY: as for `HostArray::write`, with stride 1.
        unsafe {
            for (at, &chunk) in chunks.iter().enumerate() {
                _mm_storeu_si128(
                    first.add(8 * at).cast(),
                    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(chunk)),
                );
            }
            super::scatter(first.add(8 * chunks.len()), 1, rest, f16::narrow);
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod neon {
    use half::f16;

    use super::Stored;
    use crate::cpu::stored::neon as four;

    #[inline(always)]
    pub unsafe fn widen(first: *const f16, into: &mut [f32]) {
        let (chunks, rest) = into.as_chunks_mut::<4>();
        // SAFETY: as for `HostArray::read`, with stride 1.
        unsafe {
            for (at, chunk) in chunks.iter_mut().enumerate() {
                *chunk = four::widen(first.cast::<[f16; 4]>().add(at).read_unaligned());
            }
            super::gather(first.add(4 * chunks.len()), 1, rest, f16::widen);
        }
    }

    #[inline(always)]
    pub unsafe fn narrow(first: *mut f16, from: &[f32]) {
        let (chunks, rest) = from.as_chunks::<4>();
        // SAFETY: as for `HostArray::write`, with stride 1.
        unsafe {
            for (at, &chunk) in chunks.iter().enumerate() {
                first.cast::<[f16; 4]>().add(at).write_unaligned(four::narrow(chunk));
            }
            super::scatter(first.add(4 * chunks.len()), 1, rest, f16::narrow);
        }
    }
}

/// `values` rounded to `dtype`, as native-endian bytes.
pub fn to_bytes(dtype: DType, values: &[f32]) -> Result<Vec<u8>> {
    let mut bytes: Vec<u8> = try_zeroed(&[values.len(), dtype.size()])?;
    // SAFETY: `bytes` has room for every value, and the writes need no alignment.
    unsafe { HostArray { address: bytes.as_mut_ptr() as usize, dtype }.write(0, 1, values) };
    Ok(bytes)
}

/// Native-endian elements of `dtype`, widened.
pub fn from_bytes(dtype: DType, bytes: &[u8]) -> Result<Vec<f32>> {
    let mut values = try_zeroed(&[bytes.len() / dtype.size()])?;
    // SAFETY: `bytes` holds that many elements, and the reads need no alignment.
    unsafe { HostArray { address: bytes.as_ptr() as usize, dtype }.read(0, 1, &mut values) };
    Ok(values)
}
