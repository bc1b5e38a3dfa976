//! Changes a matrix's block shape, and finds the one that suits it.

use flashcore_runtime::Result;
use flashcore_runtime::check::try_zeroed;

use crate::fallible::try_push;
use crate::matrix::BsrMatrix;
use crate::pattern::{Pattern, block_count, grid, group_by_line};

/// The block shapes that [`Pattern::recommended_block`] picks from.
pub const BLOCK_CHOICES: [[usize; 2]; 7] = [[1, 1], [4, 4], [8, 8], [16, 16], [32, 32], [64, 64], [128, 128]];
/// A recommended shape stores at most this many times the elements.
const MAX_GROWTH: usize = 4;
/// A block of R rows uses each value of the dense factor R times. Loading that value takes as long as this many uses.
const LOADING: f64 = 8.0;

impl Pattern {
    /// The blocks of another shape that cover the stored ones.
    pub fn regroup(&self, block: [usize; 2]) -> Result<Self> {
        let [rows, _] = grid(self.shape(), block)?;
        let mut row_starts = try_zeroed(&[rows + 1])?;
        let mut columns = Vec::new();
        let mut line = Vec::new();
        for row in 0..rows {
            let last = self.shape()[0].min((row + 1) * block[0]) - 1;
            let old = self.row(row * block[0] / self.block()[0]).start..self.row(last / self.block()[0]).end;
            line.clear();
            for span in self.columns()[old].iter().map(|&column| self.span(1, column as usize)) {
                for column in (span.start / block[1]) as u32..span.end.div_ceil(block[1]) as u32 {
                    // Neighbours mostly fall into one block, which leaves less to sort.
                    if line.last() != Some(&column) {
                        try_push(&mut line, column)?;
                    }
                }
            }
            line.sort_unstable();
            line.dedup();
            for &column in &line {
                try_push(&mut columns, column)?;
            }
            row_starts[row + 1] = block_count(columns.len())?;
        }
        Ok(Self::trusted(self.shape(), block, row_starts, columns))
    }

    /// The square block shape that should multiply fastest, among those that store at most four times as much.
    pub fn recommended_block(&self) -> Result<[usize; 2]> {
        let cost_of = |elements: usize, block: [usize; 2]| elements as f64 * (1.0 + LOADING / block[0] as f64);
        let stored = self.stored_elements();
        let mut best = BLOCK_CHOICES[0];
        let mut least_cost = cost_of(stored, best);
        for block in BLOCK_CHOICES.into_iter().skip(1) {
            let elements = self.regroup(block)?.columns().len() * block[0] * block[1];
            if elements > MAX_GROWTH * stored {
                break;
            }
            if cost_of(elements, block) < least_cost {
                best = block;
                least_cost = cost_of(elements, block);
            }
        }
        Ok(best)
    }
}

impl BsrMatrix {
    /// The places of its values that are not zero, as a pattern of 1×1 blocks.
    pub fn nonzeros(&self) -> Result<Pattern> {
        let mut rows = Vec::new();
        let mut columns = Vec::new();
        for ([row, column], _) in self.entries().filter(|&(_, value)| value != 0.0) {
            try_push(&mut rows, row as u32)?;
            try_push(&mut columns, column as u32)?;
        }
        block_count(rows.len())?;
        let (row_starts, mut order) = group_by_line(&rows, self.pattern.shape()[0])?;
        for number in &mut order {
            *number = columns[*number as usize];
        }
        Ok(Pattern::trusted(self.pattern.shape(), [1, 1], row_starts, order))
    }

    /// The same matrix in the blocks of another shape that cover its stored ones.
    pub fn regroup(&self, block: [usize; 2]) -> Result<Self> {
        let mut regrouped = Self::zeros(self.pattern.regroup(block)?)?;
        // Neighbours mostly fall into one block, which saves the search.
        let mut last_place = None;
        let mut number = 0;
        self.entries().for_each(|([row, column], value)| {
            let place = [row / block[0], column / block[1]];
            if last_place.replace(place) != Some(place) {
                number = regrouped.pattern.find(place).expect("the new blocks cover the old");
            }
            regrouped.values[(number * block[0] + row % block[0]) * block[1] + column % block[1]] = value;
        });
        Ok(regrouped)
    }
}
