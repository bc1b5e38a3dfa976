//! Copies new keys and values into a cache in host memory.

use flashcore_runtime::cpu::HostArray;
use flashcore_runtime::{Candidate, Kernel, PORTABLE, Result, Run, View};

use super::call::{Append, AppendCall};
use crate::host::{HostBatch, Sequence};
use crate::problem::{Culprit, MAX_HEAD_DIM, extents, offset};

pub(super) fn candidate<'a>() -> Candidate<'a, Append> {
    Candidate::on_cpu(PORTABLE.into(), f64::INFINITY, |_| Ok(CopyRows))
}

struct CopyRows;

impl Kernel<Append> for CopyRows {
    unsafe fn run(&self, _: &Run, call: &AppendCall, (): &()) -> Result<()> {
        // SAFETY: this kernel's device is the host.
        let batch = unsafe { HostBatch::new(&call.batch) }?;
        let sequences = 0..call.batch.sizes.sequences;
        // Nothing is written unless every sequence has room.
        for index in sequences.clone() {
            first_new_key(&batch.sequence(index))?;
        }
        for index in sequences {
            let sequence = batch.sequence(index);
            for (new, cache) in call.new.iter().zip([&call.batch.k, &call.batch.v]) {
                // SAFETY: both are host memory, and the cache is borrowed for writing.
                unsafe { copy_sequence(&batch, &sequence, new, cache) }?;
            }
        }
        Ok(())
    }
}

fn first_new_key(sequence: &Sequence) -> Result<usize> {
    let keys = sequence.keys.len();
    let new_keys = sequence.queries.len();
    keys.checked_sub(new_keys)
        .ok_or_else(|| Culprit::KvLens.error(sequence.index, format!("{keys} with {new_keys} new keys")))
}

/// # Safety
/// `new` and `cache` are the batch's, in host memory, and `cache` is writable.
unsafe fn copy_sequence(batch: &HostBatch, sequence: &Sequence, new: &View, cache: &View) -> Result<()> {
    let [_, heads, _, columns] = extents(new);
    let buffer = &mut [0.0; MAX_HEAD_DIM][..columns];
    for (row, key) in sequence.queries.clone().zip(first_new_key(sequence)?..) {
        for head in 0..heads {
            let from = offset(new, sequence.query_batch, head, row);
            let to = batch.key_offset(cache, sequence, head, key);
            // SAFETY: the caller's promise, and both rows are within their checked views.
            unsafe {
                HostArray::of(new).read(from, new.strides()[3], buffer);
                HostArray::of(cache).write(to, cache.strides()[3], buffer);
            }
        }
    }
    Ok(())
}
