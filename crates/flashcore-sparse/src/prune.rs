//! Drops a matrix's smallest blocks.

use flashcore_runtime::check::{invalid, try_with_capacity};
use flashcore_runtime::{Mistake, Result};

use crate::fallible::try_collect;
use crate::matrix::BsrMatrix;
use crate::pattern::Pattern;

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

impl Keep {
    /// The blocks of `pattern` that stay, and the number that each had. `energies` has each one's sum of squares.
    pub(crate) fn choose(self, pattern: &Pattern, energies: &[f64]) -> Result<(Pattern, Vec<u32>)> {
        let [rows, columns] = pattern.grid();
        let mut numbers = try_collect(0..energies.len() as u32)?;
        // Moves the largest to the front, and says how many there are.
        let gather_largest = |numbers: &mut [u32], count: usize| {
            let energy = |number: u32| energies[number as usize].abs();
            if count < numbers.len() {
                numbers.select_nth_unstable_by(count, |&a, &b| energy(b).total_cmp(&energy(a)).then(a.cmp(&b)));
            }
            count.min(numbers.len())
        };
        let mut kept = 0;
        match self {
            Self::Density(share @ 0.0..=1.0) => {
                kept = gather_largest(&mut numbers, (share * (rows * columns) as f64).round() as usize);
            }
            Self::Density(other) => return Err(invalid(Mistake::Value, "density", "a share from 0 to 1", other)),
            Self::PerRow(count) => {
                for row in (0..rows).map(|row| pattern.row(row)) {
                    let count = gather_largest(&mut numbers[row.clone()], count);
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
