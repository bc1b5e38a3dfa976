//! A launch, and how many blocks it has.

use flashcore_runtime::compile::Source;

use super::workspace::segments;
use crate::delta::problem::Problem;

/// How a launch's blocks follow from a call's sizes.
#[derive(Clone, Copy)]
pub(super) enum Grid {
    /// This many for each value head of each sequence.
    Heads { blocks: usize },
    /// One for each of those heads, up to this many, which then loop.
    Persistent { most: usize },
    /// This many for each value head of each segment of `tokens` tokens.
    Segments { tokens: usize, blocks: usize },
    /// One for each key head of so many rows of the batch.
    KeyRows { tokens: usize },
}

impl Grid {
    pub fn blocks(self, problem: &Problem) -> usize {
        // A packed batch of no sequences still has padding to clear.
        let heads = (problem.sequences * problem.value_heads).max(problem.packed.into());
        match self {
            Self::Heads { blocks } => heads * blocks,
            Self::Persistent { most } => heads.min(most),
            Self::Segments { tokens, blocks } => segments(problem, tokens) * problem.value_heads * blocks,
            Self::KeyRows { tokens } => problem.total_tokens().div_ceil(tokens) * problem.key_heads,
        }
    }
}

pub(super) struct Launch {
    pub source: Source,
    pub grid: Grid,
}
