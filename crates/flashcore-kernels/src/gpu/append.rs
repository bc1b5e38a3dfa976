//! Launches `append.cu`.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Function, Operand};
use flashcore_runtime::{Result, Stream};

use super::FILES;
use super::params::Batch;
use crate::Append;
use crate::problem::Storage;

#[repr(C)]
struct AppendParams {
    operands: [Operand; 4],
    batch: Batch,
    heads: u32,
}

pub(super) fn source(storage: &Storage) -> Source {
    Batch::configure(Source::new::<AppendParams>("append", FILES, 256, 0), storage, false)
        .set_type("Element", storage.dtype)
        .set("head_dim", storage.head_dim)
        .set("value_dim", storage.value_dim)
}

/// # Safety
/// The function was compiled for the storage of `append`, all of which, and the status word, is on the stream's GPU.
pub(super) unsafe fn launch(function: &Function, stream: &Stream, append: &Append, status: u64) -> Result<()> {
    let (batch, [new_k, new_v]) = (&append.batch, append.new);
    if new_k.is_empty() || batch.sizes.sequences == 0 {
        return Ok(());
    }
    let operands = [new_k, new_v, batch.k, batch.v].map(Operand::of);
    let params = AppendParams { operands, batch: Batch::of(batch, status), heads: batch.storage.kv_heads as u32 };
    // SAFETY: the caller's promise; the kernel checks each length and page before it writes.
    unsafe { function.launch(stream, new_k.shape()[0] * new_k.shape()[2], &params) }
}
