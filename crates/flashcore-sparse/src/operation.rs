//! The product as an operation that can be planned and tuned.

use flashcore_runtime::compile::Folder;
use flashcore_runtime::{Candidate, Device, Error, Hardware, Operation, Result, Scope, Tensor, Tunable, sample};

use crate::call::{Call, Fault, Operands};
use crate::problem::Problem;
use crate::reference::Accuracy;
use crate::{cpu, gpu};

/// The elements that the tuner holds against the reference, which is too slow for more.
const CHECKED_ELEMENTS: usize = 512;

impl Operation for Problem {
    type Call<'a> = Call<'a>;
    type Outputs<'a> = Operands<'a>;

    const FILES: &'static Folder = gpu::FILES;

    fn of<'c>(call: &'c Call<'_>) -> &'c Self {
        &call.problem
    }

    fn candidates(&self, hardware: Hardware, scope: Scope) -> Result<Vec<Candidate<'_, Self>>> {
        match hardware {
            Hardware::Cpu(cpu) => cpu::candidates(self, cpu, scope),
            Hardware::Gpu(specs) => gpu::candidates(self, specs, scope),
        }
    }

    fn admits(&self, other: &Self) -> Result<()> {
        self.expect_admitted(other)
    }

    #[inline]
    fn rounded_up(&self) -> Self {
        self.top_of_class()
    }

    fn smaller(&self) -> Vec<Self> {
        self.with_smaller_sizes()
    }

    fn tuning_class(&self) -> Option<String> {
        Some(self.class())
    }

    fn fault(word: u32) -> Error {
        Fault::from_word(word).error("others, which the GPU found")
    }
}

impl Tunable for Problem {
    fn zeroed_outputs(call: &Call, device: &Device) -> Result<Vec<Tensor>> {
        Ok(vec![Tensor::zeros(device, call.out_dtype(), &call.output_shape())?])
    }

    fn outputs_in<'o>(call: &'o Call<'_>, device: &Device, tensors: &'o mut [Tensor]) -> Result<Operands<'o>> {
        call.with_output(device, tensors[0].view_mut())
    }

    fn is_accurate(call: &Call, tensors: &[Tensor]) -> Result<bool> {
        let out = tensors[0].to_f32()?;
        Ok(Accuracy::of(call, &out, None, sample::stride(out.len(), CHECKED_ELEMENTS))?.is_within_bounds())
    }
}
