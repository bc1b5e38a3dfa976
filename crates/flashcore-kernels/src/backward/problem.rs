//! All that decides which kernels can serve a backward call, as a plain value.

use flashcore_runtime::check::{expect_as_planned, invalid};
use flashcore_runtime::{Float, Mistake, Operation, Result};

use crate::expression::MAX_TABLES;
use crate::problem::{Problem, Sizes};

/// A class of sizes keeps this many of their leading bits. The workspace is as large as Q, so its classes are finer than
/// the forward pass's.
const CLASS_BITS: u32 = 4;

/// A validated backward problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Backward {
    /// Its `access` covers `d_out` too.
    pub(crate) forward: Problem,
    /// The extent of `k`'s row axis. In a packed batch a mask may limit each sequence to fewer.
    pub(crate) key_rows: usize,
    pub(crate) mask_gradient: bool,
    /// The captured tables whose gradients are wanted, and the elements of all those.
    pub(crate) table_gradients: [bool; MAX_TABLES],
    pub(crate) table_elements: usize,
}

/// Whether a mask, a rule or ALiBi may move all of a row's scores far from 0. A GPU then looks for a coarse `lse`.
pub(super) fn has_offsets(problem: &Problem) -> bool {
    problem.scoring.has_bias() || problem.scoring.alibi
}

/// The magnitude from which the rounding of `lse` would show in gradients of the problem's type.
#[inline]
pub(super) fn coarse_lse(problem: &Problem) -> u32 {
    match problem.storage.float {
        Float::F32 => 1 << 8,
        Float::F16 => 1 << 12,
        Float::BF16 => 1 << 15,
    }
}

impl Backward {
    /// Whether lengths are read from tensors, so that a run on a GPU can find a bad one.
    pub fn is_ragged(&self) -> bool {
        self.forward.is_ragged()
    }

    /// Whether the logits' own gradients are summed into a result: the mask's gradient, or a table's.
    pub(super) fn sums_logit_gradients(&self) -> bool {
        self.mask_gradient || self.table_gradients.contains(&true)
    }

    /// Whether those need a more exact delta than the rounded `out` gives.
    pub(super) fn refines_deltas(&self) -> bool {
        self.sums_logit_gradients() && self.forward.storage.float != Float::F32
    }

    pub(super) fn with_rounded_sizes(&self) -> Self {
        let round_up = |size: usize| size.next_multiple_of((size.next_power_of_two() >> CLASS_BITS).max(1));
        let Sizes { sequences, query_rows, max_keys, .. } = self.forward.sizes;
        let query_rows = round_up(query_rows);
        let sizes =
            Sizes { sequences: round_up(sequences), query_rows, max_queries: query_rows, max_keys: round_up(max_keys) };
        Self {
            forward: Problem { sizes, ..self.forward },
            key_rows: round_up(self.key_rows),
            table_elements: round_up(self.table_elements),
            ..*self
        }
    }

    pub(super) fn expect_admitted(&self, other: &Self) -> Result<()> {
        expect_as_planned(Mistake::Value, "mask_gradient", "presence", self.mask_gradient, other.mask_gradient)?;
        expect_as_planned(Mistake::Value, "table_gradient", "tables", self.table_gradients, other.table_gradients)?;
        self.forward.admits(&other.forward)?;
        if other.table_elements > self.table_elements {
            let expected = format!("at most the plan's {} elements with gradients", self.table_elements);
            return Err(invalid(Mistake::Shape, "captures", expected, other.table_elements));
        }
        if other.key_rows > self.key_rows {
            return Err(invalid(
                Mistake::Shape,
                "k",
                format!("at most the plan's {} keys", self.key_rows),
                other.key_rows,
            ));
        }
        Ok(())
    }
}
