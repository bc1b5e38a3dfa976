//! Puts the parts of a row's softmax together: its splits, its segments, its sink, or a caller's two results. This is
//! in f64, so a row loses nothing however many parts it has.

use super::call::write_row;
use crate::problem::Results;

/// A part that is this far below the other, in natural logits, counts as nothing. It keeps every product normal, and
/// is about as far as a kernel's own weights reach.
const NEGLIGIBLE: f64 = 70.0;

/// The online softmax's statistics. The exponentials of some logits add up to `sum · e^row_max`.
#[derive(Clone, Copy)]
pub(crate) struct SoftmaxStats {
    pub row_max: f64,
    pub sum: f64,
}

impl SoftmaxStats {
    /// Those of one logit, or of all those with this log-sum-exp.
    #[inline]
    pub fn of_logit(logit: f32) -> Self {
        Self { row_max: logit.into(), sum: if logit == f32::NEG_INFINITY { 0.0 } else { 1.0 } }
    }

    /// Both together, and what each one's weights are multiplied by in that.
    fn joined(self, other: Self) -> (Self, [f64; 2]) {
        if other.sum == 0.0 {
            return (self, [1.0, 0.0]);
        }
        if self.sum == 0.0 {
            return (other, [0.0, 1.0]);
        }
        let distance = (self.row_max - other.row_max).abs();
        let lower = if distance > NEGLIGIBLE { 0.0 } else { (-distance).exp() };
        let factors = if self.row_max < other.row_max { [lower, 1.0] } else { [1.0, lower] };
        (
            Self { row_max: self.row_max.max(other.row_max), sum: factors[0] * self.sum + factors[1] * other.sum },
            factors,
        )
    }

    /// A whole row's statistics with its sink, and the factor that normalises its weighted values, which is 0 if it has
    /// no key.
    #[inline(always)]
    pub fn finish(self, sink: Option<f32>) -> (Self, f64) {
        let (all, [factor, _]) = match sink {
            Some(sink) => self.joined(Self::of_logit(sink)),
            None => (self, [1.0, 0.0]),
        };
        (all, if self.sum == 0.0 { 0.0 } else { factor / all.sum })
    }

    #[inline(always)]
    pub fn log_sum_exp(self) -> f32 {
        if self.sum == 0.0 { f32::NEG_INFINITY } else { (self.row_max + self.sum.ln()) as f32 }
    }
}

/// A row's statistics so far, and then its weighted sum of values. Memory of zeros is a row that has seen no key.
pub(crate) struct PartialOutput<'a>(pub &'a mut [f64]);

impl PartialOutput<'_> {
    const STATS_LEN: usize = 2;

    /// The length of one with this many columns.
    pub const fn len(columns: usize) -> usize {
        Self::STATS_LEN + columns
    }

    #[inline(always)]
    pub fn stats(&self) -> SoftmaxStats {
        SoftmaxStats { row_max: self.0[0], sum: self.0[1] }
    }

    #[inline(always)]
    pub fn values(&self) -> &[f64] {
        &self.0[Self::STATS_LEN..]
    }

    /// Adds a part, whose values are weighted as its statistics say. Those of an empty part may be anything.
    #[inline(always)]
    pub fn add<T: Copy + Into<f64>>(&mut self, stats: SoftmaxStats, values: &[T]) {
        if stats.sum == 0.0 {
            return;
        }
        let (all, [own_factor, factor]) = self.stats().joined(stats);
        let (header, partials) = self.0.split_at_mut(Self::STATS_LEN);
        header.copy_from_slice(&[all.row_max, all.sum]);
        for (partial, &value) in partials.iter_mut().zip(values) {
            *partial = own_factor * *partial + factor * value.into();
        }
    }

    /// Normalises it and stores it. `spare` has room for its values.
    ///
    /// # Safety
    /// As for [`write_row`].
    #[inline(always)]
    pub unsafe fn finish(&self, sink: Option<f32>, results: &Results, place: [usize; 3], spare: &mut [f32]) {
        let (all, factor) = self.stats().finish(sink);
        let values = &mut spare[..self.values().len()];
        for (value, partial) in values.iter_mut().zip(self.values()) {
            *value = (partial * factor) as f32;
        }
        // SAFETY: the caller's promise.
        unsafe { write_row(results, place, values, all.log_sum_exp()) };
    }
}
