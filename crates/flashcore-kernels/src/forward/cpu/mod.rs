//! The CPU's kernels. The tuned one is in parts, of which each imports only those before it:
//!
//! - `softmax`: the running softmax of a fragment of scores.
//! - `task`: what a thread is given, and where its rows go.
//! - `panels` and `prefill`: one task of many queries.
//! - `gemv` and `decode`: one task of a few queries.
//! - `schedule`: how a call is cut into blocks of queries.
//! - `splits`: how the keys of long blocks are cut further.
//! - `tiled`: its configurations, and a run.

mod decode;
mod gemv;
mod panels;
mod portable;
mod prefill;
mod schedule;
mod softmax;
mod splits;
mod task;
mod tiled;

use flashcore_runtime::cpu::Cpu;
use flashcore_runtime::{Candidate, Scope};

use crate::problem::Problem;

pub(super) fn candidates<'a>(problem: &Problem, cpu: &Cpu, scope: Scope) -> Vec<Candidate<'a, Problem>> {
    let mut candidates = tiled::candidates(problem, cpu, scope);
    candidates.push(portable::candidate());
    candidates
}
