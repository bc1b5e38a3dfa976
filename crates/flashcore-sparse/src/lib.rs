//! Block-sparse matrices, their files, and the kernels that can serve their products. It never chooses among them.
//!
//! Only what `flashcore-api` re-exports is stable.

mod call;
mod cpu;
mod definition;
mod entries;
mod fallible;
#[cfg(feature = "files")]
pub mod files;
mod gpu;
mod index_list;
mod matrix;
mod memo;
mod operand;
mod operation;
mod options;
mod passes;
mod pattern;
mod problem;
mod product;
mod prune;
mod quantization;
pub mod reference;
mod regroup;
mod round;
mod routing;
pub mod sample;
mod schedule;

pub use call::{Call, GroupedInputs, Operands};
pub use gpu::*;
pub use matrix::BsrMatrix;
pub use operand::{BsrTensor, BsrView, Factor, MatmulInputs, QuantizedView};
pub use options::{Activation, Options};
pub use pattern::{Index, Pattern};
pub use problem::Problem;
pub use prune::Keep;
pub use regroup::BLOCK_CHOICES;
pub use round::round_all;
pub use routing::{Permute, PermuteCall, Unpermute, UnpermuteCall};

/// Products on the CPU that read a caller's CSR or COO indices in place, for a framework whose tensors own them.
pub mod scattered {
    pub use crate::cpu::{EntriesView, multiply_entries, multiply_entry_pair, sample_entries};
    pub use crate::entries::{Entries, Groups};
    pub use crate::index_list::IndexList;
}
