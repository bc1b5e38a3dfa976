//! Drops a matrix's smallest blocks.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use flashcore_runtime::check::{expect_cpu, expect_device, expect_rank, invalid, try_with_capacity, try_zeroed};
use flashcore_runtime::cpu::{HostArray, Simd, WithSimd};
use flashcore_runtime::{Device, Float, Mistake, Result, View};

use crate::fallible::try_collect;
use crate::matrix::BsrMatrix;
use crate::pattern::Pattern;

/// The columns whose squares are summed at a time, on the stack.
const PIECE_COLUMNS: usize = 512;

/// How many blocks [`BsrMatrix::prune`] keeps.
///
/// ```
/// # use flashcore_sparse::{BsrMatrix, Keep};
/// let matrix = BsrMatrix::from_dense([2, 2], [1, 1], &[4, 3, 1, 2])?;
/// assert_eq!(matrix.prune(Keep::Density(0.5))?.to_dense()?, [4.0, 3.0, 0.0, 0.0]);
/// assert_eq!(matrix.prune(Keep::PerRow(1))?.to_dense()?, [4.0, 0.0, 0.0, 2.0]);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Keep {
    /// This share of all the places for a block, from 0 to 1, rounded to the nearest count.
    Density(f64),
    /// This many in each block row.
    PerRow(usize),
}

/// Moves the numbers of the `count` largest blocks to the front, and says how many there are.
fn gather_largest(energies: &[f64], numbers: &mut [u32], count: usize) -> usize {
    let energy = |number: u32| energies[number as usize].abs();
    if count < numbers.len() {
        numbers.select_nth_unstable_by(count, |&a, &b| energy(b).total_cmp(&energy(a)).then(a.cmp(&b)));
    }
    count.min(numbers.len())
}

/// Sums the squares of neighbouring blocks in one block row. Its matrix is in host memory, and has these parts.
struct SumSquares<'a> {
    matrix: &'a View<'a>,
    rows: Range<usize>,
    columns: Range<usize>,
    block_columns: usize,
    /// They start at zero.
    energies: &'a mut [f64],
}

impl WithSimd for SumSquares<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let strides = self.matrix.strides();
        let mut values = [0.0; PIECE_COLUMNS];
        for first in self.columns.clone().step_by(PIECE_COLUMNS) {
            let values = &mut values[..PIECE_COLUMNS.min(self.columns.end - first)];
            let sums = &mut [0.0_f64; PIECE_COLUMNS][..values.len()];
            for row in self.rows.clone() {
                // SAFETY: the matrix is in host memory, and has this row and these columns.
                unsafe { HostArray::of(self.matrix).read(row * strides[0] + first * strides[1], strides[1], values) };
                for (sum, &value) in sums.iter_mut().zip(&*values) {
                    *sum += f64::from(value) * f64::from(value);
                }
            }
            // A piece holds whole blocks, or a part of one.
            for (energy, sums) in self.energies.iter_mut().zip(sums.chunks(self.block_columns)) {
                *energy += sums.iter().sum::<f64>();
            }
        }
    }
}

impl Keep {
    /// The numbers of the `count` blocks of a dense matrix on the CPU that have the largest sums of squares, in rising
    /// order. Blocks are numbered row by row, and those at the edges may be partial.
    #[doc(hidden)]
    pub fn largest_blocks(device: &Device, matrix: View, block: [usize; 2], count: usize) -> Result<Vec<u32>> {
        let cpu = expect_cpu(device)?;
        expect_device("weight", &matrix, device)?;
        Float::expect("weight", matrix.dtype())?;
        let [rows, columns] = expect_rank("weight", &matrix, "[rows, columns]")?;
        let grid = [rows.div_ceil(block[0].max(1)), columns.div_ceil(block[1].max(1))];
        if block.contains(&0) || grid[0] * grid[1] > i32::MAX as usize {
            return Err(invalid(
                Mistake::Shape,
                "block",
                "one that gives fewer than 2^31 blocks",
                format!("{block:?}"),
            ));
        }
        let mut energies: Vec<f64> = try_zeroed(&grid)?;
        let blocks_each = (PIECE_COLUMNS / block[1]).max(1);
        let pieces = energies.chunks_mut(grid[1].max(1)).flat_map(|row| row.chunks_mut(blocks_each));
        let pieces = Vec::from_iter(pieces.map(Mutex::new));
        let pieces_in_row = grid[1].div_ceil(blocks_each);
        let [height, width] = [block[0].min(rows), (blocks_each * block[1]).min(columns)];
        let isa = cpu.isas()[0];
        cpu.for_each_run(pieces.len(), height * width, |indices| {
            for index in indices {
                let [top, left] = [index / pieces_in_row * height, index % pieces_in_row * width];
                isa.run(SumSquares {
                    matrix: &matrix,
                    rows: top..rows.min(top + height),
                    columns: left..columns.min(left + width),
                    block_columns: block[1],
                    energies: &mut pieces[index].lock().unwrap_or_else(PoisonError::into_inner),
                });
            }
        });

        let mut numbers = try_collect(0..energies.len() as u32)?;
        let kept = gather_largest(&energies, &mut numbers, count);
        numbers.truncate(kept);
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// The blocks of `pattern` that stay, and the number that each had. `energies` has each one's sum of squares.
    pub(crate) fn choose(self, pattern: &Pattern, energies: &[f64]) -> Result<(Pattern, Vec<u32>)> {
        let [rows, columns] = pattern.grid();
        let mut numbers = try_collect(0..energies.len() as u32)?;
        let mut kept = 0;
        match self {
            Self::Density(share @ 0.0..=1.0) => {
                kept = gather_largest(energies, &mut numbers, (share * (rows * columns) as f64).round() as usize);
            }
            Self::Density(other) => return Err(invalid(Mistake::Value, "density", "a share from 0 to 1", other)),
            Self::PerRow(count) => {
                for row in (0..rows).map(|row| pattern.row(row)) {
                    let count = gather_largest(energies, &mut numbers[row.clone()], count);
                    numbers.copy_within(row.start..row.start + count, kept);
                    kept += count;
                }
            }
        }
        numbers.truncate(kept);
        numbers.sort_unstable();

        let kept_before = |&start: &u32| numbers.partition_point(|&number| number < start) as u32;
        let row_starts = try_collect(pattern.row_starts().iter().map(kept_before))?;
        let columns = try_collect(numbers.iter().map(|&number| pattern.columns()[number as usize]))?;
        Ok((Pattern::trusted(pattern.shape(), pattern.block(), row_starts, columns), numbers))
    }
}

impl BsrMatrix {
    /// Only the blocks with the largest sum of squares. Of equal ones the first stay, and NaN counts as largest.
    pub fn prune(&self, keep: Keep) -> Result<Self> {
        let area = self.pattern.block()[0] * self.pattern.block()[1];
        let energies = try_collect(self.values.chunks(area).map(|block| block.iter().map(|x| x * x).sum()))?;
        let (pattern, numbers) = keep.choose(&self.pattern, &energies)?;
        let mut values = try_with_capacity(numbers.len() * area)?;
        for number in numbers {
            values.extend_from_slice(&self.values[number as usize * area..][..area]);
        }
        Ok(Self { pattern, values })
    }
}
