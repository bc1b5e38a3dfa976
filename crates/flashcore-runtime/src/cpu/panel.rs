//! The register-blocked product that every tuned CPU kernel is built on.
//!
//! One operand and the result are panels: matrices a few vectors wide. The other operand is broadcast a value at a
//! time, so it may have any strides and never needs transposing.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::word::{LEAST_SAFE_PRODUCT, Word, add_halves, add_pairs};

/// The vectors in a row of a panel.
pub const PANEL_VECTORS: usize = 3;

/// The steps of the inner loop's body.
pub const UNROLLED_STEPS: usize = 4;

/// The ways to add a step's products to the sums.
const SINGLES: u8 = 0;
const PAIRS: u8 = 1;
const HALVES: u8 = 2;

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

/// The broadcast operand. `values` has a run for each row, `pitch` apart, or with `BY_STEP` one for each step.
#[derive(Clone, Copy)]
pub struct Scalars<'a, const BY_STEP: bool> {
    /// The values.
    pub values: &'a [f32],
    /// The distance between runs.
    pub pitch: usize,
    /// What the values of both operands are.
    pub word: Word,
    /// The product of both operands' [`Word::least_term`].
    pub least_product: f32,
}

impl<const BY_STEP: bool> Scalars<'_, BY_STEP> {
    #[inline(always)]
    fn offset(self, row: usize, step: usize) -> usize {
        if BY_STEP { step * self.pitch + row } else { row * self.pitch + step }
    }
}

/// The operand that is a panel. Its functions must be inlined.
pub trait Lines<S: Simd>: Copy {
    /// Whether each whole [`UNROLLED_STEPS`] lines follow one another in memory, so that only the first is looked up.
    /// It matters only in a product of whole lines.
    const IN_RUNS: bool = true;

    /// The lines that the product sums over.
    fn steps(self) -> usize;

    /// # Safety
    /// `step` is below [`Self::steps`].
    unsafe fn line(self, step: usize) -> *const Panel<S>;

    /// Called before each tile of rows.
    #[inline(always)]
    fn start_rows(self, _rows: Range<usize>) {}

    /// Called every [`UNROLLED_STEPS`] steps of each tile of rows, to fetch a little of what comes next.
    #[inline(always)]
    fn fetch_ahead(self, _tile: usize, _step: usize) {}
}

impl<S: Simd> Lines<S> for &[Panel<S>] {
    #[inline(always)]
    fn steps(self) -> usize {
        self.len()
    }

    #[inline(always)]
    unsafe fn line(self, step: usize) -> *const Panel<S> {
        // SAFETY: the caller's promise.
        unsafe { self.as_ptr().add(step) }
    }
}

/// Sets `c[i] = finish(c[i], Σₖ a[i, k] · b[k])` in the first `vectors` vectors of each row. `finish` also gets the
/// vector's index, and must be inlined.
///
/// # Safety
/// `S` comes from an [`Isa`](super::Isa) that has `a`'s word among its own.
#[inline(always)]
pub unsafe fn multiply<S: Simd, const BY_STEP: bool>(
    simd: S,
    c: &mut [Panel<S>],
    vectors: usize,
    a: Scalars<BY_STEP>,
    b: impl Lines<S>,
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
    /// A function of its own keeps the caller's values from crowding the sums out of the registers.
    #[inline(never)]
    fn apart<S: Simd>(simd: S, job: impl WithSimd) {
        simd.vectorize(job);
    }
    assert!(c.is_empty() || b.steps() == 0 || a.offset(c.len() - 1, b.steps() - 1) < a.values.len());
    macro_rules! by {
        ($sum:ident) => {
            apart(
                simd,
                Job(
                    #[inline(always)]
                    move || match vectors {
                        1 => rows::<S, 1, _, $sum>(simd, c, a, b, finish),
                        2 => rows::<S, 2, _, $sum>(simd, c, a, b, finish),
                        _ => rows::<S, PANEL_VECTORS, _, $sum>(simd, c, a, b, finish),
                    },
                ),
            )
        };
    }
    // Narrower vectors have no pairs, and are spared the code.
    if const { S::F32_LANES == 16 } && a.word == Word::Pair {
        if a.least_product >= LEAST_SAFE_PRODUCT { by!(PAIRS) } else { by!(HALVES) }
    } else {
        by!(SINGLES)
    }
}

