//! The backward pass of attention.

mod call;
mod cpu;
mod fixed_point;
mod gpu;
mod inputs;
mod problem;
pub mod reference;
mod rows;

use flashcore_runtime::compile::Folder;
use flashcore_runtime::{Candidate, Device, Error, Hardware, Operation, Result, Scope, Tensor, Tunable};

pub use self::call::{BackwardCall, GradientViews};
pub use self::gpu::{BackwardTrace, TracedWorkTile, trace_backward_schedule};
pub use self::inputs::{BackwardInputs, GradientsMut};
pub use self::problem::Backward;
use crate::problem::Culprit;

/// The rows of each gradient that the tuner holds against the reference, which is too slow for more.
const CHECKED_ROWS: usize = 32;

impl Operation for Backward {
    type Call<'a> = BackwardCall<'a>;
    type Outputs<'a> = GradientViews<'a>;

    const FILES: &'static Folder = crate::gpu::FILES;

    fn of<'c>(call: &'c BackwardCall<'_>) -> &'c Self {
        &call.problem
    }

    fn candidates(&self, hardware: Hardware, scope: Scope) -> Result<Vec<Candidate<'_, Self>>> {
        match hardware {
            Hardware::Cpu(cpu) => Ok(cpu::candidates(self, cpu, scope)),
            Hardware::Gpu(specs) => gpu::candidates(self, specs, scope),
        }
    }

    fn held(&self) -> Option<std::sync::Arc<dyn std::any::Any + Send + Sync>> {
        self.forward.scoring.rules?.held()
    }

    fn admits(&self, other: &Self) -> Result<()> {
        self.expect_admitted(other)
    }

    fn rounded_up(&self) -> Self {
        self.with_rounded_sizes()
    }

    fn tuning_class(&self) -> Option<String> {
        let mask_gradient = if self.mask_gradient { " d_mask" } else { "" };
        Some(format!("backward {}{mask_gradient}", self.forward.tuning_class()?))
    }

    fn fault(word: u32) -> Error {
        Culprit::from_word(word)
    }
}

impl Tunable for Backward {
    fn zeroed_outputs(call: &BackwardCall, device: &Device) -> Result<Vec<Tensor>> {
        let present = call.gradient_forms().into_iter().flatten();
        present.map(|(dtype, shape)| Tensor::zeros(device, dtype, shape)).collect()
    }

    fn outputs_in<'o>(
        call: &'o BackwardCall<'_>,
        device: &Device,
        tensors: &'o mut [Tensor],
    ) -> Result<GradientViews<'o>> {
        call.sorted_gradients(device, call.sort_gradients(tensors.iter_mut().map(Tensor::view_mut)))
    }

    fn is_accurate(call: &BackwardCall, tensors: &[Tensor]) -> Result<bool> {
        let values: Vec<Vec<f32>> = tensors.iter().map(Tensor::to_f32).collect::<Result<_>>()?;
        Ok(reference::Accuracy::of(call, &values, CHECKED_ROWS)?.is_within_bounds())
    }
}
