//! The memory that a run's launches leave for each other.

use flashcore_runtime::{Float, apply, device_struct};

use crate::delta::problem::{Decay, Problem};

/// The tokens of a chunk, and the columns of a step of the tensor cores.
pub(super) const CHUNK: usize = 16;
/// The backward pass keeps a checkpoint of the state for each span of this many tokens.
pub(super) const SPAN: usize = 64;
/// Parts take whole cache lines.
const LINE_BYTES: usize = 128;

/// The numbers that `Batch::first_segment` may give to segments of `length` tokens.
pub(super) fn segments(problem: &Problem, length: usize) -> usize {
    match problem.sequences {
        0 => 0,
        sequences if problem.packed => problem.tokens / length + sequences,
        sequences => sequences * problem.tokens.div_ceil(length),
    }
}

/// A number for each part of the workspace: its size, or its address. `params.cuh` says what the parts hold.
#[derive(Clone, Copy, Default)]
#[apply(device_struct)]
pub(super) struct Workspace {
    pub records: u64,
    pub checkpoints: u64,
    pub errors: u64,
    pub d_queries: u64,
    pub d_keys: u64,
    pub d_betas: u64,
    pub d_gates: u64,
    pub states: u64,
    pub d_values: u64,
}

impl Workspace {
    /// The sizes of what every backward pass has. Its rows are of the type `partial`, and dβ comes in `key_parts` parts.
    pub fn for_gradients(problem: &Problem, partial: Float, key_parts: usize) -> Self {
        let rows = problem.total_tokens() * problem.value_heads;
        let padded = |columns: usize| (rows * columns.next_multiple_of(CHUNK) * partial.size()) as u64;
        let sums = (rows * key_parts * size_of::<f32>()) as u64;
        Self {
            errors: padded(problem.value_dim),
            d_queries: padded(problem.key_dim),
            d_keys: padded(problem.key_dim),
            d_betas: sums,
            d_gates: if problem.decay == Decay::PerHead { sums } else { 0 },
            ..Self::default()
        }
    }

    /// Lays parts of these sizes end to end from `start`. Returns their addresses, and the address behind the last.
    pub fn place(self, start: u64) -> (Self, u64) {
        let mut end = start;
        let mut next = |bytes: u64| {
            let address = end;
            end += bytes.next_multiple_of(LINE_BYTES as u64);
            address
        };
        let addresses = Self {
            records: next(self.records),
            checkpoints: next(self.checkpoints),
            errors: next(self.errors),
            d_queries: next(self.d_queries),
            d_keys: next(self.d_keys),
            d_betas: next(self.d_betas),
            d_gates: next(self.d_gates),
            states: next(self.states),
            d_values: next(self.d_values),
        };
        (addresses, end)
    }
}
