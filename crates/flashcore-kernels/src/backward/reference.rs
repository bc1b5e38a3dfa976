//! The backward pass as its formulas read, a row at a time, and the accuracy that kernels are held to.
//!
//! With weights `P = exp(logits − lse)`, `dP = d_out · V` and each row's `delta = d_out · out − d_lse`, a logit's gradient
//! is `P (dP − delta)`. Like the kernels, it starts from the `out` and `lse` that it is given, and refines them as
//! `rows.rs` says.

use std::ops::Range;

use flashcore_runtime::check::expect_device;
use flashcore_runtime::{Device, Float, Result, View, sample};

use super::call::{BackwardCall, FIRST_TABLE, GRADIENTS, GradientViews};
use super::problem::has_offsets;
use super::rows::{HostRows, RowFacts};
use crate::cpu::{Query, Sequence};
use crate::forward::reference::{Deviation, Logit, Precision, dot, logit};
use crate::problem::{extents, offset};

/// The bound is this many times the error of the same formulas with the weights and dS rounded to the input's type.
const NAIVE_ERRORS: f64 = 3.0;

/// Tensor cores truncate their sums, which leaves `dP` a few ulps short. That shows where `dP − delta` cancels.
const TRUNCATION: f64 = 2.0 * f32::EPSILON as f64;

/// The roundings between a score and its weight: of the score and of `lse`, and of both on their way to base 2.
const LSE_ROUNDINGS: f64 = 4.0;

/// A table's gradient cannot be sampled, so it is checked only in a call with at most this many scores.
const MOST_SCORES_WITH_TABLES: usize = 1 << 22;

/// A query with all that its keys need of it.
struct QueryRow<'a> {
    query: Query<'a>,
    q: Vec<f32>,
    d_out: Vec<f32>,
    facts: RowFacts,
    /// The magnitudes of the terms of `d_out · out`, added up.
    delta_size: f64,
    /// The magnitude of a coarse `lse` that a GPU takes as it is, or 0. Its rounding is a relative error of each weight.
    lse_size: f64,
}

/// A value, and the **size** of what it was summed from: rounding in f32 leaves an error of about 2⁻²³ times that.
#[derive(Clone, Copy, Default)]
pub(super) struct Sum {
    pub value: f64,
    /// The errors of different scores are independent, so their squares add up.
    squared_size: f64,
}

impl Sum {
    fn new(value: f64, size: f64) -> Self {
        Self { value, squared_size: size * size }
    }

    fn times(self, factor: f64) -> Self {
        Self { value: self.value * factor, squared_size: self.squared_size * factor * factor }
    }

    fn stored(self, precision: Precision) -> Self {
        Self { value: precision.stored(self.value), ..self }
    }

    fn add(&mut self, term: Self, precision: Precision) {
        self.value = precision.summed(self.value + term.value);
        self.squared_size += term.squared_size;
    }
}

/// What one query and one key that it sees give.
struct Pair {
    weight: f64,
    kept_weight: Sum,
    d_logit: Sum,
    /// The gradient of the dot product.
    d_dot: Sum,
    before_rule: f64,
}

/// The magnitudes of a dot product's terms, added up.
fn size_of_dot(first: &[f32], second: &[f32]) -> f64 {
    first.iter().zip(second).map(|(&a, &b)| (f64::from(a) * f64::from(b)).abs()).sum()
}

#[derive(Clone, Copy)]
pub(super) struct Reference<'a> {
    pub rows: &'a HostRows<'a>,
    pub precision: Precision,
}

