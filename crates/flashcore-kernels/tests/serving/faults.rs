//! Calls with one value out of range, and the rows that a GPU must then make NaN.

use std::ops::Range;

use fastrand::Rng;
use flashcore_runtime::testing::Strided;

use crate::batch::{Batch, table};
use crate::menu::one_of;

pub struct Fault {
    /// The argument, and what takes its place.
    pub name: &'static str,
    pub table: Strided,
    /// The tokens whose results must be NaN, and those whose results may be.
    pub spoiled: Range<usize>,
    pub at_risk: Range<usize>,
}

/// One for each of the batch's tables. With `may_skip_keys`, a query need not read all of its window.
pub fn faults(random: &mut Rng, batch: &Batch, may_skip_keys: bool) -> Vec<Fault> {
    let sequence = random.usize(..batch.sequences());
    let room = batch.tokens_of(sequence);
    let valid = batch.valid_tokens_of(sequence);
    let last = valid.end.saturating_sub(1).max(valid.start)..valid.end;
    let mut faults = Vec::new();
    for (name, (shape, mut entries)) in batch.tables() {
        let row = entries.len() / batch.sequences();
        let (place, too_large, spoiled, at_risk) = match name {
            "kv_lens" => (sequence, batch.room + 1, &valid, &valid),
            "kv_starts" => (sequence, batch.keys[sequence].end + 1, &valid, &valid),
            "q_lens" => (sequence, room.len() + 1, &room, &room),
            "cu_seqlens_q" => {
                (sequence + random.usize(..2), batch.tokens() + 1, &(0..batch.tokens()), &(0..batch.tokens()))
            }
            "page_table" if !may_skip_keys && !last.is_empty() => {
                let keys = batch.window(sequence, valid.len() - 1);
                if keys.is_empty() {
                    continue;
                }
                (sequence * row + random.usize(keys) / batch.page_size, entries.len(), &last, &valid)
            }
            "key_indices" if !last.is_empty() => {
                let slots = shape[shape.len() - 1];
                (last.start * slots + random.usize(..slots), batch.keys[sequence].end, &last, &valid)
            }
            _ => continue,
        };
        // With no row to write, nothing is launched.
        if batch.tokens() > 0 {
            entries[place] = one_of(random, &[-2, too_large as i64, 1 << 23]);
            faults.push(Fault {
                name,
                table: table(&shape, entries),
                spoiled: spoiled.clone(),
                at_risk: at_risk.clone(),
            });
        }
    }
    faults
}
