//! Copies new keys and values into a cache.

use flashcore_runtime::Result;
use flashcore_runtime::cpu::HostArray;

use crate::Append;
use crate::sequence::{Culprit, extents, offset};

/// Checks every sequence before it writes anything.
///
/// # Safety
/// All of `append` is host memory.
pub(crate) unsafe fn append(append: &Append) -> Result<()> {
    // SAFETY: the caller's promise.
    let batch = unsafe { append.batch.on_host() }?;
    let sequences = (0..append.batch.sizes.sequences).map(|index| batch.sequence(index));
    if let Some(short) = sequences.clone().find(|sequence| sequence.keys.len() < sequence.queries.len()) {
        return Err(
            Culprit::KvLens.error(short.index, format!("{} with {} new keys", short.keys.len(), short.queries.len()))
        );
    }
    let mut buffer = [0.0; crate::problem::MAX_HEAD_DIM];
    for sequence in sequences {
        for (new, cache) in append.new.iter().zip([append.batch.k, append.batch.v]) {
            let [_, heads, _, columns] = extents(new);
            for (row, key) in sequence.queries.clone().zip(sequence.keys.len() - sequence.queries.len()..) {
                for head in 0..heads {
                    let (from, to) =
                        (offset(new, sequence.query_batch, head, row), batch.key_offset(&cache, &sequence, head, key));
                    // SAFETY: both rows are within their checked views, and the cache is borrowed for writing.
                    unsafe {
                        HostArray::of(new).read(from, new.strides()[3], &mut buffer[..columns]);
                        HostArray::of(&cache).write(to, cache.strides()[3], &buffer[..columns]);
                    }
                }
            }
        }
    }
    Ok(())
}
