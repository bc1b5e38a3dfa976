//! The inner loop for a right factor of many columns: a tile of sums stays in registers through all of a slab's steps.

use bytemuck::{Pod, Zeroable};
use flashcore_runtime::cpu::{Arithmetic, Halves, Pairs, Simd, Singles, WithSimd, Word, outlined, prefetch_near};

use super::panels::Band;
use super::slab::{CACHE_LINE, Fetch, Slab};
use super::work::runs;

/// The most vectors across a tile.
pub(super) const TILE_VECTORS: usize = 3;
/// The most words in a segment.
const SEGMENT: usize = 16;
/// The rows that are reached from one pointer. Their distances from it stay in registers.
const NEAR_ROWS: usize = 8;

/// Some neighbouring words of a step. Tiles fetch the lines of the next segment while they multiply one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Segment {
    /// The address of the first row's first word.
    left: usize,
    /// Where its first line starts in a panel.
    right: usize,
    words: usize,
}

impl Segment {
    /// The room for a slab of this many steps of this many terms.
    pub fn room_for(steps: usize, terms: usize) -> usize {
        steps * terms.div_ceil(SEGMENT) + 1
    }
}

/// Adds the product of a slab of words and some panels to rows of `sums`, which are `pitch` apart.
///
/// The slab is live memory, the panels have its lines, and the instruction set has the word.
pub(super) struct Tiles<'a> {
    pub slab: &'a Slab<'a>,
    pub word: Word,
    pub band: &'a Band<'a>,
    pub columns: usize,
    pub sums: &'a mut [f32],
    pub pitch: usize,
    pub fetch: Fetch<'a>,
    pub segments: &'a mut [Segment],
}

impl WithSimd for Tiles<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // Narrower vectors have no pairs, and are spared the code.
        if const { S::F32_LANES != 16 } || self.word == Word::Single {
            self.all::<S, Singles>(simd);
        } else if Pairs::suits([least_term(self.slab), self.band.least_term]) {
            self.all::<S, Pairs>(simd);
        } else {
            self.all::<S, Halves>(simd);
        }
    }
}

/// As [`Word::least_term`], of a slab of pairs whose spans have no gaps.
#[inline(always)]
fn least_term(slab: &Slab) -> f32 {
    let mut least = f32::MAX;
    let spans = slab.spans();
    for span in 0..spans.count {
        // SAFETY: the span is part of a slab of words, which are live and aligned.
        let words = unsafe { std::slice::from_raw_parts(spans.start(span).cast(), spans.bytes / size_of::<f32>()) };
        least = least.min(Word::Pair.least_term(words));
    }
    least
}

/// Where one tile's operands start.
#[derive(Clone, Copy)]
struct Corner<'a> {
    row: usize,
    row_offsets: &'a [usize; NEAR_ROWS],
    panel: *const f32,
    sums: *mut f32,
}

