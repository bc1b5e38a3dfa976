//! Most rules depend on a query and a key only through their distance. Such a value is the same along each diagonal of
//! the scores, so the CPU works it out once for each diagonal of a fragment, and slides a vector along the results.

use super::node::{Node, Op};

/// With more query heads than this to a KV head, a fragment has too many diagonals to gain.
const MOST_HEADS: usize = 8;

/// Whether each node depends on the distance, and on nothing else but the head and the sequence.
pub(super) fn follow_distance(nodes: &[Node]) -> Vec<bool> {
    let mut follows = vec![false; nodes.len()];
    // Whether a node depends on a query, a key or a score in some other way.
    let mut is_placed = vec![false; nodes.len()];
    for (id, node) in nodes.iter().enumerate() {
        let has_operand = |op: Op| node.operands().any(|operand| nodes[operand].op == op);
        let compares = matches!(node.op, Op::IntSub | Op::IntLess | Op::IntAtMost | Op::IntEqual);
        if compares && has_operand(Op::Query) && has_operand(Op::Key) {
            follows[id] = true;
        } else {
            let is_a_place = matches!(node.op, Op::Query | Op::Key | Op::Score);
            is_placed[id] = is_a_place || node.operands().any(|operand| is_placed[operand]);
            follows[id] = !is_placed[id] && node.operands().any(|operand| follows[operand]);
        }
    }
    follows
}

/// Rows in their order: each position has one for each query head of a KV head.
#[derive(Clone, Copy)]
pub(crate) struct RowRun {
    pub first_head: usize,
    pub heads: usize,
    /// Counted from the sequence's first.
    pub first_row: usize,
}

impl RowRun {
    #[inline(always)]
    pub(super) fn has_few_heads(&self) -> bool {
        self.heads <= MOST_HEADS
    }

    #[inline(always)]
    pub fn skip(self, rows: usize) -> Self {
        Self { first_row: self.first_row + rows, ..self }
    }

    /// Gives the head and the position of its rows, as far as they go.
    #[inline(always)]
    pub(super) fn fill(self, heads: &mut [u32], positions: &mut [u32]) {
        // A product divides small numbers exactly, and unlike a division it is vectorised.
        const FRACTION_BITS: u32 = 16;
        let count = self.heads as u32;
        let reciprocal = (1_u32 << FRACTION_BITS).div_ceil(count);
        let first_position = (self.first_row / self.heads) as u32;
        let first_member = (self.first_row % self.heads) as u32;
        for (index, (head, position)) in heads.iter_mut().zip(positions).enumerate() {
            let row = first_member + index as u32;
            let further = (row * reciprocal) >> FRACTION_BITS;
            *position = first_position + further;
            *head = self.first_head as u32 + row - further * count;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_get_their_heads_and_positions() {
        for count in 1..=MOST_HEADS {
            let mut heads = [0; 66 * MOST_HEADS];
            let mut positions = heads;
            RowRun { first_head: 5, heads: count, first_row: 1003 }.fill(&mut heads, &mut positions);
            for (row, (head, position)) in (1003..).zip(heads.into_iter().zip(positions)) {
                assert_eq!([head as usize, position as usize], [5 + row % count, row / count]);
            }
        }
    }
}
