//! Fused attention and block-sparse matrix products, on NVIDIA GPUs and on CPUs.
//!
//! ```
//! use flashcore_api::{Attention, DType, Device, Tensor};
//!
//! let device = Device::best()?;
//! let [q, k, v] = [0.1, 0.2, 0.3].map(|x| Tensor::from_f32(&device, DType::F16, &[x; 8 * 128 * 64], &[1, 8, 128, 64]));
//! let result = Attention::new().causal().run(&device, (&q?, &k?, &v?))?;
//! assert!((result.out.to_f32()?[0] - 0.3).abs() < 1e-3);
//! # Ok::<(), flashcore_api::Error>(())
//! ```
//!
//! [`Attention`] and [`Matmul`] each have two forms. `run` allocates the output and keeps recent plans for you.
//! `plan` chooses and compiles a kernel once; the plan's runs then take your stream and output, allocate nothing, and
//! can be captured in a CUDA graph. A [`PlanCache`] makes and keeps such plans for shapes that are not known ahead.

mod attention;
mod dispatch;
mod matmul;
mod plan_cache;
mod tuning;

pub use attention::{Attention, AttentionOutput, AttentionPlan, merge};
pub use flashcore_kernels::{Alignment, AttentionInputs, CacheUpdate, Layout};
pub use flashcore_runtime::{DType, Device, Element, Error, Mistake, Result, Stream, Tensor, View, ViewMut, bf16, f16};
pub use flashcore_sparse::{Activation, BsrMatrix, BsrTensor, BsrView, Factor, Index, Keep, MatmulInputs, Pattern};
pub use matmul::{Matmul, MatmulPlan};
pub use plan_cache::PlanCache;
pub use tuning::{Trial, Tuner, TuningReport};
