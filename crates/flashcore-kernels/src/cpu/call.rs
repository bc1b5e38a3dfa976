//! A call's tensors in host memory, read a row or a value at a time as f32.

use std::ops::Range;

use flashcore_runtime::cpu::HostArray;
use flashcore_runtime::{Result, View};

use super::batch::{HostBatch, Sequence};
use crate::expression::Indices;
use crate::problem::{Call, MaskType, Problem, Results, offset};

/// One query row. Its head and position are within the problem's and the sequence's.
#[derive(Clone, Copy)]
pub(crate) struct Query<'a> {
    pub sequence: &'a Sequence,
    pub head: usize,
    pub position: usize,
}

impl Query<'_> {
    /// Its batch, head and row in `q` and in the results.
    #[inline(always)]
    pub fn place(&self) -> [usize; 3] {
        [self.sequence.query_batch, self.head, self.sequence.queries.start + self.position]
    }

    /// Where a rule is told that its score with `key` stands.
    pub fn indices(&self, key: usize) -> Indices {
        [self.sequence.index, self.head, self.position, self.sequence.skipped_keys + key]
    }

    pub fn offset(&self, view: &View) -> usize {
        let [batch, head, row] = self.place();
        offset(view, batch, head, row)
    }
}

pub(crate) struct CpuInputs<'a> {
    pub problem: &'a Problem,
    pub batch: HostBatch<'a>,
    pub call: &'a Call<'a>,
}

impl<'a> CpuInputs<'a> {
    /// # Safety
    /// The call's tensors are in host memory.
    pub unsafe fn new(call: &'a Call) -> Result<Self> {
        // SAFETY: the caller's promise.
        let inputs = unsafe { Self::with_unchecked_indices(call) }?;
        inputs.expect_indices_in_range()?;
        Ok(inputs)
    }

    /// Leaves the check of `key_indices` to [`with_selection`](super::with_selection), which has threads for it.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn with_unchecked_indices(call: &'a Call) -> Result<Self> {
        // SAFETY: the caller's promise.
        let inputs = Self { problem: &call.problem, batch: unsafe { HostBatch::new(&call.batch) }?, call };
        inputs.batch.expect_pages(|sequence| inputs.keys_seen(sequence))?;
        Ok(inputs)
    }

    #[inline(always)]
    pub fn k(&self) -> &'a View<'a> {
        &self.call.batch.k
    }

    #[inline(always)]
    pub fn v(&self) -> &'a View<'a> {
        &self.call.batch.v
    }

    /// Fills `into` from the columns of the row that starts at `start`.
    fn read(view: &View, start: usize, first_column: usize, into: &mut [f32]) {
        let stride = view.strides()[3];
        assert!(stride == 0 || first_column + into.len() <= view.shape()[3]);
        // SAFETY: the view is host memory, the row is that of a checked query or key, and the columns are its own.
        unsafe { HostArray::of(view).read(start + first_column * stride, stride, into) }
    }

    pub fn read_query(&self, query: &Query, into: &mut [f32]) {
        Self::read(&self.call.q, query.offset(&self.call.q), 0, into);
    }

    /// Fills `into` from a row of `cache`, which is K or V.
    pub fn read_cache(&self, cache: &View, sequence: &Sequence, kv_head: usize, key: usize, into: &mut [f32]) {
        Self::read(cache, self.batch.key_offset(cache, sequence, kv_head, key), 0, into);
    }

    /// The key at which the query at `position` stands.
    #[inline(always)]
    pub fn diagonal(&self, sequence: &Sequence, position: usize) -> isize {
        let shift = if self.problem.scoring.bottom_right {
            sequence.keys.len() as isize - sequence.queries.len() as isize
        } else {
            -(sequence.skipped_keys as isize)
        };
        position as isize + shift
    }

    /// The part of `keys` that is within the window of the query at `position`.
    #[inline(always)]
    pub fn window(&self, sequence: &Sequence, position: usize, keys: &Range<usize>) -> Range<usize> {
        // Farther than any key is from any query.
        const UNBOUNDED: usize = i32::MAX as usize / 2;
        let [before, after] = self.problem.scoring.window;
        let diagonal = self.diagonal(sequence, position);
        let start = diagonal - before.unwrap_or(UNBOUNDED) as isize;
        let end = diagonal + after.unwrap_or(UNBOUNDED) as isize + 1;
        let clamped = |key: isize| key.max(keys.start as isize).min(keys.end as isize) as usize;
        clamped(start)..clamped(end)
    }

    /// The keys that are within the window of any query of a sequence. All others, and their pages, may hold anything.
    #[inline(always)]
    pub fn keys_seen(&self, sequence: &Sequence) -> Range<usize> {
        let Some(last) = sequence.queries.len().checked_sub(1) else { return 0..0 };
        let keys = &(0..sequence.keys.len());
        self.window(sequence, 0, keys).start..self.window(sequence, last, keys).end
    }

    /// One value of a tensor that is indexed as the scores are.
    fn value(view: &View, query: &Query, row: usize, column: usize) -> f32 {
        let mut value = [0.0];
        Self::read(view, offset(view, query.sequence.index, query.head, row), column, &mut value);
        value[0]
    }

    pub fn slope(&self, query: &Query) -> f32 {
        self.call.alibi_slopes.as_ref().map_or(0.0, |slopes| Self::value(slopes, query, 0, 0))
    }

    #[inline(always)]
    pub fn sink(&self, query: &Query) -> Option<f32> {
        self.call.sinks.as_ref().map(|sinks| Self::value(sinks, query, 0, 0))
    }

    /// What the masks add to one score: -∞ if they hide it.
    pub fn bias(&self, query: &Query, key: usize) -> f32 {
        if self.draft_is_hidden(query.sequence, query.position, key) {
            return f32::NEG_INFINITY;
        }
        // SAFETY: the captured tensors are host memory.
        if self.call.rules.is_some_and(|rules| !unsafe { rules.shows(query.indices(key)) }) {
            return f32::NEG_INFINITY;
        }
        let column = query.sequence.skipped_keys + key;
        if let (Some(blocks), Some([rows, columns])) = (&self.call.block_mask, self.problem.scoring.block_mask)
            && Self::value(blocks, query, query.position / rows, column / columns) == 0.0
        {
            return f32::NEG_INFINITY;
        }
        let (Some(mask), Some(mask_type)) = (&self.call.mask, self.problem.scoring.mask) else { return 0.0 };
        let entry = Self::value(mask, query, query.position, column);
        match mask_type {
            MaskType::Boolean if entry == 0.0 => f32::NEG_INFINITY,
            MaskType::Boolean => 0.0,
            MaskType::Additive(_) => entry,
        }
    }
}

/// # Safety
/// `results` is writable host memory that has this row, which no other thread is writing.
pub(crate) unsafe fn write_row(results: &Results, [batch, head, row]: [usize; 3], values: &[f32], log_sum_exp: f32) {
    let Results { out, lse } = results;
    assert_eq!(values.len(), out.shape()[3]);
    // SAFETY: the caller's promise.
    unsafe {
        HostArray::of(out).write(offset(out, batch, head, row), out.strides()[3], values);
        if let Some(lse) = lse {
            HostArray::of(lse).write(offset(lse, batch, head, row), 0, &[log_sum_exp]);
        }
    }
}
