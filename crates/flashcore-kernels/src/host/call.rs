//! A call's tensors in host memory, read a row at a time as f32.

use std::ops::Range;

use flashcore_runtime::cpu::{HostArray, Word};
use flashcore_runtime::{Result, View};

use super::batch::{HostBatch, Sequence};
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
    pub fn place(&self) -> [usize; 3] {
        [self.sequence.query_batch, self.head, self.sequence.queries.start + self.position]
    }

    pub fn offset(&self, view: &View) -> usize {
        let [batch, head, row] = self.place();
        offset(view, batch, head, row)
    }
}

pub(crate) struct Host<'a> {
    pub problem: &'a Problem,
    pub batch: HostBatch<'a>,
    call: &'a Call<'a>,
}

impl<'a> Host<'a> {
    /// # Safety
    /// The call's tensors are in host memory.
    pub unsafe fn new(call: &'a Call) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self { problem: &call.problem, batch: unsafe { HostBatch::new(&call.batch) }?, call })
    }

    /// Fills `into` from the columns of the row that starts at `start`.
    #[inline(always)]
    fn read(view: &View, start: usize, first_column: usize, into: &mut [f32]) {
        let stride = view.strides()[3];
        assert!(stride == 0 || first_column + into.len() <= view.shape()[3]);
        // SAFETY: the view is host memory, the row is that of a checked query or key, and the columns are its own.
        unsafe { HostArray::of(view).read(start + first_column * stride, stride, into) }
    }

    #[inline(always)]
    pub fn read_query(&self, query: &Query, into: &mut [f32]) {
        Self::read(&self.call.q, query.offset(&self.call.q), 0, into);
    }

    #[inline(always)]
    pub fn prefetch_query(&self, query: &Query) {
        HostArray::of(&self.call.q).prefetch(query.offset(&self.call.q), self.problem.storage.head_dim);
    }

    /// # Safety
    /// Pairs come from bf16.
    #[inline(always)]
    pub unsafe fn read_query_as(&self, word: Word, query: &Query, into: &mut [f32]) {
        let q = &self.call.q;
        // SAFETY: the caller's promise, and the row is that of a checked query in host memory.
        unsafe { word.read_along(HostArray::of(q), query.offset(q), q.strides()[3], q.shape()[3], into) }
    }

    /// Fills `into` from a row of `cache`, which is K or V.
    pub fn read_cache(&self, cache: &View, sequence: &Sequence, kv_head: usize, key: usize, into: &mut [f32]) {
        Self::read(cache, self.batch.key_offset(cache, sequence, kv_head, key), 0, into);
    }

    /// K and V.
    pub fn caches(&self) -> [&'a View<'a>; 2] {
        [&self.call.batch.k, &self.call.batch.v]
    }

    /// The key at which a query stands.
    pub fn diagonal(&self, query: &Query) -> i32 {
        let Sequence { queries, keys, skipped_keys, .. } = query.sequence;
        let shift = if self.problem.scoring.bottom_right {
            keys.len() as i32 - queries.len() as i32
        } else {
            -(*skipped_keys as i32)
        };
        query.position as i32 + shift
    }

    /// The keys within a query's window and its sequence.
    pub fn window(&self, query: &Query) -> Range<usize> {
        let diagonal = self.diagonal(query);
        let keys = query.sequence.keys.len();
        let [before, after] = self.problem.scoring.window;
        let clamped = |key: i32| (key.max(0) as usize).min(keys);
        before.map_or(0, |before| clamped(diagonal - before as i32))
            ..after.map_or(keys, |after| clamped(diagonal + after as i32 + 1))
    }

    fn scalar(view: &View, query: &Query, row: usize, column: usize) -> f32 {
        let mut value = [0.0];
        Self::read(view, offset(view, query.sequence.index, query.head, row), column, &mut value);
        value[0]
    }

    pub fn slope(&self, query: &Query) -> f32 {
        self.call.alibi_slopes.map_or(0.0, |slopes| Self::scalar(&slopes, query, 0, 0))
    }

    pub fn sink(&self, query: &Query) -> Option<f32> {
        self.call.sinks.map(|sinks| Self::scalar(&sinks, query, 0, 0))
    }

    pub fn heads_share_blocks(&self) -> bool {
        self.call.block_mask.is_none_or(|mask| mask.strides()[1] == 0)
    }

    /// The parts of `keys` that the block mask gives one value, with whether they are open.
    pub fn blocks(&self, query: &Query, keys: Range<usize>) -> impl Iterator<Item = (Range<usize>, bool)> {
        let [rows, columns] = self.problem.scoring.block_mask.unwrap_or([usize::MAX; 2]);
        let skipped = query.sequence.skipped_keys;
        let keys = keys.start + skipped..keys.end + skipped;
        (keys.start / columns..keys.end.div_ceil(columns)).map(move |block| {
            let open =
                self.call.block_mask.is_none_or(|mask| Self::scalar(&mask, query, query.position / rows, block) != 0.0);
            (keys.start.max(block * columns) - skipped..keys.end.min((block + 1) * columns) - skipped, open)
        })
    }

    /// What the mask and the block mask add to a query's scores from `first_key` on: -∞ for a hidden key.
    #[inline(always)]
    pub fn read_bias(&self, query: &Query, first_key: usize, into: &mut [f32]) {
        match &self.call.mask {
            Some(mask) => {
                let row = offset(mask, query.sequence.index, query.head, query.position);
                Self::read(mask, row, query.sequence.skipped_keys + first_key, into)
            }
            None => into.fill(0.0),
        }
        if self.problem.scoring.mask == Some(MaskType::Boolean) {
            into.iter_mut().for_each(|bias| *bias = if *bias == 0.0 { f32::NEG_INFINITY } else { 0.0 });
        }
        for (keys, _) in self.blocks(query, first_key..first_key + into.len()).filter(|&(_, open)| !open) {
            into[keys.start - first_key..keys.end - first_key].fill(f32::NEG_INFINITY);
        }
    }
}

/// # Safety
/// `results` is writable host memory that has this row, which no other thread is writing.
#[inline(always)]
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
