//! A backward call's tensors in host memory, and what each query's keys need to know of it. `prepare_rows.cu` is the GPU's.

use flashcore_runtime::cpu::HostArray;
use flashcore_runtime::{Result, View};

use super::call::BackwardCall;
use crate::forward::reference::{Precision, logit};
use crate::host::{Host, Query, Sequence};
use crate::problem::offset;

/// From here on a log-sum-exp has no digits left for the number of keys, nor a logit for its dot product.
const HUGE_LOGIT: f32 = (1 << 28) as f32;

#[derive(Clone, Copy)]
pub(super) struct RowFacts {
    /// +∞ for a row with no weights.
    pub lse: f32,
    /// What rounding took from a huge log-sum-exp.
    pub lse_remainder: f32,
    /// `d_out · out − d_lse`.
    pub delta: f64,
}

impl RowFacts {
    pub fn weight(&self, logit: f64) -> f64 {
        let logit = if self.lse.abs() >= HUGE_LOGIT { f64::from(logit as f32) } else { logit };
        let power = logit - f64::from(self.lse) - f64::from(self.lse_remainder);
        // No weight is above 1, but the rounding of a large logit can make it seem so. A NaN passes.
        if power > 0.0 { 1.0 } else { power.exp() }
    }
}

pub(super) struct HostRows<'a> {
    pub host: Host<'a>,
    pub call: &'a BackwardCall<'a>,
}

impl<'a> HostRows<'a> {
    /// # Safety
    /// The call's tensors are in host memory.
    pub unsafe fn new(call: &'a BackwardCall) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self { host: unsafe { Host::new(&call.forward) }?, call })
    }

    /// A query's row of one of the call's tensors.
    pub fn read(&self, view: &View, query: &Query) -> Vec<f32> {
        let mut row = vec![0.0; view.shape()[3]];
        // SAFETY: the view is host memory, and the row is that of a checked query.
        unsafe { HostArray::of(view).read(query.offset(view), view.strides()[3], &mut row) };
        row
    }

    /// A key's batch, head and row in `d_k` and `d_v`.
    pub fn key_place(&self, sequence: &Sequence, kv_head: usize, key: usize) -> [usize; 3] {
        let batch = if self.host.problem.storage.packed_keys { 0 } else { sequence.index };
        [batch, kv_head, sequence.keys.start + key]
    }

    /// A query's value in `lse` or `d_lse`.
    fn value(&self, view: &View, query: &Query) -> f32 {
        let mut value = [0.0];
        // SAFETY: the view is host memory, and the row is that of a checked query.
        unsafe { HostArray::of(view).read(query.offset(view), 0, &mut value) };
        value[0]
    }

    pub fn facts(&self, query: &Query) -> RowFacts {
        let [out, d_out] = [&self.call.out, &self.call.d_out].map(|view| self.read(view, query));
        self.facts_from(query, out.iter().zip(&d_out).map(|(&out, &d_out)| f64::from(out) * f64::from(d_out)).sum())
    }

    /// `dot` is the query's `d_out · out`.
    pub fn facts_from(&self, query: &Query, dot: f64) -> RowFacts {
        let lse = self.value(&self.call.lse, query);
        if lse == f32::NEG_INFINITY {
            return RowFacts { lse: f32::INFINITY, lse_remainder: 0.0, delta: 0.0 };
        }
        let d_lse = self.call.d_lse.map_or(0.0, |d_lse| self.value(&d_lse, query));
        RowFacts { lse, lse_remainder: self.lse_remainder(query, lse), delta: dot - f64::from(d_lse) }
    }

    /// Masks often hide keys by a huge finite value. A row with no other keys then weighs those equally, and its
    /// log-sum-exp is that value, without the logarithm of their number.
    pub fn lse_remainder(&self, query: &Query, lse: f32) -> f32 {
        if lse.abs() < HUGE_LOGIT || !self.host.problem.scoring.has_bias() {
            return 0.0;
        }
        let window = self.host.window(query.sequence, query.position, &(0..query.sequence.keys.len()));
        let equal_keys = window.filter_map(|key| logit(&self.host, query, key, || 0.0, Precision::Exact));
        let equal_keys = equal_keys.filter(|logit| logit.value as f32 == lse).count();
        (equal_keys.max(1) as f32).ln()
    }
}

/// # Safety
/// `gradient` is writable host memory that has this row, which no other thread is writing.
pub(super) unsafe fn write_gradient(gradient: &View, [batch, head, row]: [usize; 3], values: &[f32]) {
    assert_eq!(values.len(), gradient.shape()[3]);
    // SAFETY: the caller's promise.
    unsafe { HostArray::of(gradient).write(offset(gradient, batch, head, row), gradient.strides()[3], values) }
}
