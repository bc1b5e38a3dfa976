//! The three inner loops. Each multiplies a few packed rows of the left factor by the lines of a panel that they meet.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use flashcore_runtime::cpu::{
    Lines, Panel, Scalars, Simd, UNROLLED_STEPS, Word, mul_add, multiply, panel_width, prefetch,
};

use super::epilogue::Destination;
use super::stream;
use crate::problem::Product;

/// The vectors of sums that one row keeps in registers: enough to hide an FMA's latency.
const ROW_VECTORS: usize = 8;
/// The lines of a panel that stay in L1 while all rows use them.
const CHUNK_LINES: usize = 160;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// Several rows share each line. The word is one that the instruction set has for the product's type.
    Tiles(Word),
    /// A row at a time, as for CSR.
    Rows,
    /// The terms lie along the lanes, for a right factor of a few columns.
    Dots,
}

/// Packed rows of the left factor, and the line of a panel that each of their terms meets.
pub(super) struct Terms<'a> {
    pub rows: usize,
    pub values: &'a [f32],
    pub pitch: usize,
    pub lines: &'a [usize],
    /// Whether each [`UNROLLED_STEPS`] of them are neighbours.
    pub in_runs: bool,
    /// As in [`Scalars`].
    pub least_product: f32,
    pub next: Upcoming<'a>,
    pub out: Destination,
}

/// Lines of a panel to bring into cache. They are never read through this.
#[derive(Clone, Copy)]
pub(super) struct Upcoming<'a> {
    pub panel: *const f32,
    pub lines: &'a [usize],
}

impl Method {
    /// Those that can compute `product`. A pair cannot span two steps.
    pub fn all(product: &Product, words: &[Word]) -> impl Iterator<Item = Self> {
        let fits = |word: &&Word| product.depth.is_multiple_of(word.terms()) || !product.has_steps();
        words.iter().filter(fits).map(|&word| Self::Tiles(word)).chain([Self::Rows, Self::Dots])
    }

    pub fn suffix(self) -> &'static str {
        match self {
            Self::Tiles(word) => word.suffix(),
            Self::Rows => "_csr",
            Self::Dots => "_thin",
        }
    }

    #[inline(always)]
    pub fn word(self) -> Word {
        if let Self::Tiles(word) = self { word } else { Word::Single }
    }

    /// The columns of a panel.
    pub fn width(self, product: &Product, lanes: usize) -> usize {
        // Scattered terms meet lines all over a panel, so more of a tall one stays in L2 if it is narrower.
        let most = if product.inner > 1024 { ROW_VECTORS / 2 } else { ROW_VECTORS };
        match self {
            Self::Tiles(_) => panel_width(lanes),
            Self::Rows => lanes * product.sides[1].extent.div_ceil(lanes).next_power_of_two().min(most),
            Self::Dots => 1,
        }
    }

    /// About the cycles that one term of one row takes.
    pub fn cost(self, product: &Product, lanes: usize, fastest: Word) -> f64 {
        let [rows, columns] = product.sides.map(|side| side.extent.max(1) as f64);
        let vectors = (columns / lanes as f64).ceil();
        let share = if self.word() == Word::Single {
            1.0
        } else if fastest == Word::Pair {
            0.6
        } else {
            1.1
        };
        share
            * match self {
                Self::Tiles(_) if stream::suits(self, product, lanes) => vectors * (0.5 + 1.0 / rows),
                Self::Tiles(_) => vectors.max(2.0) * if rows < 4.0 { 2.0 } else { 0.5 + 1.0 / rows },
                Self::Rows => vectors.max(4.0),
                Self::Dots => columns * (1.5 / lanes as f64 + 1.5 / rows),
            }
    }

    /// Sets the first `columns` of a row of `sums`, `width` long, for each row of `terms`. `spare` has room for a value
    /// for each term.
    ///
    /// # Safety
    /// Each of the terms' lines is one of the panel's.
    #[inline(always)]
    pub unsafe fn run<S: Simd>(
        self,
        simd: S,
        terms: &Terms,
        panel: &[f32],
        [width, columns]: [usize; 2],
        sums: &mut [f32],
        spare: &mut [f32],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self, width / S::F32_LANES) {
                (Self::Tiles(word), _) if terms.in_runs => tiles::<S, true>(simd, word, terms, panel, columns, sums),
                (Self::Tiles(word), _) => tiles::<S, false>(simd, word, terms, panel, columns, sums),
                (Self::Rows, 1) => rows::<S, 1>(simd, terms, cast_slice(panel), cast_slice_mut(sums)),
                (Self::Rows, 2) => rows::<S, 2>(simd, terms, cast_slice(panel), cast_slice_mut(sums)),
                (Self::Rows, 4) => rows::<S, 4>(simd, terms, cast_slice(panel), cast_slice_mut(sums)),
                (Self::Rows, _) => rows::<S, ROW_VECTORS>(simd, terms, cast_slice(panel), cast_slice_mut(sums)),
                (Self::Dots, _) => dots(simd, terms, panel, sums, &mut spare[..terms.lines.len()]),
            }
        }
    }
}

/// Some lines of a panel, and those that will be wanted next.
#[derive(Clone, Copy)]
struct Chunk<'a, S: Simd, const IN_RUNS: bool> {
    panel: &'a [Panel<S>],
    lines: &'a [usize],
    next: Upcoming<'a>,
    /// Whether each tile must fetch two parts for all to be fetched.
    has_few_tiles: bool,
    out: Destination,
}

