//! Which blocks of a matrix are stored.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use flashcore_runtime::check::{invalid, try_with_capacity};
use flashcore_runtime::{Mistake, Result};

use crate::memo::Memo;
use crate::passes::sort_by_line;

/// The longest axis. Positions along k, padded for the tensor cores, then fit an i32.
pub(crate) const MAX_EXTENT: usize = 1 << 27;
pub(crate) const MAX_BLOCKS: usize = i32::MAX as usize;
const MAX_BLOCK_AREA: usize = 1 << 24;
/// The most indices of a list that a fingerprint takes in. Equal fingerprints only lead to a comparison.
const FINGERPRINTED: usize = 1024;

/// An integer type in which indices can be given.
///
/// ```
/// # use flashcore_sparse::Pattern;
/// assert_eq!(Pattern::new([1, 1], [1, 1], &[0_u8, 1], &[0_i64])?.columns(), [0]);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
pub trait Index: Copy + TryInto<usize> + std::fmt::Display {}

impl<T: Copy + TryInto<usize> + std::fmt::Display> Index for T {}

/// The stored blocks of a matrix, in block-row order. It is checked once, and clones share it.
///
/// ```
/// # use flashcore_sparse::Pattern;
/// // Two block rows of 2x2 blocks. The first stores its second block, and the second stores both.
/// let pattern = Pattern::new([4, 4], [2, 2], &[0, 1, 3], &[1, 0, 1])?;
/// assert_eq!(Vec::from_iter(pattern.blocks()), [[0, 1], [1, 0], [1, 1]]);
/// assert_eq!(pattern.density(), 0.75);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Clone)]
pub struct Pattern(Arc<Shared>);

struct Shared {
    parts: Parts,
    memo: Memo,
}

#[derive(PartialEq, Eq)]
struct Parts {
    /// First, so that unequal patterns differ at once.
    fingerprint: u64,
    shape: [usize; 2],
    block: [usize; 2],
    row_starts: Vec<u32>,
    columns: Vec<u32>,
}

/// The block rows and block columns of a matrix, once its sizes have been checked.
pub(crate) fn grid(shape: [usize; 2], block: [usize; 2]) -> Result<[usize; 2]> {
    if shape.iter().any(|&extent| extent > MAX_EXTENT) {
        return Err(invalid(Mistake::Shape, "shape", "at most 2^27 rows and columns", format!("{shape:?}")));
    }
    if !(1..=MAX_BLOCK_AREA).contains(&block[0].saturating_mul(block[1])) {
        let expected = "a block shape of at least 1x1 and at most 2^24 elements";
        return Err(invalid(Mistake::Shape, "block", expected, format!("{}x{}", block[0], block[1])));
    }
    Ok([0, 1].map(|axis| shape[axis].div_ceil(block[axis])))
}

/// A number of stored blocks, once it has been checked.
pub(crate) fn block_count(count: usize) -> Result<u32> {
    if count > MAX_BLOCKS {
        return Err(invalid(Mistake::Shape, "block", "a shape that gives at most 2^31 - 1 stored blocks", "more"));
    }
    Ok(count as u32)
}

/// `indices`, each of which must be below `end`.
pub(crate) fn checked_indices(name: &'static str, indices: &[impl Index], end: usize) -> Result<Vec<u32>> {
    let mut checked = try_with_capacity(indices.len())?;
    for (at, &index) in indices.iter().enumerate() {
        match index.try_into() {
            Ok(index) if index < end => checked.push(index as u32),
            _ => {
                let expected = format!("indices in the range 0..{end}");
                return Err(invalid(Mistake::Index, name, expected, format!("{index} at {at}")));
            }
        }
    }
    Ok(checked)
}

/// `starts`, which must rise from 0 to `total` over `lines` lines.
pub(crate) fn checked_starts(
    name: &'static str,
    starts: &[impl Index],
    lines: usize,
    total: usize,
) -> Result<Vec<u32>> {
    if total > MAX_BLOCKS {
        return Err(invalid(Mistake::Shape, "columns", "at most 2^31 - 1 stored blocks", total));
    }
    if starts.len() != lines + 1 {
        return Err(invalid(Mistake::Shape, name, format!("{} offsets", lines + 1), starts.len()));
    }
    let starts = checked_indices(name, starts, total + 1)?;
    if let Some(at) = starts.windows(2).position(|pair| pair[0] > pair[1]) {
        let got = format!("{} after {} at {}", starts[at + 1], starts[at], at + 1);
        return Err(invalid(Mistake::Index, name, "offsets that do not decrease", got));
    }
    if starts[0] != 0 || starts[lines] as usize != total {
        let got = format!("{} to {}", starts[0], starts[lines]);
        return Err(invalid(Mistake::Index, name, format!("offsets from 0 to the {total} indices"), got));
    }
    Ok(starts)
}

