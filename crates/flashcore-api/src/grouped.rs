//! Re-exports the grouped product.

pub use crate::matmul::{GroupedMatmul, GroupedMatmulPlan};
