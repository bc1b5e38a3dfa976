//! The GPU's kernels.

use flashcore_runtime::check::invalid;
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Candidate, Mistake, Result, Scope};

use super::problem::{Backward, Problem};

pub(super) fn candidates<'a>(_: &Problem, _: Specs, _: Scope) -> Result<Vec<Candidate<'a, Problem>>> {
    Err(invalid(Mistake::Device, "device", "the CPU", "a GPU"))
}

pub(super) fn backward_candidates<'a>(_: &Backward, _: Specs, _: Scope) -> Result<Vec<Candidate<'a, Backward>>> {
    Err(invalid(Mistake::Device, "device", "the CPU", "a GPU"))
}
