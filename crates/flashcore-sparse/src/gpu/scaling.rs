//! How a kernel applies the scales of quantized weights, which it has on side 0, without rounding a weight.

use flashcore_runtime::Half;

use crate::product::{Access, Product};
use crate::quantization::{Codes, Quantization, ScaleType};

/// The values of k in one tensor-core instruction, and the lines of a warp's fragment of weights.
const MMA_SIDE: usize = 16;
/// No kernel gains from knowing that a scale covers more values of k than this.
const LONGEST_SPAN: usize = 128;
/// A partial sum ends with its stage.
const LONGEST_PARTIAL_SUM: usize = 64;
/// For the four registers of a fragment, with their share of the loads, scales and copies, as the machine code has them.
const WIDENING_INSTRUCTIONS: usize = 42;
/// What those registers take more if each has its own scales: shuffles and a transposition.
const SCALE_SHUFFLE_INSTRUCTIONS: usize = 10;

/// `quantized.cuh` describes these, and numbers them alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scaling {
    /// That of the kernels in f32 arithmetic, and of products with no scales.
    EachTerm,
    PartialSums,
    FoldedByLine,
    FoldedByK,
}

impl Scaling {
    /// The instructions that a warp issues to widen a fragment of weights in one k-step.
    pub fn widening_cycles(self) -> usize {
        match self {
            Self::EachTerm => 0,
            Self::PartialSums | Self::FoldedByLine => WIDENING_INSTRUCTIONS,
            Self::FoldedByK => WIDENING_INSTRUCTIONS + SCALE_SHUFFLE_INSTRUCTIONS,
        }
    }

    /// All that it issues beside the products, where that fragment meets `columns`.
    pub fn issue_cycles(self, product: &Product, columns: usize) -> usize {
        let scaled_sums = if self == Self::PartialSums { columns / 2 * MMA_SIDE } else { 0 };
        self.widening_cycles() + scaled_sums / scale_span(product).min(LONGEST_PARTIAL_SUM)
    }

    /// How the tensor-core kernels would scale `product`, or `None` if they cannot serve it. Its weights are side 0.
    pub fn on_tensor_cores(product: &Product) -> Option<Self> {
        let half = product.float.half()?;
        let weights = product.sides[0];
        let Some(format) = weights.quantization else { return Some(Self::EachTerm) };
        if weights.access < Access::Aligned {
            return None;
        }
        let folds = folds_exactly(format, half);
        if scale_span(product) >= MMA_SIDE {
            return Some(if folds { Self::FoldedByLine } else { Self::PartialSums });
        }
        let partners_are_aligned = !product.is_gated() || weights.outer.is_multiple_of(MMA_SIDE);
        (folds && format.block[0].is_multiple_of(MMA_SIDE) && partners_are_aligned).then_some(Self::FoldedByK)
    }
}

/// Whether every code times every scale is exact in `half`. E2M1 has two significant bits and E4M3 four, and only bf16
/// has the range of E8M0.
fn folds_exactly(format: Quantization, half: Half) -> bool {
    let has_range = match format.scale {
        ScaleType::E4M3 => true,
        ScaleType::E8M0 => half == Half::BF16,
        ScaleType::F32 => false,
    };
    matches!(format.codes, Codes::E2M1(_)) && has_range
}

/// The longest power of two such that each aligned run of that many of a job's terms has one scale in each line.
pub(super) fn scale_span(product: &Product) -> usize {
    match product.sides[0].quantization {
        Some(Quantization { block: [_, depth], .. }) if product.has_steps() || depth < product.inner => {
            LONGEST_SPAN.min(1 << depth.trailing_zeros())
        }
        _ => LONGEST_SPAN,
    }
}

/// `product` with its quantized weights on side 0, if it has any.
pub(super) fn quantized_first(product: &Product) -> Option<Product> {
    product.quantized().map(|(side, _)| product.oriented(product.swapped != (side == 1)))
}
