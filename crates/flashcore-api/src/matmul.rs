//! Matrix products, plain and grouped: their builders and their plans.

mod shared;

use flashcore_sparse::{Options, Problem};

use crate::Result;
use crate::plan::OwnedPlan;
use crate::policy::Policy;

/// A matrix product, `out = activation(alpha · A B + beta · out + bias)`, summed in f32.
///
/// `A` is `[M, K]`, `B` is `[K, N]` and the output is `[M, N]`. The factors are f16, bf16 or f32, have any strides, and
/// may have a batch axis first. [`MatmulInputs`](crate::MatmulInputs) holds them, and an `(a, b)` tuple converts into it.
///
/// | product | inputs |
/// | --- | --- |
/// | block-sparse × dense (SpMM), in either order | a [`BsrTensor`](crate::BsrTensor) or [`BsrView`](crate::BsrView), and a tensor |
/// | block-sparse × block-sparse (SpGEMM), with a dense result | two of those |
/// | dense × dense at a pattern's blocks only (SDDMM) | two tensors and [`sampled_at`](crate::MatmulInputs::sampled_at) |
/// | 8-bit or 4-bit weights × dense | a [`QuantizedView`](crate::QuantizedView) or a BSR matrix of E4M3, and a tensor |
///
/// [`Self::run`] allocates the output. [`Self::plan`] gives a plan that runs on your stream and into your tensor.
///
/// # Errors
/// [`Error::InvalidArgument`](crate::Error::InvalidArgument) names the input whose shape, type or device is wrong: `a`,
/// `b`, `bias`, `sampled_at`, `scale_a`, `scale_b` or `scale_block`.
///
/// # Example
/// ```
/// use flashcore_api::{BsrMatrix, DType, Device, Matmul, Tensor};
///
/// let device = Device::best()?;
/// let w = BsrMatrix::from_dense([2, 4], [1, 2], &[1.0, 2.0, 0.0, 0.0, 0.0, 0.0, 3.0, 4.0])?.to_device(&device, DType::F16)?;
/// let x = Tensor::from_f32(&device, DType::F16, &[1.0; 4], &[1, 4])?;
/// let y = Matmul::new().run(&device, (&x, w.view().transpose()))?;
/// assert_eq!(y.to_f32()?, [3.0, 7.0]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Matmul {
    options: Options,
    policy: Policy,
}

impl Matmul {
    /// Sets what the product is multiplied by. The default is 1.
    pub fn alpha(mut self, alpha: f32) -> Self {
        self.options.alpha = alpha;
        self
    }

    /// Sets what the output's old values are multiplied by. With 0, the default, they are never read.
    pub fn beta(mut self, beta: f32) -> Self {
        self.options.beta = beta;
        self
    }
}

/// A [`Matmul`] with its kernel chosen and compiled. The same plan and input give the same bits.
///
/// ```
/// use flashcore_api::{BsrMatrix, DType, Device, Matmul, Tensor};
///
/// let device = Device::best()?;
/// let a = BsrMatrix::from_dense([2, 2], [1, 1], &[2.0, 0.0, 0.0, 3.0])?.to_device(&device, DType::F16)?;
/// let b = Tensor::from_f32(&device, DType::F16, &[1.0; 4], &[2, 2])?;
/// let plan = Matmul::new().plan(&device, (&a, &b))?;
/// let mut c = plan.new_output((&a, &b))?;
/// plan.run(&device.default_stream(), (&a, &b), &mut c)?;
/// assert_eq!(c.to_f32()?, [2.0, 2.0, 3.0, 3.0]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
pub struct MatmulPlan {
    options: Options,
    plan: OwnedPlan<Problem>,
}

