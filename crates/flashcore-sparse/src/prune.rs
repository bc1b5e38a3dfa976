//! Drops a matrix's smallest blocks.

use flashcore_runtime::check::{invalid, try_with_capacity};
use flashcore_runtime::{Mistake, Result};

use crate::{BsrMatrix, Pattern};

/// How many blocks [`BsrMatrix::prune`] keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Keep {
    /// This share of all the places for a block, from 0 to 1, rounded to the nearest count.
    Density(f64),
    /// This many in each block row.
    PerRow(usize),
}

impl BsrMatrix {
    /// Only the blocks with the largest sum of squares. Of equal ones the first stay, and NaN counts as largest.
    pub fn prune(&self, keep: Keep) -> Result<Self> {
        let (pattern, area) = (&self.pattern, self.pattern.block()[0] * self.pattern.block()[1]);
        let magnitudes: Vec<f64> =
            self.values.chunks(area).map(|block| block.iter().map(|x| x * x).sum::<f64>().abs()).collect();
        let largest = |numbers: std::ops::Range<usize>, count: usize| {
            let mut numbers: Vec<usize> = numbers.collect();
            numbers.sort_by(|&a, &b| magnitudes[b].total_cmp(&magnitudes[a]));
            numbers.truncate(count);
            numbers
        };
        let [rows, columns] = pattern.grid();
        let mut kept = match keep {
            Keep::Density(share @ 0.0..=1.0) => {
                largest(0..magnitudes.len(), (share * (rows * columns) as f64).round() as usize)
            }
            Keep::Density(other) => return Err(invalid(Mistake::Value, "density", "a share from 0 to 1", other)),
            Keep::PerRow(count) => (0..rows).flat_map(|row| largest(pattern.row(row), count)).collect(),
        };
        kept.sort_unstable();
        let row_starts =
            pattern.row_starts().iter().map(|&start| kept.partition_point(|&at| at < start as usize) as u32);
        let columns = kept.iter().map(|&number| pattern.columns()[number]).collect();
        let mut values = try_with_capacity(kept.len() * area)?;
        kept.iter().for_each(|&number| values.extend_from_slice(&self.values[number * area..][..area]));
        Ok(Self { pattern: Pattern::trusted(pattern.shape(), pattern.block(), row_starts.collect(), columns), values })
    }
}
