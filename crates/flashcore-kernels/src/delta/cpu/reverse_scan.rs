//! Carries the gradient of some columns of one head's state back through the chunks of a sequence.
//!
//! In the terms of `chunk.rs`, with `dS` the gradient of the state after the chunk and `dO` that of the unscaled output:
//!
//! ```text
//! duⱼ = dSᵀ writerⱼ + Σ_{i≥j} query_score(i, j) dOᵢ + Σ_{i>j} key_score(i, j) drᵢ       drⱼ = βⱼ duⱼ = dvⱼ
//! dS ← diag(W(n − 1, −1)) dS + readersᵀ [dr; dO]
//! ```
//!
//! None of this needs the state itself.

use flashcore_runtime::cpu::{Arena, Simd, outlined, transpose};

use super::chunk::{Chunk, Triangle, Upcoming};
use super::matrix::{Matrix, add_combination, scale, scale_into};
use super::scan::Track;
use super::transfer::CHUNK;
use crate::delta::call::{BackwardCall, GradientViews};
use crate::delta::problem::Problem;

pub(super) struct ReverseScan<'a, S: Simd> {
    pub d_state: Matrix<'a, S>,
    /// A row of `dr` for each token of the chunk, and then one of `dO`.
    pub d_results: Matrix<'a, S>,
    pub d_updates: Matrix<'a, S>,
}

impl<'a, S: Simd> ReverseScan<'a, S> {
    pub fn bytes(problem: &Problem, columns: usize) -> usize {
        Matrix::<S>::bytes(problem.key_dim + 3 * CHUNK, columns)
    }

    pub fn new(arena: &mut Arena<'a>, problem: &Problem, columns: usize) -> Self {
        let mut rows = Matrix::new(arena, problem.key_dim + 3 * CHUNK, columns);
        let [d_state, d_results, d_updates] = [problem.key_dim, 2 * CHUNK, CHUNK].map(|count| rows.split_off(count));
        Self { d_state, d_results, d_updates }
    }

    /// Loads the chunk at `start`, and finds the gradients of its updates and residuals by back substitution.
    ///
    /// # Safety
    /// The call is in host memory, the track is its own, and the track's sequence has this token.
    #[inline(always)]
    pub unsafe fn solve(&mut self, simd: S, call: &BackwardCall, track: &Track, start: usize, chunk: &mut Chunk<S>) {
        outlined(
            simd,
            #[inline(always)]
            || {
                let Self { d_state, d_results, d_updates } = self;
                let span = track.chunk(start);
                let len = span.len;
                // SAFETY: the caller's promise.
                unsafe {
                    chunk.load(simd, &call.forward, span);
                    d_results.part(len..2 * len).read(simd, &call.d_out, span);
                }
                for token in 0..len {
                    scale(simd, d_results.row_mut(len + token), call.forward.scale);
                }
                d_updates.clear(0..len);
                d_updates.add_product(simd, len, &chunk.writers, d_state);
                let key_scores = transposed(simd, &chunk.key_scores);
                let query_scores = transposed(simd, &chunk.query_scores);
                for token in 0..len {
                    let d_out = d_results.rows_from(len + token);
                    add_combination(simd, d_updates.row_mut(token), &query_scores[token][token..len], d_out);
                }
                for token in (0..len).rev() {
                    let d_update = d_updates.row_mut(token);
                    add_combination(simd, d_update, &key_scores[token][token + 1..len], d_results.rows_from(token + 1));
                    scale_into(simd, d_results.row_mut(token), chunk.tokens.beta[token], d_update);
                }
            },
        );
    }

    /// Takes the state's gradient back over the chunk that it has just solved. It prefetches the rows of the chunk before,
    /// those of `gradients` among them.
    #[inline(always)]
    pub fn retreat(
        &mut self,
        simd: S,
        call: &BackwardCall,
        gradients: Option<&GradientViews>,
        (track, start): (&Track, usize),
        chunk: &Chunk<S>,
    ) {
        let (keys, values) = match gradients {
            Some(gradients) => (&[&gradients.d_q, &gradients.d_k][..], &[&call.d_out, &gradients.d_v][..]),
            None => (&[][..], &[&call.d_out][..]),
        };
        let span = track.chunk(start.wrapping_sub(CHUNK));
        let next = Upcoming { call: &call.forward, span, keys, values, columns: track.columns.len() };
        chunk.advance(simd, &mut self.d_state, [&chunk.readers, &self.d_results], 2 * chunk.len, &next);
    }
}

#[inline(always)]
fn transposed<S: Simd>(simd: S, triangle: &Triangle) -> Triangle {
    let mut result = Triangle::default();
    transpose(simd, [CHUNK; 2], (triangle.as_flattened(), CHUNK), (result.as_flattened_mut(), CHUNK));
    result
}