/// The grouped GEMM of a mixture of experts (MoE): `activation(A B[g] + bias[g])` for each group `g` of rows of `A`,
/// summed in f32.
///
/// `A` is `[M, K]` tokens, sorted by expert, of f16, bf16 or f32. `B` is `[G, K, N]` of the same type, or a
/// [`QuantizedView`](crate::QuantizedView) of block FP8, MXFP4 or NVFP4. `offsets` is `[G]` of i32, with the end of each
/// group. The output is `[M, N]`, with zeros after the last group. The offsets are read on the device, so one plan or
/// graph serves every routing. An `(a, b, offsets)` tuple converts into [`GroupedInputs`](crate::GroupedInputs), which
/// also takes a bias and rows to gather.
///
/// # Errors
/// [`Error::InvalidArgument`](crate::Error::InvalidArgument) names the input whose shape, type or device is wrong: `a`,
/// `b`, `offsets`, `bias`, `gather`, `scale_b` or `scale_block`. Offsets that decrease or pass `M` are an error too, and
/// so is a row to gather that does not exist.
///
/// # Examples
/// ```
/// use flashcore_api::{DType, Device, GroupedMatmul, Tensor};
///
/// let device = Device::best()?;
/// let tokens = Tensor::from_f32(&device, DType::F16, &[1.0, 2.0, 3.0], &[3, 1])?;
/// let experts = Tensor::from_f32(&device, DType::F16, &[10.0, 20.0, 30.0], &[3, 1, 1])?;
/// // Two tokens for the first expert, none for the second, and one for the third.
/// let offsets = Tensor::from_slice(&device, &[2, 2, 3], &[3])?;
/// let out = GroupedMatmul::new().run(&device, (&tokens, &experts, &offsets))?;
/// assert_eq!(out.to_f32()?, [10.0, 20.0, 90.0]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
///
/// With an expert that stays in MXFP4:
///
/// ```
/// use flashcore_api::{DType, Device, GroupedMatmul, QuantizedView, Tensor};
///
/// let device = Device::best()?;
/// // One output and 32 inputs. Each byte holds 1.0 in its low half and 6.0 in its high half, and their scale is 2⁻¹.
/// let values = Tensor::from_bytes(&device, DType::E2M1x2, &[0x72; 16], &[1, 1, 16])?;
/// let scales = Tensor::from_bytes(&device, DType::E8M0, &[126], &[1, 1, 1])?;
/// let experts = QuantizedView::new(&values, &scales, [1, 32]).transpose();
/// let token = Tensor::from_f32(&device, DType::BF16, &[1.0; 32], &[1, 32])?;
/// let offsets = Tensor::from_slice(&device, &[1], &[1])?;
/// let out = GroupedMatmul::new().run(&device, (&token, experts, &offsets))?;
/// assert_eq!(out.to_f32()?, [16.0 * (1.0 + 6.0) / 2.0]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GroupedMatmul {
    options: Options,
    policy: Policy,
}

impl GroupedMatmul {
    /// Makes the first half of `B`'s columns gates: each is activated, and multiplied by its partner in the second
    /// half. The output has half as many columns. With [`Activation::Silu`](crate::Activation::Silu) this is SwiGLU.
    pub fn gated(mut self) -> Self {
        self.options.gated = true;
        self
    }
}

/// A [`GroupedMatmul`] with its kernel chosen and compiled. The same plan and input give the same bits.
///
/// ```
/// use flashcore_api::{Activation, DType, Device, GroupedInputs, GroupedMatmul, Tensor};
///
/// let device = Device::best()?;
/// let tokens = Tensor::from_f32(&device, DType::F16, &[1.0, -1.0], &[2, 1])?;
/// // One expert with a gate of 2 and a partner of 3, for the second token and then the first.
/// let expert = Tensor::from_f32(&device, DType::F16, &[2.0, 3.0], &[1, 1, 2])?;
/// let offsets = Tensor::from_slice(&device, &[2], &[1])?;
/// let order = Tensor::from_slice(&device, &[1, 0], &[2])?;
/// let inputs = GroupedInputs::new(&tokens, &expert, &offsets).gather(&order);
///
/// let plan = GroupedMatmul::new().activation(Activation::Relu).gated().plan(&device, inputs)?;
/// let mut out = plan.new_output(inputs)?;
/// plan.run(&device.default_stream(), inputs, &mut out)?;
/// plan.check()?;
/// assert_eq!(out.to_f32()?, [0.0, 6.0]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
pub struct GroupedMatmulPlan {
    options: Options,
    plan: OwnedPlan<Problem>,
}

impl GroupedMatmulPlan {
    /// As [`AttentionPlan::check`](crate::AttentionPlan::check), for a bad offset or index. Such a run stays within its
    /// tensors, and where its groups are of rows, its whole output is NaN.
    pub fn check(&self) -> Result<()> {
        self.plan.check()
    }
}
