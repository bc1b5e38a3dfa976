//! The macro-kernel for whole blocks that follow one another in memory. A tile of sums stays in registers while it walks
//! along a block row, and each block costs it only the load of one index.
//!
//! One call takes as many block rows as fit in an LHS panel, so that short rows share the work of setting it up.

use flashcore_runtime::cpu::{
    MicroPanels, Microkernel, PANEL_VECTORS, Packing, Simd, Tile, WithSimd, outlined, prefetch_near,
};
use flashcore_runtime::with_microkernel;

use super::lhs::LhsPanel;
use super::rhs::Band;

/// Blocks take turns among up to this many copies of a small tile, to hide the latency of its multiply-adds.
const MOST_CHAINS: usize = 4;

/// Memory to prefetch while an LHS panel is multiplied: as many blocks as it has, from `first` on.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    pub first: *const u8,
    pub block_bytes: usize,
    pub row_bytes: usize,
}

/// Puts the product of some block rows and some panels into rows of `sums`, which are `pitch` apart.
///
/// The LHS panel is live memory with packed values, and its blocks are not listed. The panels have its lines, and the
/// instruction set has the packing.
pub(super) struct BsrGemm<'a> {
    pub lhs: &'a LhsPanel<'a>,
    /// Where each block row's steps start, and where the last end. The first is the LHS panel's first step.
    pub starts: &'a [u32],
    /// For each step, which run of lines it meets.
    pub places: &'a [u32],
    pub packing: Packing,
    pub band: &'a Band<'a>,
    pub columns: usize,
    pub sums: &'a mut [f32],
    pub pitch: usize,
    /// Whether it adds to the sums. Otherwise it replaces them.
    pub accumulates: bool,
    pub ahead: Ahead,
}

/// One block of a tile's operands.
#[derive(Clone, Copy)]
struct BlockPanels<'a, const ROWS: usize> {
    left: *const u8,
    row_offsets: &'a [usize; ROWS],
    term_bytes: usize,
    right: *const f32,
    width: usize,
}

impl<S: Simd, const ROWS: usize> MicroPanels<S> for BlockPanels<'_, ROWS> {
    #[inline(always)]
    unsafe fn a(self, row: usize, step: usize) -> *const f32 {
        let offset = if row == 0 { 0 } else { self.row_offsets[row] };
        self.left.wrapping_add(step * self.term_bytes).wrapping_add(offset).cast()
    }

    #[inline(always)]
    unsafe fn b(self, step: usize) -> *const S::f32s {
        self.right.wrapping_add(step * self.width).cast()
    }
}

impl WithSimd for BsrGemm<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // SAFETY: the type's invariant.
        with_microkernel!(S, self.packing, unsafe { self.lhs.least_magnitude() } * self.band.least_magnitude, M => {
            self.all::<S, M>(simd)
        });
    }
}

