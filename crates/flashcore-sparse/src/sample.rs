//! Seeded matrices, for tests and benchmarks.

use flashcore_runtime::{DType, Result, sample};

use crate::matrix::BsrMatrix;
use crate::pattern::{Pattern, grid};

/// A matrix whose block row `i` stores `count(i)` blocks at random places, with normal values exact in `dtype`.
pub fn matrix(
    seed: u64,
    shape: [usize; 2],
    block: [usize; 2],
    dtype: DType,
    mut count: impl FnMut(usize) -> usize,
) -> Result<BsrMatrix> {
    let [rows, places] = grid(shape, block)?;
    let mut random = fastrand::Rng::with_seed(seed);
    let mut row_starts = vec![0];
    let mut columns = Vec::new();
    let mut deck: Vec<u32> = (0..places as u32).collect();
    for row in 0..rows {
        let first = columns.len();
        let count = count(row).min(places);
        for at in 0..count {
            deck.swap(at, random.usize(at..places));
        }
        columns.extend_from_slice(&deck[..count]);
        columns[first..].sort_unstable();
        row_starts.push(columns.len() as u32);
    }
    let mut matrix = BsrMatrix::zeros(Pattern::trusted(shape, block, row_starts, columns))?;
    let mut values = sample::normal(seed, matrix.values.len(), dtype).into_iter();
    matrix.update(|_, value| *value = values.next().unwrap_or_default().into());
    Ok(matrix)
}
