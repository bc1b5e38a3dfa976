//! Attention itself.

mod cascade;
mod cpu;
mod gpu;
pub mod reference;

use flashcore_runtime::compile::Folder;
use flashcore_runtime::{Candidate, DType, Device, Error, Hardware, Operation, Result, Scope, Tensor, Tunable, sample};

pub use self::gpu::{SERIAL_COST, trace_default_schedule};
use self::reference::Accuracy;
use crate::problem::{Call, Culprit, Problem, Results};

/// The rows that the tuner holds against the reference, which is too slow for more.
const CHECKED_ROWS: usize = 64;

impl Operation for Problem {
    type Call<'a> = Call<'a>;
    type Outputs<'a> = Results<'a>;

    const FILES: &'static Folder = crate::gpu::FILES;

    fn of<'c>(call: &'c Call<'_>) -> &'c Self {
        &call.problem
    }

    fn candidates(&self, hardware: Hardware, scope: Scope) -> Result<Vec<Candidate<'_, Self>>> {
        if self.shares_prefixes {
            return Ok(cascade::candidates(self, hardware, scope));
        }
        Ok(match hardware {
            Hardware::Cpu(cpu) => cpu::candidates(self, cpu, scope),
            Hardware::Gpu(specs) => gpu::candidates(self, specs, scope),
        })
    }

    fn held(&self) -> Option<std::sync::Arc<dyn std::any::Any + Send + Sync>> {
        self.scoring.rules?.held()
    }

    fn admits(&self, other: &Self) -> Result<()> {
        self.expect_admitted(other)
    }

    fn rounded_up(&self) -> Self {
        Self { sizes: self.class_sizes(), selected_keys: self.selected_keys.map(usize::next_power_of_two), ..*self }
    }

    fn smaller(&self) -> Vec<Self> {
        self.with_smaller_sizes()
    }

    fn tuning_class(&self) -> Option<String> {
        // A batch-invariant kernel must not depend on sizes, as a tuning does.
        if self.batch_invariant { None } else { Some(self.rounded_up().describe()) }
    }

    fn fault(word: u32) -> Error {
        Culprit::from_word(word)
    }
}

impl Tunable for Problem {
    fn zeroed_outputs(call: &Call, device: &Device) -> Result<Vec<Tensor>> {
        let shape = call.output_shape();
        let out = Tensor::zeros(device, call.dtype(), &shape)?;
        let lse = Tensor::zeros(device, DType::F32, &shape[..shape.len() - 1])?;
        Ok(vec![out, lse])
    }

    fn outputs_in<'o>(call: &'o Call<'_>, device: &Device, tensors: &'o mut [Tensor]) -> Result<Results<'o>> {
        let [out, lse] = tensors else { panic!("attention has two outputs") };
        call.results(device, out.view_mut(), Some(lse.view_mut()))
    }

    fn is_accurate(call: &Call, tensors: &[Tensor]) -> Result<bool> {
        let out = tensors[0].to_f32()?;
        let lse = tensors[1].to_f32()?;
        Ok(Accuracy::of(call, &out, Some(&lse), sample::stride(lse.len(), CHECKED_ROWS))?.is_within_bounds())
    }
}
