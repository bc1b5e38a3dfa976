//! Where each sequence keeps its queries and keys, read from host memory. `sequence.cuh` is the GPU's.
//!
//! A table may overlap what a run writes, or be written by another thread, so no earlier check is trusted: each read
//! is kept in range again.

use std::ops::Range;

use flashcore_runtime::{Result, View};

use crate::problem::{Batch, Culprit, offset};

/// One sequence's rows.
#[derive(Clone)]
pub(crate) struct Sequence {
    pub index: usize,
    pub query_batch: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    /// The keys before `keys` that `kv_starts` leaves out. Masks and places still count them.
    pub skipped_keys: usize,
}

/// A batch whose tables are in host memory, and held nothing out of range when it was made.
#[derive(Clone, Copy)]
pub(crate) struct HostBatch<'a> {
    batch: &'a Batch<'a>,
    /// The keys of its longest sequence, when it was made.
    pub most_keys: usize,
}

fn entry(table: &View, offset: usize) -> i32 {
    // SAFETY: the table is i32 host memory, and callers keep within the shape that `Batch::new` checked.
    unsafe { table.as_ptr().cast::<i32>().add(offset).read_volatile() }
}

/// The rows of one sequence in a tensor of `rows` rows, of which it may have `most`.
fn span(starts: &Option<View>, index: usize, rows: usize, most: usize, culprit: Culprit) -> Result<Range<usize>> {
    let Some(starts) = starts else { return Ok(0..most) };
    let start = entry(starts, index);
    let end = entry(starts, index + 1);
    if start < 0 || end < start || end as usize > rows || (end - start) as usize > most {
        return Err(culprit.error(index, format!("{start}..{end} of {rows} rows")));
    }
    Ok(start as usize..end as usize)
}

/// A sequence's entry in a table of counts, which is at most `room`.
fn count(counts: &Option<View>, index: usize, room: usize, culprit: Culprit) -> Result<Option<usize>> {
    let Some(counts) = counts else { return Ok(None) };
    let count = entry(counts, index);
    if count < 0 || count as usize > room {
        return Err(culprit.error(index, format!("{count} with room for {room}")));
    }
    Ok(Some(count as usize))
}

impl<'a> HostBatch<'a> {
    /// Checks every length, and every page in use.
    ///
    /// # Safety
    /// The tables are in host memory.
    pub unsafe fn new(batch: &'a Batch) -> Result<Self> {
        let mut host = Self { batch, most_keys: 0 };
        let page_count = batch.k.shape()[0];
        for index in 0..batch.sizes.sequences {
            let keys = host.try_sequence(index)?.keys;
            host.most_keys = host.most_keys.max(keys.len());
            let Some(page_size) = batch.storage.page_size else { continue };
            for slot in 0..keys.end.div_ceil(page_size) {
                let page = host.page(index, slot);
                if page < 0 || page as usize >= page_count {
                    return Err(Culprit::PageTable.error(index, format!("page {page} of {page_count}")));
                }
            }
        }
        Ok(host)
    }

    fn try_sequence(&self, index: usize) -> Result<Sequence> {
        let Batch { tables, sizes, k, storage, .. } = self.batch;
        assert!(index < sizes.sequences);
        let mut queries = span(&tables.cu_seqlens_q, index, sizes.query_rows, sizes.max_queries, Culprit::CuSeqlensQ)?;
        if let Some(count) = count(&tables.q_lens, index, queries.len(), Culprit::QLens)? {
            queries.end = queries.start + count;
        }
        let mut keys = span(&tables.cu_seqlens_k, index, k.shape()[2], sizes.max_keys, Culprit::CuSeqlensK)?;
        if let Some(count) = count(&tables.kv_lens, index, keys.len(), Culprit::KvLens)? {
            keys.end = keys.start + count;
        }
        let skipped_keys = count(&tables.kv_starts, index, keys.len(), Culprit::KvStarts)?.unwrap_or(0);
        keys.start += skipped_keys;
        let query_batch = if storage.packed_queries { 0 } else { index };
        Ok(Sequence { index, query_batch, queries, keys, skipped_keys })
    }

    /// One whose lengths have gone out of range since they were checked is empty.
    pub fn sequence(&self, index: usize) -> Sequence {
        self.try_sequence(index).unwrap_or(Sequence {
            index,
            query_batch: 0,
            queries: 0..0,
            keys: 0..0,
            skipped_keys: 0,
        })
    }

    /// The last sequence whose `first(index, its first query)` is at most `target`.
    pub fn search(&self, target: usize, first: impl Fn(usize, usize) -> usize) -> Sequence {
        let mut low = 0;
        let mut high = self.batch.sizes.sequences - 1;
        while low < high {
            let middle = (low + high).div_ceil(2);
            if first(middle, self.sequence(middle).queries.start) <= target {
                low = middle;
            } else {
                high = middle - 1;
            }
        }
        self.sequence(low)
    }

    #[inline]
    fn page(&self, sequence: usize, slot: usize) -> i32 {
        self.batch.tables.page_table.as_ref().map_or(0, |table| entry(table, sequence * table.strides()[0] + slot))
    }

    /// Where `key` of a sequence starts in `cache`, which is `k` or `v`.
    #[inline]
    pub fn key_offset(&self, cache: &View, sequence: &Sequence, head: usize, key: usize) -> usize {
        assert!(key < sequence.keys.len());
        if let Some(page_size) = self.batch.storage.page_size {
            let last_page = cache.shape()[0].checked_sub(1).expect("a sequence with a key has a page");
            let page = (self.page(sequence.index, key / page_size) as usize).min(last_page);
            return offset(cache, page, head, key % page_size);
        }
        let batch = if self.batch.storage.packed_keys { 0 } else { sequence.index };
        offset(cache, batch, head, sequence.keys.start + key)
    }
}
