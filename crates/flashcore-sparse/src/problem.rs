//! All that decides which kernels can serve a product, as a plain value.

use flashcore_runtime::check::{expect_as_planned as same, invalid};
use flashcore_runtime::sample::sizes_up_to;
use flashcore_runtime::{DType, Float, Mistake, Result};

use crate::{Activation, Pattern};

/// How freely a factor's lines can be read, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Access {
    Elements,
    /// Lines are contiguous, and they and each block's part of them start at multiples of 16 bytes.
    Aligned,
    /// And no stride is zero.
    Tma,
}

/// One factor, and the axis of the output that it spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Side {
    /// Whether it is a list of stored blocks.
    pub blocked: bool,
    /// The length of that axis.
    pub outer: usize,
    /// The part of it that one job covers.
    pub extent: usize,
    /// Whether its lines run along k.
    pub k_major: bool,
    pub access: Access,
}

/// The sizes and types of a product, which treat both factors alike. Side 0 gives the output's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Product {
    pub sides: [Side; 2],
    pub batches: usize,
    /// The length of the axis that is summed over, and of a stored block along it.
    pub inner: usize,
    pub depth: usize,
    pub sampled: bool,
    /// Whether the sides are the reverse of the caller's, so that a kernel computes the transposed product.
    pub swapped: bool,
    pub dtype: DType,
    pub float: Float,
    pub out_dtype: DType,
    pub bias: Option<DType>,
    pub scaled: bool,
    pub reads_output: bool,
    pub activation: Activation,
}

impl Product {
    pub fn oriented(mut self, swapped: bool) -> Self {
        if swapped != self.swapped {
            self.sides.reverse();
        }
        Self { swapped, ..self }
    }

    pub fn has_steps(&self) -> bool {
        self.sides[0].blocked || self.sides[1].blocked
    }

    /// Whether kernels that broadcast their left factor should swap, to have the sparse one there.
    pub fn only_right_is_blocked(&self) -> bool {
        self.sides[1].blocked && !self.sides[0].blocked
    }

    pub fn is_empty(&self) -> bool {
        self.batches == 0 || self.sides.iter().any(|side| side.outer == 0)
    }
}

/// A sparse factor's pattern, and the axis of it that the output keeps.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Blocks {
    pub pattern: Pattern,
    pub outer_axis: usize,
}

/// A validated product.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub(crate) product: Product,
    pub(crate) blocks: [Option<Blocks>; 2],
    pub(crate) sampled: Option<Pattern>,
}

pub(crate) const FACTOR_NAMES: [&str; 2] = ["a", "b"];

impl Problem {
    /// What problems that share a tuning have in common.
    pub(crate) fn class(&self) -> String {
        let product = &self.product;
        let sparse = |pattern: &Pattern| {
            let longest = pattern.row_starts().windows(2).map(|pair| (pair[1] - pair[0]) as usize).max().unwrap_or(0);
            let ([rows, columns], mean) = (pattern.block(), pattern.columns().len().div_ceil(pattern.grid()[0].max(1)));
            format!("{rows}x{columns}*{}{}", mean.next_power_of_two(), if longest > 2 * mean { ",skewed" } else { "" })
        };
        let [a, b] = [0, 1].map(|at| {
            let (side, blocks) =
                (product.sides[at], self.blocks[at].as_ref().map_or("dense".into(), |blocks| sparse(&blocks.pattern)));
            format!("{blocks},{},{:?}", if side.k_major { "along_k" } else { "across_k" }, side.access).to_lowercase()
        });
        let [batches, m, n, k] = [product.batches, product.sides[0].outer, product.sides[1].outer, product.inner]
            .map(usize::next_power_of_two);
        let sampled = self.sampled.as_ref().map(|pattern| format!(" sampled={}", sparse(pattern))).unwrap_or_default();
        format!("matmul {}>{} batch={batches} m={m} n={n} k={k} a={a} b={b}{sampled}", product.dtype, product.out_dtype)
    }

    /// Itself, and a range of the problems with a smaller dense factor.
    pub(crate) fn with_smaller_sizes(&self) -> Vec<Self> {
        let Some(side) = (0..2).find(|&side| !self.product.sides[side].blocked && !self.product.sampled) else {
            return vec![self.clone()];
        };
        let with_outer = |outer| {
            let mut problem = self.clone();
            problem.product.sides[side] = Side { outer, extent: outer, ..self.product.sides[side] };
            problem
        };
        sizes_up_to(self.product.sides[side].outer).map(with_outer).collect()
    }

    /// Whether a run writes every element of its output and reads none.
    pub fn overwrites_all_output(&self) -> bool {
        !self.product.reads_output && !self.product.sampled
    }

    /// Checks that a kernel built for this problem can run `other`: the same, but for a smaller batch or dense factor.
    pub(crate) fn expect_admitted(&self, other: &Self) -> Result<()> {
        let (planned, given) = (&self.product, &other.product);
        same(Mistake::DType, "a", "type", planned.dtype, given.dtype)?;
        same(Mistake::Shape, "a", "columns", planned.inner, given.inner)?;
        same(Mistake::DType, "bias", "type", planned.bias, given.bias)?;
        same(Mistake::Value, "sampled_at", "pattern", &self.sampled, &other.sampled)?;
        if given.batches > planned.batches {
            return Err(invalid(
                Mistake::Shape,
                "a or b",
                format!("at most the plan's batch of {}", planned.batches),
                given.batches,
            ));
        }
        for (side, name) in FACTOR_NAMES.into_iter().enumerate() {
            same(Mistake::Value, name, "pattern", &self.blocks[side], &other.blocks[side])?;
            let (planned, given) = (planned.sides[side], given.sides[side]);
            if given.outer > planned.outer {
                let what = ["rows", "columns"][side];
                return Err(invalid(
                    Mistake::Shape,
                    name,
                    format!("at most the plan's {} {what}", planned.outer),
                    given.outer,
                ));
            }
            let readable = given.access >= planned.access && given.k_major == planned.k_major;
            if planned.access > Access::Elements && !readable && !other.product.is_empty() {
                let expected = "the plan's memory order, in lines at multiples of 16 bytes";
                return Err(invalid(Mistake::Stride, name, expected, "other strides or alignment"));
            }
        }
        Ok(())
    }
}
