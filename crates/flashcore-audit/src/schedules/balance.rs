//! One shape's busiest SM, beside what dealing the longest piece first would give.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub(super) struct Balance {
    pub name: String,
    pub kernel: String,
    /// The work of the busiest SM. Where an SM holds several blocks, each counts as an SM of its own.
    pub busiest: u64,
    /// The same if the work were dealt longest first.
    pub ideal: u64,
    pub broken_rule: Option<String>,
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
