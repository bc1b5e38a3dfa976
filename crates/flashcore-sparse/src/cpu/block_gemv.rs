//! The GEMV for small blocks and a right factor of a few columns.
//!
//! A vector holds several whole rows of a block, just as they lie in memory, and meets a column's terms repeated for
//! each of those rows. The lanes of a row are added up only at the end of the block row.

use std::ops::Range;

use flashcore_runtime::cpu::{MAX_LANES, Simd, Stored, WithSimd, load_first, mul_add, outlined, prefetch, shuffle};
use flashcore_runtime::{View, with_stored};

use super::codes::lane_table;
use super::rhs::Band;
use super::work::{Work, runs};
use crate::definition::offset;

/// The most columns that share the loads of a block.
pub(super) const TILE_COLUMNS: usize = 4;
/// This many doublings add up a row that fills a vector.
const MOST_FOLDS: usize = MAX_LANES.ilog2() as usize;

/// How far blocks are fetched ahead, in bytes, beyond a block row. The hardware's own fetching does not keep up.
const FETCH_LEAD: usize = 4096;

/// A sparse factor whose blocks lie in memory row by row, and in the order of their steps.
#[derive(Clone, Copy)]
pub(super) struct ContiguousBlocks<'a> {
    pub work: &'a Work<'a>,
    pub first: *const u8,
    pub block_bytes: usize,
    starts: &'a [u32],
    pub places: &'a [u32],
}

impl<'a> ContiguousBlocks<'a> {
    /// `places` are those of [`Panels::places`](super::rhs::Panels::places).
    pub fn of(work: &'a Work<'a>, batch: usize, places: Option<&'a [u32]>) -> Option<Self> {
        let product = &work.operands.product;
        let left: &View = &work.operands.factors[0];
        let [block_stride, row_stride, term_stride] = [1, 2, 3].map(|axis| left.strides()[axis]);
        let has_adjacent_terms = term_stride == 1 || product.depth == 1;
        let has_no_gaps = row_stride == product.depth || product.sides[0].extent == 1;
        let is_in_order = work.schedule.steps()[0].listed.is_none();
        let size = product.float.size();
        let first = left.as_ptr().cast::<u8>().wrapping_add(offset(left, [batch, 0, 0, 0]) * size);
        let blocks =
            Self { work, first, block_bytes: block_stride * size, starts: work.schedule.starts()?, places: places? };
        let is_plain = !product.sides[1].blocked && work.weights[0].is_none();
        (has_adjacent_terms && has_no_gaps && is_in_order && is_plain).then_some(blocks)
    }
}

/// Sets columns of `sums`, which are `pitch` apart, to the products of some block rows and panels of one column each.
///
/// The blocks are live memory, and their rows fit in a vector or are whole vectors. The panels have their lines, and
/// a vector more.
pub(super) struct BlockGemv<'a> {
    pub blocks: ContiguousBlocks<'a>,
    pub jobs: Range<usize>,
    pub band: &'a Band<'a>,
    /// Each column has a vector to spare.
    pub sums: &'a mut [f32],
    pub pitch: usize,
}

/// Which lane holds what, for blocks of one depth.
#[derive(Clone, Copy)]
struct Lanes<S: Simd> {
    depth: usize,
    /// The terms of a row that are in one vector.
    row_lanes: usize,
    /// The rows in a vector.
    rows: usize,
    /// Each lane's term.
    terms: S::u32s,
    /// The bits of a line's number that are left out of its address, so that no load straddles two cache lines.
    low_bits: usize,
    /// For each doubling, the lane to add, and whether that is in the same row.
    folds: [(S::u32s, S::m32s); MOST_FOLDS],
    /// The first lane of each row.
    row_starts: S::u32s,
}

impl<S: Simd> Lanes<S> {
    #[inline(always)]
    fn new(simd: S, depth: usize) -> Self {
        let table = |of_lane: &dyn Fn(usize) -> usize| lane_table::<S>(|lane| of_lane(lane) % S::F32_LANES);
        let row_lanes = depth.min(S::F32_LANES);
        let terms = table(&|lane| lane % row_lanes);
        let mut folds = [(terms, simd.equal_u32s(terms, terms)); MOST_FOLDS];
        for (doubling, fold) in folds.iter_mut().enumerate() {
            let distance = 1 << doubling;
            let in_row = simd.less_than_u32s(terms, simd.splat_u32s(row_lanes.saturating_sub(distance) as u32));
            *fold = (table(&|lane| lane + distance), in_row);
        }
        let low_bits = if S::F32_LANES.is_multiple_of(row_lanes) { S::F32_LANES - 1 } else { 0 };
        let row_starts = table(&|lane| lane * row_lanes);
        Self { depth, row_lanes, rows: S::F32_LANES / row_lanes, terms, low_bits, folds, row_starts }
    }

