//! The gradients of a segment, which is a run of chunks of one sequence.
//!
//! A scan from the segment's first state keeps each chunk's state and residuals. A reverse scan then meets them again.

use std::ops::Range;

use flashcore_runtime::View;
use flashcore_runtime::cpu::{Arena, Simd};

use super::key_gradients::KeyGradients;
use super::matrix::{Matrix, add_scaled, dot, scale, scale_into};
use super::reverse_scan::ReverseScan;
use super::scan::{Scan, Track};
use super::transfer::{CHUNK, Span};
use crate::delta::call::{BackwardCall, GradientViews};
use crate::delta::host::write_row;
use crate::delta::problem::{Decay, Problem};

/// An entry of some states. Without the states it is zero to read, and is not written.
pub(super) type Entry<'a> = (Option<&'a View<'a>>, usize);

/// A segment of one value head.
pub(super) struct Segment<'a> {
    /// It has all columns.
    pub track: Track,
    pub tokens: Range<usize>,
    pub state_before: Entry<'a>,
    pub d_state_after: Entry<'a>,
    pub d_state_before: Entry<'a>,
}

/// A task's memory for the segments of a key head's value heads, which it takes in their order.
pub(super) struct Workspace<'a, S: Simd> {
    scan: Scan<'a, S>,
    reverse: ReverseScan<'a, S>,
    keys: KeyGradients<'a, S>,
    /// Of each chunk.
    transposed_states: Matrix<'a, S>,
    residuals: Matrix<'a, S>,
    /// The gradients of the normalised queries and keys, summed over the value heads so far.
    group_sums: [Matrix<'a, S>; 2],
}

impl<'a, S: Simd> Workspace<'a, S> {
    fn summed_rows(problem: &Problem, chunks: usize) -> usize {
        if problem.group_size() > 1 { chunks * CHUNK } else { 0 }
    }

    /// For segments of up to so many chunks.
    pub fn bytes(problem: &Problem, chunks: usize) -> usize {
        let Problem { key_dim, value_dim, .. } = *problem;
        Scan::<S>::bytes(problem, value_dim)
            + ReverseScan::<S>::bytes(problem, value_dim)
            + KeyGradients::<S>::bytes(problem)
            + Matrix::<S>::bytes(chunks * value_dim + 2 * Self::summed_rows(problem, chunks), key_dim)
            + Matrix::<S>::bytes(chunks * CHUNK, value_dim)
    }

    pub fn new(arena: &mut Arena<'a>, problem: &Problem, chunks: usize) -> Self {
        let Problem { key_dim, value_dim, .. } = *problem;
        Self {
            scan: Scan::new(arena, problem, value_dim),
            reverse: ReverseScan::new(arena, problem, value_dim),
            keys: KeyGradients::new(arena, problem),
            transposed_states: Matrix::new(arena, chunks * value_dim, key_dim),
            residuals: Matrix::new(arena, chunks * CHUNK, value_dim),
            group_sums: [(); 2].map(|()| Matrix::new(arena, Self::summed_rows(problem, chunks), key_dim)),
        }
    }

