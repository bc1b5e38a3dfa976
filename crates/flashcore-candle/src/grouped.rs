//! The grouped product, as in a mixture of experts.

use candle_core::{Result, Tensor, bail};
use flashcore_api::{Activation, GroupedInputs, ViewMut};

use crate::memory::{dtype_of, read};
use crate::output::{Coverage, Output};
use crate::place::{ATTENTION_PLANS, Place};

/// Multiplies each group of tokens by its own expert: `activation(x Wᵀ + bias)`. The groups' ends are read on the device,
/// and [`check_lengths`](crate::check_lengths) reports a bad one that a GPU found.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use flashcore_candle::GroupedMatmul;
///
/// let tokens = Tensor::new(&[[1_f32], [2.0]], &Device::Cpu)?;
/// let experts = Tensor::new(&[[[10_f32]], [[20.0]]], &Device::Cpu)?;
/// // The second token goes to both experts, and the first to the second expert.
/// let rows = Tensor::new(&[1_u32, 0, 1], &Device::Cpu)?;
/// let ends = Tensor::new(&[1_u32, 3], &Device::Cpu)?;
/// let out = GroupedMatmul::new().gather(&rows).forward(&tokens, &experts, &ends)?;
/// assert_eq!(out.to_vec2::<f32>()?, [[20.0], [20.0], [40.0]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GroupedMatmul {
    bias: Option<Tensor>,
    gather: Option<Tensor>,
    activation: Activation,
    gated: bool,
}

impl GroupedMatmul {
    /// The plain grouped product.
    pub fn new() -> Self {
        Self::default()
    }

    /// `[experts, out]`, of the tokens' type or f32.
    pub fn bias(self, bias: &Tensor) -> Self {
        Self { bias: Some(bias.clone()), ..self }
    }

    /// Makes row `i` of the result from row `rows[i]` of the tokens, which are not copied.
    pub fn gather(self, rows: &Tensor) -> Self {
        Self { gather: Some(rows.clone()), ..self }
    }

    /// The function that is applied last.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Makes the first half of each expert's outputs gates, which are activated and multiplied by the second half.
    pub fn gated(self) -> Self {
        Self { gated: true, ..self }
    }

    /// `x` is `[tokens, in]`, and `experts` is `[experts, out, in]` with any strides. Group `g` ends at row `ends[g]`, a
    /// u32 or i32. Rows after the last group give zeros.
    pub fn forward(&self, x: &Tensor, experts: &Tensor, ends: &Tensor) -> Result<Tensor> {
        let (&[tokens, _], &[_, outputs, _]) = (x.dims(), experts.dims()) else {
            let got = format!("{:?} and {:?}", x.dims(), experts.dims());
            bail!("flashcore: x and experts: expected [tokens, in] and [experts, out, in], got {got}");
        };
        let mut product =
            flashcore_api::GroupedMatmul::new().activation(self.activation).out_dtype(dtype_of("x", x.dtype())?);
        let mut shape = (self.gather.as_ref().map_or(tokens, Tensor::elem_count), outputs);
        if self.gated {
            product = product.gated();
            shape.1 /= 2;
        }
        let place = Place::of(x.device())?;
        let required = [("x", x), ("experts", experts), ("ends", ends)];
        let optional = [("bias", self.bias.as_ref()), ("gather", self.gather.as_ref())];
        let output = read(&place, required, optional, |[a, b, ends], [bias, gather]| {
            let multiply = |out: ViewMut| {
                let mut inputs = GroupedInputs::new(a, b.transpose(1, 2)?, ends);
                if let Some(bias) = bias {
                    inputs = inputs.bias(bias);
                }
                if let Some(gather) = gather {
                    inputs = inputs.gather(gather);
                }
                ATTENTION_PLANS.with(|plans| plans.grouped_matmul(&product, &place.stream, inputs, out))
            };
            Output::compute(&place, (shape.into(), x.dtype()), Coverage::Whole, multiply)
        })?;
        output.into_tensor([x, experts].into_iter().chain(&self.bias))
    }
}
