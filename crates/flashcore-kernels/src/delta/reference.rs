//! The recurrence and its gradients in f64, a token at a time, and the error that kernels may make against them.

use flashcore_runtime::{Float, View};

use super::call::{BackwardCall, Call, GradientViews, Outputs};
use super::host::{Sequence, read_row};
use super::problem::L2_EPSILON;

/// The backward pass keeps a state for each run of this many tokens, and computes those between again.
const CHECKPOINT_TOKENS: usize = 64;

/// Takes each row of the results: the output that it belongs to, its `[batch, head, row]`, and its values.
pub(super) type Sink<'a> = dyn FnMut(&View, [usize; 3], &[f64]) + 'a;

/// The error bound of every kernel, for inputs of this type whose keys have a norm of at most 1, with `0 ≤ β ≤ 2` and any
/// `g ≤ 0`. No element of a result is further from the reference than this share of that result's largest magnitude, plus
/// one unit in the last place of its own type.
///
/// The CPU computes in f32 throughout, and so keeps to the bound of f32 for every type. A GPU rounds the operands of its
/// tensor cores to the inputs' type.
pub const fn error_bound(float: Float) -> f64 {
    match float {
        Float::F32 => 2e-5,
        Float::F16 => 4e-3,
        Float::BF16 => 2e-2,
    }
}

/// The error of a result, in the terms of [`error_bound`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Deviation {
    largest_value: f64,
    largest_error: f64,
}

impl Deviation {
    /// Counts some elements of a result of type `float`.
    pub fn add(&mut self, float: Float, got: &[f32], expected: impl IntoIterator<Item = f64>) {
        for (&got, expected) in got.iter().zip(expected) {
            let error = (f64::from(got) - expected).abs() - float.ulp(expected);
            self.largest_error = self.largest_error.max(if error.is_nan() { f64::INFINITY } else { error });
            self.largest_value = self.largest_value.max(expected.abs());
        }
    }

