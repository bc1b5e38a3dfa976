//! The CPU's kernels.

mod append;
mod cache_rows;
mod decode;
mod host;
mod merge;
mod portable;
mod prefill;
mod scores;
mod tiled;

pub(crate) use append::append;
use flashcore_runtime::Scope;
use flashcore_runtime::cpu::Cpu;
pub(crate) use host::{Host, Query};
pub(crate) use merge::merge;

use crate::{Candidate, Problem};

pub(crate) fn candidates<'a>(problem: &'a Problem, cpu: &'a Cpu, scope: Scope) -> Vec<Candidate<'a>> {
    tiled::candidates(problem, cpu, scope).chain([portable::candidate(cpu)]).collect()
}
