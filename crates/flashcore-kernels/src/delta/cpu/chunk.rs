//! A chunk of tokens of one head, in the form of "Parallelizing Linear Transformers with the Delta Rule over Sequence
//! Length" (arXiv 2406.06484).
//!
//! Let `S` be the state before the chunk, and `W(i, j)` the product of the decays of the tokens after `j` up to `i`. Token
//! `j` adds `kⱼ uⱼᵀ` to the state, where `uⱼ = βⱼ rⱼ` is its update and `rⱼ` its residual. With `n` tokens:
//!
//! ```text
//! rᵢ   = vᵢ − Sᵀ(kᵢ ∘ W(i, −1)) − Σ_{j<i} (kᵢ · (kⱼ ∘ W(i, j))) uⱼ       a triangular solve
//! outᵢ =      Sᵀ(qᵢ ∘ W(i, −1)) + Σ_{j≤i} (qᵢ · (kⱼ ∘ W(i, j))) uⱼ
//! S'   = diag(W(n − 1, −1)) S + Σⱼ (kⱼ ∘ W(n − 1, j)) uⱼᵀ
//! ```
//!
//! Each `W` is a running product. No quotient can overflow, and no difference of running sums can lose a mild decay
//! beside a steep one.

use flashcore_runtime::View;
use flashcore_runtime::cpu::{Arena, ColumnMajor, Simd, accum, gemm_f32, mul_add, outlined};

use super::matrix::{DOT_ROWS, Matrix, add_combination, dot_products, multiply_into, scale, scale_into};
use super::transfer::{CHUNK, LEAST_DECAY, Span, decays_of, prefetch_part, read_column};
use crate::delta::call::Call;
use crate::delta::problem::{Decay, Problem};

/// The rows of a chunk that have a column for each of a key's: ten for each token, and the total decay.
const KEY_ROWS: usize = 10 * CHUNK + 1;
/// The state is updated in slabs of a multiple of this many rows, which is the microkernel's tallest tile.
const SLAB_ROWS: usize = 8;

/// A number for each pair of a token and one that is not after it.
pub(super) type Triangle = [[f32; CHUNK]; CHUNK];

/// The product of two decays, or zero if that is too small to count.
#[inline(always)]
pub(super) fn compose<S: Simd>(simd: S, first: S::f32s, second: S::f32s) -> S::f32s {
    let product = simd.mul_f32s(first, second);
    simd.select_f32s(simd.less_than_f32s(product, simd.splat_f32s(LEAST_DECAY)), simd.splat_f32s(0.0), product)
}

/// Sets the start of both `results` to the dot products of both `rows` with the first `count` of `others`.
#[inline(always)]
pub(super) fn fill_dot_products<S: Simd>(
    simd: S,
    results: [&mut [f32; CHUNK]; 2],
    rows: [&[S::f32s]; 2],
    others: &Matrix<S>,
    count: usize,
) {
    for group in 0..count.div_ceil(DOT_ROWS) {
        let [first, second] = dot_products(simd, rows, others.rows_from(group * DOT_ROWS));
        results[0].as_chunks_mut().0[group] = first;
        results[1].as_chunks_mut().0[group] = second;
    }
}

/// The queries, keys and gates of some tokens, as the recurrence uses them.
pub(super) struct Tokens<'a, S: Simd> {
    pub q: Matrix<'a, S>,
    pub k: Matrix<'a, S>,
    /// What the given rows of `q` and `k` were multiplied by, if they were normalised.
    pub factors: [[f32; CHUNK]; 2],
    /// A row for each token, also with one decay for each head. The next row has their product.
    pub decays: Matrix<'a, S>,
    pub beta: [f32; CHUNK],
}

impl<'a, S: Simd> Tokens<'a, S> {
    /// For up to `count` tokens, from `3 · count + 1` of `rows`.
    pub fn new(rows: &mut Matrix<'a, S>, count: usize) -> Self {
        Self {
            q: rows.split_off(count),
            k: rows.split_off(count),
            factors: [[1.0; CHUNK]; 2],
            decays: rows.split_off(count + 1),
            beta: [0.0; CHUNK],
        }
    }

