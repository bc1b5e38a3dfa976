//! Calls with one value out of range, and the rows that a GPU must then make NaN.

use std::ops::Range;

use fastrand::Rng;
use flashcore_runtime::testing::Strided;

use super::batch::{Batch, index_tensor};
use super::draw::one_of;
use super::side::Storage;

pub struct Fault {
    /// The argument, and what takes its place.
    pub name: &'static str,
    pub table: Strided,
    /// The rows of the results that must be NaN, and those that may be.
    pub spoiled: Vec<usize>,
    pub at_risk: Vec<usize>,
}

/// One for each table of a batch whose keys are a cache.
pub fn faults(random: &mut Rng, batch: &Batch) -> Vec<Fault> {
    let Batch { queries, keys, .. } = batch;
    // With no row to write, nothing is launched.
    if queries.row_count() == 0 {
        return Vec::new();
    }
    let sequence = random.usize(..queries.sequences());
    let rows = |positions: Range<usize>| -> Vec<usize> {
        queries.rows_of(sequence, positions).map(|row| queries.index(batch.options.layout, row)).collect()
    };
    let length = queries.valid[sequence].end;
    let all: Vec<usize> = (0..queries.row_count()).collect();
    let room = rows(0..queries.room[sequence]);
    let valid = rows(0..length);
    let last = rows(length.saturating_sub(1)..length);
    let may_skip_keys =
        batch.selected.is_some() || ["mask", "block_mask"].iter().any(|name| batch.extras.contains_key(name));

    let mut faults = Vec::new();
    for (name, (shape, mut entries)) in batch.index_tables() {
        let columns = shape[shape.len() - 1];
        let (place, too_large, spoiled, at_risk) = match (name, &keys.storage) {
            ("kv_lens", _) => (sequence, keys.room[sequence] + 1, &valid, &valid),
            ("kv_starts", _) => (sequence, keys.valid[sequence].end + 1, &valid, &valid),
            ("q_lens", _) => (sequence, queries.room[sequence] + 1, &room, &room),
            ("cu_seqlens_q", _) => (sequence + random.usize(..2), queries.token_shape()[0] + 1, &all, &all),
            ("page_table", Storage::Paged { page_size, .. }) if !may_skip_keys && length > 0 => {
                let window = batch.window(sequence, length - 1);
                if window.is_empty() {
                    continue;
                }
                (sequence * columns + random.usize(window) / page_size, entries.len(), &last, &valid)
            }
            ("key_indices", _) if length > 0 => {
                let token = queries.first_token(sequence) + length - 1;
                (token * columns + random.usize(..columns), keys.valid[sequence].end, &last, &valid)
            }
            _ => continue,
        };
        entries[place] = one_of(random, &[-2, too_large as i64, 1 << 23]);
        faults.push(Fault {
            name,
            table: index_tensor(&(shape, entries)),
            spoiled: spoiled.clone(),
            at_risk: at_risk.clone(),
        });
    }
    faults
}