impl Reference<'_> {
    fn query_row<'a>(&self, query: Query<'a>) -> QueryRow<'a> {
        let call = self.rows.call;
        let mut facts = self.rows.facts(&query);
        facts.delta = self.precision.summed(facts.delta);
        let d_out = self.rows.read(&call.d_out, &query);
        let delta_size = size_of_dot(&d_out, &self.rows.read(&call.out, &query));
        let lse = self.rows.lse(&query);
        let is_coarse = self.rows.is_coarse(lse);
        let lse_size = if is_coarse && !has_offsets(&call.problem.forward) { lse.abs() } else { 0.0 };
        let mut row =
            QueryRow { q: self.rows.read(&call.forward.q, &query), d_out, facts, query, delta_size, lse_size };
        if is_coarse {
            self.refine_lse(&mut row);
        }
        row
    }

    fn refine_lse(&self, row: &mut QueryRow) {
        let logits = self.keys_of(&row.query).filter_map(|(key, [k, _])| self.logit(row, key, &k));
        let logits: Vec<f64> = logits.map(|logit| logit.value).collect();
        let row_max = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        if row_max.is_finite() {
            let weights = logits.iter().map(|logit| (logit - row_max).exp()).sum();
            row.facts.row_max = row_max;
            row.facts.log_sum = self.rows.refined_log_sum(&row.query, row_max, weights);
        }
    }

    /// Each key that a query sees, with the gradient of its logit as a mask or a table gets it.
    fn logit_gradients(&self, query: Query) -> Vec<(usize, Pair)> {
        let mut row = self.query_row(query);
        let pairs = |row: &QueryRow| -> Vec<_> {
            self.keys_of(&query).filter_map(|(key, key_rows)| Some((key, self.pair(row, key, &key_rows)?))).collect()
        };
        if self.rows.call.problem.refines_deltas() {
            let rough = pairs(&row);
            let weights = rough.iter().map(|(_, pair)| pair.weight).sum();
            let gradients = rough.iter().map(|(_, pair)| pair.d_logit.value).sum();
            row.facts.delta = self.precision.summed(self.rows.exact_delta(&query, &row.facts, weights, gradients));
        }
        pairs(&row)
    }

    /// The key's rows of K and V.
    fn key_rows(&self, sequence: &Sequence, kv_head: usize, key: usize) -> [Vec<f32>; 2] {
        let inputs = &self.rows.inputs;
        [inputs.k(), inputs.v()].map(|cache| {
            let mut row = vec![0.0; cache.shape()[3]];
            inputs.read_cache(cache, sequence, kv_head, key, &mut row);
            row
        })
    }

    fn window(&self, query: &Query) -> Range<usize> {
        self.rows.inputs.window(query.sequence, query.position, &(0..query.sequence.keys.len()))
    }

    /// The keys in a query's window, with their rows of K and V.
    fn keys_of(&self, query: &Query) -> impl Iterator<Item = (usize, [Vec<f32>; 2])> {
        let kv_head = query.head / self.rows.inputs.problem.group();
        self.window(query).map(move |key| (key, self.key_rows(query.sequence, kv_head, key)))
    }

    /// None if the masks hide it.
    fn logit(&self, row: &QueryRow, key: usize, k: &[f32]) -> Option<Logit> {
        let inputs = &self.rows.inputs;
        let precision = self.precision;
        // Only the approximations in a soft cap or a rule make a kernel's logits worse than f32.
        let scoring = &inputs.problem.scoring;
        let is_rough =
            matches!(precision, Precision::Exact) || scoring.softcap().is_some() || scoring.score_rule().is_some();
        let of_logits = if is_rough { precision } else { Precision::Naive(Float::F32) };
        logit(inputs, &row.query, key, || dot(&row.q, k, precision), of_logits)
    }

    /// None if it has no weight.
    fn pair(&self, row: &QueryRow, key: usize, [k, v]: &[Vec<f32>; 2]) -> Option<Pair> {
        let inputs = &self.rows.inputs;
        let precision = self.precision;
        let logit = self.logit(row, key, k)?;
        let weight = precision.summed(row.facts.weight(logit.value));
        // A rule may hide a key by -∞, and its derivative there may be anything.
        if weight == 0.0 {
            return None;
        }
        let factor = inputs.dropout_factor(&row.query, key);
        let shortfall = if matches!(precision, Precision::Exact) { 0.0 } else { TRUNCATION };
        let d_weight = dot(&row.d_out, v, precision) * (1.0 - shortfall);
        let d_logit = precision.summed(weight * (factor * d_weight - row.facts.delta));
        // Where one key has all the weight, `dP` and delta cancel, and leave only the rounding of their sums.
        let cancelled_size = weight * (factor * size_of_dot(&row.d_out, v)).max(row.delta_size);
        let weight_size = LSE_ROUNDINGS * row.lse_size;
        let d_logit = Sum::new(d_logit, cancelled_size + weight_size * d_logit.abs());
        Some(Pair {
            weight,
            kept_weight: Sum::new(weight, weight_size * weight).times(factor).stored(precision),
            d_logit,
            d_dot: d_logit.times(logit.derivative).stored(precision).times(inputs.problem.scoring.scale().into()),
            before_rule: logit.before_rule,
        })
    }

    fn add(&self, sums: &mut [Sum], factor: Sum, row: &[f32]) {
        for (sum, &value) in sums.iter_mut().zip(row) {
            sum.add(factor.times(value.into()), self.precision);
        }
    }

    pub fn d_q(&self, query: Query) -> Vec<Sum> {
        let row = self.query_row(query);
        let mut d_q = vec![Sum::default(); row.q.len()];
        for (key, key_rows) in self.keys_of(&query) {
            if let Some(pair) = self.pair(&row, key, &key_rows) {
                self.add(&mut d_q, pair.d_dot, &key_rows[0]);
            }
        }
        d_q
    }

    /// The rows of `d_k` and `d_v` of each of `keys`.
    pub fn d_keys(&self, sequence: &Sequence, kv_head: usize, keys: &[usize]) -> Vec<[Vec<Sum>; 2]> {
        let group = self.rows.inputs.problem.group();
        let key_rows: Vec<_> = keys.iter().map(|&key| self.key_rows(sequence, kv_head, key)).collect();
        let zeros = |row: &Vec<f32>| vec![Sum::default(); row.len()];
        let mut sums: Vec<_> = key_rows.iter().map(|rows| rows.each_ref().map(zeros)).collect();
        for head in kv_head * group..(kv_head + 1) * group {
            for position in 0..sequence.queries.len() {
                let row = self.query_row(Query { sequence, head, position });
                let window = self.window(&row.query);
                for ((&key, key_rows), [d_k, d_v]) in keys.iter().zip(&key_rows).zip(&mut sums) {
                    if window.contains(&key)
                        && let Some(pair) = self.pair(&row, key, key_rows)
                    {
                        self.add(d_k, pair.d_dot, &row.q);
                        self.add(d_v, pair.kept_weight, &row.d_out);
                    }
                }
            }
        }
        sums
    }

    /// One row of the gradient of a mask of this shape.
    pub fn d_mask(&self, shape: [usize; 4], place: [usize; 3]) -> Vec<Sum> {
        let inputs = &self.rows.inputs;
        // An axis of 1 stands for all that it is broadcast to.
        let along =
            |axis: usize, end: usize| if shape[axis] == 1 { 0..end } else { place[axis]..end.min(place[axis] + 1) };
        let mut sums = vec![Sum::default(); shape[3]];
        for index in along(0, inputs.problem.sizes.sequences) {
            let sequence = &inputs.batch.sequence(index);
            for head in along(1, inputs.problem.query_heads) {
                for position in along(2, sequence.queries.len()) {
                    for (key, pair) in self.logit_gradients(Query { sequence, head, position }) {
                        let column = if shape[3] == 1 { 0 } else { sequence.skipped_keys + key };
                        sums[column].add(pair.d_logit, self.precision);
                    }
                }
            }
        }
        sums
    }

    /// The row-major gradient of a captured table.
    pub fn d_table(&self, table: usize, elements: usize) -> Vec<Sum> {
        let inputs = &self.rows.inputs;
        let rules = inputs.call.rules.expect("a call with tables has rules");
        let mut sums = vec![Sum::default(); elements];
        for index in 0..inputs.problem.sizes.sequences {
            let sequence = &inputs.batch.sequence(index);
            for (head, position) in
                (0..inputs.problem.query_heads).flat_map(|head| (0..sequence.queries.len()).map(move |at| (head, at)))
            {
                let query = Query { sequence, head, position };
                for (key, pair) in self.logit_gradients(query) {
                    for lookup in rules.rules.0.lookups.iter().filter(|lookup| lookup.table == table) {
                        let round = |x| self.precision.summed(x);
                        // SAFETY: the captured tensors are host memory.
                        let (place, slope) =
                            unsafe { rules.lookup(lookup, query.indices(key), pair.before_rule, round) };
                        sums[place].add(pair.d_logit.times(slope), self.precision);
                    }
                }
            }
        }
        sums
    }

    /// A sink has no value, so its `dP` is 0.
    pub fn d_sink(&self, head: usize) -> Sum {
        let inputs = &self.rows.inputs;
        let mut sum = Sum::default();
        for index in 0..inputs.problem.sizes.sequences {
            let sequence = &inputs.batch.sequence(index);
            for position in 0..sequence.queries.len() {
                let row = self.query_row(Query { sequence, head, position });
                let delta = row.facts.delta;
                let d_weight = Sum::new(-delta, row.delta_size + LSE_ROUNDINGS * row.lse_size * delta.abs());
                let weight = row.facts.weight(self.rows.sink(&row.query));
                sum.add(d_weight.times(weight).stored(self.precision), self.precision);
            }
        }
        sum
    }
}

