//! A call's tensors, as kernels see them.

use flashcore_runtime::{Result, View};

use crate::product::Product;
use crate::quantization::Scales;

/// A call with its output. Factors are `[batch, plane, outer, k]` and the rest `[batch, plane, row, column]`, where a
/// plane is a stored block, or all of a dense matrix. An axis that broadcasts has a stride of zero.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub(crate) product: Product,
    pub(crate) factors: [View<'a>; 2],
    /// Those of the factor that is quantized, on whichever side it is.
    pub(crate) scales: Option<Scales<'a>>,
    pub(crate) bias: Option<View<'a>>,
    pub(crate) out: View<'a>,
    /// The end of each group, and the row of `a` for each row of the output. Both are contiguous i32.
    pub(crate) offsets: Option<View<'a>>,
    pub(crate) gather: Option<View<'a>>,
    pub(crate) alpha: f32,
    pub(crate) beta: f32,
}

impl Operands<'_> {
    /// Those of the transposed product.
    pub(crate) fn swapped(&self) -> Result<Self> {
        let mut swapped = *self;
        swapped.product = self.product.oriented(!self.product.swapped);
        swapped.factors.reverse();
        swapped.out = self.out.transpose(2, 3)?;
        if let Some(bias) = self.bias {
            swapped.bias = Some(bias.transpose(2, 3)?);
        }
        Ok(swapped)
    }

    pub(crate) fn oriented(&self, swapped: bool) -> Result<Self> {
        if swapped == self.product.swapped { Ok(*self) } else { self.swapped() }
    }
}
