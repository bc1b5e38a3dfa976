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

/// For each row of `q` in a call with selected keys: its sequence, how many keys it sees, and their rows.
pub(super) struct SelectedRows<'a> {
    words: &'a [u32],
    slots: usize,
}

impl<'a> SelectedRows<'a> {
    const HEADER: usize = 2;
    /// The sequence of a row of `q` that is in none.
    const NO_SEQUENCE: u32 = u32::MAX;

    /// Those of one query.
    pub const fn words(slots: usize) -> usize {
        Self::HEADER + slots
    }

    /// Each query's words have been set.
    pub fn new(words: &'a [u32], slots: usize) -> Self {
        Self { words, slots }
    }

    /// Sets the words of a row that is in no sequence.
    pub fn set_empty(words: &mut [u32]) {
        words[..Self::HEADER].copy_from_slice(&[Self::NO_SEQUENCE, 0]);
    }

    /// Sets one query's words. `list` writes rows that are within `sequence`, and returns how many.
    pub fn set(words: &mut [u32], sequence: &Sequence, list: impl FnOnce(&mut [u32]) -> Result<usize>) -> Result<()> {
        let (header, rows) = words.split_at_mut(Self::HEADER);
        header.copy_from_slice(&[sequence.index as u32, list(rows)? as u32]);
        Ok(())
    }

    #[inline]
    fn of(&self, query: usize) -> &[u32] {
        &self.words[query * Self::words(self.slots)..]
    }

    /// How many keys each query sees.
    fn counts(&self) -> impl ExactSizeIterator<Item = usize> {
        self.words.chunks_exact(Self::words(self.slots)).map(|words| words[1] as usize)
    }
}

/// A batch whose tables are in host memory, and held no length out of range when it was made.
#[derive(Clone, Copy)]
pub(crate) struct HostBatch<'a> {
    batch: &'a Batch<'a>,
    /// The keys of its longest sequence, when it was made.
    pub most_keys: usize,
    /// Those of an average sequence, and the valid queries of all.
    pub mean_keys: f64,
    pub total_queries: usize,
    /// With these, each row of `q` counts as a sequence, whose keys are those that it has selected.
    selected: Option<&'a SelectedRows<'a>>,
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
    /// Checks every length.
    ///
    /// # Safety
    /// The tables are in host memory.
    pub unsafe fn new(batch: &'a Batch) -> Result<Self> {
        let mut inputs = Self { batch, most_keys: 0, mean_keys: 0.0, total_queries: 0, selected: None };
        let mut total_keys = 0_u64;
        for index in 0..batch.sizes.sequences {
            let sequence = inputs.try_sequence(index)?;
            inputs.most_keys = inputs.most_keys.max(sequence.keys.len());
            inputs.total_queries += sequence.queries.len();
            total_keys += sequence.keys.len() as u64;
        }
        inputs.mean_keys = total_keys as f64 / batch.sizes.sequences.max(1) as f64;
        Ok(inputs)
    }

    /// Checks the pages of each sequence's keys that are `in_use`. The table's other entries may hold anything.
    pub fn expect_pages(&self, in_use: impl Fn(&Sequence) -> Range<usize>) -> Result<()> {
        let (Some(page_size), Some(table)) = (self.batch.storage.page_size, &self.batch.tables.page_table) else {
            return Ok(());
        };
        let page_count = self.batch.k.shape()[0];
        for index in 0..self.batch.sizes.sequences {
            let sequence = &self.sequence(index);
            let keys = in_use(sequence);
            if keys.is_empty() {
                continue;
            }
            let rows = sequence.keys.start + keys.start..sequence.keys.start + keys.end;
            let slots = rows.start / page_size..rows.end.div_ceil(page_size);
            assert!(index < table.shape()[0] && slots.end <= table.shape()[1]);
            let first = index * table.strides()[0];
            let mut pages = slots.map(|slot| entry(table, first + slot));
            if let Some(page) = pages.find(|&page| page < 0 || page as usize >= page_count) {
                return Err(Culprit::PageTable.error(index, format!("page {page} of {page_count}")));
            }
        }
        Ok(())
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

    pub(super) fn selecting(self, rows: &'a SelectedRows<'a>) -> Self {
        let mean_keys = rows.counts().sum::<usize>() as f64 / rows.counts().len().max(1) as f64;
        Self { most_keys: rows.counts().max().unwrap_or(0), mean_keys, selected: Some(rows), ..self }
    }

    pub fn is_selecting(&self) -> bool {
        self.selected.is_some()
    }

    /// One whose lengths have gone out of range since they were checked is empty.
    pub fn sequence(&self, index: usize) -> Sequence {
        let empty = |index| Sequence { index, query_batch: 0, queries: 0..0, keys: 0..0, skipped_keys: 0 };
        let Some(selected) = self.selected else { return self.try_sequence(index).unwrap_or(empty(index)) };
        let &[own_index, keys, ..] = selected.of(index) else { unreachable!("each query has a header") };
        if own_index == SelectedRows::NO_SEQUENCE {
            return empty(0);
        }
        let rows = self.batch.sizes.query_rows;
        let queries = index % rows..index % rows + 1;
        Sequence {
            index: own_index as usize,
            query_batch: index / rows,
            queries,
            keys: 0..keys as usize,
            skipped_keys: 0,
        }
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

    /// The sequence and the position of a row, counted through all batches of `q`, if it is a valid query.
    pub fn query_at(&self, row: usize) -> Option<(Sequence, usize)> {
        let sizes = &self.batch.sizes;
        if sizes.sequences == 0 {
            return None;
        }
        let sequence = if self.batch.storage.packed_queries {
            self.search(row, |_, first_query| first_query)
        } else {
            self.sequence(row / sizes.query_rows)
        };
        let position = (row % sizes.query_rows).wrapping_sub(sequence.queries.start);
        (position < sequence.queries.len()).then_some((sequence, position))
    }

    /// The table's entry, which may be out of range.
    #[inline]
    pub fn page(&self, sequence: usize, slot: usize) -> i32 {
        let Some(table) = &self.batch.tables.page_table else { return 0 };
        assert!(sequence < table.shape()[0] && slot < table.shape()[1]);
        entry(table, sequence * table.strides()[0] + slot)
    }

    /// The row that holds `key` of a sequence: in its tensor, or along its pages.
    #[inline]
    pub fn row_of_key(&self, sequence: &Sequence, key: usize) -> usize {
        assert!(key < sequence.keys.len());
        let Some(selected) = self.selected else { return sequence.keys.start + key };
        let query = sequence.query_batch * self.batch.sizes.query_rows + sequence.queries.start;
        selected.of(query)[SelectedRows::HEADER + key] as usize
    }

    /// Where `key` of a sequence starts in `cache`, which is `k` or `v`.
    #[inline]
    pub fn key_offset(&self, cache: &View, sequence: &Sequence, head: usize, key: usize) -> usize {
        let row = self.row_of_key(sequence, key);
        if let Some(page_size) = self.batch.storage.page_size {
            let last_page = cache.shape()[0].checked_sub(1).expect("a sequence with a key has a page");
            let page = (self.page(sequence.index, row / page_size) as usize).min(last_page);
            return offset(cache, page, head, row % page_size);
        }
        let batch = if self.batch.storage.packed_keys { 0 } else { sequence.index };
        offset(cache, batch, head, row)
    }
}
