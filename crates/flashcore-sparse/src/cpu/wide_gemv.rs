//! The GEMV for blocks whose rows are about a vector long or longer, and a right factor of a few columns.
//!
//! Memory bounds it, and arrives fastest when it is asked for in order. So it takes only a few kilobytes of blocks at a
//! time, and adds up its lanes after each of those runs.

use std::ops::Range;

use flashcore_runtime::cpu::{
    CACHE_LINE, Simd, Stored, WithSimd, load_first, mul_add, outlined, prefetch_near, sum_each, tile_rows,
};
use flashcore_runtime::with_stored;

use super::block_gemv::ContiguousBlocks;
use super::lhs::STREAM_LEAD;
use super::rhs::Band;
use super::work::runs;

/// The rows of a tile. One that has fewer repeats its last.
pub(super) const WIDE_TILE_ROWS: usize = 8;
/// The most columns that share the loads of a block.
pub(super) const WIDE_TILE_COLUMNS: usize = 3;
/// The bytes of a run of blocks, unless one block is larger.
const RUN_BYTES: usize = 8192;

/// Adds the products of some rows of a block row and panels of one column each to columns of `sums`, which are `pitch`
/// apart.
///
/// The blocks are live memory and have these rows, and the panels have their lines.
pub(super) struct WideGemv<'a> {
    pub blocks: ContiguousBlocks<'a>,
    pub steps: Range<usize>,
    pub rows: Range<usize>,
    pub band: &'a Band<'a>,
    /// Each column has a tile's rows to spare.
    pub sums: &'a mut [f32],
    pub pitch: usize,
}

impl WithSimd for WideGemv<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let product = &self.blocks.work.operands.product;
        let bytes = self.rows.len() * product.depth * product.float.size();
        let is_whole = self.rows.len() == product.sides[0].extent;
        let lead = if is_whole { STREAM_LEAD } else { STREAM_LEAD.div_ceil(bytes) * self.blocks.block_bytes };
        let columns = self.band.panels.len();
        let has_registers = const { tile_rows(S::F32_LANES) >= WIDE_TILE_ROWS };
        let tile_columns = if has_registers { columns.div_ceil(columns.div_ceil(WIDE_TILE_COLUMNS)) } else { 1 };
        for steps in runs(self.steps.clone(), (RUN_BYTES / bytes).max(1)) {
            for rows in runs(self.rows.clone(), WIDE_TILE_ROWS) {
                for columns in runs(0..columns, tile_columns) {
                    let tile = Tile { steps: steps.clone(), rows: rows.clone(), first_column: columns.start, lead };
                    // SAFETY: the type's invariant, and the band has these columns.
                    unsafe {
                        with_stored!(product.float, T => match columns.len() {
                            2 if has_registers => self.apart::<S, T, 2>(simd, tile),
                            3 if has_registers => self.apart::<S, T, WIDE_TILE_COLUMNS>(simd, tile),
                            _ => self.apart::<S, T, 1>(simd, tile),
                        });
                    }
                }
            }
        }
    }
}

struct Tile {
    steps: Range<usize>,
    rows: Range<usize>,
    first_column: usize,
    /// How far ahead it prefetches, in bytes.
    lead: usize,
}

impl WideGemv<'_> {
    /// [`Self::add`] in a function of its own, since it needs nearly every register.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    unsafe fn apart<S: Simd, T: Stored, const COLUMNS: usize>(&mut self, simd: S, tile: Tile) {
        outlined(
            simd,
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe { self.add::<S, T, COLUMNS>(simd, tile) },
        );
    }

    /// # Safety
    /// The blocks have the type `T` and the tile's rows, and the band has `COLUMNS` columns from its first on.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "indices keep the sums in registers")]
    unsafe fn add<S: Simd, T: Stored, const COLUMNS: usize>(&mut self, simd: S, tile: Tile) {
        let ContiguousBlocks { work, first, block_bytes, places, .. } = self.blocks;
        let depth = work.operands.product.depth;
        let panels: [_; COLUMNS] = std::array::from_fn(|column| self.band.panel(tile.first_column + column).as_ptr());
        let row_offsets: [_; WIDE_TILE_ROWS] = std::array::from_fn(|row| row.min(tile.rows.len() - 1) * depth);
        let mut block =
            first.wrapping_add(tile.steps.start * block_bytes).cast::<T>().wrapping_add(tile.rows.start * depth);
        let zero = simd.splat_f32s(0.0);
        let mut sums = [[zero; WIDE_TILE_ROWS]; COLUMNS];
        let whole = depth / S::F32_LANES * S::F32_LANES;
        for &place in &places[tile.steps] {
            let line = place as usize * depth;
            macro_rules! add {
                ($term:expr, $count:expr) => {
                    let ahead = block.wrapping_add($term * WIDE_TILE_ROWS).cast::<u8>().wrapping_add(tile.lead);
                    for at in 0..(WIDE_TILE_ROWS * S::F32_LANES * size_of::<T>()).div_ceil(CACHE_LINE) {
                        prefetch_near(ahead.wrapping_add(at * CACHE_LINE));
                    }
                    let mut right = [zero; COLUMNS];
                    // SAFETY: the caller's promise, and no load passes the end of a row.
                    unsafe {
                        for column in 0..COLUMNS {
                            right[column] = load::<S, f32>(panels[column].add(line + $term), $count);
                        }
                        for row in 0..WIDE_TILE_ROWS {
                            let left = load::<S, T>(block.add($term).add(row_offsets[row]), $count);
                            for column in 0..COLUMNS {
                                sums[column][row] = mul_add(simd, left, right[column], sums[column][row]);
                            }
                        }
                    }
                };
            }
            for vector in 0..depth / S::F32_LANES {
                add!(vector * S::F32_LANES, None);
            }
            if whole < depth {
                add!(whole, Some(depth - whole));
            }
            block = block.wrapping_byte_add(block_bytes);
        }
        for column in 0..COLUMNS {
            let first = (tile.first_column + column) * self.pitch + tile.rows.start - self.rows.start;
            let totals = &mut self.sums[first..][..WIDE_TILE_ROWS];
            let products = sum_each(simd, sums[column]);
            for row in 0..WIDE_TILE_ROWS {
                totals[row] += if row < tile.rows.len() { products[row] } else { 0.0 };
            }
        }
    }
}

/// A whole vector, or only `count` lanes.
///
/// # Safety
/// As for [`load_first`].
#[inline(always)]
unsafe fn load<S: Simd, T: Stored>(first: *const T, count: Option<usize>) -> S::f32s {
    // SAFETY: the caller's promise.
    unsafe {
        match count {
            Some(count) => load_first::<S, T>(first, count),
            None => T::load::<S>(first),
        }
    }
}
