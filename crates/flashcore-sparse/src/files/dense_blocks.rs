//! A dense matrix seen as blocks, for pruning it without a second copy.

use flashcore_runtime::Result;
use flashcore_runtime::check::try_zeroed;

use super::array::Array;
use super::torch::values_shape;
use crate::fallible::{try_collect, try_push};
use crate::pattern::{Pattern, block_count, grid, group_by_line};
use crate::prune::Keep;

/// The blocks of a dense matrix that are not all zero, and the sum of squares of each.
pub struct DenseBlocks {
    pattern: Pattern,
    energies: Vec<f64>,
}

impl DenseBlocks {
    /// `matrix` has two axes.
    pub fn new(matrix: &Array, block: [usize; 2]) -> Result<Self> {
        let shape = [matrix.shape[0], matrix.shape[1]];
        let [block_rows, block_columns] = grid(shape, block)?;
        let mut row_starts = try_zeroed(&[block_rows + 1])?;
        let mut columns = Vec::new();
        let mut energies = Vec::new();
        let mut line = try_zeroed::<f64>(&[block_columns])?;
        for block_row in 0..block_rows {
            line.fill(0.0);
            for row in block_row * block[0]..shape[0].min((block_row + 1) * block[0]) {
                for (at, energy) in line.iter_mut().enumerate() {
                    let span = at * block[1]..shape[1].min((at + 1) * block[1]);
                    *energy += span.map(|column| matrix.get(row * shape[1] + column).powi(2)).sum::<f64>();
                }
            }
            for (column, &energy) in line.iter().enumerate().filter(|&(_, &energy)| energy != 0.0) {
                try_push(&mut columns, column as u32)?;
                try_push(&mut energies, energy)?;
            }
            row_starts[block_row + 1] = block_count(columns.len())?;
        }
        Ok(Self { pattern: Pattern::trusted(shape, block, row_starts, columns), energies })
    }

    /// The blocks that [`BsrMatrix::prune`](crate::BsrMatrix::prune) would keep, and their share of the Frobenius norm.
    pub fn prune(&self, keep: Keep) -> Result<(Pattern, f64)> {
        let (pattern, numbers) = keep.choose(&self.pattern, &self.energies)?;
        let kept: f64 = numbers.iter().map(|&number| self.energies[number as usize]).sum();
        let all: f64 = self.energies.iter().sum();
        Ok((pattern, if all == 0.0 { 1.0 } else { (kept / all).abs().sqrt() }))
    }

    /// As [`Self::prune`], with the matrix's columns for its rows.
    pub(super) fn prune_transposed(&self, keep: Keep) -> Result<(Pattern, f64)> {
        let (pattern, numbers) = transposed(&self.pattern)?;
        let energies = try_collect(numbers.iter().map(|&number| self.energies[number as usize]))?;
        let (kept, norm_kept) = Self { pattern, energies }.prune(keep)?;
        Ok((transposed(&kept)?.0, norm_kept))
    }
}

/// Also gives the number that each block had.
fn transposed(pattern: &Pattern) -> Result<(Pattern, Vec<u32>)> {
    let (starts, numbers) = group_by_line(pattern.columns(), pattern.grid()[1])?;
    let row_of = |number: &u32| pattern.row_starts().partition_point(|start| start <= number) as u32 - 1;
    let rows = try_collect(numbers.iter().map(row_of))?;
    let [shape, block] = [pattern.shape(), pattern.block()].map(|[rows, columns]| [columns, rows]);
    Ok((Pattern::trusted(shape, block, starts, rows), numbers))
}

/// Calls `visit` with each run of a stored block's row: its bytes in the matrix, and where it starts among the values.
fn for_each_run(pattern: &Pattern, size: usize, mut visit: impl FnMut(std::ops::Range<usize>, usize)) {
    let [height, width] = pattern.block();
    for (number, [block_row, block_column]) in pattern.blocks().enumerate() {
        let columns = pattern.span(1, block_column);
        for (within, row) in pattern.span(0, block_row).enumerate() {
            let first = row * pattern.shape()[1] + columns.start;
            visit(first * size..(first + columns.len()) * size, (number * height + within) * width * size);
        }
    }
}

/// The values of `pattern`, from a matrix of its shape.
pub(super) fn blocks_of(matrix: &Array, pattern: &Pattern) -> Result<Array> {
    let shape = values_shape(pattern);
    let size = matrix.scalar.size();
    let mut bytes = try_zeroed::<u8>(&[shape[0], shape[1], shape[2], size])?;
    for_each_run(pattern, size, |run, start| bytes[start..][..run.len()].copy_from_slice(&matrix.bytes[run]));
    Ok(Array { scalar: matrix.scalar, shape: shape.to_vec(), bytes })
}

/// The matrix that has these values at `pattern`, and zeros elsewhere.
pub(super) fn matrix_of(values: &Array, pattern: &Pattern) -> Result<Array> {
    let [rows, columns] = pattern.shape();
    let size = values.scalar.size();
    let mut bytes = try_zeroed::<u8>(&[rows, columns, size])?;
    for_each_run(pattern, size, |run, start| bytes[run.clone()].copy_from_slice(&values.bytes[start..][..run.len()]));
    Ok(Array { scalar: values.scalar, shape: vec![rows, columns], bytes })
}
