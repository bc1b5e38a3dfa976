//! Copies whole pages within a cache, for sequences that fork.

mod call;
mod cpu;
mod gpu;

pub use call::{CopyPages, CopyPagesCall};
use flashcore_runtime::compile::Folder;
use flashcore_runtime::{Candidate, Error, Hardware, Operation, Result, Scope};

impl Operation for CopyPages {
    type Call<'a> = CopyPagesCall<'a>;
    /// The cache is part of the call.
    type Outputs<'a> = ();

    const FILES: &'static Folder = crate::gpu::FILES;

    fn of<'c>(_: &'c CopyPagesCall<'_>) -> &'c Self {
        &Self
    }

    fn candidates(&self, hardware: Hardware, _: Scope) -> Result<Vec<Candidate<'_, Self>>> {
        Ok(vec![match hardware {
            Hardware::Cpu(_) => cpu::candidate(),
            Hardware::Gpu(specs) => gpu::candidate(&specs),
        }])
    }

    fn admits(&self, _: &Self) -> Result<()> {
        Ok(())
    }

    fn fault(word: u32) -> Error {
        call::bad_pair(word as usize - 1, "others")
    }
}
