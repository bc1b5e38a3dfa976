//! The CPU's kernels, which compute in f32 for every type. The tuned ones are in parts, of which each imports only those
//! before it:
//!
//! - `matrix` and `transfer`: a task's matrices, and their way from and to the call's tensors.
//! - `chunk`: the chunked form's equations, and all of a chunk that the state has no part in.
//! - `scan` and `recurrent`: a state's way through a sequence, a chunk or a token at a time.
//! - `forward`: the forward pass's configurations and tasks.
//! - `reverse_scan`, `key_gradients` and `segment`: the way back, and the gradients that are found on it.
//! - `backward`: the backward pass's checkpoints and tasks.

mod backward;
mod chunk;
mod forward;
mod key_gradients;
mod matrix;
mod portable;
mod recurrent;
mod reverse_scan;
mod scan;
mod segment;
mod transfer;

use flashcore_runtime::Candidate;
use flashcore_runtime::cpu::Cpu;

use super::problem::{Backward, Problem};

pub(super) fn candidates<'a>(problem: &Problem, cpu: &Cpu) -> Vec<Candidate<'a, Problem>> {
    let mut candidates = forward::candidates(problem, cpu);
    candidates.push(portable::candidate());
    candidates
}

pub(super) fn backward_candidates<'a>(cpu: &Cpu) -> Vec<Candidate<'a, Backward>> {
    let mut candidates = backward::candidates(cpu);
    candidates.push(portable::candidate());
    candidates
}