impl BsrGemm<'_> {
    #[inline(always)]
    fn all<S: Simd, M: Microkernel<S>>(mut self, simd: S) {
        let width = self.band.width;
        let padded_columns = self.columns.next_multiple_of(S::F32_LANES);
        let block_rows = self.starts.len() - 1;
        assert!((block_rows * self.lhs.rows - 1) * self.pitch + padded_columns <= self.sums.len());
        assert!((self.starts[block_rows] - self.starts[0]) as usize == self.lhs.steps);
        let mut panel = 0;
        while panel * width < padded_columns {
            // SAFETY: the type's invariant, and the assertions.
            unsafe {
                match width.min(padded_columns - panel * width) / S::F32_LANES {
                    1 => self.down::<S, M, 1>(simd, panel),
                    2 => self.down::<S, M, 2>(simd, panel),
                    _ => self.down::<S, M, PANEL_VECTORS>(simd, panel),
                }
            }
            panel += 1;
        }
    }

    /// # Safety
    /// The panel and the sums have `VECTORS` in each line.
    #[inline(always)]
    unsafe fn down<S: Simd, M: Microkernel<S>, const VECTORS: usize>(&mut self, simd: S, panel: usize) {
        let mut row = 0;
        while row < self.lhs.rows {
            // SAFETY: the caller's promise, and each tile has no more rows than are left.
            row += unsafe {
                match self.lhs.rows - row {
                    8.. if const { VECTORS == 1 || M::TILE_ROWS == 8 } => {
                        self.tiles::<S, M, 8, VECTORS>(simd, panel, row)
                    }
                    4 | 7.. => self.tiles::<S, M, 4, VECTORS>(simd, panel, row),
                    3 | 5 | 6 => self.tiles::<S, M, 3, VECTORS>(simd, panel, row),
                    2 => self.tiles::<S, M, 2, VECTORS>(simd, panel, row),
                    _ => self.tiles::<S, M, 1, VECTORS>(simd, panel, row),
                }
            };
        }
    }

    /// The tile at these rows of each block row. Returns `ROWS`. It has a function of its own, since it needs nearly
    /// every register.
    ///
    /// # Safety
    /// As for [`Self::down`], and the LHS panel has `ROWS` rows from `row` on.
    #[inline(always)]
    unsafe fn tiles<S: Simd, M: Microkernel<S>, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        panel: usize,
        row: usize,
    ) -> usize {
        outlined(
            simd,
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe { self.walk::<S, M, ROWS, VECTORS>(simd, panel, row) },
        );
        ROWS
    }

    /// # Safety
    /// As for [`Self::tiles`].
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "indices keep the sums in registers")]
    unsafe fn walk<S: Simd, M: Microkernel<S>, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        panel: usize,
        first_row: usize,
    ) {
        let chains = const { chains(ROWS * VECTORS, M::TILE_ROWS * PANEL_VECTORS) };
        let LhsPanel { block_bytes, row_bytes, term_bytes, terms, rows, place_lines, .. } = *self.lhs;
        let Self { starts, pitch, accumulates, .. } = *self;
        let width = self.band.width;
        let place_floats = place_lines * width;
        let first_line = self.band.panel(panel).as_ptr();
        // Were it known how they are made, each row's address would wait for the last one's.
        let row_offsets: [usize; ROWS] = std::hint::black_box(std::array::from_fn(|row| row * row_bytes));
        let mut left = self.lhs.corner(0).wrapping_add(first_row * row_bytes);
        let mut ahead = self.ahead.first.wrapping_add(first_row * self.ahead.row_bytes);
        let ahead_block_bytes = self.ahead.block_bytes;
        let mut totals = self.sums[first_row * pitch + panel * width..].as_mut_ptr();
        let mut places = &self.places[..self.lhs.steps];
        // SAFETY: the caller's promise, and the type's invariant.
        unsafe {
            for bounds in starts.windows(2) {
                let mut own;
                (own, places) = places.split_at((bounds[1] - bounds[0]) as usize);
                let mut sums: [Tile<S, ROWS, VECTORS>; MOST_CHAINS] =
                    [[[simd.splat_f32s(0.0); VECTORS]; ROWS]; MOST_CHAINS];
                if accumulates {
                    for row in 0..ROWS {
                        sums[0][row] = totals.add(row * pitch).cast::<[S::f32s; VECTORS]>().read();
                    }
                }
                macro_rules! add_blocks {
                    ($count:expr) => {
                        let first =
                            BlockPanels { left, row_offsets: &row_offsets, term_bytes, right: first_line, width };
                        let mut blocks = [first; MOST_CHAINS];
                        for chain in 0..$count {
                            blocks[chain].left = left.wrapping_add(chain * block_bytes);
                            blocks[chain].right = first_line.add(own[chain] as usize * place_floats);
                        }
                        for term in 0..terms {
                            prefetch_near(ahead.wrapping_add(term * $count * ROWS * size_of::<f32>()));
                            for chain in 0..$count {
                                M::accumulate::<ROWS, VECTORS, 0, _>(
                                    simd,
                                    &mut sums[chain],
                                    blocks[chain],
                                    term..term + 1,
                                );
                            }
                        }
                        left = left.wrapping_add($count * block_bytes);
                        ahead = ahead.wrapping_add($count * ahead_block_bytes);
                        own = &own[$count..];
                    };
                }
                while own.len() >= chains {
                    add_blocks!(chains);
                }
                while chains > 1 && !own.is_empty() {
                    add_blocks!(1);
                }
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        let mut total = sums[0][row][vector];
                        for chain in 1..chains {
                            total = simd.add_f32s(total, sums[chain][row][vector]);
                        }
                        totals.add(row * pitch).cast::<S::f32s>().add(vector).write(total);
                    }
                }
                totals = totals.wrapping_add(rows * pitch);
            }
        }
    }
}

/// The copies of a tile of this many vectors, where the largest tile has `most_vectors`.
const fn chains(vectors: usize, most_vectors: usize) -> usize {
    match vectors {
        ..=2 => MOST_CHAINS,
        _ if 3 * vectors <= most_vectors => 2,
        _ => 1,
    }
}
