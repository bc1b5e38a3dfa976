//! Seeded matrices, for tests and benchmarks.

use flashcore_runtime::{DType, Result, sample};

use crate::pattern::grid;
use crate::{BsrMatrix, Pattern};

/// A matrix whose block row `i` stores `count(i)` blocks at random places, with normal values exact in `dtype`.
pub fn matrix(
    seed: u64,
    shape: [usize; 2],
    block: [usize; 2],
    dtype: DType,
    mut count: impl FnMut(usize) -> usize,
) -> Result<BsrMatrix> {
    let ([rows, places], mut random) = (grid(shape, block)?, fastrand::Rng::with_seed(seed));
    let (mut row_starts, mut columns) = (vec![0], Vec::new());
    let mut deck: Vec<u32> = (0..places as u32).collect();
    for row in 0..rows {
        let (first, count) = (columns.len(), count(row).min(places));
        (0..count).for_each(|at| deck.swap(at, random.usize(at..places)));
        columns.extend_from_slice(&deck[..count]);
        columns[first..].sort_unstable();
        row_starts.push(columns.len() as u32);
    }
    let mut matrix = BsrMatrix::zeros(Pattern::trusted(shape, block, row_starts, columns))?;
    let mut values = sample::normal(seed, matrix.values.len(), dtype).into_iter();
    matrix.update(|_, value| *value = values.next().unwrap_or_default().into());
    Ok(matrix)
}
