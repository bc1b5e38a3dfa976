//! The CPU's kernels.
//!
//! `blocked` and `csr` cut a product into tasks, and `grouped` cuts a grouped product into products. The inner loops
//! are in `gemm`, `bsr_gemm`, `gemv`, `block_gemv`, `wide_gemv` and `csr`. They take the left factor from `lhs`, mostly where it lies, and
//! the right one packed by `rhs`. SpMM, SDDMM, SpGEMM and dense products all go through them.
//!
//! Quantized weights are always the left factor. `codes` widens them: in registers for `scaled_gemv` and `scaled_axpy`, and into an LHS
//! panel in L1 for the other loops, by way of `dequantize`.

mod block_gemv;
mod blocked;
mod blocking;
mod bsr_gemm;
mod candidates;
mod codes;
mod csr;
mod dequantize;
mod epilogue;
mod gemm;
mod gemv;
mod grouped;
mod lhs;
mod method;
mod portable;
mod rhs;
mod scaled_axpy;
mod scaled_gemv;
mod scales;
mod store;
mod task;
mod weights;
mod wide_gemv;
mod work;

pub(crate) use candidates::candidates;
pub use csr::{EntriesView, multiply_entries, multiply_entry_pair, sample_entries};
