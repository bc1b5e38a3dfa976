//! What each cell of a dense mask holds, so that most tiles need not read it.
//!
//! A cell is read when a kernel first asks about it, and once for all the heads and sequences that share it.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};

use flashcore_runtime::View;
use flashcore_runtime::cpu::{HostArray, Simd, outlined};

use super::block::Block;
use super::call::CpuInputs;
use super::rows::TILE_KEYS;
use crate::problem::{MaskType, extents};

/// The queries of a cell: those of the widest vector. Its keys are a tile's.
const CELL_ROWS: usize = 16;
/// The neighbouring cells that are read together, so that memory is read in long runs.
const CELLS_AT_ONCE: usize = 16;
/// Models hide keys with -10,000 or less as often as with -∞. In bf16 that is -9,984.
pub(super) const FAINT_BIAS: f32 = -9000.0;

/// The kinds of entry that part of a mask has, as a set of bits.
pub(super) type Entries = u8;
/// False, or -∞.
pub(super) const HIDDEN: Entries = 1;
/// True, or 0.
pub(super) const PLAIN: Entries = 2;
/// A finite number up to [`FAINT_BIAS`].
pub(super) const FAINT: Entries = 4;
/// Any other number. A set with this may lack kinds that the mask has, since they would change nothing.
pub(super) const BIASED: Entries = 8;
const UNREAD: Entries = 0;

pub(crate) struct MaskSummary<'a> {
    mask: &'a View<'a>,
    mask_type: MaskType,
    /// The mask's extents, with 1 where it broadcasts.
    extents: [usize; 4],
    /// Threads that read one cell at the same time store the same set.
    cells: &'a [AtomicU8],
}

fn distinct_extents(mask: &View) -> [usize; 4] {
    std::array::from_fn(|axis| if mask.strides()[axis] == 0 { 1 } else { extents(mask)[axis] })
}

impl<'a> MaskSummary<'a> {
    /// The memory that it needs: a byte for each cell.
    pub fn bytes(inputs: &CpuInputs) -> usize {
        let Some(mask) = &inputs.call.mask else { return 0 };
        let [sequences, heads, rows, columns] = distinct_extents(mask);
        (sequences * heads).saturating_mul(rows.div_ceil(CELL_ROWS).saturating_mul(columns.div_ceil(TILE_KEYS)))
    }

    /// That of the call's mask, if it has one.
    pub fn new(inputs: &CpuInputs<'a>, memory: &'a mut [u8]) -> Option<Self> {
        let mask = inputs.call.mask.as_ref()?;
        memory.fill(UNREAD);
        // SAFETY: the bytes are borrowed exclusively, and an atomic byte has the layout of a plain one.
        let cells = unsafe { &*(std::ptr::from_mut(memory) as *const [AtomicU8]) };
        Some(Self { mask, mask_type: inputs.problem.scoring.mask?, extents: distinct_extents(mask), cells })
    }

    /// The kinds of entry in all the cells that `block` meets at `keys`.
    #[inline(always)]
    pub(super) fn entries<S: Simd>(&self, simd: S, block: &Block, keys: &Range<usize>) -> Entries {
        let [_, heads, rows, columns] = self.extents;
        let cells_of = |axis: usize, range: Range<usize>, size: usize| {
            if self.extents[axis] == 1 { 0..1 } else { range.start / size..range.end.div_ceil(size) }
        };
        let sequence = if self.extents[0] == 1 { 0 } else { block.sequence.index };
        let skipped = block.sequence.skipped_keys;
        let mut entries = UNREAD;
        for head in cells_of(1, block.heads(), 1) {
            for stripe in cells_of(2, block.positions(), CELL_ROWS) {
                let per_stripe = columns.div_ceil(TILE_KEYS);
                let first = ((sequence * heads + head) * rows.div_ceil(CELL_ROWS) + stripe) * per_stripe;
                let cells = &self.cells[first..first + per_stripe];
                for cell in cells_of(3, skipped + keys.start..skipped + keys.end, TILE_KEYS) {
                    if cells[cell].load(Ordering::Relaxed) == UNREAD {
                        self.read_around(simd, [sequence, head, stripe, cell], cells);
                    }
                    entries |= cells[cell].load(Ordering::Relaxed);
                }
            }
        }
        entries
    }

    /// Reads a cell and its neighbours into `cells`, which are those of its stripe of rows.
    #[inline(always)]
    fn read_around<S: Simd>(&self, simd: S, [sequence, head, stripe, cell]: [usize; 4], cells: &[AtomicU8]) {
        outlined(
            simd,
            #[inline(always)]
            || {
                let [_, _, rows, columns] = self.extents;
                let first_cell = cell / CELLS_AT_ONCE * CELLS_AT_ONCE;
                let found = &mut [UNREAD; CELLS_AT_ONCE][..CELLS_AT_ONCE.min(cells.len() - first_cell)];
                for row in stripe * CELL_ROWS..rows.min((stripe + 1) * CELL_ROWS) {
                    let start = crate::problem::offset(self.mask, sequence, head, row);
                    for (at, found) in found.iter_mut().enumerate() {
                        if !self.is_settled(*found) {
                            let first = (first_cell + at) * TILE_KEYS;
                            // SAFETY: the row and the columns are within the mask's extents.
                            *found |= unsafe { self.read(start, first..columns.min(first + TILE_KEYS)) };
                        }
                    }
                }
                for (cell, &found) in cells[first_cell..].iter().zip(&*found) {
                    cell.store(found, Ordering::Relaxed);
                }
            },
        );
    }

    /// Whether a kernel must read such a cell itself, whatever else it holds.
    #[inline(always)]
    fn is_settled(&self, found: Entries) -> bool {
        match self.mask_type {
            MaskType::Boolean => found == HIDDEN | PLAIN,
            MaskType::Additive(_) => found & BIASED != 0,
        }
    }

    /// # Safety
    /// A row of the mask starts at the offset `start`, and has these columns, which are at most a tile's.
    #[inline(always)]
    unsafe fn read(&self, start: usize, columns: Range<usize>) -> Entries {
        let stride = self.mask.strides()[3];
        let first = start + columns.start * stride;
        if self.mask_type == MaskType::Boolean && stride == 1 && columns.len() == TILE_KEYS {
            // SAFETY: the caller's promise, and a boolean is a byte.
            let bytes = unsafe { &*self.mask.as_ptr().cast::<u8>().add(first).cast::<[u8; TILE_KEYS]>() };
            return bytes.iter().fold(UNREAD, |found, &byte| found | if byte == 0 { HIDDEN } else { PLAIN });
        }
        let values = &mut [0.0; TILE_KEYS][..columns.len()];
        // SAFETY: the caller's promise.
        unsafe { HostArray::of(self.mask).read(first, stride, values) };
        // The sets are as wide as the values here, so that the compiler keeps one in each lane.
        let found = match self.mask_type {
            MaskType::Boolean => values.iter().fold(0, |found, &value| found | u32::from(kind_of_boolean(value))),
            MaskType::Additive(_) => values.iter().fold(0, |found, &value| found | u32::from(kind_of_bias(value))),
        };
        found as Entries
    }
}

#[inline(always)]
fn kind_of_boolean(value: f32) -> Entries {
    if value == 0.0 { HIDDEN } else { PLAIN }
}

#[inline(always)]
fn kind_of_bias(value: f32) -> Entries {
    if value == 0.0 {
        PLAIN
    } else if value == f32::NEG_INFINITY {
        HIDDEN
    } else if value <= FAINT_BIAS {
        FAINT
    } else {
        BIASED
    }
}
