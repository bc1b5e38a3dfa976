//! The GEMV for quantized weights whose rows are neighbours in memory, as in the gradient of the tokens. Rows lie along
//! the lanes, and their codes are widened and scaled in registers.

use flashcore_runtime::cpu::{CACHE_LINE, Simd, Stored, WithSimd, mul_add, outlined, prefetch, prefetch_near};

use super::codes::{Code, with_code};
use super::gemv::Gemv;
use super::lhs::LhsPanel;
use super::scales::BlockScales;
use crate::quantization::Codes;

/// The vectors of rows in a tile.
const TILE_VECTORS: usize = 4;

/// As [`Gemv`] in f32, for an LHS panel that it [takes](Self::scale_shift). No weight is too large for f32.
pub(super) struct ScaledAxpy<'a> {
    pub gemv: Gemv<'a>,
    pub codes: Codes,
    pub scales: &'a BlockScales,
    pub scale_shift: u32,
    /// For the LHS panel's scales as f32. It has a place for each of its weights.
    pub room: &'a mut [f32],
}

impl ScaledAxpy<'_> {
    /// As [`BlockScales::vector_shift`], if the panel is one step whose terms are each some whole vectors of adjacent
    /// codes.
    pub fn scale_shift(lhs: &LhsPanel, codes: Codes, scales: &BlockScales, lanes: usize) -> Option<u32> {
        let starts_on_a_byte = (lhs.origin[0] * codes.bits()).is_multiple_of(8);
        let has_lines = lhs.steps == 1 && lhs.is_column_major() && lhs.row_bytes == 1 && starts_on_a_byte;
        scales.vector_shift(0, lhs.origin[0], lhs.rows, lanes).filter(|_| has_lines && lhs.rows.is_multiple_of(lanes))
    }
}

impl WithSimd for ScaledAxpy<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let count = self.widen_scales(simd);
        let mut column = 0;
        while column < self.gemv.columns {
            // SAFETY: the type's invariant, the scales are widened, and these columns exist.
            column += unsafe {
                with_code!(self.codes, C => match self.gemv.columns - column {
                    4.. if const { S::F32_LANES != 8 } => self.columns::<S, C, 4>(simd, column, count),
                    2.. => self.columns::<S, C, 2>(simd, column, count),
                    _ => self.columns::<S, C, 1>(simd, column, count),
                })
            };
        }
    }
}

impl ScaledAxpy<'_> {
    /// Puts the scales of each term into the room, and returns how many each has.
    #[inline(always)]
    fn widen_scales<S: Simd>(&mut self, simd: S) -> usize {
        let lhs = self.gemv.lhs;
        let [first, last] = [0, lhs.rows - 1].map(|row| (lhs.origin[0] + row) >> self.scale_shift);
        let count = last + 1 - first;
        let along_rows = self.scales.transposed();
        let address = |term: usize| {
            self.scales.address(lhs.blocks.get(0), [first, self.scales.index_of(1, lhs.origin[1] + term)])
        };
        for (term, into) in self.room[..lhs.terms * count].chunks_exact_mut(count).enumerate() {
            prefetch(address(term + lhs.terms), (count * self.scales.strides[0]).min(4 * CACHE_LINE) + CACHE_LINE);
            // SAFETY: the type's invariant, and these are the scales of the panel's rows.
            unsafe { along_rows.read_row(simd, address(term), into) };
        }
        count
    }

    /// Returns `COLUMNS`. It has a function of its own, which keeps its registers and the build short.
    ///
    /// # Safety
    /// These columns exist, and the room has `scale_count` scales for each term.
    #[inline(always)]
    unsafe fn columns<S: Simd, C: Code, const COLUMNS: usize>(
        &mut self,
        simd: S,
        column: usize,
        scale_count: usize,
    ) -> usize {
        outlined(
            simd,
            #[inline(always)]
            || {
                let mut row = 0;
                // SAFETY: the caller's promise, and no tile has more rows than are left.
                unsafe {
                    while self.gemv.lhs.rows - row >= TILE_VECTORS * S::F32_LANES {
                        row += self.tile::<S, C, TILE_VECTORS, COLUMNS>(simd, [row, column], scale_count);
                    }
                    while row < self.gemv.lhs.rows {
                        row += self.tile::<S, C, 1, COLUMNS>(simd, [row, column], scale_count);
                    }
                }
            },
        );
        COLUMNS
    }

    /// Returns its rows. It prefetches the same rows of as many further terms, which are the next LHS panel.
    ///
    /// # Safety
    /// As for [`Self::columns`], and the LHS panel has `VECTORS` vectors of rows from the first on.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "indices keep the sums in registers")]
    unsafe fn tile<S: Simd, C: Code, const VECTORS: usize, const COLUMNS: usize>(
        &mut self,
        simd: S,
        [first_row, first_column]: [usize; 2],
        scale_count: usize,
    ) -> usize {
        let Gemv { lhs, band, pitch, .. } = self.gemv;
        let LhsPanel { origin, term_bytes, terms, .. } = *lhs;
        let scale_of = |row: usize| ((origin[0] + row) >> self.scale_shift) - (origin[0] >> self.scale_shift);
        let scale_places: [_; VECTORS] = std::array::from_fn(|vector| scale_of(first_row + vector * S::F32_LANES));
        let panels: [_; COLUMNS] =
            std::array::from_fn(|column| band.panel(first_column + column)[lhs.line(0)..].as_ptr());
        let first = lhs.corner(0).wrapping_add(first_row * C::BITS / 8);
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; COLUMNS];
        // SAFETY: the caller's promise, and the type's invariant.
        unsafe {
            for term in 0..terms {
                let codes = first.add(term * term_bytes);
                let scales = self.room.as_ptr().add(term * scale_count);
                prefetch_near(codes.wrapping_add(terms * term_bytes));
                for vector in 0..VECTORS {
                    let values = C::load(simd, codes.add(vector * S::F32_LANES * C::BITS / 8));
                    let weights = simd.mul_f32s(values, simd.splat_f32s(*scales.add(scale_places[vector])));
                    for column in 0..COLUMNS {
                        let right = simd.splat_f32s(*panels[column].add(term));
                        sums[column][vector] = mul_add(simd, weights, right, sums[column][vector]);
                    }
                }
            }
            for column in 0..COLUMNS {
                let totals =
                    &mut self.gemv.sums[(first_column + column) * pitch + first_row..][..VECTORS * S::F32_LANES];
                for vector in 0..VECTORS {
                    let total = totals.as_mut_ptr().add(vector * S::F32_LANES);
                    f32::store(simd, total, simd.add_f32s(f32::load::<S>(total), sums[column][vector]));
                }
            }
        }
        VECTORS * S::F32_LANES
    }
}
