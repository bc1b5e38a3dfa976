//! The grouped GEMM of a mixture of experts (MoE).

use candle_core::{DType, Result, Tensor, bail};
use flashcore_api::{Activation, Factor, GroupedInputs, QuantizedView, View, ViewMut};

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
    scales: Option<(Tensor, [usize; 2])>,
    global_scale: Option<Tensor>,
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

    /// Says that the experts are quantized, with one of `scales` for each `block` of `[outputs, inputs]`. `scales` is
    /// `[experts, ⌈out / block[0]⌉, ⌈in / block[1]⌉]`.
    ///
    /// | format | experts | scales | block |
    /// | --- | --- | --- | --- |
    /// | block FP8 | `F8E4M3` | `F32`, or `U8` that holds E8M0 | such as `[128, 128]` |
    /// | MXFP4 | `U8` of `[experts, out, in / 2]`, with the first value in a byte's low half | `U8` that holds E8M0 | `[1, 32]` |
    /// | NVFP4 | the same | `F8E4M3`, and a [`Self::global_scale`] | `[1, 16]` |
    pub fn scales(self, scales: &Tensor, block: [usize; 2]) -> Self {
        Self { scales: Some((scales.clone(), block)), ..self }
    }

    /// NVFP4's second scale: `[experts]` of f32, or one for all.
    pub fn global_scale(self, scale: &Tensor) -> Self {
        Self { global_scale: Some(scale.clone()), ..self }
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
    ///
    /// # Errors
    /// If a tensor has a wrong shape, type or device. The message calls the experts `b`, and their scales `scale_b`.
    pub fn forward(&self, x: &Tensor, experts: &Tensor, ends: &Tensor) -> Result<Tensor> {
        let (&[tokens, _], &[_, outputs, _]) = (x.dims(), experts.dims()) else {
            let got = format!("{:?} and {:?}", x.dims(), experts.dims());
            bail!("flashcore: x and experts: expected [tokens, in] and [experts, out, in], got {got}");
        };
        if self.scales.is_none() && (self.global_scale.is_some() || experts.dtype() == DType::U8) {
            bail!("flashcore: scales: expected block scales to go with 4-bit experts or a global scale, got none");
        }
        let mut product =
            flashcore_api::GroupedMatmul::new().activation(self.activation).out_dtype(dtype_of("x", x.dtype())?);
        let mut shape = (self.gather.as_ref().map_or(tokens, Tensor::elem_count), outputs);
        if self.gated {
            product = product.gated();
            shape.1 /= 2;
        }
        let place = Place::of(x.device())?;
        let required = [("x", x), ("experts", experts), ("ends", ends)];
        let optional = [
            ("bias", self.bias.as_ref()),
            ("gather", self.gather.as_ref()),
            ("scales", self.scales.as_ref().map(|(scales, _)| scales)),
            ("global_scale", self.global_scale.as_ref()),
        ];
        let output = read(&place, required, optional, |[a, b, ends], [bias, gather, scales, global_scale]| {
            let multiply = |out: ViewMut| {
                let b = match scales.zip(self.scales.as_ref()) {
                    Some((scales, &(_, block))) => quantized(&place, b, scales, global_scale, block)?.into(),
                    None => Factor::from(b.transpose(1, 2)?),
                };
                let mut inputs = GroupedInputs::new(a, b, ends);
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

/// The transposes of quantized experts.
fn quantized<'a>(
    place: &Place,
    values: View<'a>,
    scales: View<'a>,
    global_scale: Option<View<'a>>,
    block: [usize; 2],
) -> flashcore_api::Result<QuantizedView<'a>> {
    // candle computes nothing on 4-bit values or E8M0, so programs hold them in `U8`, which is read as a mask.
    let bytes_as = |view: View<'a>, dtype| {
        if view.dtype() != flashcore_api::DType::Bool {
            return Ok(view);
        }
        // SAFETY: these are the view's own bytes, on its device and for its lifetime.
        unsafe { View::from_raw_parts(place.stream.device(), view.as_ptr(), dtype, view.shape(), view.strides()) }
    };
    let values = bytes_as(values, flashcore_api::DType::E2M1x2)?;
    let experts = QuantizedView::new(values, bytes_as(scales, flashcore_api::DType::E8M0)?, block).transpose();
    Ok(global_scale.map_or(experts, |scale| experts.with_global_scale(scale)))
}
