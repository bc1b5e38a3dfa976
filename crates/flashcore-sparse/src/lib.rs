//! Block-sparse matrices, their files, and the kernels that can serve their products. It never chooses among them.
//!
//! Only what `flashcore-api` re-exports is stable.

mod call;
mod cpu;
#[cfg(feature = "files")]
pub mod files;
mod gpu;
mod matrix;
mod operand;
mod operation;
mod options;
mod pattern;
mod problem;
mod prune;
pub mod reference;
mod regroup;
pub mod sample;
mod schedule;

pub use call::{Call, Operands};
pub use gpu::FILES;
pub use matrix::{BsrMatrix, round_all};
pub use operand::{BsrTensor, BsrView, Factor, MatmulInputs};
pub use options::{Activation, Options};
pub use pattern::{Index, Pattern};
pub use problem::Problem;
pub use prune::Keep;
pub use regroup::BLOCK_CHOICES;