impl<S: Simd, const IN_RUNS: bool> Lines<S> for Chunk<'_, S, IN_RUNS> {
    const IN_RUNS: bool = IN_RUNS;

    #[inline(always)]
    fn steps(self) -> usize {
        self.lines.len()
    }

    #[inline(always)]
    unsafe fn line(self, step: usize) -> *const Panel<S> {
        // SAFETY: the caller's promise, and that of `Method::run`.
        unsafe { self.panel.as_ptr().add(*self.lines.get_unchecked(step)) }
    }

    #[inline(always)]
    fn start_rows(self, rows: Range<usize>) {
        self.out.prefetch(rows);
    }

    /// A block's lines are neighbours, and each tile fetches another part of each run of them.
    #[inline(always)]
    fn fetch_ahead(self, tile: usize, step: usize) {
        let bytes = if S::F32_LANES == 16 { 192 } else { 64 };
        let part = tile % (UNROLLED_STEPS * size_of::<Panel<S>>() / bytes) * bytes;
        if let Some(line) = self.next.lines.get(step) {
            let first = self.next.panel.cast::<u8>().wrapping_add(line * size_of::<Panel<S>>() + part);
            prefetch(first, bytes);
            if S::F32_LANES == 16 && self.has_few_tiles {
                prefetch(first.wrapping_add(2 * bytes), bytes);
            }
        }
    }
}

#[inline(always)]
unsafe fn tiles<S: Simd, const IN_RUNS: bool>(
    simd: S,
    word: Word,
    terms: &Terms,
    panel: &[f32],
    columns: usize,
    sums: &mut [f32],
) {
    let (panel, sums): (&[Panel<S>], &mut [Panel<S>]) = (cast_slice(panel), cast_slice_mut(sums));
    let sums = &mut sums[..terms.rows];
    let length = match terms.lines.len() {
        count if count <= CHUNK_LINES => CHUNK_LINES,
        count => count.div_ceil(count.div_ceil(CHUNK_LINES)).next_multiple_of(16),
    };
    sums.fill(Zeroable::zeroed());
    for (at, lines) in terms.lines.chunks(length).enumerate() {
        let left = Scalars::<false> {
            values: &terms.values[at * length..],
            pitch: terms.pitch,
            word,
            least_product: terms.least_product,
        };
        let rest = &terms.lines[at * length + lines.len()..];
        let next = if rest.is_empty() { terms.next } else { Upcoming { panel: panel.as_ptr().cast(), lines: rest } };
        // SAFETY: the instruction set has the word.
        unsafe {
            multiply(
                simd,
                sums,
                columns.div_ceil(S::F32_LANES),
                left,
                Chunk::<S, IN_RUNS> {
                    panel,
                    lines,
                    next,
                    has_few_tiles: (16..32).contains(&terms.rows),
                    out: if at == 0 { terms.out } else { Destination::NONE },
                },
                #[inline(always)]
                move |old, product, _| simd.add_f32s(old, product),
            )
        };
    }
}

#[inline(always)]
unsafe fn rows<S: Simd, const VECTORS: usize>(
    simd: S,
    terms: &Terms,
    panel: &[[S::f32s; VECTORS]],
    sums: &mut [[S::f32s; VECTORS]],
) {
    for (row, sums) in sums[..terms.rows].iter_mut().enumerate() {
        terms.out.prefetch(row..row + 1);
        let mut running = [simd.splat_f32s(0.0); VECTORS];
        let mut next = if row == 0 { terms.next.lines } else { &[] }.iter();
        for (&value, &line) in terms.values[row * terms.pitch..].iter().zip(terms.lines) {
            if let Some(&line) = next.next() {
                let first = terms.next.panel.cast::<[S::f32s; VECTORS]>().wrapping_add(line);
                prefetch(first.cast(), size_of::<[S::f32s; VECTORS]>());
            }
            // SAFETY: as for `Method::run`.
            let (value, line) = (simd.splat_f32s(value), unsafe { panel.get_unchecked(line) });
            for vector in 0..VECTORS {
                running[vector] = mul_add(simd, value, line[vector], running[vector]);
            }
        }
        *sums = running;
    }
}

#[inline(always)]
fn dots<S: Simd>(simd: S, terms: &Terms, column: &[f32], sums: &mut [f32], met: &mut [f32]) {
    met.iter_mut().zip(terms.lines).for_each(|(value, &line)| *value = column[line]);
    let (right, right_rest) = S::as_simd_f32s(met);
    for (row, sum) in sums[..terms.rows].iter_mut().enumerate() {
        let (left, left_rest) = S::as_simd_f32s(&terms.values[row * terms.pitch..][..met.len()]);
        let ((left_fours, left), (right_fours, right)) = (left.as_chunks::<4>(), right.as_chunks::<4>());
        let mut running = [simd.splat_f32s(0.0); 4];
        for (left, right) in left_fours.iter().zip(right_fours) {
            for at in 0..4 {
                running[at] = mul_add(simd, left[at], right[at], running[at]);
            }
        }
        let mut total = simd.add_f32s(simd.add_f32s(running[0], running[1]), simd.add_f32s(running[2], running[3]));
        for (&left, &right) in left.iter().zip(right) {
            total = mul_add(simd, left, right, total);
        }
        *sum =
            left_rest.iter().zip(right_rest).fold(simd.reduce_sum_f32s(total), |sum, (left, right)| sum + left * right);
    }
}
