//! Each operation that can be raced: its settings, inputs, work and reference.

pub mod attention;
mod batch;
pub mod delta;
pub mod grouped;
mod mask;
pub mod product;
mod rule;
mod serving;
pub mod training;
