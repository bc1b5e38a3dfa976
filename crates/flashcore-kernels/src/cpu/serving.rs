//! The inputs that only inference has, read from host memory: scales, selected keys and draft masks.

use std::ops::Range;

use flashcore_runtime::{Error, Result, View};

use super::batch::Sequence;
use super::call::{CpuInputs, Query};
use crate::problem::{Culprit, offset};

const EMPTY_SLOT: i32 = -1;

/// What a sequence's entries of `key_indices` may be.
fn valid_indices(sequence: &Sequence) -> Range<i32> {
    EMPTY_SLOT..(sequence.skipped_keys + sequence.keys.len()) as i32
}

#[cold]
fn bad_index(sequence: &Sequence, entry: i32) -> Error {
    Culprit::KeyIndices.error(sequence.index, format!("{entry} of {} keys", valid_indices(sequence).end))
}

impl CpuInputs<'_> {
    /// The scales of a query, of its keys and of their values.
    #[inline]
    pub fn scales(&self, query: &Query) -> [f32; 3] {
        let scales = &self.call.serving.scales;
        let kv_head = query.head / self.problem.group();
        let of = |scale: &Option<View>, head: usize| {
            let Some(view) = scale else { return 1.0 };
            // SAFETY: a scale is f32 host memory that broadcasts to the call's sequences and heads.
            unsafe { view.as_ptr().cast::<f32>().add(offset(view, query.sequence.index, head, 0)).read_unaligned() }
        };
        [of(&scales.q, query.head), of(&scales.k, kv_head), of(&scales.v, kv_head)]
    }

    /// A query's row of `key_indices`, if there are any.
    fn entries(&self, sequence: &Sequence, position: usize) -> Option<impl Iterator<Item = i32> + use<>> {
        let table = self.call.serving.key_indices.as_ref()?;
        assert!(position < sequence.queries.len());
        let start = offset(table, sequence.query_batch, 0, sequence.queries.start + position);
        let first = table.as_ptr().cast::<i32>().wrapping_add(start);
        let stride = table.strides()[3];
        // SAFETY: the table is i32 host memory, and the row is that of a checked query.
        Some((0..table.shape()[3]).map(move |at| unsafe { first.add(at * stride).read_volatile() }))
    }

    /// The keys that a query has selected within its window, or `None` if the call selects none. The indices are read
    /// again, and so kept in range again.
    pub fn selected_keys(&self, sequence: &Sequence, position: usize) -> Option<impl Iterator<Item = usize> + use<>> {
        let entries = self.entries(sequence, position)?;
        let window = self.window(sequence, position, &(0..sequence.keys.len()));
        let skipped = sequence.skipped_keys;
        Some(entries.map(move |entry| (entry as usize).wrapping_sub(skipped)).filter(move |key| window.contains(key)))
    }

    /// Checks a query's indices, and in the same pass writes the rows of its [`Self::selected_keys`] to `rows`, which
    /// has a place for each index. Returns how many there are.
    pub(super) fn list_selected_rows(&self, sequence: &Sequence, position: usize, rows: &mut [u32]) -> Result<usize> {
        let Some(entries) = self.entries(sequence, position) else { return Ok(0) };
        let window = self.window(sequence, position, &(0..sequence.keys.len()));
        let first_entry = (sequence.skipped_keys + window.start) as u32;
        let first_row = (sequence.keys.start + window.start) as u32;
        // `len()` would leave its test for a reversed range inside the loop.
        let window_keys = (window.end - window.start) as u32;
        let valid = valid_indices(sequence);
        let mut count = 0;
        for entry in entries {
            if !valid.contains(&entry) {
                return Err(bad_index(sequence, entry));
            }
            // There is no branch, since which keys are in the window cannot be predicted.
            let place = (entry as u32).wrapping_sub(first_entry);
            rows[count] = first_row.wrapping_add(place);
            count += usize::from(place < window_keys);
        }
        Ok(count)
    }

    pub(super) fn expect_indices_in_range(&self) -> Result<()> {
        if self.problem.selected_keys.is_none() {
            return Ok(());
        }
        for index in 0..self.problem.sizes.sequences {
            let sequence = &self.batch.sequence(index);
            let rows = (0..sequence.queries.len()).filter_map(|position| self.entries(sequence, position));
            if let Some(entry) = rows.flatten().find(|entry| !valid_indices(sequence).contains(entry)) {
                return Err(bad_index(sequence, entry));
            }
        }
        Ok(())
    }

    /// Whether the draft mask hides a key from the query at `position`.
    #[inline]
    pub fn draft_is_hidden(&self, sequence: &Sequence, position: usize, key: usize) -> bool {
        let Some(mask) = &self.call.serving.draft_mask else { return false };
        let column = (key + sequence.queries.len()).wrapping_sub(sequence.keys.len());
        if column >= mask.shape()[3] {
            return false;
        }
        let start = offset(mask, sequence.query_batch, 0, sequence.queries.start + position);
        // SAFETY: the mask is bytes of host memory, the row is that of a checked query, and it has the column.
        unsafe { *mask.as_ptr().cast::<u8>().add(start + column * mask.strides()[3]) == 0 }
    }
}
