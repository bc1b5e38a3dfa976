//! The CPU's kernels.
//!
//! `blocked` and `csr` cut a product into tasks, and `grouped` cuts a grouped product into products. The inner loops
//! are in `tiles`, `thin`, `flat` and `csr_rows`. They read the left factor where it lies, and the right one from
//! `panels`.

mod blocked;
mod blocking;
mod candidates;
mod csr;
mod csr_rows;
mod epilogue;
mod flat;
mod grouped;
mod method;
mod panels;
mod portable;
mod slab;
mod task;
mod thin;
mod tiles;
mod work;

pub(crate) use candidates::candidates;
