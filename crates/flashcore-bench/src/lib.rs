//! Checks FlashCore's kernels and races them against their peers. `docs/performance.md` has the method.

pub mod case;
pub mod compare;
mod inputs;
pub mod machine;
pub mod markdown;
pub mod nsight;
pub mod pack;
pub mod plot;
pub mod publish;
mod python;
pub mod race;
pub mod results;
pub mod suites;
pub mod workload;
