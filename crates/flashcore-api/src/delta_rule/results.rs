//! The tensors that the delta rule's passes allocate.

use flashcore_kernels::delta::{BackwardCall, Call, Form, States};
use flashcore_runtime::check::invalid;

use crate::attention_plan::Allocate;
use crate::{DeltaGradientsMut, Device, Mistake, Result, Tensor};

/// What [`DeltaRule::run`](crate::DeltaRule::run) returns.
#[derive(Debug)]
#[non_exhaustive]
pub struct DeltaOutput {
    /// Of `v`'s shape and type.
    pub out: Tensor,
    /// Each sequence's state after its last token, in f32: `[sequences, value heads, key size, value size]`, unless the
    /// [layout](crate::StateLayout) swaps the last two.
    pub final_state: Tensor,
}

/// What [`DeltaRule::backward`](crate::DeltaRule::backward) returns. Each gradient has its input's shape and type.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct DeltaGradients {
    pub d_q: Tensor,
    pub d_k: Tensor,
    pub d_v: Tensor,
    pub d_g: Tensor,
    pub d_beta: Tensor,
    /// If the inputs have an initial state.
    pub d_initial_state: Option<Tensor>,
}

impl DeltaOutput {
    pub(super) fn for_call(device: &Device, call: &Call, allocate: Allocate) -> Result<Self> {
        if call.problem.states != States::PerSequence {
            let expected = "none where new states are allocated: give the pool to a plan's or a plan cache's run";
            return Err(invalid(Mistake::Value, "state_indices", expected, "some"));
        }
        let new = |form: Form| allocate(device, form.dtype, form.shape());
        Ok(Self { out: new(call.out_form())?, final_state: new(call.state_form())? })
    }
}

impl DeltaGradients {
    pub(super) fn for_call(device: &Device, call: &BackwardCall, allocate: Allocate) -> Result<Self> {
        let new = |form: Form| allocate(device, form.dtype, form.shape());
        let ([q, k, v, g, beta], state) = call.gradient_forms();
        Ok(Self {
            d_q: new(q)?,
            d_k: new(k)?,
            d_v: new(v)?,
            d_g: new(g)?,
            d_beta: new(beta)?,
            d_initial_state: state.map(new).transpose()?,
        })
    }
}

impl<'a> From<&'a mut DeltaGradients> for DeltaGradientsMut<'a> {
    fn from(gradients: &'a mut DeltaGradients) -> Self {
        Self {
            d_q: gradients.d_q.view_mut(),
            d_k: gradients.d_k.view_mut(),
            d_v: gradients.d_v.view_mut(),
            d_g: gradients.d_g.view_mut(),
            d_beta: gradients.d_beta.view_mut(),
            d_initial_state: gradients.d_initial_state.as_mut().map(Tensor::view_mut),
        }
    }
}