/// [`sort_by_line`] on the calling thread.
pub(crate) fn group_by_line(lines: &[u32], line_count: usize) -> Result<(Vec<u32>, Vec<u32>)> {
    sort_by_line(None, lines, line_count)
}

impl Pattern {
    /// Block row `i` stores the blocks in block columns `columns[row_starts[i]..row_starts[i + 1]]`, which must rise.
    /// The block shape need not divide the matrix's. For unsorted or repeated blocks see
    /// [`BsrMatrix::from_blocks`](crate::BsrMatrix::from_blocks).
    pub fn new(
        shape: [usize; 2],
        block: [usize; 2],
        row_starts: &[impl Index],
        columns: &[impl Index],
    ) -> Result<Self> {
        let [rows, block_columns] = grid(shape, block)?;
        let row_starts = checked_starts("row_starts", row_starts, rows, columns.len())?;
        let pattern = Self::trusted(shape, block, row_starts, checked_indices("columns", columns, block_columns)?);
        for row in 0..rows {
            if !pattern.columns()[pattern.row(row)].is_sorted_by(|a, b| a < b) {
                let got = format!("others in block row {row}");
                return Err(invalid(Mistake::Index, "columns", "indices that rise", got));
            }
        }
        Ok(pattern)
    }

    pub(crate) fn trusted(shape: [usize; 2], block: [usize; 2], row_starts: Vec<u32>, columns: Vec<u32>) -> Self {
        let mut hasher = std::hash::DefaultHasher::new();
        (shape, block, columns.len()).hash(&mut hasher);
        for list in [&row_starts, &columns] {
            for index in list.iter().step_by(list.len().div_ceil(FINGERPRINTED).max(1)) {
                index.hash(&mut hasher);
            }
        }
        let parts = Parts { fingerprint: hasher.finish(), shape, block, row_starts, columns };
        Self(Arc::new(Shared { parts, memo: Memo::default() }))
    }

    /// The rows and columns of the matrix.
    pub fn shape(&self) -> [usize; 2] {
        self.0.parts.shape
    }

    /// The rows and columns of a block.
    pub fn block(&self) -> [usize; 2] {
        self.0.parts.block
    }

    /// Where each block row starts in [`Self::columns`], and where the last ends.
    pub fn row_starts(&self) -> &[u32] {
        &self.0.parts.row_starts
    }

    /// The block column of each stored block.
    pub fn columns(&self) -> &[u32] {
        &self.0.parts.columns
    }

    /// The block row and block column of each stored block.
    pub fn blocks(&self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.grid()[0]).flat_map(|row| self.columns()[self.row(row)].iter().map(move |&at| [row, at as usize]))
    }

    /// The stored elements that lie inside the matrix.
    pub fn stored_elements(&self) -> usize {
        self.blocks().map(|place| self.span(0, place[0]).len() * self.span(1, place[1]).len()).sum()
    }

    /// The stored share of the matrix, from 0 to 1.
    pub fn density(&self) -> f64 {
        self.stored_elements() as f64 / (self.shape()[0] * self.shape()[1]).max(1) as f64
    }

    pub(crate) fn memo(&self) -> &Memo {
        &self.0.memo
    }

    pub(crate) fn grid(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.shape()[axis].div_ceil(self.block()[axis]))
    }

    /// The numbers of a block row's blocks.
    pub(crate) fn row(&self, row: usize) -> Range<usize> {
        self.row_starts()[row] as usize..self.row_starts()[row + 1] as usize
    }

    /// The rows of the matrix in a block row, or its columns in a block column.
    pub(crate) fn span(&self, axis: usize, line: usize) -> Range<usize> {
        line * self.block()[axis]..self.shape()[axis].min((line + 1) * self.block()[axis])
    }

    /// The number of the block at this place, if it is stored.
    pub(crate) fn find(&self, [row, column]: [usize; 2]) -> Option<usize> {
        let numbers = self.row(row);
        let found = self.columns()[numbers.clone()].binary_search(&(column as u32));
        found.ok().map(|at| numbers.start + at)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.parts == other.0.parts
    }
}

impl Eq for Pattern {}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.parts.fingerprint.hash(state);
    }
}

impl std::fmt::Debug for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Parts { shape, block, columns, fingerprint, .. } = &self.0.parts;
        write!(f, "{shape:?} with {} blocks of {block:?}, #{:08x}", columns.len(), *fingerprint as u32)
    }
}
