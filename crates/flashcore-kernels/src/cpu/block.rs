//! The queries that a kernel takes together, and where their rows and their keys lie.

use std::ops::Range;

use flashcore_runtime::View;

use super::batch::Sequence;
use super::call::{CpuInputs, Query};
use super::rows::{MAX_ROWS, Rows};
use crate::expression::RowRun;
use crate::problem::offset;

/// The same rows of one or more KV heads of a sequence, one head after another. It is never empty.
///
/// A KV head has a row for each of its query heads at each position. They are in order of position, so that rows which
/// are near each other see the same keys.
#[derive(Clone)]
pub(crate) struct Block<'a> {
    pub sequence: &'a Sequence,
    kv_heads: Range<usize>,
    rows: Range<usize>,
    positions: Range<usize>,
    group: usize,
}

impl<'a> Block<'a> {
    #[inline(always)]
    pub fn new(inputs: &CpuInputs, sequence: &'a Sequence, kv_heads: Range<usize>, rows: Range<usize>) -> Self {
        let group = inputs.problem.group();
        assert!(!kv_heads.is_empty() && kv_heads.end <= inputs.problem.storage.kv_heads);
        assert!(!rows.is_empty() && rows.end <= sequence.queries.len() * group);
        Self { sequence, kv_heads, positions: positions_of(&rows, group), rows, group }
    }

    /// Some of each KV head's rows, counted from its own first.
    #[inline(always)]
    pub fn part(&self, rows: Range<usize>) -> Self {
        assert!(!rows.is_empty() && rows.end <= self.rows.len());
        let rows = self.rows.start + rows.start..self.rows.start + rows.end;
        Self { positions: positions_of(&rows, self.group), rows, ..self.clone() }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.kv_heads.len() * self.rows.len()
    }

    #[inline(always)]
    pub fn kv_heads(&self) -> Range<usize> {
        self.kv_heads.clone()
    }

    #[inline(always)]
    pub fn rows_per_kv_head(&self) -> usize {
        self.rows.len()
    }

    /// The query heads that it may have rows of.
    #[inline(always)]
    pub fn heads(&self) -> Range<usize> {
        self.kv_heads.start * self.group..self.kv_heads.end * self.group
    }

    #[inline(always)]
    pub fn positions(&self) -> Range<usize> {
        self.positions.clone()
    }

    /// Its rows, unless they are those of several KV heads.
    #[inline(always)]
    pub fn row_run(&self) -> Option<RowRun> {
        let run = RowRun { first_head: self.heads().start, heads: self.group, first_row: self.rows.start };
        if self.kv_heads.len() == 1 { Some(run) } else { None }
    }

