//! Attention as its definition reads, a row at a time, and the accuracy that kernels are held to.

use flashcore_runtime::check::expect_device;
use flashcore_runtime::{Device, Float, Result, View};

use crate::host::{Host, Query};
use crate::problem::{Call, canonical};

/// One row of `out`, and its log-sum-exp.
pub(crate) struct Row {
    pub out: Vec<f64>,
    pub lse: f64,
}

/// Computes a row in f64; or, given a type, as a naive implementation would: sums in f32, and each matrix that it
/// would store rounded to that type.
pub(crate) fn row(host: &Host, query: &Query, naive: Option<Float>) -> Row {
    let summed = |x: f64| if naive.is_some() { f64::from(x as f32) } else { x };
    let stored = |x: f64| naive.map(|float| f64::from(float.round(x as f32))).filter(|x| x.is_finite()).unwrap_or(x);
    let (storage, scoring) = (host.problem.storage, host.problem.scoring);
    let (mut q, mut k, mut v) =
        (vec![0.0; storage.head_dim], vec![0.0; storage.head_dim], vec![0.0; storage.value_dim]);
    host.read_query(query, &mut q);
    let (kv_head, mut scores) = (query.head / host.problem.group(), Vec::new());
    for key in host.window(query) {
        let mut bias = [0.0];
        host.read_bias(query, key, &mut bias);
        if bias[0] == f32::NEG_INFINITY {
            continue;
        }
        host.read_cache(host.caches()[0], query.sequence, kv_head, key, &mut k);
        let dot = q.iter().zip(&k).fold(0.0, |sum, (&q, &k)| summed(sum + f64::from(q) * f64::from(k)));
        let mut score = stored(dot * f64::from(scoring.scale()));
        if let Some(cap) = scoring.softcap().map(f64::from) {
            score = stored(cap * (score / cap).tanh());
        }
        score = stored(score - f64::from(host.slope(query)) * (key as f64 - f64::from(host.diagonal(query))).abs());
        scores.push((key, stored(score + f64::from(bias[0]))));
    }
    let logits = || scores.iter().map(|&(_, score)| score).chain(host.sink(query).map(f64::from));
    let peak =
        Some(logits().fold(f64::NEG_INFINITY, f64::max)).filter(|&peak| peak != f64::NEG_INFINITY).unwrap_or(0.0);
    let sum = logits().fold(0.0, |sum, logit| summed(sum + summed((logit - peak).exp())));
    let mut out = vec![0.0; storage.value_dim];
    for &(key, score) in scores.iter().filter(|_| sum != 0.0) {
        host.read_cache(host.caches()[1], query.sequence, kv_head, key, &mut v);
        let weight = stored((score - peak).exp() / sum);
        out.iter_mut().zip(&v).for_each(|(out, &v)| *out = summed(*out + weight * f64::from(v)));
    }
    Row { out: out.into_iter().map(stored).collect(), lse: summed(peak + summed(sum.ln())) }
}

/// The largest error against f64, and the largest allowed: twice that of a naive implementation in the same
/// precision, plus one unit in the last place of the largest value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Deviation {
    /// The kernel's.
    pub error: f64,
    naive_error: f64,
    ulp: f64,
}

impl Deviation {
    fn add(&mut self, got: f32, naive: f64, exact: f64, dtype: Float) {
        let distance = |value: f64| match value == exact || (value.is_nan() && exact.is_nan()) {
            true => 0.0,
            false => Some((value - exact).abs()).filter(|distance| !distance.is_nan()).unwrap_or(f64::INFINITY),
        };
        self.error = self.error.max(distance(got.into()));
        if exact.is_finite() && naive.is_finite() {
            self.naive_error = self.naive_error.max(distance(naive));
            self.ulp = self.ulp.max(dtype.ulp(exact));
        }
    }

    /// The largest error allowed.
    pub fn bound(&self) -> f64 {
        2.0 * self.naive_error + self.ulp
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
        let (cpu, shape, dtype) = (Device::cpu(), call.output_shape(), call.problem.storage.float);
        expect_device("q", &call.q, &cpu)?;
        // SAFETY: the call's tensors are all on one device, which is the host.
        let host = unsafe { Host::new(call) }?;
        let (storage, mut accuracy) = (call.problem.storage, Self::default());
        let order = canonical("out", View::from_slice(out, &shape)?, storage.layout, storage.packed_queries)?;
        let mut visited = 0;
        for index in 0..call.problem.sizes.sequences {
            let sequence = &host.batch.sequence(index);
            for (head, position) in
                (0..call.problem.query_heads).flat_map(|head| (0..sequence.queries.len()).map(move |at| (head, at)))
            {
                visited += 1;
                if (visited - 1) % stride != 0 {
                    continue;
                }
                let query = Query { sequence, head, position };
                let (exact, naive, start) =
                    (row(&host, &query, None), row(&host, &query, Some(dtype)), query.offset(&order));
                for ((&got, naive), exact) in out[start..].iter().zip(naive.out).zip(exact.out) {
                    accuracy.out.add(got, naive, exact, dtype);
                    let share = (f64::from(got) - exact).abs() / (2e-3 + 1e-3 * exact.abs());
                    accuracy.share_of_f16_tolerance = accuracy.share_of_f16_tolerance.max(share);
                }
                if let Some(lse) = lse {
                    accuracy.lse.add(lse[start / storage.value_dim], naive.lse, exact.lse, Float::F32);
                }
            }
        }
        Ok(accuracy)
    }

    /// Whether both errors are within their bounds.
    pub fn is_within_bounds(&self) -> bool {
        self.out.error <= self.out.bound() && self.lse.error <= self.lse.bound()
    }
}
