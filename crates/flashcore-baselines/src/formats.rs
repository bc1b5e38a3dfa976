//! The forms that cuSPARSE takes a matrix in.

use flashcore_sparse::{BsrMatrix, Pattern};

/// The sides of the two largest square blocks, powers of two up to 128, that tile both the matrix and its blocks.
pub fn square_sides(pattern: &Pattern) -> impl Iterator<Item = usize> + use<> {
    let extents = [pattern.shape(), pattern.block()].concat();
    (1..=7)
        .rev()
        .map(|power| 1 << power)
        .filter(move |&side| extents.iter().all(|extent| extent.is_multiple_of(side)))
        .take(2)
}

/// Blocked-ELL: every block row is padded to the longest.
#[derive(Debug, PartialEq)]
pub struct BlockedEll {
    /// The side of a block.
    pub side: usize,
    /// The blocks in each block row, with the padding.
    pub blocks_per_row: usize,
    /// Each block's column, or -1 for padding.
    pub columns: Vec<i32>,
    /// A row-major matrix of the stored blocks side by side, not a list of blocks.
    pub values: Vec<f32>,
}

impl BlockedEll {
    /// From a matrix whose blocks are square and tile it.
    pub fn of(matrix: &BsrMatrix) -> Self {
        let (pattern, side) = (matrix.pattern(), matrix.pattern().block()[0]);
        let starts = pattern.row_starts();
        let blocks_per_row = starts.windows(2).map(|pair| (pair[1] - pair[0]) as usize).fold(1, usize::max);
        let mut columns = vec![-1; (starts.len() - 1) * blocks_per_row];
        let mut values = vec![0.0; columns.len() * side * side];
        for ((number, [row, column]), block) in pattern.blocks().enumerate().zip(matrix.values().chunks(side * side)) {
            let slot = number - starts[row] as usize;
            columns[row * blocks_per_row + slot] = column as i32;
            for (at, &value) in block.iter().enumerate() {
                values[((row * side + at / side) * blocks_per_row + slot) * side + at % side] = value as f32;
            }
        }
        Self { side, blocks_per_row, columns, values }
    }
}

#[cfg(test)]
mod tests {
    use flashcore_runtime::DType;
    use flashcore_sparse::sample;

    use super::*;

    #[test]
    fn blocked_ell_lays_values_out_by_row_and_pads_with_minus_one() {
        let dense = [1, 2, 0, 0, 3, 4, 5, 6, 0, 0, 7, 8, 0, 0, 9, 1, 0, 0, 0, 0, 2, 3, 0, 0];
        let ell = BlockedEll::of(&BsrMatrix::from_dense([4, 6], [2, 2], &dense).unwrap());
        let values = [1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 0, 0, 2, 3, 0, 0].map(|value: u8| f32::from(value)).to_vec();
        assert_eq!(ell, BlockedEll { side: 2, blocks_per_row: 2, columns: vec![0, 2, 1, -1], values });
    }

    #[test]
    fn the_flagships_blocks_become_16x16_and_csr_with_nothing_added_or_lost() {
        let matrix = sample::matrix(1, [1024, 352], [512, 112], DType::F16, |row| 4 - 2 * row).unwrap();
        assert_eq!(square_sides(matrix.pattern()).collect::<Vec<_>>(), [16, 8]);
        for side in [16, 1] {
            let regrouped = matrix.regroup([side; 2]).unwrap();
            assert_eq!(regrouped.values().len(), matrix.pattern().stored_elements());
            assert_eq!(regrouped.to_dense().unwrap(), matrix.to_dense().unwrap());
        }
    }
}
