//! The gated delta rule, which is the linear attention of Gated DeltaNet (arXiv 2412.06464) and of Kimi Delta Attention
//! (arXiv 2510.26692). Each head keeps a state `S` of key size × value size in f32, and for each token:
//!
//! ```text
//! S ← diag(exp g) S
//! S ← S + β k (v − Sᵀk)ᵀ
//! out = scale · Sᵀq
//! ```

mod call;
mod cpu;
mod fault;
mod gpu;
mod host;
mod inputs;
mod operation;
mod problem;
mod reference;

pub use call::{BackwardCall, Call, Form, GradientViews, Outputs};
pub use inputs::{DeltaBackwardInputs, DeltaGradientsMut, DeltaInputs, Options};
pub use problem::{Backward, Decay, L2_EPSILON, MAX_HEAD_DIM, Problem, StateLayout, States};
pub use reference::{Deviation, error_bound};