    /// Calls `visit` with each row's index and query, in order.
    #[inline(always)]
    pub fn for_each(&self, mut visit: impl FnMut(usize, Query<'a>)) {
        let sequence = self.sequence;
        // The compiler vectorises this case.
        if self.heads().len() == 1 {
            for row in 0..self.rows.len() {
                visit(row, Query { sequence, head: self.kv_heads.start, position: self.rows.start + row });
            }
            return;
        }
        for (index, kv_head) in self.kv_heads().enumerate() {
            let mut position = self.positions.start;
            let mut in_group = self.rows.start - position * self.group;
            for row in index * self.rows.len()..(index + 1) * self.rows.len() {
                visit(row, Query { sequence, head: kv_head * self.group + in_group, position });
                in_group += 1;
                if in_group == self.group {
                    in_group = 0;
                    position += 1;
                }
            }
        }
    }

    /// A value for each of at most [`MAX_ROWS`] rows. The last row's fills the rest.
    #[inline(always)]
    pub fn map<T: Copy + Default>(&self, value_of: impl Fn(Query<'a>) -> T) -> [T; MAX_ROWS] {
        let mut values = [T::default(); MAX_ROWS];
        let (own, rest) = values.split_at_mut(self.len());
        self.for_each(
            #[inline(always)]
            |row, query| own[row] = value_of(query),
        );
        rest.fill(own[own.len() - 1]);
        values
    }

    /// Its rows of a tensor that is laid out as `q` is.
    ///
    /// # Safety
    /// `view` is host memory that outlives the result, and has the batches, heads and rows of the call's `q`.
    #[inline(always)]
    pub unsafe fn rows_of(&self, view: &View) -> Rows {
        let first = offset(view, self.sequence.query_batch, 0, self.sequence.queries.start);
        // SAFETY: the caller's promise.
        unsafe { self.locate(view, first, 0..view.shape()[3]) }
    }

    /// Its rows of a tensor that is indexed as the scores are, at some of its sequence's keys.
    ///
    /// # Safety
    /// `view` is host memory that outlives the result, and broadcasts to the call's scores.
    #[inline(always)]
    pub unsafe fn entries_of(&self, view: &View, keys: &Range<usize>) -> Rows {
        assert!(keys.end <= self.sequence.keys.len());
        let skipped = self.sequence.skipped_keys;
        // SAFETY: the caller's promise, and its keys are within the sequence's.
        unsafe { self.locate(view, offset(view, self.sequence.index, 0, 0), skipped + keys.start..skipped + keys.end) }
    }

    /// # Safety
    /// From the offset `first` on, `view` has these columns for each of the problem's heads and the sequence's
    /// positions.
    #[inline(always)]
    unsafe fn locate(&self, view: &View, first: usize, columns: Range<usize>) -> Rows {
        let head_stride = view.strides()[1];
        let row_stride = view.strides()[2];
        let offset_of = |head: usize, position: usize| first + head * head_stride + position * row_stride;
        // SAFETY: the caller's promise, and its heads and positions are within the problem's and the sequence's.
        unsafe {
            if self.heads().len() == 1 {
                let first = offset_of(self.kv_heads.start, self.rows.start);
                return Rows::evenly_spaced(view, first, row_stride, self.len(), columns);
            }
            Rows::new(view, &self.map(|query| offset_of(query.head, query.position)), self.len(), columns)
        }
    }

    /// The rows of one to [`MAX_ROWS`] keys of its first KV head.
    ///
    /// # Safety
    /// `cache` is the host's K or V.
    #[inline(always)]
    pub unsafe fn keys_of(&self, inputs: &CpuInputs, cache: &View, keys: &Range<usize>) -> Rows {
        assert!(keys.end <= self.sequence.keys.len());
        let stride = cache.strides()[2];
        let columns = 0..cache.shape()[3];
        // Selected keys lie as if each had a page of its own.
        let Some(page_size) = (if inputs.batch.is_selecting() { Some(1) } else { inputs.problem.storage.page_size })
        else {
            let first = inputs.batch.key_offset(cache, self.sequence, self.kv_heads.start, keys.start);
            // SAFETY: the caller's promise, and the keys are the sequence's.
            return unsafe { Rows::evenly_spaced(cache, first, stride, keys.len(), columns) };
        };
        let mut offsets = [0; MAX_ROWS];
        let mut key = keys.start;
        while key < keys.end {
            let page_end = (self.sequence.keys.start + key + 1).next_multiple_of(page_size) - self.sequence.keys.start;
            let run = key - keys.start..keys.end.min(page_end) - keys.start;
            let first = inputs.batch.key_offset(cache, self.sequence, self.kv_heads.start, key);
            key += run.len();
            for (at, offset) in offsets[run].iter_mut().enumerate() {
                *offset = first + at * stride;
            }
        }
        let last = offsets[keys.len() - 1];
        offsets[keys.len()..].fill(last);
        // SAFETY: the caller's promise. `key_offset` keeps within the cache, and no run leaves its page or sequence.
        unsafe { Rows::new(cache, &offsets, keys.len(), columns) }
    }
}

#[inline(always)]
fn positions_of(rows: &Range<usize>, group: usize) -> Range<usize> {
    if group == 1 { rows.clone() } else { rows.start / group..rows.end.div_ceil(group) }
}
