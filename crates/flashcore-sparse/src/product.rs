//! The sizes and types of a product, as kernels see them.

use flashcore_runtime::Float;

use crate::options::Activation;
use crate::quantization::Quantization;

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
    /// Its storage format, unless that is the product's `float`. Lengths here count weights, not bytes.
    pub quantization: Option<Quantization>,
}

impl Side {
    /// The same dense factor with another length.
    pub fn with_outer(self, outer: usize) -> Self {
        Self { outer, extent: outer, ..self }
    }
}

/// What the offsets of a grouped product cut. Each group is one of the product's batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Groups {
    /// The rows of `a` and of the output, which are an MoE's tokens. Each group has its own `b`, its expert.
    Rows {
        /// Whether a list says which row of `a` each row of the output comes from.
        gathered: bool,
        /// Whether `b` has two columns for each of the output's: its first half are gates for its second half.
        gated: bool,
    },
    /// The axis that is summed over. Each group has its own output.
    Inner,
}

/// An SpMM, SpGEMM, SDDMM or grouped GEMM. It treats both factors alike. Side 0 gives the output's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Product {
    pub sides: [Side; 2],
    pub batches: usize,
    /// The length of the axis that is summed over.
    pub inner: usize,
    /// The length of a step along it: a stored block's, or else all of it.
    pub depth: usize,
    /// Whether only a pattern's blocks of the output are computed (SDDMM).
    pub sampled: bool,
    pub groups: Option<Groups>,
    /// Whether the sides are the reverse of the caller's, so that a kernel computes the transposed product.
    pub swapped: bool,
    /// The type of each factor that is not quantized. At most one is, and the other is then dense.
    pub float: Float,
    pub out: Float,
    pub bias: Option<Float>,
    /// Whether `alpha` is not 1.
    pub scaled: bool,
    /// Whether `beta` is not 0.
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

    /// With a sparse factor on side 0 if it has any, which is how a schedule lists it.
    pub fn sparse_first(self) -> Self {
        self.oriented(self.swapped != self.only_right_is_blocked())
    }

    pub fn has_steps(&self) -> bool {
        self.sides[0].blocked || self.sides[1].blocked
    }

    pub fn only_right_is_blocked(&self) -> bool {
        self.sides[1].blocked && !self.sides[0].blocked
    }

    /// The side that is quantized, and its format.
    pub fn quantized(&self) -> Option<(usize, Quantization)> {
        (0..2).find_map(|side| Some((side, self.sides[side].quantization?)))
    }

    pub fn has_row_groups(&self) -> bool {
        matches!(self.groups, Some(Groups::Rows { .. }))
    }

    pub fn is_gathered(&self) -> bool {
        matches!(self.groups, Some(Groups::Rows { gathered: true, .. }))
    }

    pub fn is_gated(&self) -> bool {
        matches!(self.groups, Some(Groups::Rows { gated: true, .. }))
    }

    /// Whether an output is more than its rounded sum.
    pub fn has_epilogue(&self) -> bool {
        self.scaled
            || self.reads_output
            || self.bias.is_some()
            || self.activation != Activation::Identity
            || self.is_gated()
    }

    pub fn is_empty(&self) -> bool {
        self.batches == 0 || self.sides.iter().any(|side| side.outer == 0)
    }
}
