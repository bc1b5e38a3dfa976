//! A backward call's tensors in host memory, and what each query's keys need to know of it. `prepare_rows.cu` and
//! `row_sums.cuh` are the GPU's.
//!
//! Those facts come from `out` and `lse`, but for two cases, in which a pass over the row's keys sums them again:
//!
//! - A large `lse` is **coarse**: its rounding scales all of the row's weights, and in the end leaves no digit for the
//!   number of keys. Masks that hide a whole row by a finite value give one.
//! - The rounding of a 16-bit `out` moves delta alike for all of a row's keys. A mask's or a table's gradient adds that
//!   error up, while the true terms cancel.
//!
//! Both need the call to have all of the row's keys, which its own sum then shows.

use flashcore_runtime::cpu::HostArray;
use flashcore_runtime::{Result, View};

use super::call::BackwardCall;
use super::problem::coarse_lse;
use crate::cpu::{CpuInputs, Query, Sequence};
use crate::problem::offset;

/// Two passes' sums for `lse` may differ by this share of it, or of [`LEAST_COMPARED_LSE`].
const LSE_AGREEMENT: f64 = 1.0 / (1 << 20) as f64;
const LEAST_COMPARED_LSE: f64 = 256.0;

/// A weight is `exp(logit − row maximum − log_sum)`.
#[derive(Clone, Copy)]
pub(super) struct RowFacts {
    /// 0, unless `lse` is coarse.
    pub row_max: f64,
    /// +∞ for a row with no weights.
    pub log_sum: f64,
    /// `d_out · out − d_lse`.
    pub delta: f64,
}

impl RowFacts {
    pub fn weight(&self, logit: f64) -> f64 {
        let power = logit - self.row_max - self.log_sum;
        // No weight is above 1, but the rounding of a large logit can make it seem so. A NaN passes.
        if power > 0.0 { 1.0 } else { power.exp() }
    }
}

pub(super) struct HostRows<'a> {
    pub inputs: CpuInputs<'a>,
    pub call: &'a BackwardCall<'a>,
}

impl<'a> HostRows<'a> {
    /// # Safety
    /// The call's tensors are in host memory.
    pub unsafe fn new(call: &'a BackwardCall) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self { inputs: unsafe { CpuInputs::new(&call.forward) }?, call })
    }

    /// A query's row of one of the call's tensors.
    pub fn read(&self, view: &View, query: &Query) -> Vec<f32> {
        let mut row = vec![0.0; view.shape()[3]];
        // SAFETY: the view is host memory, and the row is that of a checked query.
        unsafe { HostArray::of(view).read(query.offset(view), view.strides()[3], &mut row) };
        row
    }

    /// A key's batch, head and row in `d_k` and `d_v`.
    #[inline(always)]
    pub fn key_place(&self, sequence: &Sequence, kv_head: usize, key: usize) -> [usize; 3] {
        let batch = if self.inputs.problem.storage.packed_keys { 0 } else { sequence.index };
        [batch, kv_head, sequence.keys.start + key]
    }

    /// A query's value in `lse` or `d_lse`.
    #[inline(always)]
    fn value(&self, view: &View, query: &Query) -> f32 {
        let [batch, head, row] = query.place();
        // SAFETY: the view is f32 host memory, and the row is that of a checked query.
        unsafe { view.as_ptr().cast::<f32>().add(offset(view, batch, head, row)).read() }
    }

    pub fn facts(&self, query: &Query) -> RowFacts {
        let [out, d_out] = [&self.call.out, &self.call.d_out].map(|view| self.read(view, query));
        self.facts_from(query, out.iter().zip(&d_out).map(|(&out, &d_out)| f64::from(out) * f64::from(d_out)).sum())
    }

    #[inline(always)]
    pub fn lse(&self, query: &Query) -> f64 {
        self.value(&self.call.lse, query).into()
    }

    #[inline(always)]
    fn d_lse(&self, query: &Query) -> f64 {
        self.call.d_lse.as_ref().map_or(0.0, |d_lse| self.value(d_lse, query).into())
    }

    pub fn sink(&self, query: &Query) -> f64 {
        self.inputs.sink(query).map_or(f64::NEG_INFINITY, f64::from)
    }

    /// `dot` is the query's `d_out · out`.
    #[inline(always)]
    pub fn facts_from(&self, query: &Query, dot: f64) -> RowFacts {
        let lse = self.lse(query);
        if lse == f64::NEG_INFINITY {
            return RowFacts { row_max: 0.0, log_sum: f64::INFINITY, delta: 0.0 };
        }
        RowFacts { row_max: 0.0, log_sum: lse, delta: dot - self.d_lse(query) }
    }

    #[inline(always)]
    pub fn is_coarse(&self, lse: f64) -> bool {
        lse.is_finite() && lse.abs() >= coarse_lse(self.inputs.problem).into()
    }

    /// Whether `lse` is of this call's keys alone, if theirs is `shortfall` below it.
    fn has_all_keys(&self, query: &Query, shortfall: f64) -> bool {
        shortfall <= LSE_AGREEMENT * self.lse(query).abs().max(LEAST_COMPARED_LSE)
    }

    /// The `log_sum` for a finite `row maximum`, against which the keys' weights add up to `weights`.
    pub fn refined_log_sum(&self, query: &Query, row_max: f64, weights: f64) -> f64 {
        let of_keys = weights.ln();
        let of_sink = self.sink(query) - row_max;
        let own = of_keys.max(of_sink) + (-(of_keys - of_sink).abs()).exp().ln_1p();
        let given = self.lse(query) - row_max;
        if self.has_all_keys(query, given - own) { own } else { given }
    }

    /// The delta with which the gradients of all logits add up to that of `lse`. With `facts`, the keys' weights add up
    /// to `weights`, and their logits' gradients to `gradients`.
    pub fn exact_delta(&self, query: &Query, facts: &RowFacts, weights: f64, gradients: f64) -> f64 {
        let sink_weight = self.inputs.sink(query).map_or(0.0, |sink| facts.weight(sink.into()));
        let weights = weights + sink_weight;
        // The inverse's excess over 1 is at least the logarithm, and usually settles it.
        let has_all_keys = self.has_all_keys(query, weights.recip() - 1.0) || self.has_all_keys(query, -weights.ln());
        if weights == 0.0 || !has_all_keys {
            return facts.delta;
        }
        facts.delta + (gradients - sink_weight * facts.delta) / weights - self.d_lse(query)
    }
}

/// # Safety
/// `gradient` is writable host memory that has this row, which no other thread is writing.
pub(super) unsafe fn write_gradient(gradient: &View, [batch, head, row]: [usize; 3], values: &[f32]) {
    assert_eq!(values.len(), gradient.shape()[3]);
    // SAFETY: the caller's promise.
    unsafe { HostArray::of(gradient).write(offset(gradient, batch, head, row), gradient.strides()[3], values) }
}
