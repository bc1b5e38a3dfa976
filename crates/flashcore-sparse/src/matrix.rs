//! A block-sparse matrix on the host, and the ways to build one.

use flashcore_runtime::check::{invalid, try_with_capacity, try_zeroed};
use flashcore_runtime::{DType, Device, Mistake, Result, Tensor};

use crate::fallible::{try_collect, try_push};
use crate::operand::BsrTensor;
use crate::pattern::{Index, MAX_BLOCKS, Pattern, block_count, checked_indices, checked_starts, grid, group_by_line};
use crate::round::{quantize_blocks, round_all};

/// Tensor-core kernels copy this many bytes at a time.
const COPY_BYTES: usize = 16;

/// A block-sparse (BSR) matrix in host memory. It keeps its values in f64, so they are rounded once, by
/// [`Self::to_device`].
///
/// ```
/// # use flashcore_sparse::BsrMatrix;
/// let matrix = BsrMatrix::from_coo([2, 4], &[0, 1, 1], &[0, 3, 3], &[1.0, 2.0, 0.5])?.regroup([1, 2])?;
/// assert_eq!(matrix.pattern().columns(), [0, 1]);
/// assert_eq!(matrix.values(), [1.0, 0.0, 0.0, 2.5]);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Clone, PartialEq)]
pub struct BsrMatrix {
    pub(crate) pattern: Pattern,
    /// Row-major blocks. What lies outside the matrix is zero.
    pub(crate) values: Vec<f64>,
}

fn expect_count(what: &str, expected: Option<usize>, got: usize) -> Result<()> {
    if expected != Some(got) {
        return Err(invalid(Mistake::Shape, "values", format!("{} for {what}", expected.unwrap_or(usize::MAX)), got));
    }
    Ok(())
}

/// Zeroes the part of a block that lies outside the matrix, of which `inside` is left from the block's corner on.
fn clear_outside(values: &mut [f64], block: [usize; 2], inside: [usize; 2]) {
    if inside[0] >= block[0] && inside[1] >= block[1] {
        return;
    }
    for (row, line) in values.chunks_mut(block[1]).enumerate() {
        let kept = if row < inside[0] { inside[1].min(block[1]) } else { 0 };
        line[kept..].fill(0.0);
    }
}

impl BsrMatrix {
    /// From raw BSR parts, as [`Pattern::new`] takes them, and a row-major block of values for each column index.
    /// Blocks may come in any order, and those given twice add up. With 1×1 blocks this is CSR.
    pub fn from_blocks(
        shape: [usize; 2],
        block: [usize; 2],
        row_starts: &[impl Index],
        columns: &[impl Index],
        values: &[impl Copy + Into<f64>],
    ) -> Result<Self> {
        let [rows, block_columns] = grid(shape, block)?;
        let row_starts = checked_starts("row_starts", row_starts, rows, columns.len())?;
        let columns = checked_indices("columns", columns, block_columns)?;
        expect_count("the stored blocks", columns.len().checked_mul(block[0] * block[1]), values.len())?;
        let order = try_collect(0..columns.len() as u32)?;
        Self::assemble(shape, block, (row_starts, order), &columns, values)
    }

    /// From CSR parts, in 1×1 blocks. [`Self::regroup`] gives larger ones.
    pub fn from_csr(
        shape: [usize; 2],
        row_starts: &[impl Index],
        columns: &[impl Index],
        values: &[impl Copy + Into<f64>],
    ) -> Result<Self> {
        Self::from_blocks(shape, [1, 1], row_starts, columns, values)
    }

    /// From coordinates, in 1×1 blocks. Entries may come in any order, and those given twice add up.
    pub fn from_coo(
        shape: [usize; 2],
        rows: &[impl Index],
        columns: &[impl Index],
        values: &[impl Copy + Into<f64>],
    ) -> Result<Self> {
        grid(shape, [1, 1])?;
        expect_count("the row indices", Some(rows.len()).filter(|&count| count <= MAX_BLOCKS), values.len())?;
        expect_count("the column indices", Some(columns.len()), values.len())?;
        let by_row = group_by_line(&checked_indices("rows", rows, shape[0])?, shape[0])?;
        Self::assemble(shape, [1, 1], by_row, &checked_indices("columns", columns, shape[1])?, values)
    }

    /// From a row-major dense matrix, without its blocks of zeros.
    pub fn from_dense(shape: [usize; 2], block: [usize; 2], values: &[impl Copy + Into<f64>]) -> Result<Self> {
        expect_count("the shape", shape[0].checked_mul(shape[1]), values.len())?;
        Self::from_fn(shape, block, |row, column| values[row * shape[1] + column].into())
    }

    pub(crate) fn from_fn(shape: [usize; 2], block: [usize; 2], value: impl Fn(usize, usize) -> f64) -> Result<Self> {
        let [rows, block_columns] = grid(shape, block)?;
        let span = |axis: usize, line: usize| line * block[axis]..shape[axis].min((line + 1) * block[axis]);
        let mut row_starts = try_zeroed(&[rows + 1])?;
        let mut columns = Vec::new();
        for row in 0..rows {
            for column in 0..block_columns {
                if span(0, row).any(|i| span(1, column).any(|j| value(i, j) != 0.0)) {
                    try_push(&mut columns, column as u32)?;
                }
            }
            row_starts[row + 1] = block_count(columns.len())?;
        }
        let mut matrix = Self::zeros(Pattern::trusted(shape, block, row_starts, columns))?;
        matrix.update(|[row, column], stored| *stored = value(row, column));
        Ok(matrix)
    }

