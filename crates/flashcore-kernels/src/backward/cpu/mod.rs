//! The CPU's kernels. The tuned one is in parts, of which each imports only those before it:
//!
//! - `key_sums`: the gradients of one KV head's keys and values, while they are summed.
//! - `panels`: a block of queries in the forms that the five products take.
//! - `passes`: the passes over its keys that refine its rows' facts.
//! - `scores`: from dot products to weights and their gradients.
//! - `tables`: the gradients of what a score rule looks up.
//! - `band`: one block of queries against all its keys.
//! - `tiled`: its configurations, and a run.

mod band;
mod key_sums;
mod panels;
mod passes;
mod portable;
mod scores;
mod tables;
mod tiled;

use flashcore_runtime::cpu::Cpu;
use flashcore_runtime::{Candidate, Scope};

use super::problem::Backward;

pub(super) fn candidates<'a>(problem: &Backward, cpu: &Cpu, scope: Scope) -> Vec<Candidate<'a, Backward>> {
    let mut candidates = tiled::candidates(problem, cpu, scope);
    candidates.push(portable::candidate());
    candidates
}
