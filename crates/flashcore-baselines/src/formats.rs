//! The forms that the baselines take a matrix in. Values are rounded once, and then moved as bytes, a line at a time.

use anyhow::Result;
use flashcore_runtime::{DType, Device, Tensor};
use flashcore_sparse::{BsrMatrix, Pattern};

/// The sides of the two largest square blocks, powers of two up to 128, that tile both the matrix and its blocks.
pub fn square_sides(pattern: &Pattern) -> Vec<usize> {
    let extents = [pattern.shape(), pattern.block()].concat();
    let tiles_all = |side: &usize| extents.iter().all(|extent| extent.is_multiple_of(*side));
    [128, 64, 32, 16, 8, 4, 2].into_iter().filter(tiles_all).take(2).collect()
}

/// A BSR matrix with its values in their final type.
#[derive(Debug, PartialEq)]
pub struct Blocks {
    /// The matrix's rows and columns.
    pub shape: [usize; 2],
    /// A block's.
    pub block: [usize; 2],
    /// Where each block row starts among `columns`, and where the last ends.
    pub row_starts: Vec<u32>,
    /// Each block's column.
    pub columns: Vec<u32>,
    /// Row-major blocks.
    pub values: Vec<u8>,
    element_bytes: usize,
}

/// Blocked-ELL: every block row is padded to the longest.
#[derive(Debug, PartialEq)]
pub struct BlockedEll {
    /// The blocks in each block row, with the padding.
    pub blocks_per_row: usize,
    /// Each block's column, or -1 for padding.
    pub columns: Vec<i32>,
    /// A row-major matrix of the stored blocks side by side, not a list of blocks.
    pub values: Vec<u8>,
}

impl Blocks {
    /// `matrix`, whose values are exact in f32, rounded to `dtype`.
    pub fn rounded(matrix: &BsrMatrix, dtype: DType) -> Result<Self> {
        let pattern = matrix.pattern();
        let singles: Vec<f32> = matrix.values().iter().map(|&value| value as f32).collect();
        Ok(Self {
            shape: pattern.shape(),
            block: pattern.block(),
            row_starts: pattern.row_starts().to_vec(),
            columns: pattern.columns().to_vec(),
            values: Tensor::from_f32(&Device::cpu(), dtype, &singles, &[singles.len()])?.to_bytes()?,
            element_bytes: dtype.size(),
        })
    }

    /// The numbers of the blocks in one block row.
    fn blocks_in(&self, block_row: usize) -> std::ops::Range<usize> {
        self.row_starts[block_row] as usize..self.row_starts[block_row + 1] as usize
    }

    /// The matrix's columns that a block covers. The last block of a row may stick out.
    fn span(&self, number: usize) -> std::ops::Range<usize> {
        let first = self.columns[number] as usize * self.block[1];
        first..self.shape[1].min(first + self.block[1])
    }

    /// `count` elements of a block, from its row `line` and its column `first` on.
    fn elements(&self, number: usize, line: usize, first: usize, count: usize) -> &[u8] {
        let start = (number * self.block[0] + line) * self.block[1] + first;
        &self.values[start * self.element_bytes..][..count * self.element_bytes]
    }

    /// All of the matrix, row-major.
    pub fn dense(&self) -> Vec<u8> {
        let row_bytes = self.shape[1] * self.element_bytes;
        let mut dense = vec![0; self.shape[0] * row_bytes];
        for (row, dense_row) in dense.chunks_mut(row_bytes).enumerate() {
            for number in self.blocks_in(row / self.block[0]) {
                let span = self.span(number);
                let line = self.elements(number, row % self.block[0], 0, span.len());
                dense_row[span.start * self.element_bytes..][..line.len()].copy_from_slice(line);
            }
        }
        dense
    }

    /// The same matrix in square blocks, which tile both it and its own blocks. A side of 1 gives CSR.
    pub fn squares(&self, side: usize) -> Self {
        let mut row_starts = vec![0];
        let mut columns = Vec::new();
        let mut values = Vec::with_capacity(self.values.len());
        for top in (0..self.shape[0]).step_by(side) {
            let first_line = top % self.block[0];
            for number in self.blocks_in(top / self.block[0]) {
                let span = self.span(number);
                columns.extend((span.start / side) as u32..(span.end / side) as u32);
                if side == 1 {
                    values.extend_from_slice(self.elements(number, first_line, 0, span.len()));
                    continue;
                }
                for left in (0..span.len()).step_by(side) {
                    for line in first_line..first_line + side {
                        values.extend_from_slice(self.elements(number, line, left, side));
                    }
                }
            }
            row_starts.push(columns.len() as u32);
        }
        Self { shape: self.shape, block: [side; 2], row_starts, columns, values, element_bytes: self.element_bytes }
    }

    /// From blocks that tile the matrix.
    pub fn blocked_ell(&self) -> BlockedEll {
        let [height, width] = self.block;
        let block_rows = self.row_starts.len() - 1;
        let blocks_per_row = (0..block_rows).map(|row| self.blocks_in(row).len()).fold(1, usize::max);
        let line_bytes = width * self.element_bytes;
        let mut columns = vec![-1; block_rows * blocks_per_row];
        let mut values = vec![0; columns.len() * height * line_bytes];
        for row in 0..block_rows {
            for (slot, number) in self.blocks_in(row).enumerate() {
                columns[row * blocks_per_row + slot] = self.columns[number] as i32;
                for line in 0..height {
                    let start = ((row * height + line) * blocks_per_row + slot) * line_bytes;
                    values[start..][..line_bytes].copy_from_slice(self.elements(number, line, 0, width));
                }
            }
        }
        BlockedEll { blocks_per_row, columns, values }
    }
}

#[cfg(test)]
mod tests {
    use flashcore_sparse::sample;

    use super::*;

    fn bytes(values: impl IntoIterator<Item = f64>) -> Vec<u8> {
        values.into_iter().flat_map(|value| (value as f32).to_ne_bytes()).collect()
    }

    #[test]
    fn blocked_ell_lays_values_out_by_row_and_pads_with_minus_one() {
        let dense = [1, 2, 0, 0, 3, 4, 5, 6, 0, 0, 7, 8, 0, 0, 9, 1, 0, 0, 0, 0, 2, 3, 0, 0];
        let matrix = BsrMatrix::from_dense([4, 6], [2, 2], &dense).unwrap();
        let ell = Blocks::rounded(&matrix, DType::F32).unwrap().blocked_ell();
        let values = bytes([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 0, 0, 2, 3, 0, 0].map(f64::from));
        assert_eq!(ell, BlockedEll { blocks_per_row: 2, columns: vec![0, 2, 1, -1], values });
    }

    #[test]
    fn blocks_that_stick_out_become_dense_squares_and_csr_with_nothing_added_or_lost() {
        let matrix = sample::matrix(1, [80, 352], [64, 112], DType::F16, |row| 4 - 2 * row).unwrap();
        assert_eq!(square_sides(matrix.pattern()), [16, 8]);
        let blocks = Blocks::rounded(&matrix, DType::F32).unwrap();
        assert_eq!(blocks.dense(), bytes(matrix.to_dense().unwrap()));
        for side in [16, 1] {
            let regrouped = matrix.regroup([side; 2]).unwrap();
            assert_eq!(blocks.squares(side), Blocks::rounded(&regrouped, DType::F32).unwrap());
        }
    }
}
