//! The gradients of one chunk's queries, keys and decays, which sum over all columns of the state.
//!
//! In the terms of `chunk.rs` and `reverse_scan.rs`, with `S` the state before the chunk and `dS` the gradient after it:
//!
//! ```text
//! d_readers = [dr; dO] Sᵀ        d_key_score(i, j)   = drᵢ · uⱼ
//! d_writers = U dSᵀ              d_query_score(i, j) = dOᵢ · uⱼ
//! ```
//!
//! The gradient of a token's `g` is the sum of `W ∘ dW` over every product `W` that has its decay as a factor.

use flashcore_runtime::cpu::{Arena, Simd, mul_add, outlined};

use super::chunk::{Chunk, Triangle, compose, fill_dot_products};
use super::matrix::{Matrix, add_scaled, block, for_each_block};
use super::reverse_scan::ReverseScan;
use super::transfer::CHUNK;
use crate::delta::problem::Problem;

pub(super) struct KeyGradients<'a, S: Simd> {
    /// Of the normalised queries.
    pub d_q: Matrix<'a, S>,
    /// Of the normalised keys.
    pub d_k: Matrix<'a, S>,
    /// For each column of the keys.
    pub d_g: Matrix<'a, S>,
    d_readers: Matrix<'a, S>,
    d_writers: Matrix<'a, S>,
    /// The part of `d_k` that comes through the scores of later tokens.
    d_earlier_keys: Matrix<'a, S>,
    /// Of the product of all the chunk's decays, in one row.
    d_total_decay: Matrix<'a, S>,
    transposed_d_state: Matrix<'a, S>,
    d_key_scores: Triangle,
    d_query_scores: Triangle,
}

impl<'a, S: Simd> KeyGradients<'a, S> {
    const TOKEN_ROWS: usize = 7 * CHUNK + 1;

    pub fn bytes(problem: &Problem) -> usize {
        Matrix::<S>::bytes(Self::TOKEN_ROWS + problem.value_dim, problem.key_dim)
    }

    pub fn new(arena: &mut Arena<'a>, problem: &Problem) -> Self {
        let mut rows = Matrix::new(arena, Self::TOKEN_ROWS + problem.value_dim, problem.key_dim);
        Self {
            d_q: rows.split_off(CHUNK),
            d_k: rows.split_off(CHUNK),
            d_g: rows.split_off(CHUNK),
            d_readers: rows.split_off(2 * CHUNK),
            d_writers: rows.split_off(CHUNK),
            d_earlier_keys: rows.split_off(CHUNK),
            d_total_decay: rows.split_off(1),
            transposed_d_state: rows,
            d_key_scores: Triangle::default(),
            d_query_scores: Triangle::default(),
        }
    }

    /// For the chunk that `reverse` has solved, and has not yet retreated over.
    #[inline(always)]
    pub fn compute(
        &mut self,
        simd: S,
        chunk: &Chunk<S>,
        reverse: &ReverseScan<S>,
        transposed_state: &Matrix<S>,
        updates: &Matrix<S>,
    ) {
        outlined(
            simd,
            #[inline(always)]
            || {
                let len = chunk.len;
                let d_results = &reverse.d_results;
                self.transposed_d_state.transpose_from(simd, &reverse.d_state);
                // This reads the state in order, and so comes first to bring it into cache.
                let states = [transposed_state, &self.transposed_d_state];
                sum_products(simd, self.d_total_decay.row_mut(0), states, reverse.d_state.columns());
                self.d_readers.clear(0..2 * len);
                self.d_readers.add_product(simd, 2 * len, d_results, transposed_state);
                self.d_writers.clear(0..len);
                self.d_writers.add_product(simd, len, updates, &self.transposed_d_state);
                for token in 0..len {
                    let d_scores = [&mut self.d_key_scores[token], &mut self.d_query_scores[token]];
                    let rows = [d_results.row(token), d_results.row(len + token)];
                    fill_dot_products(simd, d_scores, rows, updates, token + 1);
                }
                for vector in 0..self.d_q.vectors() {
                    self.through_scores(simd, chunk, vector);
                }
                self.sum_decay_gradients(simd, chunk);
                // A token's score with itself has no decay in it.
                for token in 0..len {
                    let d_score = self.d_query_scores[token][token];
                    add_scaled(simd, self.d_q.row_mut(token), d_score, chunk.tokens.k.row(token));
                    add_scaled(simd, self.d_k.row_mut(token), d_score, chunk.tokens.q.row(token));
                }
            },
        );
    }