    /// The sum of each row, in the first lanes.
    #[inline(always)]
    fn add_up_rows(&self, simd: S, mut sums: S::f32s) -> S::f32s {
        for (doubling, &(others, in_row)) in self.folds.iter().enumerate() {
            if 1 << doubling < self.row_lanes {
                sums = simd.select_f32s(in_row, simd.add_f32s(sums, shuffle(simd, sums, others)), sums);
            }
        }
        shuffle(simd, sums, self.row_starts)
    }
}

/// Some rows of one block row, and some columns.
struct Tile<'a> {
    /// Its first row of the first block.
    left: *const u8,
    places: &'a [u32],
    /// The values in each of its vectors.
    values: usize,
    sums: *mut f32,
    /// What to fetch next. It moves on as fast as blocks are read, in the order of memory.
    ahead: &'a mut *const u8,
}

impl WithSimd for BlockGemv<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let product = &self.blocks.work.operands.product;
        let lanes = Lanes::new(simd, product.depth);
        let columns = self.band.panels.len();
        let used_pitch = self.jobs.len() * product.sides[0].extent + S::F32_LANES;
        assert!(used_pitch <= self.pitch && columns * self.pitch <= self.sums.len());
        // A few columns stay in L1 while all the rows go by.
        for columns in runs(0..columns, columns.div_ceil(columns.div_ceil(TILE_COLUMNS))) {
            // SAFETY: the type's invariant, and the assertion.
            unsafe {
                with_stored!(product.float, T => match columns.len() {
                    1 => self.apart::<S, T, 1>(simd, &lanes, columns.start),
                    2 => self.apart::<S, T, 2>(simd, &lanes, columns.start),
                    3 => self.apart::<S, T, 3>(simd, &lanes, columns.start),
                    _ => self.apart::<S, T, TILE_COLUMNS>(simd, &lanes, columns.start),
                });
            }
        }
    }
}