/// Adds a value to a deviation, if the kernel's products are in `float`.
fn compare(deviation: &mut Deviation, got: f32, [exact, naive]: [Sum; 2], float: Float) {
    deviation.add(got, Precision::Naive(float).stored(naive.value), exact.value, float);
    deviation.add_summed_size(exact.squared_size.sqrt());
}

/// How gradients compare with the reference: `d_q`, `d_k`, `d_v`, `d_mask`, `d_sinks` and those of the tables.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy(pub [Deviation; GRADIENTS]);

/// Row-major values, and a view that says where each row of them lies.
struct Checked<'a> {
    values: &'a [f32],
    order: View<'a>,
    float: Float,
    /// Whether each value is in a sequence.
    is_owned: Vec<bool>,
    deviation: Deviation,
}

impl<'a> Checked<'a> {
    fn new(values: &'a [f32], order: View<'a>, float: Float) -> Self {
        Self { values, order, float, is_owned: vec![false; values.len()], deviation: Deviation::default() }
    }

    fn row(&self, [batch, head, row]: [usize; 3]) -> Range<usize> {
        let start = offset(&self.order, batch, head, row);
        start..start + self.order.shape()[3]
    }

    fn own(&mut self, place: [usize; 3]) {
        let row = self.row(place);
        self.is_owned[row].fill(true);
    }

