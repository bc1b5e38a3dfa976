//! The macro-kernel, for a right factor of many columns. A tile of sums stays in registers through all of an LHS
//! panel's steps.

use bytemuck::{Pod, Zeroable};
use flashcore_runtime::cpu::{
    CACHE_LINE, MicroPanels, Microkernel, PANEL_VECTORS, Packing, Simd, WithSimd, mul_add, outlined, prefetch_near,
};
use flashcore_runtime::with_microkernel;

use super::lhs::{LhsPanel, Prefetch};
use super::rhs::Band;
use super::work::runs;

/// The most packed values in a segment.
const SEGMENT: usize = 16;
/// The rows that are reached from one pointer. Their distances from it stay in registers.
const NEAR_ROWS: usize = 8;

/// Some neighbouring packed values of a step. Tiles fetch the lines of the next segment while they multiply one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Segment {
    /// The address of the first row's first value.
    left: usize,
    /// Where its first line starts in a panel.
    right: usize,
    packed: usize,
}

impl Segment {
    /// The room for an LHS panel of this many steps of this many terms.
    pub fn room_for(steps: usize, terms: usize) -> usize {
        steps * terms.div_ceil(SEGMENT) + 1
    }
}

/// Adds the product of an LHS panel of packed values and some panels to rows of `sums`, which are `pitch` apart.
///
/// The LHS panel is live memory, the panels have its lines, and the instruction set has the packing.
pub(super) struct Gemm<'a> {
    pub lhs: &'a LhsPanel<'a>,
    pub packing: Packing,
    pub band: &'a Band<'a>,
    pub columns: usize,
    pub sums: &'a mut [f32],
    pub pitch: usize,
    pub prefetch: Prefetch<'a>,
    pub segments: &'a mut [Segment],
    /// What each row's products are multiplied by.
    pub row_scales: &'a [f32],
}

impl WithSimd for Gemm<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // SAFETY: the type's invariant.
        with_microkernel!(S, self.packing, unsafe { self.lhs.least_magnitude() } * self.band.least_magnitude, M => {
            self.all::<S, M>(simd)
        });
    }
}

/// Where one tile's operands start.
#[derive(Clone, Copy)]
struct Corner<'a> {
    row: usize,
    row_offsets: &'a [usize; NEAR_ROWS],
    panel: *const f32,
    sums: *mut f32,
}

/// One segment of a tile's operands.
#[derive(Clone, Copy)]
struct SegmentPanels<'a> {
    /// The first row, and the one [`NEAR_ROWS`] further down.
    near: *const u8,
    far: *const u8,
    row_offsets: &'a [usize; NEAR_ROWS],
    term_bytes: usize,
    right: *const f32,
    width: usize,
    /// The distance to the next segment's lines.
    ahead: usize,
}

impl<S: Simd> MicroPanels<S> for SegmentPanels<'_> {
    #[inline(always)]
    unsafe fn a(self, row: usize, step: usize) -> *const f32 {
        let first = if row < NEAR_ROWS { self.near } else { self.far };
        let offset = if row.is_multiple_of(NEAR_ROWS) { 0 } else { self.row_offsets[row % NEAR_ROWS] };
        first.wrapping_add(step * self.term_bytes).wrapping_add(offset).cast()
    }

    #[inline(always)]
    unsafe fn b(self, step: usize) -> *const S::f32s {
        self.right.wrapping_add(step * self.width).cast()
    }

    #[inline(always)]
    fn prefetch(self, step: usize, bytes: usize) {
        let line = self.right.wrapping_add(step * self.width).wrapping_add(self.ahead).cast::<u8>();
        for at in (0..bytes).step_by(CACHE_LINE) {
            prefetch_near(line.wrapping_add(at));
        }
    }
}