impl BlockGemv<'_> {
    /// [`Self::all_rows`] in a function of its own. One function with all of them takes minutes to compile.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    unsafe fn apart<S: Simd, T: Stored, const COLUMNS: usize>(
        &mut self,
        simd: S,
        lanes: &Lanes<S>,
        first_column: usize,
    ) {
        outlined(
            simd,
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe { self.all_rows::<S, T, COLUMNS>(simd, lanes, first_column) },
        );
    }

    /// Rows go in order, since each stores a whole vector and so runs over the sums of later ones.
    ///
    /// # Safety
    /// The band and the sums have `COLUMNS` columns from `first_column` on.
    #[inline(always)]
    unsafe fn all_rows<S: Simd, T: Stored, const COLUMNS: usize>(
        &mut self,
        simd: S,
        lanes: &Lanes<S>,
        first_column: usize,
    ) {
        // A copy, which no store can change, stays in registers.
        let lanes = &{ *lanes };
        let ContiguousBlocks { work, first, block_bytes, starts, places } = self.blocks;
        let block_rows = work.operands.product.sides[0].extent;
        let panels: [_; COLUMNS] = std::array::from_fn(|column| self.band.panel(first_column + column).as_ptr());
        let mut sums = self.sums[first_column * self.pitch..].as_mut_ptr();
        let [first_step, end_step] = [self.jobs.start, self.jobs.end].map(|job| starts[job] as usize);
        let mean_steps = (end_step - first_step) / self.jobs.len();
        let mut ahead = first.wrapping_add((first_step + mean_steps) * block_bytes + FETCH_LEAD);
        for job in self.jobs.clone() {
            let steps = starts[job] as usize..starts[job + 1] as usize;
            let mut row = 0;
            while row < block_rows {
                let rows_left = block_rows - row;
                let left = first.wrapping_add(steps.start * block_bytes + row * lanes.depth * size_of::<T>());
                let values = rows_left.min(lanes.rows) * lanes.row_lanes;
                let tile = Tile { left, places: &places[steps.clone()], values, sums, ahead: &mut ahead };
                // SAFETY: the caller's promise, and no tile has more rows than are left.
                let vectors = unsafe {
                    // AVX2 has half the registers of AVX-512 and NEON.
                    if const { S::F32_LANES != 8 } && rows_left >= 4 * lanes.rows {
                        self.tile::<S, T, 4, COLUMNS, 1>(simd, lanes, panels, tile)
                    } else if rows_left >= 2 * lanes.rows {
                        self.tile::<S, T, 2, COLUMNS, 1>(simd, lanes, panels, tile)
                    } else {
                        self.tile::<S, T, 1, COLUMNS, 2>(simd, lanes, panels, tile)
                    }
                };
                let rows = rows_left.min(vectors * lanes.rows);
                row += rows;
                sums = sums.wrapping_add(rows);
            }
        }
    }

    /// Returns `VECTORS`. Blocks take turns among `CHAINS` sums, to hide their latency.
    ///
    /// # Safety
    /// As for [`Self::all_rows`], and the blocks have `VECTORS` vectors of the tile's values.
    #[inline(always)]
    unsafe fn tile<S: Simd, T: Stored, const VECTORS: usize, const COLUMNS: usize, const CHAINS: usize>(
        &self,
        simd: S,
        lanes: &Lanes<S>,
        panels: [*const f32; COLUMNS],
        tile: Tile,
    ) -> usize {
        let zero = simd.splat_f32s(0.0);
        let mut sums = [[[zero; VECTORS]; COLUMNS]; CHAINS];
        // SAFETY: the caller's promise, and the type's invariant.
        unsafe {
            let mut ahead = *tile.ahead;
            let mut fetch = |blocks: usize| {
                prefetch(ahead, blocks * VECTORS * S::F32_LANES * size_of::<T>());
                ahead = ahead.wrapping_add(blocks * VECTORS * tile.values * size_of::<T>());
            };
            let (turns, rest) = tile.places.as_chunks::<CHAINS>();
            // Rows that are longer than a vector take a pass for each of theirs.
            let mut first_term = 0;
            while first_term < lanes.depth {
                let mut block = tile.left.cast::<T>().wrapping_add(first_term);
                let panels = panels.map(|panel| panel.wrapping_add(first_term));
                macro_rules! add {
                    ($place:expr, $sums:expr) => {
                        let mut left = [zero; VECTORS];
                        for (vector, left) in left.iter_mut().enumerate() {
                            *left = load_values::<S, T>(block.add(vector * lanes.rows * lanes.depth), tile.values);
                        }
                        let line = $place as usize * lanes.depth;
                        let terms = simd.add_u32s(lanes.terms, simd.splat_u32s((line & lanes.low_bits) as u32));
                        for column in 0..COLUMNS {
                            let lines = f32::load::<S>(panels[column].add(line & !lanes.low_bits));
                            let right = shuffle(simd, lines, terms);
                            for vector in 0..VECTORS {
                                $sums[column][vector] = mul_add(simd, left[vector], right, $sums[column][vector]);
                            }
                        }
                        block = block.wrapping_byte_add(self.blocks.block_bytes);
                    };
                }
                for places in turns {
                    fetch(CHAINS);
                    for chain in 0..CHAINS {
                        add!(places[chain], sums[chain]);
                    }
                }
                for &place in rest {
                    fetch(1);
                    add!(place, sums[0]);
                }
                first_term += S::F32_LANES;
            }
            *tile.ahead = ahead;
            for column in 0..COLUMNS {
                for vector in 0..VECTORS {
                    let mut total = sums[0][column][vector];
                    for chain in &sums[1..] {
                        total = simd.add_f32s(total, chain[column][vector]);
                    }
                    let to = tile.sums.add(column * self.pitch + vector * lanes.rows);
                    f32::store(simd, to, lanes.add_up_rows(simd, total));
                }
            }
        }
        VECTORS
    }
}

/// # Safety
/// As for [`load_first`].
#[inline(always)]
unsafe fn load_values<S: Simd, T: Stored>(first: *const T, count: usize) -> S::f32s {
    // SAFETY: the caller's promise. Only AVX-512's masks cost nothing.
    unsafe {
        if S::F32_LANES != 16 && count == S::F32_LANES { T::load::<S>(first) } else { load_first::<S, T>(first, count) }
    }
}
