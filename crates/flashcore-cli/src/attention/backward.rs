//! `flashcore attention --backward`.

use anyhow::{Context, Result, ensure};
use flashcore_api::{Attention, AttentionInputs, AttentionOutput, BackwardInputs, DType, Device, Gradients, Tensor};
use flashcore_sparse::files::{Array, write_tensors};

use super::problem::Loaded;
use crate::common::RunOptions;

/// What the backward pass takes from the input file, beside the forward pass's inputs.
pub struct Upstream<'a> {
    d_out: &'a Tensor,
    d_lse: Option<&'a Tensor>,
    has_float_mask: bool,
}

impl<'a> Upstream<'a> {
    pub fn of(Loaded { tensors, .. }: &'a Loaded) -> Result<Self> {
        Ok(Self {
            d_out: tensors.get("d_out").context("--backward needs a tensor d_out in the input")?,
            d_lse: tensors.get("d_lse"),
            has_float_mask: tensors.get("mask").is_some_and(|mask| mask.dtype() != DType::Bool),
        })
    }

    pub fn inputs(&self, forward: AttentionInputs<'a>, output: &'a AttentionOutput) -> BackwardInputs<'a> {
        let mut inputs = BackwardInputs::new(forward, &output.out, &output.lse, self.d_out);
        if let Some(d_lse) = self.d_lse {
            inputs = inputs.d_lse(d_lse);
        }
        if self.has_float_mask { inputs.mask_gradient() } else { inputs }
    }
}

/// Runs both passes, and returns the report. That names the backward pass's kernel.
pub fn run(device: &Device, loaded: &Loaded, forward: AttentionInputs, options: &RunOptions) -> Result<String> {
    let is_npy = options.output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy"));
    ensure!(!is_npy, "--backward writes several tensors, and a .npy file holds one; use .safetensors");
    let upstream = Upstream::of(loaded)?;
    let [forward_pass, backward_pass] = with_forced_kernel(device, loaded, forward, options.kernel.as_deref())?;
    let forward_plan = forward_pass.plan(device, forward)?;
    let mut output = forward_plan.new_output(forward)?;
    let plan = backward_pass.plan_backward(device, upstream.inputs(forward, &output))?;
    let mut gradients = plan.new_gradients(upstream.inputs(forward, &output))?;
    let report = options.execute(device, plan.kernel(), |stream| {
        forward_plan.run(stream, forward, &mut output.out, Some(output.lse.view_mut()))?;
        plan.run(stream, upstream.inputs(forward, &output), &mut gradients)
    })?;
    forward_plan.check()?;
    plan.check()?;

    let Gradients { d_q, d_k, d_v, d_mask, d_sinks, .. } = &gradients;
    let names = ["out", "lse", "d_q", "d_k", "d_v", "d_mask", "d_sinks"];
    let tensors =
        [Some(&output.out), Some(&output.lse), Some(d_q), Some(d_k), Some(d_v), d_mask.as_ref(), d_sinks.as_ref()];
    let mut arrays = Vec::new();
    for (name, tensor) in names.into_iter().zip(tensors) {
        if let Some(tensor) = tensor {
            arrays.push((name, Array::of(tensor)?));
        }
    }
    write_tensors(&options.output, &arrays.iter().map(|(name, array)| (*name, array)).collect::<Vec<_>>())?;
    Ok(report)
}

/// The options of the two passes. A name goes to the forward pass if that has it, and `portable` to both.
fn with_forced_kernel(
    device: &Device,
    loaded: &Loaded,
    forward: AttentionInputs,
    name: Option<&str>,
) -> Result<[Attention; 2]> {
    let free = || loaded.attention.clone();
    let Some(name) = name else { return Ok([free(), free()]) };
    if name == flashcore_runtime::PORTABLE {
        return Ok([free().kernel(name), free().kernel(name)]);
    }
    if free().kernels(device, forward)?.iter().any(|kernel| kernel == name) {
        return Ok([free().kernel(name), free()]);
    }
    Ok([free(), free().kernel(name)])
}