    fn compare(&mut self, place: [usize; 3], [exact, naive]: [&[Sum]; 2]) {
        for ((&got, &naive), &exact) in self.values[self.row(place)].iter().zip(naive).zip(exact) {
            compare(&mut self.deviation, got, [exact, naive], self.float);
        }
    }

    /// Padding must be exactly zero.
    fn finish(mut self) -> Deviation {
        if self.values.iter().zip(&self.is_owned).any(|(&value, &is_owned)| !is_owned && value != 0.0) {
            self.deviation.error = f64::INFINITY;
        }
        self.deviation
    }
}

impl Accuracy {
    /// Compares about `rows` rows of each of the gradients of `call`, which is on the host, with the reference. They are
    /// row-major, and in the order of [`BackwardCall::gradient_forms`].
    pub fn of(call: &BackwardCall, gradients: &[Vec<f32>], rows: usize) -> Result<Self> {
        expect_device("q", &call.forward.q, &Device::cpu())?;
        // SAFETY: the call's tensors are all on one device, which is the host.
        let host_rows = unsafe { HostRows::new(call) }?;
        let float = call.problem.forward.storage.float;
        let references =
            [Precision::Exact, Precision::Naive(float)].map(|precision| Reference { rows: &host_rows, precision });
        let values = call.sort_gradients(gradients.iter());
        let mut views = [None; GRADIENTS];
        for ((view, values), form) in views.iter_mut().zip(values).zip(call.gradient_forms()) {
            if let (Some(values), Some((_, shape))) = (values, form) {
                *view = Some(View::from_slice(values, shape)?);
            }
        }
        let GradientViews { d_q, d_k, d_v, d_mask, d_sinks, .. } = call.arrange(views)?;
        let checked = |at: usize, order, float| Checked::new(values[at].map_or(&[], Vec::as_slice), order, float);

        let mut accuracy = Self::default();
        accuracy.0[0] = check_queries(&references, checked(0, d_q, float), rows);
        [accuracy.0[1], accuracy.0[2]] =
            check_keys(&references, [checked(1, d_k, float), checked(2, d_v, float)], rows);
        // These two are f32, but come from products in the input's type.
        if let Some(d_mask) = d_mask {
            accuracy.0[3] = check_mask(&references, checked(3, d_mask, float), rows);
        }
        if let Some(d_sinks) = d_sinks {
            let mut checked = checked(4, d_sinks, float);
            for head in 0..call.problem.forward.query_heads {
                let [exact, naive] = references.map(|reference| [reference.d_sink(head)]);
                checked.compare([0, head, 0], [&exact, &naive]);
            }
            accuracy.0[4] = checked.deviation;
        }
        let forward = &call.problem.forward;
        if forward.output_rows().saturating_mul(forward.typical_keys()) <= MOST_SCORES_WITH_TABLES {
            for (table, (values, deviation)) in values.iter().zip(&mut accuracy.0).skip(FIRST_TABLE).enumerate() {
                let Some(values) = values else { continue };
                let [exact, naive] = references.map(|reference| reference.d_table(table, values.len()));
                for ((&got, &naive), &exact) in values.iter().zip(&naive).zip(&exact) {
                    compare(deviation, got, [exact, naive], float);
                }
            }
        }
        Ok(accuracy)
    }

