//! Transposes small matrices that are in cache.

use pulp::Simd;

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
    let (from, to) = (&from[..(rows - 1) * from_pitch + columns], &mut to[..(columns - 1) * to_pitch + rows]);
    #[allow(unused_mut)]
    let mut done = [0; 2];
    #[cfg(target_arch = "x86_64")]
    if super::isa::has_avx2::<S>() {
        done = [rows / 8 * 8, columns / 8 * 8];
        for row in (0..rows / 8).map(|square| 8 * square) {
            for column in (0..columns / 8).map(|square| 8 * square) {
                // SAFETY: there is AVX, and the square lies within both slices, whose ends were checked above.
                unsafe {
                    let first = from.as_ptr().add(row * from_pitch + column);
                    square(first, from_pitch, to.as_mut_ptr().add(column * to_pitch + row), to_pitch);
                }
            }
        }
    }
    for row in if done[1] == columns { done[0] } else { 0 }..rows {
        for column in if row < done[0] { done[1] } else { 0 }..columns {
            to[column * to_pitch + row] = from[row * from_pitch + column];
        }
    }
}

/// # Safety
/// Both pointers reach eight rows of eight values.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx")]
unsafe fn square(from: *const f32, from_pitch: usize, to: *mut f32, to_pitch: usize) {
    use std::arch::x86_64::*;
    for column in [0, 4] {
        // SAFETY: the caller's promise.
        unsafe {
            // Loading rows four apart into one vector leaves no shuffle that crosses its halves.
            let load = |row: usize| from.add(row * from_pitch + column);
            let [a, b] = [_mm256_loadu2_m128(load(4), load(0)), _mm256_loadu2_m128(load(5), load(1))];
            let [c, d] = [_mm256_loadu2_m128(load(6), load(2)), _mm256_loadu2_m128(load(7), load(3))];
            let low = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
            let high = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
            for (at, (upper, lower)) in [(column, low), (column + 2, high)] {
                _mm256_storeu_ps(to.add(at * to_pitch), _mm256_shuffle_ps::<0x44>(upper, lower));
                _mm256_storeu_ps(to.add((at + 1) * to_pitch), _mm256_shuffle_ps::<0xee>(upper, lower));
            }
        }
    }
}
