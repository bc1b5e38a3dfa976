//! Attention as its definition reads, a row at a time, and the accuracy that kernels are held to.

use flashcore_runtime::check::expect_device;
use flashcore_runtime::{Device, Float, Float8, Format, Result, View};

use crate::cpu::{CpuInputs, Query};
use crate::problem::{Call, Problem, canonical};

/// What f16 results are also held to on the latency grid.
const F16_ABSOLUTE_TOLERANCE: f64 = 2e-3;
const F16_RELATIVE_TOLERANCE: f64 = 1e-3;

/// One row of `out`, and its log-sum-exp.
pub(crate) struct Row {
    pub out: Vec<f64>,
    pub lse: f64,
    /// The mean, by the softmax's weights, of its keys' [`Term::size`].
    size: f64,
}

/// How a row is computed.
#[derive(Clone, Copy)]
pub(crate) enum Precision {
    /// In f64.
    Exact,
    /// As a naive implementation would: sums in f32, and each matrix that it would store rounded to this type.
    Naive(Float),
}

impl Precision {
    /// `value` as a running sum holds it.
    pub fn summed(self, value: f64) -> f64 {
        match self {
            Self::Exact => value,
            Self::Naive(_) => f64::from(value as f32),
        }
    }

    /// A weight of at most 1 as it is multiplied. Beside 8-bit queries that is in E4M3, near the top of its range.
    fn multiplied(self, problem: &Problem, weight: f64) -> f64 {
        const LIFT: f64 = 256.0;
        if matches!(self, Self::Exact) || !problem.storage.query.is_8_bit() {
            return weight;
        }
        f64::from(Format::Float8(Float8::E4M3).round((weight * LIFT) as f32)) / LIFT
    }

    /// `value` as a matrix holds it. One that would overflow is kept, so that a bound stays finite.
    pub fn stored(self, value: f64) -> f64 {
        let Self::Naive(float) = self else { return value };
        let rounded = f64::from(float.round(value as f32));
        if rounded.is_finite() { rounded } else { value }
    }
}

/// All of them, or those that the query has selected.
fn keys_in_window(inputs: &CpuInputs, query: &Query) -> Vec<usize> {
    match inputs.selected_keys(query.sequence, query.position) {
        Some(keys) => keys.collect(),
        None => inputs.window(query.sequence, query.position, &(0..query.sequence.keys.len())).collect(),
    }
}

pub(crate) fn dot(first: &[f32], second: &[f32], precision: Precision) -> f64 {
    first.iter().zip(second).fold(0.0, |sum, (&a, &b)| precision.summed(sum + f64::from(a) * f64::from(b)))
}

pub(crate) struct Logit {
    pub value: f64,
    /// By the scaled dot product.
    pub derivative: f64,
    /// What the score rule was given.
    pub before_rule: f64,
}

/// For a key within a query's window: the scale, the soft cap, ALiBi, the score rule and the masks. None if those hide it.
pub(crate) fn logit(
    inputs: &CpuInputs,
    query: &Query,
    key: usize,
    dot: impl FnOnce() -> f64,
    precision: Precision,
) -> Option<Logit> {
    let scoring = &inputs.problem.scoring;
    let bias = f64::from(inputs.bias(query, key));
    if bias == f64::NEG_INFINITY {
        return None;
    }
    let mut value = precision.stored(dot() * f64::from(scoring.scale()));
    let mut derivative = 1.0;
    if let Some(cap) = scoring.softcap().map(f64::from) {
        value = precision.stored(cap * (value / cap).tanh());
        derivative = 1.0 - (value / cap).powi(2);
    }
    let distance = (key as f64 - inputs.diagonal(query.sequence, query.position) as f64).abs();
    value = precision.stored(value - f64::from(inputs.slope(query)) * distance);
    let before_rule = value;
    if let Some(rules) = &inputs.call.rules {
        // SAFETY: the captured tensors are host memory.
        let changed = unsafe { rules.score(query.indices(key), value, |x| precision.summed(x)) };
        value = precision.stored(changed.value);
        derivative *= changed.slope;
    }
    Some(Logit { value: precision.stored(value + bias), derivative, before_rule })
}

/// A key that a query sees.
struct Term {
    key: usize,
    logit: f64,
    /// The sum of the magnitudes of the scaled products that make up its dot product. Their sum's rounding grows with it.
    size: f64,
}

fn terms(inputs: &CpuInputs, query: &Query, precision: Precision) -> Vec<Term> {
    let sequence = query.sequence;
    let mut q = vec![0.0; inputs.problem.storage.head_dim];
    let mut k = vec![0.0; q.len()];
    inputs.read_query(query, &mut q);

    let [q_scale, k_scale, _] = inputs.scales(query).map(f64::from);
    let scale = (q_scale * k_scale * f64::from(inputs.problem.scoring.scale())).abs();

    let mut terms = Vec::new();
    for key in keys_in_window(inputs, query) {
        let mut size = 0.0;
        let dot_product = || {
            inputs.read_cache(inputs.k(), sequence, query.head / inputs.problem.group(), key, &mut k);
            size = scale * q.iter().zip(&k).map(|(&q, &k)| (f64::from(q) * f64::from(k)).abs()).sum::<f64>();
            precision.summed(precision.summed(dot(&q, &k, precision) * q_scale) * k_scale)
        };
        if let Some(logit) = logit(inputs, query, key, dot_product, precision) {
            terms.push(Term { key, logit: logit.value, size });
        }
    }
    terms
}

