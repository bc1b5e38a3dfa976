//! The register-blocked product that every tuned CPU kernel is built on.
//!
//! One operand and the result are panels: matrices a few vectors wide. The other operand is broadcast a value at a
//! time, so it may have any strides and never needs transposing.

use std::ops::Range;

use pulp::Simd;

use super::vector::{mul_add, outlined};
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

/// The rows of the result that stay in registers. SSE and AVX2 have 16 registers; AVX-512 and NEON have 32.
pub const fn tile_rows(lanes: usize) -> usize {
    if lanes == 16 || (lanes == 4 && cfg!(target_arch = "aarch64")) { 8 } else { 4 }
}

/// The widest vectors in software, which only tests have, get no large or unrolled tiles. Those would take longer to
/// compile than all other instruction sets together.
const fn is_tuned<S: Simd>() -> bool {
    S::REGISTER_COUNT >= 16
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

    /// The first vector of each line, and of each row of the result, that the product takes.
    #[inline(always)]
    fn first_vector(self) -> usize {
        0
    }

    /// The step from which this vector of the lines counts as zero, and is not used. No vector ends before an earlier
    /// one, and the last ends with the steps.
    #[inline(always)]
    fn end_of(self, _vector: usize) -> usize {
        self.steps()
    }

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

/// Sets `c[i] = finish(c[i], Σₖ a[i, k] · b[k])` in `vectors` vectors of each row. `finish` also gets the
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
    assert!(b.first_vector() + vectors.clamp(1, PANEL_VECTORS) <= PANEL_VECTORS);
    assert!(c.is_empty() || b.steps() == 0 || a.offset(c.len() - 1, b.steps() - 1) < a.values.len());
    macro_rules! by {
        ($sum:ident) => {
            outlined(
                simd,
                #[inline(always)]
                move || match vectors {
                    0 | 1 => rows::<S, 1, _, $sum>(simd, c, a, b, finish),
                    2 => rows::<S, 2, _, $sum>(simd, c, a, b, finish),
                    _ => rows::<S, PANEL_VECTORS, _, $sum>(simd, c, a, b, finish),
                },
            )
        };
    }
    // Narrower vectors have no pairs, and are spared the code.
    if const { S::F32_LANES == 16 } && a.word == Word::Pair {
        if const { is_tuned::<S>() } && a.least_product >= LEAST_SAFE_PRODUCT { by!(PAIRS) } else { by!(HALVES) }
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
    let mut first = a.values.as_ptr();
    let mut row = 0;
    // `multiply` checked this, and saying it again spares a check for each row.
    let first_vector = b.first_vector().min(PANEL_VECTORS - VECTORS);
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
                    for at in 0..VECTORS {
                        let vector = first_vector + at;
                        row[vector] = finish(row[vector], sums[at], vector);
                    }
                }
                first = first.wrapping_add(a.offset($rows, 0));
            }
            c = rest;
        };
    }
    if const { is_tuned::<S>() && (tile_rows(S::F32_LANES) == 8 || VECTORS == 1) } {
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
    let end_of = |vector: usize| b.end_of(b.first_vector() + vector).min(b.steps());
    let mut done = 0;
    // SAFETY: the caller's promise, each step is one of `b`'s, and `multiply` checked that a line has these vectors.
    unsafe {
        let line = |step: usize| b.line(step).cast::<S::f32s>().add(b.first_vector());
        if const { is_tuned::<S>() && VECTORS == PANEL_VECTORS && ROWS > 1 && SUM != HALVES } {
            let rounds = end_of(0) / UNROLLED_STEPS;
            done = rounds * UNROLLED_STEPS;
            for start in (0..rounds).map(|round| round * UNROLLED_STEPS) {
                b.fetch_ahead(index, start);
                let run = line(start);
                let later = |by: usize| if B::IN_RUNS { run.add(by * PANEL_VECTORS) } else { line(start + by) };
                add_step::<S, _, _, _, SUM, 0>(simd, &mut sums, first, a, run, start);
                add_step::<S, _, _, _, SUM, 0>(simd, &mut sums, first, a, later(1), start + 1);
                add_step::<S, _, _, _, SUM, 0>(simd, &mut sums, first, a, later(2), start + 2);
                add_step::<S, _, _, _, SUM, 0>(simd, &mut sums, first, a, later(3), start + 3);
            }
        }
        for step in done..end_of(0) {
            add_step::<S, _, _, _, SUM, 0>(simd, &mut sums, first, a, line(step), step);
        }
        if const { VECTORS > 1 } {
            for step in end_of(0)..end_of(1) {
                add_step::<S, _, _, _, SUM, 1>(simd, &mut sums, first, a, line(step), step);
            }
        }
        if const { VECTORS > 2 } {
            for step in end_of(1)..end_of(2) {
                add_step::<S, _, _, _, SUM, 2>(simd, &mut sums, first, a, line(step), step);
            }
        }
    }
    sums
}

/// Adds one step's products to the sums of all but the first `ENDED` vectors.
///
/// # Safety
/// As for `tile`. `step` is one of its steps, and `line` has `VECTORS` vectors.
#[inline(always)]
unsafe fn add_step<
    S: Simd,
    const ROWS: usize,
    const VECTORS: usize,
    const BY_STEP: bool,
    const SUM: u8,
    const ENDED: usize,
>(
    simd: S,
    sums: &mut [[S::f32s; VECTORS]; ROWS],
    first: *const f32,
    a: Scalars<BY_STEP>,
    line: *const S::f32s,
    step: usize,
) {
    // SAFETY: the caller's promise.
    let line = unsafe { *line.cast::<[S::f32s; VECTORS]>() };
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        let scalar = simd.splat_f32s(unsafe { *first.add(a.offset(row, step)) });
        for vector in ENDED..VECTORS {
            sums[vector] = match SUM {
                // SAFETY: the caller's promise.
                PAIRS => unsafe { add_pairs(simd, scalar, line[vector], sums[vector]) },
                HALVES => add_halves(simd, scalar, line[vector], sums[vector]),
                _ => mul_add(simd, scalar, line[vector], sums[vector]),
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
    if super::vector::is_avx2::<S>() {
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