impl Tiles<'_> {
    /// Fills `segments`, and cuts it to one more than the slab has.
    #[inline(always)]
    fn list_segments(&mut self) {
        let slab = self.slab;
        let mut count = 0;
        for step in 0..slab.steps {
            let corner = slab.corner(step) as usize;
            let line = slab.line(step);
            for words in runs(0..slab.terms, SEGMENT) {
                let left = corner + words.start * slab.term_bytes;
                self.segments[count] =
                    Segment { left, right: (line + words.start) * self.band.width, words: words.len() };
                count += 1;
            }
        }
        self.segments[count] = self.segments[0];
        self.segments = &mut std::mem::take(&mut self.segments)[..=count];
    }

    #[inline(always)]
    fn all<S: Simd, A: Arithmetic>(mut self, simd: S) {
        let width = self.band.width;
        let panels = self.columns.div_ceil(width);
        let padded_columns = self.columns.next_multiple_of(S::F32_LANES);
        assert!((self.slab.rows - 1) * self.pitch + padded_columns <= self.sums.len());
        self.list_segments();
        let tiles = self.slab.rows.div_ceil(Self::tallest::<S>(width / S::F32_LANES));
        let lines = self.fetch.lines_for_each_of(panels * tiles * (self.segments.len() - 1));
        // Were it known how they are made, each row's address would wait for the last one's.
        let row_offsets = std::hint::black_box(std::array::from_fn(|row| row * self.slab.row_bytes));
        for panel in 0..panels {
            let sums = self.sums[panel * width..].as_mut_ptr();
            let corner = Corner { row: 0, row_offsets: &row_offsets, panel: self.band.panel(panel).as_ptr(), sums };
            // SAFETY: the type's invariant, and the assertion.
            unsafe {
                match width.min(padded_columns - panel * width) / S::F32_LANES {
                    1 => self.down::<S, A, 1>(simd, corner, lines),
                    2 => self.down::<S, A, 2>(simd, corner, lines),
                    _ => self.down::<S, A, TILE_VECTORS>(simd, corner, lines),
                }
            }
        }
    }

    /// AVX2 has 16 registers, and AVX-512 and NEON have 32.
    #[inline(always)]
    fn tallest<S: Simd>(vectors: usize) -> usize {
        let rows = if vectors > 1 { 8 } else { 16 };
        if S::F32_LANES == 8 { rows / 2 } else { rows }
    }

    /// # Safety
    /// The panel and the sums have `VECTORS` in each line.
    #[inline(always)]
    unsafe fn down<S: Simd, A: Arithmetic, const VECTORS: usize>(&mut self, simd: S, mut corner: Corner, lines: usize) {
        while corner.row < self.slab.rows {
            // SAFETY: the caller's promise, and each tile has no more rows than are left.
            corner.row += unsafe {
                match self.slab.rows - corner.row {
                    16.. if Self::tallest::<S>(VECTORS) == 16 => self.tile::<S, A, 16, 1>(simd, corner, lines),
                    8.. if Self::tallest::<S>(VECTORS) >= 8 => self.tile::<S, A, 8, VECTORS>(simd, corner, lines),
                    4.. => self.tile::<S, A, 4, VECTORS>(simd, corner, lines),
                    2.. => self.tile::<S, A, 2, VECTORS>(simd, corner, lines),
                    _ => self.tile::<S, A, 1, VECTORS>(simd, corner, lines),
                }
            };
        }
    }

    /// Returns `ROWS`. It has a function of its own, since it needs nearly every register.
    ///
    /// # Safety
    /// As for [`Self::down`], and the slab has `ROWS` rows from the corner on.
    #[inline(always)]
    unsafe fn tile<S: Simd, A: Arithmetic, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        corner: Corner,
        lines_to_fetch: usize,
    ) -> usize {
        outlined(
            simd,
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe { self.add_tile::<S, A, ROWS, VECTORS>(simd, corner, lines_to_fetch) },
        );
        ROWS
    }

    /// # Safety
    /// As for [`Self::tile`].
    #[inline(always)]
    unsafe fn add_tile<S: Simd, A: Arithmetic, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        corner: Corner,
        lines_to_fetch: usize,
    ) {
        let Slab { row_bytes, term_bytes, .. } = *self.slab;
        let width = self.band.width;
        let offsets = *corner.row_offsets;
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        // SAFETY: the caller's promise, and the type's invariant.
        unsafe {
            for pair in self.segments.windows(2) {
                self.fetch.take(lines_to_fetch);
                let mut left = (pair[0].left + corner.row * row_bytes) as *const u8;
                let mut far_left = left.wrapping_add(NEAR_ROWS * row_bytes);
                let mut right = corner.panel.add(pair[0].right);
                let ahead = pair[1].right.wrapping_sub(pair[0].right);
                for _ in 0..pair[0].words {
                    let line = right.cast::<[S::f32s; VECTORS]>().read();
                    for at in (0..size_of_val(&line)).step_by(CACHE_LINE) {
                        prefetch_near(right.wrapping_add(ahead).cast::<u8>().wrapping_add(at));
                    }
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let first = if row < NEAR_ROWS { left } else { far_left };
                        let offset = if row % NEAR_ROWS == 0 { 0 } else { offsets[row % NEAR_ROWS] };
                        let value = simd.splat_f32s(first.add(offset).cast::<f32>().read());
                        for vector in 0..VECTORS {
                            sums[vector] = A::add(simd, line[vector], value, sums[vector]);
                        }
                    }
                    left = left.wrapping_add(term_bytes);
                    far_left = far_left.wrapping_add(term_bytes);
                    right = right.wrapping_add(width);
                }
            }
            for (row, sums) in sums.into_iter().enumerate() {
                let totals = &mut *corner.sums.add((corner.row + row) * self.pitch).cast::<[S::f32s; VECTORS]>();
                for vector in 0..VECTORS {
                    totals[vector] = simd.add_f32s(totals[vector], sums[vector]);
                }
            }
        }
    }
}
