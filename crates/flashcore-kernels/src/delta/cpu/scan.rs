//! Carries some columns of one head's state through the chunks of a sequence. The columns are independent.

use std::ops::Range;

use flashcore_runtime::cpu::{Arena, Scratch, Simd, outlined};

use super::chunk::{Chunk, Upcoming};
use super::matrix::{Matrix, add_combination, scale};
use super::transfer::{CHUNK, Span};
use crate::delta::call::{Call, Outputs};
use crate::delta::host::Sequence;
use crate::delta::problem::Problem;

/// The part of a call that one scan has.
#[derive(Clone)]
pub(super) struct Track {
    pub sequence: Sequence,
    pub head: usize,
    pub columns: Range<usize>,
}

impl Track {
    /// The chunk that starts at the token `start`. It is empty outside the sequence.
    #[inline(always)]
    pub fn chunk(&self, start: usize) -> Span {
        let Sequence { batch, end, .. } = self.sequence;
        let len = if self.sequence.tokens().contains(&start) { CHUNK.min(end - start) } else { 0 };
        Span { batch, head: self.head, start, len, first_column: self.columns.start }
    }

    /// Its part of an entry of some states.
    #[inline(always)]
    pub fn state(&self, problem: &Problem, slot: usize) -> Span {
        Span { batch: slot, head: self.head, start: 0, len: problem.key_dim, first_column: self.columns.start }
    }
}

pub(super) struct Scan<'a, S: Simd> {
    pub chunk: Chunk<'a, S>,
    pub state: Matrix<'a, S>,
    /// A row of residuals for each token of the chunk, and then one of outputs.
    pub results: Matrix<'a, S>,
    pub updates: Matrix<'a, S>,
}

impl<'a, S: Simd> Scan<'a, S> {
    pub fn bytes(problem: &Problem, columns: usize) -> usize {
        Chunk::<S>::bytes(problem) + Matrix::<S>::bytes(problem.key_dim + 3 * CHUNK, columns)
    }

    pub fn new(arena: &mut Arena<'a>, problem: &Problem, columns: usize) -> Self {
        let mut rows = Matrix::new(arena, problem.key_dim + 3 * CHUNK, columns);
        let [state, results, updates] = [problem.key_dim, 2 * CHUNK, CHUNK].map(|count| rows.split_off(count));
        Self { chunk: Chunk::new(arena, problem), state, results, updates }
    }

    /// Takes the state over the chunk at `start`, and leaves that chunk's residuals and updates. It writes the chunk's
    /// output if it is given `outputs`.
    ///
    /// # Safety
    /// The call is in host memory, the outputs and the track are its own, and the track's sequence has this token.
    #[inline(always)]
    pub unsafe fn step(&mut self, simd: S, call: &Call, track: &Track, start: usize, outputs: Option<&Outputs>) {
        outlined(
            simd,
            #[inline(always)]
            || {
                let Self { chunk, state, results, updates } = self;
                let span = track.chunk(start);
                let len = span.len;
                // SAFETY: the caller's promise.
                unsafe {
                    chunk.load(simd, call, span);
                    results.read(simd, &call.v, span);
                }
                let readers = if outputs.is_some() { 2 * len } else { len };
                results.clear(len..readers);
                results.add_product(simd, readers, &chunk.readers, state);
                chunk.solve(simd, results, updates);
                if let Some(outputs) = outputs {
                    let mut out = results.part(len..2 * len);
                    for token in 0..len {
                        let scores = &chunk.query_scores[token][..=token];
                        add_combination(simd, out.row_mut(token), scores, updates.rows_from(0));
                        scale(simd, out.row_mut(token), call.scale);
                    }
                    // SAFETY: the caller's promise, and no other track has these elements.
                    unsafe { out.write(simd, &outputs.out, span) };
                }
                let values = match outputs {
                    Some(outputs) => &[&call.v, &outputs.out][..],
                    None => &[&call.v],
                };
                let next = Upcoming {
                    call,
                    span: track.chunk(start + CHUNK),
                    keys: &[],
                    values,
                    columns: track.columns.len(),
                };
                chunk.advance(simd, state, [&chunk.writers, updates], len, &next);
            },
        );
    }
}

/// The chunked forward pass of one track.
///
/// # Safety
/// The call is in host memory, and has no state for each token. The outputs and the track are its own.
#[inline(always)]
pub(super) unsafe fn run<S: Simd>(simd: S, call: &Call, outputs: &Outputs, track: &Track) {
    let problem = &call.problem;
    let mut scratch = Scratch::new(Scan::<S>::bytes(problem, track.columns.len()));
    let mut scan = Scan::new(&mut scratch.arena(), problem, track.columns.len());
    let state_span = track.state(problem, track.sequence.slot);
    // SAFETY: the caller's promise.
    unsafe {
        scan.state.read_state(simd, outputs.first_states(call), state_span);
        for start in track.sequence.tokens().step_by(CHUNK) {
            scan.step(simd, call, track, start, Some(outputs));
        }
        if let Some(states) = &outputs.state {
            scan.state.write(simd, states, state_span);
        }
    }
}
