//! Fused attention: the problem, its validation, and the kernels that can serve it. It never chooses among them.
//!
//! Only what `flashcore-api` re-exports is stable.

mod append;
mod call;
mod cpu;
mod gpu;
mod inputs;
mod merge;
mod options;
mod problem;
pub mod reference;
mod sequence;

pub use append::{Append, CacheUpdate};
pub use call::{Call, Results};
use flashcore_runtime::{Backend, Device, Result, Scope, Stream, ViewMut};
pub use gpu::{FILES, candidates as gpu_candidates};
pub use inputs::AttentionInputs;
pub use merge::Merge;
pub use options::{Alignment, Layout, Options};
pub use problem::Problem;

/// An attention kernel, ready to run the problem that it was built for.
pub trait Kernel: Send + Sync {
    /// Runs `call`, or queues it on a GPU. Without a `workspace` it uses its own.
    ///
    /// # Safety
    /// The kernel's problem [admits](Problem::admits) the call's, `results` came from the call, and all of them and
    /// the stream belong to the kernel's device.
    unsafe fn run(&self, stream: &Stream, call: &Call, results: &Results, workspace: Option<&ViewMut>) -> Result<()>;

    /// The scratch memory that a run needs on the device.
    fn workspace_bytes(&self) -> usize {
        0
    }

    /// Copies new keys and values into the cache.
    ///
    /// # Safety
    /// `append` was made for the kernel's problem and device, and the stream is that device's.
    unsafe fn append(&self, _stream: &Stream, append: &Append) -> Result<()> {
        // SAFETY: a kernel that keeps this default is the CPU's, so the memory is the host's.
        unsafe { cpu::append(append) }
    }

    /// Waits for the device, and reports a bad length or page that a run found there.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// A way to serve a [`Problem`].
pub type Candidate<'a> = flashcore_runtime::Candidate<'a, dyn Kernel>;

/// Every kernel and configuration that serves `problem` on `device`.
pub fn candidates<'a>(problem: &'a Problem, device: &'a Device, scope: Scope) -> Vec<Candidate<'a>> {
    match Backend::of(device) {
        Backend::Cpu(cpu) => cpu::candidates(problem, cpu, scope),
        Backend::Cuda(gpu) => gpu::candidates(problem, gpu.specs, Some(gpu), scope),
    }
}
