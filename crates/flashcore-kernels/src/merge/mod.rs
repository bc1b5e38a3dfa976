//! Merges partial attention results by their log-sum-exp.

mod call;
mod cpu;
mod gpu;
mod host;

pub use call::{Merge, MergeCall};
pub(crate) use cpu::add_row;
use flashcore_runtime::check::expect_as_planned;
use flashcore_runtime::compile::Folder;
use flashcore_runtime::{Candidate, Hardware, Mistake, Operation, Result, Scope};
pub use host::Parts;

use crate::problem::Results;

impl Operation for Merge {
    type Call<'a> = MergeCall<'a>;
    type Outputs<'a> = Results<'a>;

    const FILES: &'static Folder = crate::gpu::FILES;

    fn of<'c>(call: &'c MergeCall<'_>) -> &'c Self {
        &call.problem
    }

    fn candidates(&self, hardware: Hardware, _: Scope) -> Result<Vec<Candidate<'_, Self>>> {
        Ok(vec![match hardware {
            Hardware::Cpu(_) => cpu::candidate(),
            Hardware::Gpu(_) => gpu::candidate(self),
        }])
    }

    fn admits(&self, other: &Self) -> Result<()> {
        expect_as_planned(Mistake::DType, "first out", "type", self.float, other.float)
    }
}