    pub(crate) fn zeros(pattern: Pattern) -> Result<Self> {
        Ok(Self { values: try_zeroed(&[pattern.columns().len(), pattern.block()[0], pattern.block()[1]])?, pattern })
    }

    /// `order` lists the given blocks by block row, and `starts` says where each row's begin.
    fn assemble(
        shape: [usize; 2],
        block: [usize; 2],
        (mut starts, mut order): (Vec<u32>, Vec<u32>),
        given_columns: &[u32],
        given_values: &[impl Copy + Into<f64>],
    ) -> Result<Self> {
        let area = block[0] * block[1];
        let column_of = |number: u32| given_columns[number as usize];
        let values_of = |number: u32| given_values[number as usize * area..][..area].iter().map(|&x| x.into());
        let mut columns = try_with_capacity(order.len())?;
        let mut values = try_with_capacity::<f64>(given_values.len())?;
        let mut start = 0;
        for (row, end) in starts[1..].iter_mut().enumerate() {
            let line = &mut order[start..*end as usize];
            start = *end as usize;
            line.sort_unstable_by_key(|&number| (column_of(number), number));
            for repeats in line.chunk_by(|&a, &b| column_of(a) == column_of(b)) {
                let column = column_of(repeats[0]);
                let first = values.len();
                columns.push(column);
                values.extend(values_of(repeats[0]));
                for &number in &repeats[1..] {
                    for (sum, value) in values[first..].iter_mut().zip(values_of(number)) {
                        *sum += value;
                    }
                }
                let inside = [shape[0] - row * block[0], shape[1] - column as usize * block[1]];
                clear_outside(&mut values[first..], block, inside);
            }
            *end = columns.len() as u32;
        }
        Ok(Self { pattern: Pattern::trusted(shape, block, starts, columns), values })
    }

    /// Its stored blocks.
    pub fn pattern(&self) -> &Pattern {
        &self.pattern
    }

    /// A row-major block of values for each stored block. What lies outside the matrix is zero.
    pub fn values(&self) -> &[f64] {
        &self.values
    }

    /// The row and column and the value of each stored element inside the matrix, block by block.
    pub fn entries(&self) -> impl Iterator<Item = ([usize; 2], f64)> {
        offsets(&self.pattern).map(|(place, offset)| (place, self.values[offset]))
    }

    /// Calls `change` with the row and column and the value of each stored element inside the matrix.
    pub fn update(&mut self, mut change: impl FnMut([usize; 2], &mut f64)) {
        offsets(&self.pattern).for_each(|(place, offset)| change(place, &mut self.values[offset]));
    }

    /// All of it, row-major.
    pub fn to_dense(&self) -> Result<Vec<f64>> {
        let mut dense = try_zeroed(&self.pattern.shape())?;
        self.entries().for_each(|([row, column], value)| dense[row * self.pattern.shape()[1] + column] = value);
        Ok(dense)
    }

    /// A copy on `device`, rounded to `dtype`. A finite value that would become infinite is an error, and one that
    /// becomes zero gets a warning through `tracing`.
    ///
    /// With [`DType::E4M3`] each block gets an f32 scale, which takes its largest magnitude to 448. An infinite value is
    /// then an error.
    pub fn to_device(&self, device: &Device, dtype: DType) -> Result<BsrTensor> {
        let [rows, columns] = self.pattern.block();
        let (mut values, scales) = if dtype == DType::E4M3 {
            let (codes, scales) = quantize_blocks(&self.values, rows * columns)?;
            (codes, Some(Tensor::from_slice(device, &scales, &[scales.len()])?))
        } else {
            (round_all("values", self.values.iter().copied(), dtype)?, None)
        };
        let mut shape = [self.pattern.columns().len(), rows, columns];
        // Rows are padded to whole pieces where that at most doubles them.
        let has_tensor_cores = device.is_cuda() && dtype != DType::F32;
        let piece = COPY_BYTES / dtype.size();
        if has_tensor_cores && columns > piece / 2 && !columns.is_multiple_of(piece) {
            shape[2] = columns.next_multiple_of(piece);
            let mut padded = try_zeroed(&shape)?;
            for (to, from) in padded.chunks_mut(shape[2]).zip(values.chunks(columns)) {
                to[..columns].copy_from_slice(from);
            }
            values = padded;
        }
        let values = Tensor::from_f32(device, dtype, &values, &shape)?;
        Ok(BsrTensor { pattern: self.pattern.clone(), values, scales })
    }
}

impl std::fmt::Debug for BsrMatrix {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "BsrMatrix({:?})", self.pattern)
    }
}

/// The place of each stored element inside the matrix, and its offset among the values.
fn offsets(pattern: &Pattern) -> impl Iterator<Item = ([usize; 2], usize)> {
    let [rows, columns] = pattern.block();
    pattern.blocks().enumerate().flat_map(move |(number, place)| {
        pattern.span(0, place[0]).zip(number * rows..).flat_map(move |(row, line)| {
            pattern.span(1, place[1]).zip(line * columns..).map(move |(column, offset)| ([row, column], offset))
        })
    })
}