#[inline(always)]
fn rows<S: Simd, const VECTORS: usize, const BY_STEP: bool, const SUM: u8>(
    simd: S,
    mut c: &mut [Panel<S>],
    a: Scalars<BY_STEP>,
    b: impl Lines<S>,
    mut finish: impl FnMut(S::f32s, S::f32s, usize) -> S::f32s,
) {
    let (mut first, mut row) = (a.values.as_ptr(), 0);
    macro_rules! tiles_of {
        ($rows:literal) => {
            let (tiles, rest) = c.as_chunks_mut::<$rows>();
            for (at, rows) in tiles.iter_mut().enumerate() {
                b.start_rows(row..row + $rows);
                row += $rows;
                // SAFETY: `multiply` checked that `a` has a value for each row of `c` at each step of `b`, and its
                // caller promised the word.
                let sums = unsafe { tile::<S, $rows, VECTORS, _, SUM, _>(simd, at, first, a, b) };
                for (row, sums) in rows.iter_mut().zip(sums) {
                    for vector in 0..VECTORS {
                        row[vector] = finish(row[vector], sums[vector], vector);
                    }
                }
                first = first.wrapping_add(a.offset($rows, 0));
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
/// From `first` on, `a` has a value for each of `ROWS` rows at each of `b`'s steps. For `PAIRS`, `S` has them.
#[inline(always)]
unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize, const BY_STEP: bool, const SUM: u8, B: Lines<S>>(
    simd: S,
    index: usize,
    first: *const f32,
    a: Scalars<BY_STEP>,
    b: B,
) -> [[S::f32s; VECTORS]; ROWS] {
    let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
    let unrolled = if const { VECTORS == PANEL_VECTORS && ROWS > 1 && SUM != HALVES } {
        b.steps() / UNROLLED_STEPS * UNROLLED_STEPS
    } else {
        0
    };
    // SAFETY: the caller's promise, and each step is one of `b`'s.
    unsafe {
        for start in (0..unrolled / UNROLLED_STEPS).map(|round| round * UNROLLED_STEPS) {
            b.fetch_ahead(index, start);
            let run = b.line(start);
            let line = |later: usize| if B::IN_RUNS { *run.add(later) } else { *b.line(start + later) };
            add_step::<S, _, _, _, SUM>(simd, &mut sums, first, a, *run, start);
            add_step::<S, _, _, _, SUM>(simd, &mut sums, first, a, line(1), start + 1);
            add_step::<S, _, _, _, SUM>(simd, &mut sums, first, a, line(2), start + 2);
            add_step::<S, _, _, _, SUM>(simd, &mut sums, first, a, line(3), start + 3);
        }
        for step in unrolled..b.steps() {
            add_step::<S, _, _, _, SUM>(simd, &mut sums, first, a, *b.line(step), step);
        }
    }
    sums
}

/// # Safety
/// As for `tile`, and `step` is one of its steps.
#[inline(always)]
unsafe fn add_step<S: Simd, const ROWS: usize, const VECTORS: usize, const BY_STEP: bool, const SUM: u8>(
    simd: S,
    sums: &mut [[S::f32s; VECTORS]; ROWS],
    first: *const f32,
    a: Scalars<BY_STEP>,
    line: Panel<S>,
    step: usize,
) {
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        let scalar = simd.splat_f32s(unsafe { *first.add(a.offset(row, step)) });
        for vector in 0..VECTORS {
            sums[vector] = match SUM {
                // SAFETY: the caller's promise.
                PAIRS => unsafe { add_pairs(simd, scalar, line[vector], sums[vector]) },
                HALVES => add_halves(simd, scalar, line[vector], sums[vector]),
                _ => simd.mul_add_e_f32s(scalar, line[vector], sums[vector]),
            };
        }
        settle::<S>(sums);
    }
}

/// Keeps later loads behind the making of these sums. AVX2's tile takes every register, so a scalar that is loaded
/// early spills a sum, and that halves the speed.
#[inline(always)]
fn settle<S: Simd>(_sums: &[S::f32s]) {
    #[cfg(target_arch = "x86_64")]
    if super::isa::has_avx2::<S>() && S::F32_LANES == 8 {
        #[inline]
        #[target_feature(enable = "avx")]
        fn observe(sum: std::arch::x86_64::__m256) {
            // SAFETY: it is only a comment.
            unsafe { std::arch::asm!("/* {} */", in(ymm_reg) sum, options(nostack, preserves_flags)) }
        }
        for &sum in _sums {
            // SAFETY: there is AVX.
            unsafe { observe(bytemuck::cast(sum)) };
        }
    }
}