    /// The largest error beyond one unit in the last place, as a share of the largest expected magnitude.
    pub fn share(&self) -> f64 {
        if self.largest_error == 0.0 { 0.0 } else { self.largest_error / self.largest_value }
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(sum: &mut [f64], factor: f64, values: &[f64]) {
    for (sum, value) in sum.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

/// # Safety
/// `view` is host memory that has this row.
unsafe fn row(view: &View, place: [usize; 3]) -> Vec<f64> {
    let mut values = vec![0.0; view.shape()[3]];
    // SAFETY: the caller's promise.
    unsafe { read_row(view, place, 0, &mut values) };
    values.into_iter().map(f64::from).collect()
}

/// A row of `q` or `k` as the recurrence uses it.
struct Normalised {
    values: Vec<f64>,
    /// What the given row was multiplied by, if it was normalised.
    factor: Option<f64>,
}

impl Normalised {
    fn new(call: &Call, given: Vec<f64>) -> Self {
        let factor = call.problem.l2_norm.then(|| (dot(&given, &given) + f64::from(L2_EPSILON)).sqrt().recip());
        Self { values: given.iter().map(|value| value * factor.unwrap_or(1.0)).collect(), factor }
    }

    /// The gradient of the given row, from that of `values`.
    fn gradient(&self, upstream: &[f64]) -> Vec<f64> {
        let Some(factor) = self.factor else { return upstream.to_vec() };
        let along = dot(upstream, &self.values);
        upstream.iter().zip(&self.values).map(|(upstream, value)| factor * (upstream - along * value)).collect()
    }
}

/// The inputs of one token and value head.
struct Token {
    q: Normalised,
    k: Normalised,
    v: Vec<f64>,
    /// One for each row of the state.
    decays: Vec<f64>,
    beta: f64,
}

impl Token {
    /// # Safety
    /// The call is in host memory, and has this place.
    unsafe fn read(call: &Call, place: [usize; 3]) -> Self {
        let key_place = [place[0], place[1] / call.problem.group_size(), place[2]];
        // SAFETY: the caller's promise.
        unsafe {
            Self {
                q: Normalised::new(call, row(&call.q, key_place)),
                k: Normalised::new(call, row(&call.k, key_place)),
                v: row(&call.v, place),
                decays: row(&call.g, place).into_iter().map(f64::exp).cycle().take(call.problem.key_dim).collect(),
                beta: row(&call.beta, place)[0],
            }
        }
    }
}

/// A state or its gradient, with a row for each column of the keys.
#[derive(Clone)]
struct State(Vec<Vec<f64>>);

impl State {
    /// # Safety
    /// `states` is host memory that has this entry and head, or is missing and stands for zeros.
    unsafe fn read(call: &Call, states: Option<&View>, slot: usize, head: usize) -> Self {
        let read = |key| match states {
            // SAFETY: the caller's promise.
            Some(states) => unsafe { row(states, [slot, head, key]) },
            None => vec![0.0; call.problem.value_dim],
        };
        Self((0..call.problem.key_dim).map(read).collect())
    }

    fn give(&self, sink: &mut Sink, states: &View, slot: usize, head: usize) {
        for (key, row) in self.0.iter().enumerate() {
            sink(states, [slot, head, key], row);
        }
    }

    /// `S ← diag(decays) S`.
    fn decay(&mut self, decays: &[f64]) {
        for (row, decay) in self.0.iter_mut().zip(decays) {
            for value in row {
                *value *= decay;
            }
        }
    }

    /// `factor · Sᵀ keys`.
    fn recall(&self, factor: f64, keys: &[f64]) -> Vec<f64> {
        let mut values = vec![0.0; self.0[0].len()];
        for (row, key) in self.0.iter().zip(keys) {
            add_scaled(&mut values, factor * key, row);
        }
        values
    }

    /// `S ← S + factor · keys valuesᵀ`.
    fn add_outer(&mut self, factor: f64, keys: &[f64], values: &[f64]) {
        for (row, key) in self.0.iter_mut().zip(keys) {
            add_scaled(row, factor * key, values);
        }
    }

    /// Decays it for a token, and returns what it then gets wrong of that token's value: `v − Sᵀk`.
    fn decay_and_compare(&mut self, token: &Token) -> Vec<f64> {
        self.decay(&token.decays);
        let mut residual = self.recall(-1.0, &token.k.values);
        add_scaled(&mut residual, 1.0, &token.v);
        residual
    }

    fn step(&mut self, token: &Token) {
        let residual = self.decay_and_compare(token);
        self.add_outer(token.beta, &token.k.values, &residual);
    }
}

/// Gives `sink` the outputs and states of one sequence and value head.
///
/// # Safety
/// The call is in host memory, and the outputs, the checked sequence and the head are its own.
pub(super) unsafe fn forward(call: &Call, outputs: &Outputs, sequence: &Sequence, head: usize, sink: &mut Sink) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut state = State::read(call, outputs.first_states(call), sequence.slot, head);
        for done in 0..=sequence.tokens().len() {
            if done > 0 {
                let place = [sequence.batch, head, sequence.start + done - 1];
                let token = Token::read(call, place);
                state.step(&token);
                sink(&outputs.out, place, &state.recall(call.scale.into(), &token.q.values));
            }
            if let (Some(states), Some(slot)) = (&outputs.state, outputs.slot_after(call, sequence, done)) {
                state.give(sink, states, slot, head);
            }
        }
    }
}

/// The gradients of one token and value head. Those of `q` and `k` are of the normalised rows.
struct TokenGradients {
    d_q: Vec<f64>,
    d_k: Vec<f64>,
    d_v: Vec<f64>,
    /// One for each row of the state.
    d_g: Vec<f64>,
    d_beta: f64,
}

/// Takes `d_state` back over a token, from the state `before` that token.
fn step_back(d_state: &mut State, before: State, token: &Token, d_out: &[f64], scale: f64) -> TokenGradients {
    let Token { q, k, beta, .. } = token;
    let mut decayed = before;
    let residual = decayed.decay_and_compare(token);
    let d_q = (decayed.0.iter().zip(&k.values))
        .map(|(row, key)| scale * (dot(row, d_out) + beta * key * dot(&residual, d_out)))
        .collect();
    d_state.add_outer(scale, &q.values, d_out);
    let d_update = d_state.recall(1.0, &k.values);
    let d_v: Vec<f64> = d_update.iter().map(|value| beta * value).collect();
    let d_k = (d_state.0.iter().zip(&decayed.0)).map(|(d_row, row)| beta * dot(d_row, &residual) - dot(row, &d_v));
    let d_k = d_k.collect();
    d_state.add_outer(-1.0, &k.values, &d_v);
    let d_g = d_state.0.iter().zip(&decayed.0).map(|(d_row, row)| dot(d_row, row)).collect();
    d_state.decay(&token.decays);
    TokenGradients { d_q, d_k, d_v, d_g, d_beta: dot(&d_update, &residual) }
}

/// Gives `sink` the gradients of one sequence and key head, and of the value heads that share it.
///
/// # Safety
/// As for [`forward`].
pub(super) unsafe fn backward(
    call: &BackwardCall,
    gradients: &GradientViews,
    sequence: &Sequence,
    key_head: usize,
    sink: &mut Sink,
) {
    let forward = &call.forward;
    let group_size = forward.problem.group_size();
    let mut sums = vec![[(); 2].map(|()| vec![0.0; forward.problem.key_dim]); sequence.tokens().len()];
    for head in key_head * group_size..(key_head + 1) * group_size {
        // SAFETY: the caller's promise.
        unsafe { backward_of_head(call, gradients, sequence, head, &mut sums, sink) };
    }
    for (at, [d_q, d_k]) in sequence.tokens().zip(sums) {
        // SAFETY: the caller's promise.
        let token = unsafe { Token::read(forward, [sequence.batch, key_head * group_size, at]) };
        sink(&gradients.d_q, [sequence.batch, key_head, at], &token.q.gradient(&d_q));
        sink(&gradients.d_k, [sequence.batch, key_head, at], &token.k.gradient(&d_k));
    }
}

/// Adds one value head's gradients of the normalised `q` and `k` to `sums`, and gives `sink` the others.
///
/// # Safety
/// As for [`forward`].
unsafe fn backward_of_head(
    call: &BackwardCall,
    gradients: &GradientViews,
    sequence: &Sequence,
    head: usize,
    sums: &mut [[Vec<f64>; 2]],
    sink: &mut Sink,
) {
    let forward = &call.forward;
    let place = |at: usize| [sequence.batch, head, at];
    // SAFETY: the caller's promise, for the states and for each token of the sequence.
    unsafe {
        let mut state = State::read(forward, forward.initial_state.as_ref(), sequence.slot, head);
        let mut checkpoints = Vec::new();
        for at in sequence.tokens() {
            if (at - sequence.start).is_multiple_of(CHECKPOINT_TOKENS) {
                checkpoints.push((at, state.clone()));
            }
            state.step(&Token::read(forward, place(at)));
        }
        let mut d_state = State::read(forward, call.d_final_state.as_ref(), sequence.slot, head);
        for (start, mut state) in checkpoints.into_iter().rev() {
            let mut steps = Vec::new();
            for at in start..sequence.end.min(start + CHECKPOINT_TOKENS) {
                let token = Token::read(forward, place(at));
                let before = state.clone();
                state.step(&token);
                steps.push((at, before, token));
            }
            for (at, before, token) in steps.into_iter().rev() {
                let found = step_back(&mut d_state, before, &token, &row(&call.d_out, place(at)), forward.scale.into());
                let [d_q, d_k] = &mut sums[at - sequence.start];
                add_scaled(d_q, 1.0, &found.d_q);
                add_scaled(d_k, 1.0, &found.d_k);
                let rows_of_decay = forward.problem.key_dim / forward.problem.decay_columns();
                let d_g: Vec<f64> = found.d_g.chunks(rows_of_decay).map(|rows| rows.iter().sum()).collect();
                sink(&gradients.d_v, place(at), &found.d_v);
                sink(&gradients.d_g, place(at), &d_g);
                sink(&gradients.d_beta, place(at), &[found.d_beta]);
            }
        }
        if let Some(states) = &gradients.d_initial_state {
            d_state.give(sink, states, sequence.slot, head);
        }
    }
}
