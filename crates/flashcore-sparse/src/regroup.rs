//! Changes a matrix's block shape, and finds the one that suits it.

use flashcore_runtime::Result;
use flashcore_runtime::check::try_zeroed;

use crate::matrix::block_count;
use crate::pattern::{grid, group_by_line};
use crate::{BsrMatrix, Pattern};

/// The block shapes that [`Pattern::recommended_block`] picks from.
pub const BLOCK_CHOICES: [[usize; 2]; 7] = [[1, 1], [4, 4], [8, 8], [16, 16], [32, 32], [64, 64], [128, 128]];
/// A recommended shape stores at most this many times the elements.
const MAX_GROWTH: usize = 4;

impl Pattern {
    /// The blocks of another shape that cover the stored ones.
    pub fn regroup(&self, block: [usize; 2]) -> Result<Self> {
        let [rows, _] = grid(self.shape(), block)?;
        let (mut row_starts, mut columns, mut line) = (try_zeroed(&[rows + 1])?, Vec::new(), Vec::new());
        for row in 0..rows {
            let last = self.shape()[0].min((row + 1) * block[0]) - 1;
            let old = self.row(row * block[0] / self.block()[0]).start..self.row(last / self.block()[0]).end;
            line.clear();
            for span in self.columns()[old].iter().map(|&column| self.span(1, column as usize)) {
                line.extend((span.start / block[1]) as u32..span.end.div_ceil(block[1]) as u32);
            }
            line.sort_unstable();
            line.dedup();
            columns.extend_from_slice(&line);
            row_starts[row + 1] = block_count(columns.len())?;
        }
        Ok(Self::trusted(self.shape(), block, row_starts, columns))
    }

    /// The square block shape that should multiply fastest, among those that store at most four times as much.
    pub fn recommended_block(&self) -> Result<[usize; 2]> {
        let (stored, mut best) = (self.stored_elements(), ([1, 1], f64::INFINITY));
        for block in BLOCK_CHOICES {
            let elements =
                if block == [1, 1] { stored } else { self.regroup(block)?.columns().len() * block[0] * block[1] };
            if elements > MAX_GROWTH * stored {
                break;
            }
            // A block of R rows uses each value of the dense factor R times, so short blocks wait for memory.
            let cost = elements as f64 * (1.0 + 8.0 / block[0] as f64);
            best = if cost < best.1 { (block, cost) } else { best };
        }
        Ok(best.0)
    }
}

impl BsrMatrix {
    /// The places of its values that are not zero, as a pattern of 1×1 blocks.
    pub fn nonzeros(&self) -> Result<Pattern> {
        let (mut rows, mut columns) = (Vec::new(), Vec::new());
        for ([row, column], _) in self.entries().filter(|&(_, value)| value != 0.0) {
            rows.push(row as u32);
            columns.push(column as u32);
        }
        block_count(rows.len())?;
        let (row_starts, mut order) = group_by_line(&rows, self.pattern.shape()[0])?;
        order.iter_mut().for_each(|number| *number = columns[*number as usize]);
        Ok(Pattern::trusted(self.pattern.shape(), [1, 1], row_starts, order))
    }

    /// The same matrix in the blocks of another shape that cover its stored ones.
    pub fn regroup(&self, block: [usize; 2]) -> Result<Self> {
        let mut regrouped = Self::zeros(self.pattern.regroup(block)?)?;
        // Neighbours mostly fall into one block, which saves the search.
        let mut last = None;
        self.entries().for_each(|([row, column], value)| {
            let place = [row / block[0], column / block[1]];
            let number = match last {
                Some((known, number)) if known == place => number,
                _ => regrouped.pattern.find(place).expect("the new blocks cover the old"),
            };
            last = Some((place, number));
            regrouped.values[(number * block[0] + row % block[0]) * block[1] + column % block[1]] = value;
        });
        Ok(regrouped)
    }
}