impl Gemm<'_> {
    /// Fills `segments`, and cuts it to one more than the LHS panel has.
    #[inline(always)]
    fn list_segments(&mut self) {
        let lhs = self.lhs;
        let mut count = 0;
        for step in 0..lhs.steps {
            let corner = lhs.corner(step) as usize;
            let line = lhs.line(step);
            for packed in runs(0..lhs.terms, SEGMENT) {
                let left = corner + packed.start * lhs.term_bytes;
                self.segments[count] =
                    Segment { left, right: (line + packed.start) * self.band.width, packed: packed.len() };
                count += 1;
            }
        }
        self.segments[count] = self.segments[0];
        self.segments = &mut std::mem::take(&mut self.segments)[..=count];
    }

    #[inline(always)]
    fn all<S: Simd, M: Microkernel<S>>(mut self, simd: S) {
        let width = self.band.width;
        let panels = self.columns.div_ceil(width);
        let padded_columns = self.columns.next_multiple_of(S::F32_LANES);
        assert!((self.lhs.rows - 1) * self.pitch + padded_columns <= self.sums.len());
        assert!(self.lhs.rows <= self.row_scales.len());
        self.list_segments();
        let tiles = self.lhs.rows.div_ceil(Self::tallest::<S, M>(width / S::F32_LANES));
        let lines = self.prefetch.lines_for_each_of(panels * tiles * (self.segments.len() - 1));
        // Were it known how they are made, each row's address would wait for the last one's.
        let row_offsets = std::hint::black_box(std::array::from_fn(|row| row * self.lhs.row_bytes));
        for panel in 0..panels {
            let sums = self.sums[panel * width..].as_mut_ptr();
            let corner = Corner { row: 0, row_offsets: &row_offsets, panel: self.band.panel(panel).as_ptr(), sums };
            // SAFETY: the type's invariant, and the assertion.
            unsafe {
                match width.min(padded_columns - panel * width) / S::F32_LANES {
                    1 => self.down::<S, M, 1>(simd, corner, lines),
                    2 => self.down::<S, M, 2>(simd, corner, lines),
                    _ => self.down::<S, M, PANEL_VECTORS>(simd, corner, lines),
                }
            }
        }
    }

    #[inline(always)]
    fn tallest<S: Simd, M: Microkernel<S>>(vectors: usize) -> usize {
        if vectors > 1 { M::TILE_ROWS } else { 2 * M::TILE_ROWS }
    }

    /// # Safety
    /// The panel and the sums have `VECTORS` in each line.
    #[inline(always)]
    unsafe fn down<S: Simd, M: Microkernel<S>, const VECTORS: usize>(
        &mut self,
        simd: S,
        mut corner: Corner,
        lines: usize,
    ) {
        while corner.row < self.lhs.rows {
            // SAFETY: the caller's promise, and each tile has no more rows than are left.
            corner.row += unsafe {
                match self.lhs.rows - corner.row {
                    16.. if const { VECTORS == 1 && M::TILE_ROWS == 8 } => {
                        self.tile::<S, M, 16, 1>(simd, corner, lines)
                    }
                    8.. if const { VECTORS == 1 || M::TILE_ROWS == 8 } => {
                        self.tile::<S, M, 8, VECTORS>(simd, corner, lines)
                    }
                    4.. => self.tile::<S, M, 4, VECTORS>(simd, corner, lines),
                    2.. => self.tile::<S, M, 2, VECTORS>(simd, corner, lines),
                    _ => self.tile::<S, M, 1, VECTORS>(simd, corner, lines),
                }
            };
        }
    }

    /// Returns `ROWS`. It has a function of its own, since it needs nearly every register.
    ///
    /// # Safety
    /// As for [`Self::down`], and the LHS panel has `ROWS` rows from the corner on.
    #[inline(always)]
    unsafe fn tile<S: Simd, M: Microkernel<S>, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        corner: Corner,
        lines_to_fetch: usize,
    ) -> usize {
        outlined(
            simd,
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe { self.add_tile::<S, M, ROWS, VECTORS>(simd, corner, lines_to_fetch) },
        );
        ROWS
    }

    /// # Safety
    /// As for [`Self::tile`].
    #[inline(always)]
    unsafe fn add_tile<S: Simd, M: Microkernel<S>, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        corner: Corner,
        lines_to_fetch: usize,
    ) {
        let LhsPanel { row_bytes, term_bytes, .. } = *self.lhs;
        let width = self.band.width;
        let row_offsets = *corner.row_offsets;
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        // SAFETY: the caller's promise, and the type's invariant.
        unsafe {
            for pair in self.segments.windows(2) {
                self.prefetch.take(lines_to_fetch);
                let near = (pair[0].left + corner.row * row_bytes) as *const u8;
                let panels = SegmentPanels {
                    near,
                    far: near.wrapping_add(NEAR_ROWS * row_bytes),
                    row_offsets: &row_offsets,
                    term_bytes,
                    right: corner.panel.add(pair[0].right),
                    width,
                    ahead: pair[1].right.wrapping_sub(pair[0].right),
                };
                M::accumulate::<ROWS, VECTORS, 0, _>(simd, &mut sums, panels, 0..pair[0].packed);
            }
            for (row, sums) in sums.into_iter().enumerate() {
                let totals = &mut *corner.sums.add((corner.row + row) * self.pitch).cast::<[S::f32s; VECTORS]>();
                let scale = simd.splat_f32s(*self.row_scales.get_unchecked(corner.row + row));
                for vector in 0..VECTORS {
                    totals[vector] = mul_add(simd, sums[vector], scale, totals[vector]);
                }
            }
        }
    }
}
