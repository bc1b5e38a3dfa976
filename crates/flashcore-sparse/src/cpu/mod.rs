//! The CPU's kernels.
//!
//! `blocked` and `csr` cut a product into tasks, and `grouped` cuts a grouped product into products. The inner loops
//! are in `gemm`, `gemv`, `block_gemv` and `csr_rows`. They take the left factor from `lhs`, mostly where it lies, and
//! the right one packed by `rhs`. SpMM, SDDMM, SpGEMM and dense products all go through them.

mod block_gemv;
mod blocked;
mod blocking;
mod candidates;
mod csr;
mod csr_rows;
mod epilogue;
mod gemm;
mod gemv;
mod grouped;
mod lhs;
mod method;
mod portable;
mod rhs;
mod task;
mod weights;
mod work;

pub(crate) use candidates::candidates;
