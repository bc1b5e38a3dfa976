//! Transposes small matrices that are in cache.

use bytemuck::{Zeroable, cast_slice_mut};
use pulp::Simd;

use super::MAX_LANES;
#[cfg(target_arch = "x86_64")]
use super::vector::{is_avx2, is_avx512};

/// As many vectors as each has lanes, and then unused ones.
pub type Square<S> = [<S as Simd>::f32s; MAX_LANES];

/// The columns of the square at the start of `from`, whose rows are `pitch` apart.
#[inline(always)]
pub fn columns_of_square<S: Simd>(_: S, from: &[f32], pitch: usize) -> Square<S> {
    assert!(from.len() >= (S::F32_LANES - 1) * pitch + S::F32_LANES);
    let mut columns = Square::<S>::zeroed();
    let values = cast_slice_mut::<_, f32>(&mut columns[..S::F32_LANES]);
    #[cfg(target_arch = "x86_64")]
    if is_avx512::<S>() {
        // SAFETY: there is AVX-512, and both hold a square.
        unsafe { x86::square_of_16(from.as_ptr(), pitch, values.as_mut_ptr()) };
        return columns;
    } else if is_avx2::<S>() {
        // SAFETY: there is AVX, and both hold a square.
        unsafe { x86::square_of_8(from.as_ptr(), pitch, values.as_mut_ptr(), 8) };
        return columns;
    }
    for row in 0..S::F32_LANES {
        for column in 0..S::F32_LANES {
            // SAFETY: the square's last value was checked to be in the slice.
            values[column * S::F32_LANES + row] = unsafe { *from.get_unchecked(row * pitch + column) };
        }
    }
    columns
}

/// Copies `rows` by `columns` values of `from`, whose rows are `from_pitch` apart, to the transposed places of `to`.
#[inline(always)]
pub fn transpose<S: Simd>(
    _simd: S,
    [rows, columns]: [usize; 2],
    (from, from_pitch): (&[f32], usize),
    (to, to_pitch): (&mut [f32], usize),
) {
    if rows == 0 || columns == 0 {
        return;
    }
    let from = &from[..(rows - 1) * from_pitch + columns];
    let to = &mut to[..(columns - 1) * to_pitch + rows];
    #[allow(unused_mut)]
    let [mut done_rows, mut done_columns] = [0; 2];
    #[cfg(target_arch = "x86_64")]
    if is_avx512::<S>() || is_avx2::<S>() {
        done_rows = rows / 8 * 8;
        done_columns = columns / 8 * 8;
        for row in (0..rows / 8).map(|square| 8 * square) {
            for column in (0..columns / 8).map(|square| 8 * square) {
                // SAFETY: there is AVX, and the square lies within both slices, whose ends were checked above.
                unsafe {
                    let first = from.as_ptr().add(row * from_pitch + column);
                    x86::square_of_8(first, from_pitch, to.as_mut_ptr().add(column * to_pitch + row), to_pitch);
                }
            }
        }
    }
    let first_row = if done_columns == columns { done_rows } else { 0 };
    for row in first_row..rows {
        let first_column = if row < done_rows { done_columns } else { 0 };
        for column in first_column..columns {
            to[column * to_pitch + row] = from[row * from_pitch + column];
        }
    }
}

/// Rows that are far apart are loaded into the parts of one vector, which spares shuffles that cross its halves.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    /// # Safety
    /// Both pointers reach eight rows of eight values.
    #[inline]
    #[target_feature(enable = "avx")]
    pub unsafe fn square_of_8(from: *const f32, from_pitch: usize, to: *mut f32, to_pitch: usize) {
        for column in [0, 4] {
            // SAFETY: the caller's promise.
            unsafe {
                let at = |row: usize| from.add(row * from_pitch + column);
                let load = |row: usize| _mm256_loadu2_m128(at(row + 4), at(row));
                let [a, b, c, d] = [load(0), load(1), load(2), load(3)];
                let low = [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)];
                let high = [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)];
                for (line, [upper, lower]) in [(column, low), (column + 2, high)] {
                    _mm256_storeu_ps(to.add(line * to_pitch), _mm256_shuffle_ps::<0x44>(upper, lower));
                    _mm256_storeu_ps(to.add((line + 1) * to_pitch), _mm256_shuffle_ps::<0xee>(upper, lower));
                }
            }
        }
    }

    /// # Safety
    /// Both pointers reach sixteen rows of sixteen values. Those of `to` follow one another.
    #[inline(always)]
    pub unsafe fn square_of_16(from: *const f32, from_pitch: usize, to: *mut f32) {
        // SAFETY: the caller's promise, and it runs only where there is AVX-512.
        unsafe {
            for column in [0, 8] {
                let upper = quarters(from.add(column), from_pitch);
                let lower = quarters(from.add(8 * from_pitch + column), from_pitch);
                for at in 0..4 {
                    let line = to.add(16 * (column + at));
                    _mm512_storeu_ps(line, _mm512_shuffle_f32x4::<0x88>(upper[at], lower[at]));
                    _mm512_storeu_ps(line.add(16 * 4), _mm512_shuffle_f32x4::<0xdd>(upper[at], lower[at]));
                }
            }
        }
    }

    /// Of eight rows of eight values, vector `i` gets columns `i` and `i + 4` of the first four rows, then of the rest.
    ///
    /// # Safety
    /// `from` reaches those values, and there is AVX-512.
    #[inline(always)]
    unsafe fn quarters(from: *const f32, pitch: usize) -> [__m512; 4] {
        // SAFETY: the caller's promise.
        unsafe {
            let mut rows = [_mm512_setzero_ps(); 4];
            for (at, row) in rows.iter_mut().enumerate() {
                let first = _mm512_castps256_ps512(_mm256_loadu_ps(from.add(at * pitch)));
                *row = _mm512_insertf32x8::<1>(first, _mm256_loadu_ps(from.add((at + 4) * pitch)));
            }
            let [a, b, c, d] = rows;
            let low = [_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d)];
            let high = [_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d)];
            [
                _mm512_shuffle_ps::<0x44>(low[0], low[1]),
                _mm512_shuffle_ps::<0xee>(low[0], low[1]),
                _mm512_shuffle_ps::<0x44>(high[0], high[1]),
                _mm512_shuffle_ps::<0xee>(high[0], high[1]),
            ]
        }
    }
}