    /// # Safety
    /// The call is in host memory, and has these tokens of this value head.
    #[inline(always)]
    pub unsafe fn read(&mut self, simd: S, call: &Call, span: Span) {
        outlined(
            simd,
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe {
                let key_span = span.of_head(span.head / call.problem.group_size());
                self.q.read(simd, &call.q, key_span);
                self.k.read(simd, &call.k, key_span);
                if call.problem.l2_norm {
                    self.q.normalise(simd, &mut self.factors[0][..span.len]);
                    self.k.normalise(simd, &mut self.factors[1][..span.len]);
                }
                read_column(&call.beta, span, 0, &mut self.beta[..span.len]);
                match call.problem.decay {
                    Decay::PerHead => self.read_head_decays(simd, &call.g, span),
                    Decay::PerKey => self.read_key_decays(simd, &call.g, span.of_head(span.head)),
                }
            },
        );
    }

    /// The product of all is the exponential of a sum, so a state that lives long gathers one rounding for each chunk.
    #[inline(always)]
    unsafe fn read_head_decays(&mut self, simd: S, g: &View, span: Span) {
        let mut logs = [0.0; 2 * CHUNK];
        // SAFETY: as for `read`.
        unsafe { read_column(g, span, 0, &mut logs[..span.len]) };
        logs[span.len] = logs[..span.len].iter().sum();
        for vector in &mut S::as_mut_simd_f32s(&mut logs).0[..=span.len / S::F32_LANES] {
            *vector = decays_of(simd, *vector);
        }
        for (row, &decay) in logs[..=span.len].iter().enumerate() {
            self.decays.row_mut(row).fill(simd.splat_f32s(decay));
        }
    }

    #[inline(always)]
    unsafe fn read_key_decays(&mut self, simd: S, g: &View, span: Span) {
        // SAFETY: as for `read`.
        unsafe { self.decays.read(simd, g, span) };
        for vector in 0..self.decays.vectors() {
            let mut sum = simd.splat_f32s(0.0);
            for row in 0..span.len {
                let log = self.decays.at_mut(row, vector);
                sum = simd.add_f32s(sum, *log);
                *log = decays_of(simd, *log);
            }
            *self.decays.at_mut(span.len, vector) = decays_of(simd, sum);
        }
    }
}

/// All of a chunk that depends on neither the values nor the state.
pub(super) struct Chunk<'a, S: Simd> {
    pub len: usize,
    pub tokens: Tokens<'a, S>,
    /// `W(i, −1)`.
    pub from_start: Matrix<'a, S>,
    /// `W(n − 1, j)`.
    pub to_end: Matrix<'a, S>,
    /// What reads the state: `n` rows of `−kᵢ ∘ W(i, −1)`, and then `n` of `qᵢ ∘ W(i, −1)`.
    pub readers: Matrix<'a, S>,
    /// What writes to it: `kⱼ ∘ W(n − 1, j)`.
    pub writers: Matrix<'a, S>,
    /// `−kᵢ · (kⱼ ∘ W(i, j))`.
    pub key_scores: Triangle,
    /// `qᵢ · (kⱼ ∘ W(i, j))`.
    pub query_scores: Triangle,
    /// `W(i, j)` and `kⱼ ∘ W(i, j)` for one `i` at a time.
    pair_decays: Matrix<'a, S>,
    decayed_keys: Matrix<'a, S>,
}

impl<'a, S: Simd> Chunk<'a, S> {
    pub fn bytes(problem: &Problem) -> usize {
        Matrix::<S>::bytes(KEY_ROWS, problem.key_dim)
    }

