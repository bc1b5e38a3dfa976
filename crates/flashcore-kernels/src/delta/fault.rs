//! The errors for a length or a slot that is out of range, which only a run can find.

use std::fmt::Display;

use flashcore_runtime::check::invalid;
use flashcore_runtime::{Error, Mistake};

/// A GPU reports `(sequence + 1) * CULPRITS + culprit`.
const CULPRITS: usize = 4;

/// The arguments whose values can be at fault.
#[derive(Clone, Copy)]
pub(super) enum Culprit {
    StateIndices = 0,
    AcceptedTokens = 1,
    CuSeqlens = 2,
}

impl Culprit {
    pub fn error(self, sequence: usize, got: impl Display) -> Error {
        let (argument, expected) = match self {
            Self::StateIndices => ("state_indices", "slots of the pool or -1, with none that two sequences use"),
            Self::AcceptedTokens => ("accepted_tokens", "a count from 1 to the columns of state_indices"),
            Self::CuSeqlens => (
                "cu_seqlens",
                "offsets that do not decrease, stay within the tokens, and give no sequence more tokens than it has slots",
            ),
        };
        invalid(Mistake::Index, argument, expected, format!("{got} for sequence {sequence}"))
    }

    /// The error that a GPU meant by its fault word.
    pub fn from_word(word: u32) -> Error {
        let culprits = [Self::StateIndices, Self::AcceptedTokens, Self::CuSeqlens];
        let culprit = culprits[word as usize % CULPRITS % culprits.len()];
        culprit.error((word as usize / CULPRITS).saturating_sub(1), "a bad value")
    }
}
