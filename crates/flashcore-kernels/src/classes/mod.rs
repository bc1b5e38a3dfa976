//! Classes blocks of scores by a mask rule, so that attention loads none that is empty and evaluates none that is full.

mod call;
mod cpu;
mod gpu;
mod lists;

use std::any::Any;
use std::sync::Arc;

pub use call::{Classify, ClassifyCall};
use flashcore_runtime::compile::Folder;
use flashcore_runtime::{Candidate, Hardware, Operation, Result, Scope, View};
pub use lists::{ReadLists, ReadListsCall};

impl Operation for Classify {
    type Call<'a> = ClassifyCall<'a>;
    /// Whether each block is open, and whether it is full. Both are writable and contiguous.
    type Outputs<'a> = [View<'a>; 2];

    const FILES: &'static Folder = crate::gpu::FILES;

    fn of<'c>(call: &'c ClassifyCall<'_>) -> &'c Self {
        &call.problem
    }

    fn candidates(&self, hardware: Hardware, _: Scope) -> Result<Vec<Candidate<'_, Self>>> {
        Ok(vec![match hardware {
            Hardware::Cpu(cpu) => cpu::candidate(cpu),
            Hardware::Gpu(specs) => gpu::candidate(self, &specs),
        }])
    }

    fn held(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        self.0.held()
    }

    fn admits(&self, other: &Self) -> Result<()> {
        flashcore_runtime::check::expect_as_planned(
            flashcore_runtime::Mistake::Value,
            "rules",
            "rules",
            self.0,
            other.0,
        )
    }
}
