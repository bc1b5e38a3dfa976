//! Both passes as operations that can be planned and tuned.

use std::collections::BTreeMap;

use flashcore_runtime::compile::Folder;
use flashcore_runtime::{
    Candidate, Device, Error, Float, Hardware, Operation, Result, Scope, Tensor, Tunable, View, ViewMut,
};

use super::call::{BackwardCall, Call, Form, GradientViews, Outputs};
use super::fault::Culprit;
use super::host::{Sequence, Sequences, read_row};
use super::problem::{Backward, Problem};
use super::reference::{self, Deviation, Sink, error_bound};
use super::{cpu, gpu};

impl Operation for Problem {
    type Call<'a> = Call<'a>;
    type Outputs<'a> = Outputs<'a>;

    const FILES: &'static Folder = crate::gpu::FILES;

    fn of<'c>(call: &'c Call<'_>) -> &'c Self {
        &call.problem
    }

    fn candidates(&self, hardware: Hardware, scope: Scope) -> Result<Vec<Candidate<'_, Self>>> {
        match hardware {
            Hardware::Cpu(cpu) => Ok(cpu::candidates(self, cpu)),
            Hardware::Gpu(specs) => gpu::candidates(self, specs, scope),
        }
    }

    fn admits(&self, other: &Self) -> Result<()> {
        self.expect_admitted(other)
    }

    fn rounded_up(&self) -> Self {
        self.with_rounded_sizes()
    }

    fn smaller(&self) -> Vec<Self> {
        self.with_smaller_sizes()
    }

    fn tuning_class(&self) -> Option<String> {
        Some(self.describe_class())
    }

    fn fault(word: u32) -> Error {
        Culprit::from_word(word)
    }
}

impl Operation for Backward {
    type Call<'a> = BackwardCall<'a>;
    type Outputs<'a> = GradientViews<'a>;

    const FILES: &'static Folder = crate::gpu::FILES;

    fn of<'c>(call: &'c BackwardCall<'_>) -> &'c Self {
        &call.problem
    }

    fn candidates(&self, hardware: Hardware, scope: Scope) -> Result<Vec<Candidate<'_, Self>>> {
        match hardware {
            Hardware::Cpu(cpu) => Ok(cpu::backward_candidates(cpu)),
            Hardware::Gpu(specs) => gpu::backward_candidates(self, specs, scope),
        }
    }

    fn admits(&self, other: &Self) -> Result<()> {
        self.forward.expect_admitted(&other.forward)
    }

    fn rounded_up(&self) -> Self {
        Self { forward: self.forward.with_rounded_sizes() }
    }

    fn tuning_class(&self) -> Option<String> {
        Some(format!("backward {}", self.forward.describe_class()))
    }

    fn fault(word: u32) -> Error {
        Culprit::from_word(word)
    }
}

/// The tuner is given a call [without a pool](Call::without_pool).
impl Tunable for Problem {
    fn zeroed_outputs(call: &Call, device: &Device) -> Result<Vec<Tensor>> {
        zeros([call.out_form(), call.state_form()], device)
    }

    fn outputs_in<'o>(call: &'o Call<'_>, device: &Device, tensors: &'o mut [Tensor]) -> Result<Outputs<'o>> {
        let [out, state] = tensors else { panic!("the delta rule has two outputs") };
        call.outputs(device, out.view_mut(), Some(state.view_mut()))
    }

    fn is_accurate(call: &Call, tensors: &[Tensor]) -> Result<bool> {
        let outputs = call.checked_outputs(&Device::cpu(), tensors[0].view(), Some(tensors[1].view()))?;
        let head = call.problem.value_heads - 1;
        // SAFETY: `matches_reference` passes on a checked sequence of a call in host memory, and these are its outputs.
        matches_reference(call, |sequence, sink| unsafe { reference::forward(call, &outputs, sequence, head, sink) })
    }
}

impl Tunable for Backward {
    fn zeroed_outputs(call: &BackwardCall, device: &Device) -> Result<Vec<Tensor>> {
        let (forms, state_form) = call.gradient_forms();
        zeros(forms.into_iter().chain(state_form), device)
    }

    fn outputs_in<'o>(
        call: &'o BackwardCall<'_>,
        device: &Device,
        tensors: &'o mut [Tensor],
    ) -> Result<GradientViews<'o>> {
        gradients_in(call, device, tensors.iter_mut().map(Tensor::view_mut).map(ViewMut::into_view))
    }

    fn is_accurate(call: &BackwardCall, tensors: &[Tensor]) -> Result<bool> {
        let gradients = gradients_in(call, &Device::cpu(), tensors.iter().map(Tensor::view))?;
        let head = call.problem.forward.key_heads - 1;
        // SAFETY: as for the forward pass.
        matches_reference(&call.forward, |sequence, sink| unsafe {
            reference::backward(call, &gradients, sequence, head, sink);
        })
    }
}

fn zeros(forms: impl IntoIterator<Item = Form>, device: &Device) -> Result<Vec<Tensor>> {
    forms.into_iter().map(|form| Tensor::zeros(device, form.dtype, form.shape())).collect()
}

fn gradients_in<'o>(
    call: &BackwardCall,
    device: &Device,
    mut views: impl Iterator<Item = View<'o>>,
) -> Result<GradientViews<'o>> {
    let of_tokens = std::array::from_fn(|_| views.next().expect("every call has five gradients"));
    call.checked_gradients(device, of_tokens, views.next())
}

/// Whether the outputs hold the rows that `compute` gives for the longest sequence. The reference is too slow for all.
fn matches_reference(call: &Call, compute: impl FnOnce(&Sequence, &mut Sink)) -> Result<bool> {
    flashcore_runtime::check::expect_device("q", &call.q, &Device::cpu())?;
    // SAFETY: all of a call is on the device of its `q`.
    let sequences = unsafe { Sequences::new(call, 0) }?;
    let mut deviations: BTreeMap<usize, Deviation> = BTreeMap::new();
    if let Some(longest) = sequences.list().first() {
        compute(longest, &mut |view, place, expected| {
            let mut got = vec![0.0; expected.len()];
            // SAFETY: the reference names only rows of the outputs, which were checked to be host memory.
            unsafe { read_row(view, place, 0, &mut got) };
            let float = Float::of(view.dtype()).expect("outputs hold floats");
            deviations.entry(view.as_ptr().addr()).or_default().add(float, &got, expected.iter().copied());
        });
    }
    Ok(deviations.values().all(|deviation| deviation.share() <= error_bound(Float::F32)))
}