    /// # Safety
    /// The call is in host memory, and the gradients, the segment and its entries are its own. No other thread has this
    /// segment of any head of the group, or writes its entries.
    #[inline(always)]
    pub unsafe fn run(&mut self, simd: S, call: &BackwardCall, gradients: &GradientViews, segment: &Segment) {
        let Segment { track, tokens, state_before, d_state_after, d_state_before } = segment;
        let problem = &call.forward.problem;
        let state_rows = |chunk: usize| chunk * problem.value_dim..(chunk + 1) * problem.value_dim;
        let token_rows = |chunk: usize| chunk * CHUNK..(chunk + 1) * CHUNK;
        let starts = tokens.clone().step_by(CHUNK).enumerate();
        // SAFETY: the caller's promise.
        unsafe {
            self.scan.state.read_state(simd, state_before.0, track.state(problem, state_before.1));
            for (index, start) in starts.clone() {
                self.transposed_states.part(state_rows(index)).transpose_from(simd, &self.scan.state);
                self.scan.step(simd, &call.forward, track, start, None);
                self.residuals.part(token_rows(index)).copy_from(&self.scan.results, self.scan.chunk.len);
            }
            self.reverse.d_state.read_state(simd, d_state_after.0, track.state(problem, d_state_after.1));
            for (index, start) in starts.rev() {
                let span = track.chunk(start);
                let Scan { chunk, updates, .. } = &mut self.scan;
                self.reverse.solve(simd, call, track, start, chunk);
                self.reverse.d_results.write(simd, &gradients.d_v, span);
                let residuals = self.residuals.part(token_rows(index));
                for token in 0..span.len {
                    scale_into(simd, updates.row_mut(token), chunk.tokens.beta[token], residuals.row(token));
                    let d_beta = dot(simd, self.reverse.d_updates.row(token), residuals.row(token));
                    write_row(&gradients.d_beta, span.place(token), 0, &[d_beta]);
                }
                self.keys.compute(simd, chunk, &self.reverse, &self.transposed_states.part(state_rows(index)), updates);
                self.reverse.retreat(simd, call, Some(gradients), (track, start), chunk);
                self.write_decay_gradients(simd, problem, &gradients.d_g, span);
                self.add_to_group(simd, problem, gradients, span, index * CHUNK);
            }
            if let Some(states) = d_state_before.0 {
                self.reverse.d_state.write(simd, states, track.state(problem, d_state_before.1));
            }
        }
    }

    /// # Safety
    /// As for [`Self::run`], of a chunk of its segment.
    #[inline(always)]
    unsafe fn write_decay_gradients(&self, simd: S, problem: &Problem, d_g: &View, span: Span) {
        // SAFETY: the caller's promise.
        unsafe {
            if problem.decay == Decay::PerKey {
                return self.keys.d_g.write(simd, d_g, span);
            }
            for token in 0..span.len {
                let mut sum = simd.splat_f32s(0.0);
                for &vector in self.keys.d_g.row(token) {
                    sum = simd.add_f32s(sum, vector);
                }
                write_row(d_g, span.place(token), 0, &[simd.reduce_sum_f32s(sum)]);
            }
        }
    }

    /// Adds the chunk's gradients of the queries and keys to its group's, and after the group's last head writes those.
    ///
    /// # Safety
    /// As for [`Self::run`], of a chunk of its segment.
    #[inline(always)]
    unsafe fn add_to_group(
        &mut self,
        simd: S,
        problem: &Problem,
        gradients: &GradientViews,
        span: Span,
        first_row: usize,
    ) {
        let tokens = &self.scan.chunk.tokens;
        let in_group = span.head % problem.group_size();
        let sides = [(&mut self.keys.d_q, &tokens.q, &gradients.d_q), (&mut self.keys.d_k, &tokens.k, &gradients.d_k)];
        for (((found, normalised, view), sums), factors) in
            sides.into_iter().zip(&mut self.group_sums).zip(&tokens.factors)
        {
            if in_group > 0 {
                for token in 0..span.len {
                    add_scaled(simd, found.row_mut(token), 1.0, sums.row(first_row + token));
                }
            }
            if in_group + 1 < problem.group_size() {
                sums.part(first_row..first_row + CHUNK).copy_from(found, span.len);
                continue;
            }
            if problem.l2_norm {
                for (token, &factor) in factors[..span.len].iter().enumerate() {
                    let along = dot(simd, found.row(token), normalised.row(token));
                    add_scaled(simd, found.row_mut(token), -along, normalised.row(token));
                    scale(simd, found.row_mut(token), factor);
                }
            }
            // SAFETY: the caller's promise.
            unsafe { found.write(simd, view, span.of_head(span.head / problem.group_size())) };
        }
    }
}
