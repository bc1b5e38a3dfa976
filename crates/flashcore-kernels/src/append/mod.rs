//! Adds keys and values to a cache, and prepares a step's queries.

mod call;
mod cpu;
mod gpu;
mod rotary;
mod update;

pub use call::{Append, AppendCall};
use flashcore_runtime::compile::Folder;
use flashcore_runtime::{Candidate, Error, Hardware, Operation, Result, Scope};
pub use rotary::Rotary;
pub use update::CacheUpdate;

use crate::problem::Culprit;

impl Operation for Append {
    type Call<'a> = AppendCall<'a>;
    /// The cache is part of the call.
    type Outputs<'a> = ();

    const FILES: &'static Folder = crate::gpu::FILES;

    fn of<'c>(call: &'c AppendCall<'_>) -> &'c Self {
        &call.problem
    }

    fn candidates(&self, hardware: Hardware, _: Scope) -> Result<Vec<Candidate<'_, Self>>> {
        Ok(vec![match hardware {
            Hardware::Cpu(_) => cpu::candidate(),
            Hardware::Gpu(specs) => gpu::candidate(self, &specs),
        }])
    }

    fn admits(&self, other: &Self) -> Result<()> {
        self.storage.admits(&other.storage)
    }

    fn fault(word: u32) -> Error {
        Culprit::from_word(word)
    }
}
