//! Checks FlashCore's kernels and races them against their peers. `docs/performance.md` has the method.

pub mod case;
pub mod device;
pub mod inputs;
pub mod machine;
#[cfg(doctest)]
mod manual;
pub mod nsight;
pub mod operation;
mod operations;
pub mod pack;
mod quantized;
pub mod race;
pub mod report;
pub mod results;
pub mod roofline;
mod settings;
pub mod suites;
pub mod workload;