    pub fn new(arena: &mut Arena<'a>, problem: &Problem) -> Self {
        let mut rows = Matrix::new(arena, KEY_ROWS, problem.key_dim);
        Self {
            len: 0,
            tokens: Tokens::new(&mut rows, CHUNK),
            from_start: rows.split_off(CHUNK),
            to_end: rows.split_off(CHUNK),
            readers: rows.split_off(2 * CHUNK),
            writers: rows.split_off(CHUNK),
            key_scores: Triangle::default(),
            query_scores: Triangle::default(),
            pair_decays: rows.split_off(CHUNK),
            decayed_keys: rows.split_off(CHUNK),
        }
    }

    /// # Safety
    /// The call is in host memory, and has these 1 to [`CHUNK`] tokens of this value head.
    #[inline(always)]
    pub unsafe fn load(&mut self, simd: S, call: &Call, span: Span) {
        self.len = span.len;
        // SAFETY: the caller's promise.
        unsafe { self.tokens.read(simd, call, span) };
        outlined(
            simd,
            #[inline(always)]
            || {
                self.apply_decays(simd);
                match call.problem.decay {
                    Decay::PerHead => self.score_with_head_decays(simd),
                    Decay::PerKey => self.score_with_key_decays(simd),
                }
            },
        );
    }

    #[inline(always)]
    fn apply_decays(&mut self, simd: S) {
        let Self { len, tokens: Tokens { q, k, decays, .. }, from_start, to_end, readers, writers, .. } = self;
        let one = simd.splat_f32s(1.0);
        from_start.row_mut(0).copy_from_slice(decays.row(0));
        to_end.row_mut(*len - 1).fill(one);
        for token in 1..*len {
            from_start.extend_product(simd, [token - 1, token], decays.row(token));
            to_end.extend_product(simd, [*len - token, *len - token - 1], decays.row(*len - token));
        }
        for token in 0..*len {
            for ((reader, &key), &decay) in
                readers.row_mut(token).iter_mut().zip(k.row(token)).zip(from_start.row(token))
            {
                *reader = simd.neg_f32s(simd.mul_f32s(key, decay));
            }
            multiply_into(simd, readers.row_mut(*len + token), q.row(token), from_start.row(token));
            multiply_into(simd, writers.row_mut(token), k.row(token), to_end.row(token));
        }
    }

    /// One decay for all columns comes out of the dot products.
    #[inline(always)]
    fn score_with_head_decays(&mut self, simd: S) {
        let Tokens { q, k, decays, .. } = &self.tokens;
        for token in 0..self.len {
            let scores = [&mut self.key_scores[token], &mut self.query_scores[token]];
            fill_dot_products(simd, scores, [k.row(token), q.row(token)], k, token + 1);
        }
        let mut pair_decays = [0.0; CHUNK];
        for token in 0..self.len {
            let decay = decays.values(token)[0];
            for (earlier, pair_decay) in pair_decays.iter_mut().enumerate() {
                let product = if earlier == token { 1.0 } else { *pair_decay * decay };
                *pair_decay = if product < LEAST_DECAY { 0.0 } else { product };
                self.key_scores[token][earlier] *= -*pair_decay;
                self.query_scores[token][earlier] *= *pair_decay;
            }
        }
    }

    #[inline(always)]
    fn score_with_key_decays(&mut self, simd: S) {
        let Tokens { q, k, decays, .. } = &self.tokens;
        for token in 0..self.len {
            for earlier in 0..token {
                let pairs = self.pair_decays.row_mut(earlier).iter_mut().zip(decays.row(token));
                let keys = self.decayed_keys.row_mut(earlier).iter_mut().zip(k.row(earlier));
                for ((pair_decay, &decay), (decayed_key, &key)) in pairs.zip(keys) {
                    *pair_decay = compose(simd, *pair_decay, decay);
                    *decayed_key = simd.mul_f32s(key, *pair_decay);
                }
            }
            self.pair_decays.row_mut(token).fill(simd.splat_f32s(1.0));
            scale_into(simd, self.decayed_keys.row_mut(token), 1.0, k.row(token));
            let scores = [&mut self.key_scores[token], &mut self.query_scores[token]];
            fill_dot_products(simd, scores, [k.row(token), q.row(token)], &self.decayed_keys, token + 1);
        }
        scale(simd, S::as_mut_simd_f32s(self.key_scores.as_flattened_mut()).0, -1.0);
    }

