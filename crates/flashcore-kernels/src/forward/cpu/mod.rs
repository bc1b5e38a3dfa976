//! The CPU's kernels.

mod cache_rows;
mod decode;
mod portable;
mod prefill;
mod scores;
mod tiled;

use flashcore_runtime::cpu::Cpu;
use flashcore_runtime::{Candidate, Scope};

use crate::problem::Problem;

pub(super) fn candidates<'a>(problem: &Problem, cpu: &Cpu, scope: Scope) -> Vec<Candidate<'a, Problem>> {
    let mut candidates = tiled::candidates(problem, cpu, scope);
    candidates.push(portable::candidate());
    candidates
}
