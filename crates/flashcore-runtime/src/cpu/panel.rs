//! The register-blocked product that every tuned CPU kernel is built on.
//!
//! One operand and the result are panels: matrices a few vectors wide. The other operand is broadcast a value at a
//! time, so it may have any strides and never needs transposing.

use pulp::{Simd, WithSimd};

/// The vectors in a row of a panel.
pub const PANEL_VECTORS: usize = 3;

/// A row of a panel.
pub type Panel<S> = [<S as Simd>::f32s; PANEL_VECTORS];

/// The f32 values in a row of a panel.
pub const fn panel_width(lanes: usize) -> usize {
    PANEL_VECTORS * lanes
}

/// The rows of the result that stay in registers. AVX2 has 16 registers; AVX-512 and NEON have 32.
pub const fn tile_rows(lanes: usize) -> usize {
    if lanes == 8 { 4 } else { 8 }
}

/// The broadcast operand: its value for row `i` at step `k` is `values[i * row_stride + k * step_stride]`.
#[derive(Clone, Copy)]
pub struct Scalars<'a> {
    /// The values.
    pub values: &'a [f32],
    /// The distance between rows.
    pub row_stride: usize,
    /// The distance between steps.
    pub step_stride: usize,
}

/// Sets `c[i] = finish(c[i], Σₖ a[i, k] · b[k])` in the first `vectors` vectors of each row. `finish` also gets the
/// vector's index, and must be inlined.
#[inline(always)]
pub fn multiply<'b, S: Simd>(
    simd: S,
    c: &mut [Panel<S>],
    vectors: usize,
    a: Scalars,
    b: impl ExactSizeIterator<Item = &'b Panel<S>> + Clone,
    finish: impl FnMut(S::f32s, S::f32s, usize) -> S::f32s,
) {
    struct Job<F>(F);
    impl<F: FnOnce()> WithSimd for Job<F> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, _: S) {
            self.0();
        }
    }
    let last = |count: usize, stride: usize| count.saturating_sub(1) * stride;
    assert!(
        c.is_empty() || b.len() == 0 || last(c.len(), a.row_stride) + last(b.len(), a.step_stride) < a.values.len()
    );
    // A function of its own keeps the caller's values from crowding the accumulators out of the registers.
    simd.vectorize(Job(
        #[inline(always)]
        || match vectors {
            1 => rows::<S, 1>(simd, c, a, b, finish),
            2 => rows::<S, 2>(simd, c, a, b, finish),
            _ => rows::<S, PANEL_VECTORS>(simd, c, a, b, finish),
        },
    ));
}

#[inline(always)]
fn rows<'b, S: Simd, const VECTORS: usize>(
    simd: S,
    mut c: &mut [Panel<S>],
    a: Scalars,
    b: impl ExactSizeIterator<Item = &'b Panel<S>> + Clone,
    mut finish: impl FnMut(S::f32s, S::f32s, usize) -> S::f32s,
) {
    let mut first = a.values.as_ptr();
    macro_rules! tiles_of {
        ($rows:literal) => {
            let (tiles, rest) = c.as_chunks_mut::<$rows>();
            for rows in tiles {
                // SAFETY: `multiply` checked that `a` has a value for each row of `c` at each step of `b`.
                let sums = unsafe { tile::<S, $rows, VECTORS>(simd, first, a, b.clone()) };
                for (row, sums) in rows.iter_mut().zip(sums) {
                    for vector in 0..VECTORS {
                        row[vector] = finish(row[vector], sums[vector], vector);
                    }
                }
                first = first.wrapping_add($rows * a.row_stride);
            }
            c = rest;
        };
    }
    if tile_rows(S::F32_LANES) == 8 || VECTORS == 1 {
        tiles_of!(8);
    }
    tiles_of!(4);
    tiles_of!(1);
    debug_assert!(c.is_empty());
}

/// # Safety
/// From `first` on, `a`'s strides reach a value for each of `ROWS` rows at each of the `b.len()` steps.
#[inline(always)]
unsafe fn tile<'b, S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    mut first: *const f32,
    a: Scalars,
    b: impl ExactSizeIterator<Item = &'b Panel<S>>,
) -> [[S::f32s; VECTORS]; ROWS] {
    let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
    for (_, panel) in (0..b.len()).zip(b) {
        let mut line = [simd.splat_f32s(0.0); VECTORS];
        line.copy_from_slice(&panel[..VECTORS]);
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            let scalar = simd.splat_f32s(unsafe { *first.add(row * a.row_stride) });
            for vector in 0..VECTORS {
                sums[vector] = simd.mul_add_e_f32s(scalar, line[vector], sums[vector]);
            }
            // AVX2's tile takes every register. Without this, the next row's scalar is loaded early and a sum spills.
            #[cfg(target_arch = "x86_64")]
            // SAFETY: it is empty.
            unsafe {
                std::arch::asm!("", options(nostack, preserves_flags));
            }
        }
        first = first.wrapping_add(a.step_stride);
    }
    sums
}
