//! The CPU's kernels. The tuned one is in parts, of which each imports only those before it:
//!
//! - `key_sums`: the gradients of one KV head's keys and values, while they are summed.
//! - `facts`: the `lse` and the delta of a block's rows.
//! - `panels`: a block of queries in the forms that the five products take.
//! - `passes`: the passes over its keys that refine its rows' facts.
//! - `scores`: from dot products to weights and their gradients.
//! - `tables` and `mask_sums`: the gradients of what a score rule looks up, and of a mask.
//! - `product`: a product of small matrices that can store straight into a gradient.
//! - `schedule`: how a call is cut into tasks.
//! - `task` and `padding`: what one task computes and where that goes, and the rows that none has.
//! - `partials`: the sums that a unit's splits leave, and their merge.
//! - `band`: a task with queries along the vector lanes, which serves every call.
//! - `short_scores` and `short`: a task with keys along the lanes, for few queries or few keys.
//! - `tiled`: its configurations, and a run.

mod band;
mod facts;
mod key_sums;
mod mask_sums;
mod padding;
mod panels;
mod partials;
mod passes;
mod portable;
mod product;
mod schedule;
mod scores;
mod short;
mod short_scores;
mod tables;
mod task;
mod tiled;

use flashcore_runtime::cpu::Cpu;
use flashcore_runtime::{Candidate, Scope};

use super::problem::Backward;

pub(super) fn candidates<'a>(problem: &Backward, cpu: &Cpu, scope: Scope) -> Vec<Candidate<'a, Backward>> {
    let mut candidates = tiled::candidates(problem, cpu, scope);
    candidates.push(portable::candidate());
    candidates
}