    /// Forward substitution. `residuals` comes with what the state before the chunk leaves of each value.
    #[inline(always)]
    pub fn solve(&self, simd: S, residuals: &mut Matrix<S>, updates: &mut Matrix<S>) {
        outlined(
            simd,
            #[inline(always)]
            || {
                for token in 0..self.len {
                    let residual = residuals.row_mut(token);
                    add_combination(simd, residual, &self.key_scores[token][..token], updates.rows_from(0));
                    scale_into(simd, updates.row_mut(token), self.tokens.beta[token], residual);
                }
            },
        );
    }

    /// Decays `state` over the chunk, and adds `keysᵀ · values` of their first `steps` rows. Between slabs of rows it
    /// prefetches the tensors of `next`.
    #[inline(always)]
    pub fn advance(
        &self,
        simd: S,
        state: &mut Matrix<S>,
        [keys, values]: [&Matrix<S>; 2],
        steps: usize,
        next: &Upcoming,
    ) {
        outlined(
            simd,
            #[inline(always)]
            || {
                let decays = self.tokens.decays.values(self.len);
                let slab_rows = decays.len().div_ceil(CHUNK).next_multiple_of(SLAB_ROWS);
                for part in 0..CHUNK {
                    next.prefetch_part(part);
                    let first = part * slab_rows;
                    if first >= decays.len() {
                        continue;
                    }
                    let decays = &decays[first..decays.len().min(first + slab_rows)];
                    let size = [decays.len(), state.vectors(), steps];
                    let decay_and_add = accum::With(
                        #[inline(always)]
                        move |old, product, [row, _]: [usize; 2]| {
                            mul_add(simd, old, simd.splat_f32s(decays[row]), product)
                        },
                    );
                    let keys = keys.lhs::<ColumnMajor>(first);
                    gemm_f32(simd, size, state.rows_from_mut(first), keys, values.rows_from(0), decay_and_add);
                }
            },
        );
    }
}

impl<S: Simd> Matrix<'_, S> {
    /// Sets the row `to` to the product of the decays in the row `from` and `decays`.
    #[inline(always)]
    fn extend_product(&mut self, simd: S, [from, to]: [usize; 2], decays: &[S::f32s]) {
        for (vector, &decay) in decays.iter().enumerate() {
            *self.at_mut(to, vector) = compose(simd, self.at(from, vector), decay);
        }
    }
}

/// The rows that the next chunk will touch. A head's rows are too far apart for the processor to foresee them.
pub(super) struct Upcoming<'a> {
    pub call: &'a Call<'a>,
    /// It may be empty.
    pub span: Span,
    /// Tensors that are shaped as `q`, other than `q` and `k`.
    pub keys: &'a [&'a View<'a>],
    /// Tensors that are shaped as `v`, and how many of their columns the task has.
    pub values: &'a [&'a View<'a>],
    pub columns: usize,
}

impl Upcoming<'_> {
    #[inline(always)]
    fn prefetch_part(&self, part: usize) {
        let Self { call, span, .. } = *self;
        if span.len == 0 {
            return;
        }
        let problem = &call.problem;
        let key_span = span.of_head(span.head / problem.group_size());
        for view in [&call.q, &call.k].iter().chain(self.keys) {
            prefetch_part(view, key_span, problem.key_dim, part);
        }
        prefetch_part(&call.g, span.of_head(span.head), problem.decay_columns(), part);
        prefetch_part(&call.beta, span.of_head(span.head), 1, part);
        for view in self.values {
            prefetch_part(view, span, self.columns, part);
        }
    }
}