    /// Whether each error is at most three times the naive one, plus two units in the last place of the largest value, or
    /// in f32 of the terms that it was summed from.
    pub fn is_within_bounds(&self) -> bool {
        self.0.iter().all(|deviation| deviation.error <= deviation.bound_with(NAIVE_ERRORS, 2.0))
    }
}

fn check_queries(references: &[Reference; 2], mut d_q: Checked, rows: usize) -> Deviation {
    let inputs = &references[0].rows.inputs;
    let stride = sample::stride(inputs.problem.output_rows(), rows);
    let mut passed = 0_usize;
    for index in 0..inputs.problem.sizes.sequences {
        let sequence = &inputs.batch.sequence(index);
        for head in 0..inputs.problem.query_heads {
            for position in 0..sequence.queries.len() {
                let query = Query { sequence, head, position };
                d_q.own(query.place());
                if passed.is_multiple_of(stride) {
                    let [exact, naive] = references.map(|reference| reference.d_q(query));
                    d_q.compare(query.place(), [&exact, &naive]);
                }
                passed += 1;
            }
        }
    }
    d_q.finish()
}

fn check_keys(references: &[Reference; 2], mut gradients: [Checked; 2], rows: usize) -> [Deviation; 2] {
    let inputs = &references[0].rows.inputs;
    let stride = sample::stride(gradients[0].order.shape()[..3].iter().product(), rows);
    let mut passed = 0_usize;
    for index in 0..inputs.problem.sizes.sequences {
        let sequence = &inputs.batch.sequence(index);
        for kv_head in 0..inputs.problem.storage.kv_heads {
            let place = |key: usize| references[0].rows.key_place(sequence, kv_head, key);
            let keys: Vec<usize> =
                (passed.next_multiple_of(stride) - passed..sequence.keys.len()).step_by(stride).collect();
            passed += sequence.keys.len();
            let [exact, naive] = references
                .map(|reference| if keys.is_empty() { Vec::new() } else { reference.d_keys(sequence, kv_head, &keys) });
            for (which, gradient) in gradients.iter_mut().enumerate() {
                (0..sequence.keys.len()).for_each(|key| gradient.own(place(key)));
                for (at, &key) in keys.iter().enumerate() {
                    gradient.compare(place(key), [&exact[at][which], &naive[at][which]]);
                }
            }
        }
    }
    gradients.map(Checked::finish)
}

fn check_mask(references: &[Reference; 2], mut d_mask: Checked, rows: usize) -> Deviation {
    let shape = extents(&d_mask.order);
    let count = shape[0] * shape[1] * shape[2];
    for row in (0..count).step_by(sample::stride(count, rows)) {
        let place = [row / shape[2] / shape[1], row / shape[2] % shape[1], row % shape[2]];
        let [exact, naive] = references.map(|reference| reference.d_mask(shape, place));
        d_mask.compare(place, [&exact, &naive]);
    }
    d_mask.deviation
}