pub(crate) fn row(inputs: &CpuInputs, query: &Query, precision: Precision) -> Row {
    let terms = terms(inputs, query, precision);
    let sink = inputs.sink(query).map(f64::from);
    let with_sink = terms.iter().map(|term| term.logit).chain(sink);
    let row_max = with_sink.clone().fold(f64::NEG_INFINITY, f64::max);
    let base = if row_max == f64::NEG_INFINITY { 0.0 } else { row_max };
    let sum = with_sink.fold(0.0, |sum, logit| precision.summed(sum + precision.summed((logit - base).exp())));

    let mut out = vec![0.0; inputs.problem.storage.value_dim];
    let mut v = vec![0.0; out.len()];
    let mut mean_size = 0.0;
    if sum != 0.0 {
        for Term { key, logit, size } in terms {
            mean_size += size * (logit - base).exp() / sum;
            inputs.read_cache(inputs.v(), query.sequence, query.head / inputs.problem.group(), key, &mut v);
            let share = precision.multiplied(inputs.problem, (logit - base).exp()) / sum;
            let weight = precision.stored(share * inputs.dropout_factor(query, key));
            for (out, &v) in out.iter_mut().zip(&v) {
                *out = precision.summed(*out + weight * f64::from(v));
            }
        }
    }
    let [_, _, v_scale] = inputs.scales(query).map(f64::from);
    let out = out.into_iter().map(|value| precision.stored(value * v_scale)).collect();
    Row { out, lse: precision.summed(base + precision.summed(sum.ln())), size: mean_size }
}

/// How far `value` is from `exact`. A NaN is infinitely far from anything but another.
fn distance(value: f64, exact: f64) -> f64 {
    if value == exact || (value.is_nan() && exact.is_nan()) {
        0.0
    } else if value.is_nan() || exact.is_nan() {
        f64::INFINITY
    } else {
        (value - exact).abs()
    }
}

/// The largest error against f64, and the largest allowed: twice that of a naive implementation in the same
/// precision, plus one unit in the last place of the largest value, or of the terms whose sum it is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Deviation {
    /// The kernel's.
    pub error: f64,
    naive_error: f64,
    ulp: f64,
}

impl Deviation {
    pub(crate) fn add(&mut self, got: f32, naive: f64, exact: f64, dtype: Float) {
        self.error = self.error.max(distance(got.into(), exact));
        if exact.is_finite() && naive.is_finite() {
            self.naive_error = self.naive_error.max(distance(naive, exact));
            self.ulp = self.ulp.max(dtype.ulp(exact));
        }
    }

    /// Counts a value as this large, if it is a sum in f32 of terms whose magnitudes add up to that. Where there are few
    /// values, a naive sum may by luck be far more exact than its terms' rounding lets any order promise.
    pub(crate) fn add_summed_size(&mut self, size: f64) {
        if size.is_finite() {
            self.ulp = self.ulp.max(f64::from(f32::EPSILON) * size);
        }
    }

    /// The largest error allowed.
    pub fn bound(&self) -> f64 {
        self.bound_with(2.0, 1.0)
    }

    pub(crate) fn bound_with(&self, naive_errors: f64, ulps: f64) -> f64 {
        naive_errors * self.naive_error + ulps * self.ulp
    }
}

/// How a result compares with the reference.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy {
    /// For `out`.
    pub out: Deviation,
    /// For `lse`.
    pub lse: Deviation,
    /// The largest error of `out` as a share of `2e-3 + 1e-3 · |exact|`.
    pub share_of_f16_tolerance: f64,
}

impl Accuracy {
    /// Compares row-major results with the reference for `call`, which is on the host, in every `stride`th row.
    pub fn of(call: &Call, out: &[f32], lse: Option<&[f32]>, stride: usize) -> Result<Self> {
        expect_device("q", &call.q, &Device::cpu())?;
        // SAFETY: the call's tensors are all on one device, which is the host.
        let inputs = unsafe { CpuInputs::new(call) }?;
        let storage = call.problem.storage;
        let shape = call.output_shape();
        let order = canonical("out", View::from_slice(out, &shape)?, storage.layout, storage.packed_queries)?;
        let mut accuracy = Self::default();
        let mut passed_rows = 0_usize;
        for index in 0..call.problem.sizes.sequences {
            let sequence = &inputs.batch.sequence(index);
            let queries = sequence.queries.len();
            let rows = call.problem.query_heads * queries;
            for row in (passed_rows.next_multiple_of(stride) - passed_rows..rows).step_by(stride) {
                let query = Query { sequence, head: row / queries, position: row % queries };
                let start = query.offset(&order);
                accuracy.add_row(&inputs, &query, &out[start..], lse.map(|lse| lse[start / storage.value_dim]));
            }
            passed_rows += rows;
        }
        Ok(accuracy)
    }

    fn add_row(&mut self, inputs: &CpuInputs, query: &Query, out: &[f32], lse: Option<f32>) {
        let float = inputs.problem.storage.float;
        let exact = row(inputs, query, Precision::Exact);
        let naive = row(inputs, query, Precision::Naive(float));
        for ((&got, naive), exact) in out.iter().zip(naive.out).zip(exact.out) {
            self.out.add(got, naive, exact, float);
            let tolerance = F16_ABSOLUTE_TOLERANCE + F16_RELATIVE_TOLERANCE * exact.abs();
            self.share_of_f16_tolerance = self.share_of_f16_tolerance.max((f64::from(got) - exact).abs() / tolerance);
        }
        if let Some(lse) = lse {
            self.lse.add(lse, naive.lse, exact.lse, Float::F32);
            self.lse.add_summed_size(exact.size);
        }
    }

    /// Whether both errors are within their bounds.
    pub fn is_within_bounds(&self) -> bool {
        self.out.error <= self.out.bound() && self.lse.error <= self.lse.bound()
    }
}
