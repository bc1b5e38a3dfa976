//! One shape's busiest SM, beside LPT order of the same tiles and beside perfect balance.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub(super) struct Balance {
    pub name: String,
    pub kernel: String,
    /// The work of the busiest SM. Where an SM holds several blocks, each counts as an SM of its own.
    pub busiest: u64,
    /// The same under the sweep's yardstick, which schedules the same tiles longest first.
    pub ideal: u64,
    pub perfect: Option<Perfect>,
    pub broken_rule: Option<String>,
}

/// The busiest SM against perfect balance, which does not depend on how the work was cut into tiles.
#[derive(Clone, Copy)]
pub(super) struct Perfect {
    /// The useful work, in full tiles for each resident block.
    pub waves: f64,
    /// All the work that the tiles hold, counting rows and spread evenly, over the busiest SM's.
    pub balance: f64,
    /// The same for the useful work alone. What a tile computes only to mask or pad it counts as lost.
    pub useful: f64,
}

impl Balance {
    pub fn ratio(&self) -> f64 {
        self.ideal.max(1) as f64 / self.busiest.max(1) as f64
    }
}

impl std::fmt::Display for Balance {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:.3} at {} ({} for {}, {})", self.ratio(), self.name, self.busiest, self.ideal, self.kernel)
    }
}

/// The work of the busiest of `blocks`, if each piece in turn goes to the first that is free.
pub(super) fn busiest_in_order(pieces: impl IntoIterator<Item = u64>, blocks: usize) -> u64 {
    let mut loads = BinaryHeap::from(vec![Reverse(0); blocks]);
    for piece in pieces {
        loads.peek_mut().expect("there is a block").0 += piece;
    }
    loads.into_iter().map(|Reverse(load)| load).max().unwrap_or(0)
}

pub(super) fn busiest_longest_first(mut pieces: Vec<u64>, blocks: usize) -> u64 {
    pieces.sort_unstable_by_key(|&piece| Reverse(piece));
    busiest_in_order(pieces, blocks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_piece_that_comes_last_shows() {
        assert_eq!(busiest_in_order([1, 1, 1, 1, 4], 2), 6);
        assert_eq!(busiest_longest_first(vec![1, 1, 1, 1, 4], 2), 4);
    }
}
