//! Fused attention, the gated delta rule and block-sparse matrix products, on NVIDIA GPUs and on CPUs.
//!
//! ```
//! use flashcore_api::{Attention, DType, Device, Tensor};
//!
//! let device = Device::best()?;
//! let filled = |value| Tensor::from_f32(&device, DType::F16, &[value; 8 * 128 * 64], &[1, 8, 128, 64]);
//! let result = Attention::new().causal().run(&device, (&filled(0.1)?, &filled(0.2)?, &filled(0.3)?))?;
//! assert!((result.out.to_f32()?[0] - 0.3).abs() < 1e-3);
//! # Ok::<(), flashcore_api::Error>(())
//! ```
//!
//! [`Attention`], [`DeltaRule`], [`Matmul`] and [`GroupedMatmul`] each have two forms. `run` allocates the output and
//! keeps recent plans.
//! `plan` chooses and compiles a kernel once; the plan's runs then take your stream and output, allocate
//! nothing, and can be captured in a [`Graph`]. A [`PlanCache`] makes and keeps such plans for shapes that are not
//! known ahead.
//! [`Attention::backward`] and [`Attention::plan_backward`] are the same two forms for training, and [`rules`] has
//! score and mask functions of your own.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

mod attention;
mod attention_plan;
mod backward;
mod delta_rule;
mod matmul;
mod plan;
mod plan_cache;
mod plan_lru;
mod policy;
mod routing;
pub mod rules;
mod table;
mod tuning;

pub use attention::Attention;
pub use attention_plan::{AttentionOutput, AttentionPlan, merge};
pub use backward::{BackwardPlan, Gradients};
pub use delta_rule::{DeltaBackwardPlan, DeltaGradients, DeltaOutput, DeltaPlan, DeltaRule};
#[doc(hidden)]
pub use flashcore_kernels::MergeParts;
pub use flashcore_kernels::delta::{DeltaBackwardInputs, DeltaGradientsMut, DeltaInputs, StateLayout};
pub use flashcore_kernels::{
    Alignment, AttentionInputs, BackwardInputs, CacheUpdate, GradientsMut, Input, InputKind, Layout, Rotary,
};
pub use flashcore_runtime::{
    DType, Device, Element, Error, Graph, Mistake, Result, Stream, Tensor, View, ViewMut, bf16, f16,
};
#[doc(hidden)]
pub use flashcore_sparse::scattered;
pub use flashcore_sparse::{
    Activation, BsrMatrix, BsrTensor, BsrView, Factor, GroupedInputs, Index, Keep, MatmulInputs, Pattern, QuantizedView,
};
pub use matmul::{GroupedMatmul, GroupedMatmulPlan, Matmul, MatmulPlan};
pub use plan_cache::PlanCache;
pub use tuning::{Trial, Tuner, TuningReport};