    /// Sets one vector of `d_q` and `d_k` to the gradients of each token as a reader, of the state and of earlier tokens,
    /// and one of `d_earlier_keys` to those of the tokens that are read.
    #[inline(always)]
    fn through_scores(&mut self, simd: S, chunk: &Chunk<S>, vector: usize) {
        let len = chunk.len.min(CHUNK);
        let tokens = &chunk.tokens;
        let zero = simd.splat_f32s(0.0);
        let mut keys = [zero; CHUNK];
        let mut pair_decays = [simd.splat_f32s(1.0); CHUNK];
        let mut d_earlier_keys = [zero; CHUNK];
        for token in 0..len {
            let [query, decay] = [tokens.q.at(token, vector), tokens.decays.at(token, vector)];
            keys[token] = tokens.k.at(token, vector);
            let negated_key = simd.neg_f32s(keys[token]);
            let from_start = chunk.from_start.at(token, vector);
            let mut d_negated_key = simd.mul_f32s(self.d_readers.at(token, vector), from_start);
            let mut d_query = simd.mul_f32s(self.d_readers.at(len + token, vector), from_start);
            for earlier in 0..token {
                let pair_decay = compose(simd, pair_decays[earlier], decay);
                pair_decays[earlier] = pair_decay;
                let decayed_key = simd.mul_f32s(keys[earlier], pair_decay);
                let d_key_score = simd.splat_f32s(self.d_key_scores[token][earlier]);
                let d_query_score = simd.splat_f32s(self.d_query_scores[token][earlier]);
                d_negated_key = mul_add(simd, d_key_score, decayed_key, d_negated_key);
                d_query = mul_add(simd, d_query_score, decayed_key, d_query);
                let d_decayed_key = mul_add(simd, d_key_score, negated_key, simd.mul_f32s(d_query_score, query));
                d_earlier_keys[earlier] = mul_add(simd, d_decayed_key, pair_decay, d_earlier_keys[earlier]);
            }
            *self.d_q.at_mut(token, vector) = d_query;
            *self.d_k.at_mut(token, vector) = simd.neg_f32s(d_negated_key);
        }
        for (token, &gradient) in d_earlier_keys[..len].iter().enumerate() {
            *self.d_earlier_keys.at_mut(token, vector) = gradient;
        }
    }

    /// Sets `d_g`, and adds the gradients of each token as a writer to `d_k`.
    ///
    /// A token's decay is in the whole chunk's, in the writers before it, in the readers from it on, and in the pairs that
    /// span it. Each term so has a decay as a factor, and under steep ones no large terms have to cancel.
    #[inline(always)]
    fn sum_decay_gradients(&mut self, simd: S, chunk: &Chunk<S>) {
        let len = chunk.len;
        let tokens = &chunk.tokens;
        for (vector, &d_total_decay) in self.d_total_decay.row(0).iter().enumerate() {
            let mut from_here_on = simd.splat_f32s(0.0);
            for token in (0..len).rev() {
                let net_d_key = simd.sub_f32s(self.d_k.at(token, vector), self.d_earlier_keys.at(token, vector));
                let of_query = simd.mul_f32s(tokens.q.at(token, vector), self.d_q.at(token, vector));
                let of_token = mul_add(simd, tokens.k.at(token, vector), net_d_key, of_query);
                from_here_on = simd.add_f32s(from_here_on, of_token);
                *self.d_g.at_mut(token, vector) = from_here_on;
            }
            let mut before = simd.mul_f32s(d_total_decay, tokens.decays.at(len, vector));
            for token in 0..len {
                let d_g = self.d_g.at_mut(token, vector);
                *d_g = simd.add_f32s(*d_g, before);
                let d_writer = self.d_writers.at(token, vector);
                before = mul_add(simd, chunk.writers.at(token, vector), d_writer, before);
                let as_writer =
                    mul_add(simd, d_writer, chunk.to_end.at(token, vector), self.d_earlier_keys.at(token, vector));
                let d_key = self.d_k.at_mut(token, vector);
                *d_key = simd.add_f32s(*d_key, as_writer);
            }
        }
    }
}

/// `sums = Σⱼ a[j] ∘ b[j]` over so many rows.
#[inline(always)]
fn sum_products<S: Simd>(simd: S, sums: &mut [S::f32s], factors: [&Matrix<S>; 2], rows: usize) {
    for_each_block!(sums.len(), sum_products_of_block(simd, sums, factors, rows));
}

#[inline(always)]
fn sum_products_of_block<S: Simd, const N: usize>(
    first: usize,
    simd: S,
    sums: &mut [S::f32s],
    [a, b]: [&Matrix<S>; 2],
    rows: usize,
) {
    let mut found = [simd.splat_f32s(0.0); N];
    for row in 0..rows {
        let (a, b) = (block::<S, N>(a.row(row), first), block::<S, N>(b.row(row), first));
        for at in 0..N {
            found[at] = mul_add(simd, a[at], b[at], found[at]);
        }
    }
    sums[first..first + N].copy_from_slice(&found);
}
