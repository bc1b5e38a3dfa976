//! Launches `append.cu`.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Function, Operand};
use flashcore_runtime::{Candidate, Kernel, PORTABLE, Result, Run};

use super::call::{Append, AppendCall};
use crate::device::{DeviceBatch, FILES};

const THREADS: usize = 256;

#[repr(C)]
struct AppendParams {
    operands: [Operand; 4],
    batch: DeviceBatch,
    heads: u32,
}

pub(super) fn candidate<'a>(Append { storage }: &Append) -> Candidate<'a, Append> {
    let source = DeviceBatch::configure(Source::new::<AppendParams>("append", FILES, THREADS, 0), storage, false)
        .set_type("Element", storage.float.dtype())
        .set("head_dim", storage.head_dim)
        .set("value_dim", storage.value_dim);
    let sources = vec![source.clone()];
    Candidate::on_gpu(PORTABLE.into(), f64::INFINITY, sources, move |gpu| Ok(Launcher(gpu.function(&source)?)))
}

struct Launcher(Function);

impl Kernel<Append> for Launcher {
    unsafe fn run(&self, run: &Run, call: &AppendCall, (): &()) -> Result<()> {
        let AppendCall { new: [new_k, new_v], batch, .. } = call;
        if new_k.is_empty() || batch.sizes.sequences == 0 {
            return Ok(());
        }
        let params = AppendParams {
            operands: [*new_k, *new_v, batch.k, batch.v].map(Operand::of),
            batch: DeviceBatch::of(batch, run.fault_word),
            heads: batch.storage.kv_heads as u32,
        };
        let tokens = new_k.shape()[0] * new_k.shape()[2];
        // SAFETY: the caller's promise; the kernel checks each length and page before it writes.
        unsafe { self.0.launch(run.stream, tokens, &params) }
    }

    fn reports_faults(&self) -> bool {
        true
    }
}
