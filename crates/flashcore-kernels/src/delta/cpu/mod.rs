//! The CPU's kernels.

mod portable;

use flashcore_runtime::cpu::Cpu;
use flashcore_runtime::{Candidate, Scope};

use super::problem::{Backward, Problem};

pub(super) fn candidates<'a>(_: &Problem, _: &Cpu, _: Scope) -> Vec<Candidate<'a, Problem>> {
    vec![portable::candidate()]
}

pub(super) fn backward_candidates<'a>(_: &Backward, _: &Cpu, _: Scope) -> Vec<Candidate<'a, Backward>> {
    vec![portable::candidate()]
}
