//! Block-sparse matrices, their files, and the kernels that can serve their products. It never chooses among them.
//!
//! Only what `flashcore-api` re-exports is stable.

mod call;
mod cpu;
#[cfg(feature = "files")]
pub mod files;
mod gpu;
mod matrix;
mod operand;
mod options;
mod pattern;
mod problem;
mod prune;
pub mod reference;
mod regroup;
pub mod sample;
mod schedule;

pub use call::{Call, Operands};
use flashcore_runtime::{Backend, Device, Result, Scope, Stream, ViewMut};
pub use gpu::{FILES, candidates as gpu_candidates};
pub use matrix::{BsrMatrix, round_all};
pub use operand::{BsrTensor, BsrView, Factor, MatmulInputs};
pub use options::{Activation, Options};
pub use pattern::{Index, Pattern};
pub use problem::Problem;
pub use prune::Keep;
pub use regroup::BLOCK_CHOICES;

/// A product kernel, ready to run the problem that it was built for.
pub trait Kernel: Send + Sync {
    /// Runs the product, or queues it on a GPU. Without a `workspace` it uses its own.
    ///
    /// # Safety
    /// The kernel's problem [admits](Problem::admits) that of the call which made `operands`, and they and the stream
    /// belong to the kernel's device.
    unsafe fn run(&self, stream: &Stream, operands: &Operands, workspace: Option<&ViewMut>) -> Result<()>;

    /// The scratch memory that a run needs on the device.
    fn workspace_bytes(&self) -> usize {
        0
    }
}

/// A way to serve a [`Problem`].
pub type Candidate<'a> = flashcore_runtime::Candidate<'a, dyn Kernel>;

/// Every kernel and configuration that serves `problem` on `device`.
pub fn candidates<'a>(problem: &'a Problem, device: &'a Device, scope: Scope) -> Result<Vec<Candidate<'a>>> {
    match Backend::of(device) {
        Backend::Cpu(cpu) => cpu::candidates(problem, cpu, scope),
        Backend::Cuda(gpu) => gpu::candidates(problem, gpu.specs, Some(gpu), scope),
    }
}
