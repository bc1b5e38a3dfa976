//! The plans of the delta rule's passes.

use flashcore_kernels::delta::{Backward, BackwardCall, Call, Options, Problem};

use super::results::{DeltaGradients, DeltaOutput};
use crate::plan::OwnedPlan;
use crate::{DeltaBackwardInputs, DeltaGradientsMut, DeltaInputs, Result, Stream, Tensor, ViewMut};

/// The delta rule with its kernel chosen and compiled. Its runs allocate nothing, and can be captured in a graph.
///
/// This one decodes in place, in a pool of states:
///
/// ```
/// use flashcore_api::{DType, DeltaInputs, DeltaRule, Device, Tensor};
///
/// let device = Device::best()?;
/// let row = Tensor::from_slice(&device, &[1.0_f32], &[1, 1, 1, 1])?;
/// let g = Tensor::from_slice(&device, &[0.0_f32], &[1, 1, 1])?;
/// let beta = Tensor::from_slice(&device, &[0.5_f32], &[1, 1, 1])?;
/// let slots = Tensor::from_slice(&device, &[2], &[1])?;
/// let inputs = DeltaInputs::new(&row, &row, &row, &g, &beta).state_indices(&slots);
/// let plan = DeltaRule::new().plan(&device, inputs)?;
///
/// let mut pool = Tensor::zeros(&device, DType::F32, &[3, 1, 1, 1])?;
/// let mut out = Tensor::zeros(&device, DType::F32, &[1, 1, 1, 1])?;
/// for _ in 0..2 {
///     plan.run(&device.default_stream(), inputs, &mut out, Some(pool.view_mut()))?;
/// }
/// plan.check()?;
/// assert_eq!(pool.to_f32()?, [0.0, 0.0, 0.75]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
pub struct DeltaPlan {
    pub(super) options: Options,
    pub(super) plan: OwnedPlan<Problem>,
}

/// The delta rule's backward pass with its kernel chosen and compiled. It is used as a [`DeltaPlan`] is.
pub struct DeltaBackwardPlan {
    pub(super) options: Options,
    pub(super) plan: OwnedPlan<Backward>,
}

impl DeltaPlan {
    /// New tensors of the right shapes and types for a run on `inputs`.
    ///
    /// # Errors
    /// The plan does not admit the inputs, or they name a pool, whose size only its owner knows.
    pub fn new_output(&self, inputs: DeltaInputs) -> Result<DeltaOutput> {
        DeltaOutput::for_call(&self.plan.device, &self.admitted(&inputs)?, Tensor::for_output)
    }

    /// Computes `out`; on a GPU it only queues the work. `state` takes the final states if it is given, and with
    /// [`DeltaInputs::state_indices`] it is the pool. The inputs are those of the plan, or have fewer sequences or tokens.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) names a tensor that the plan does not admit. On the CPU it
    /// also names an offset or slot that is out of range, and nothing has then been written. For a GPU see [`Self::check`].
    pub fn run<'out>(
        &self,
        stream: &Stream,
        inputs: DeltaInputs,
        out: impl Into<ViewMut<'out>>,
        state: Option<ViewMut>,
    ) -> Result<()> {
        self.queue(stream, None, &inputs, out.into(), state)
    }

    /// As [`AttentionPlan::run_in`](crate::AttentionPlan::run_in).
    ///
    /// # Errors
    /// As for [`Self::run`], or the workspace is too small.
    pub fn run_in<'out, 'workspace>(
        &self,
        stream: &Stream,
        workspace: impl Into<ViewMut<'workspace>>,
        inputs: DeltaInputs,
        out: impl Into<ViewMut<'out>>,
        state: Option<ViewMut>,
    ) -> Result<()> {
        self.queue(stream, Some(workspace.into()), &inputs, out.into(), state)
    }

    fn admitted<'a>(&self, inputs: &DeltaInputs<'a>) -> Result<Call<'a>> {
        let call = Call::new(&self.plan.device, &self.options, inputs)?;
        self.plan.admits(&call)?;
        Ok(call)
    }

    fn queue(
        &self,
        stream: &Stream,
        workspace: Option<ViewMut>,
        inputs: &DeltaInputs,
        out: ViewMut,
        state: Option<ViewMut>,
    ) -> Result<()> {
        let call = self.admitted(inputs)?;
        let outputs = call.outputs(&self.plan.device, out, state)?;
        // SAFETY: the call is admitted, and the outputs are its own.
        unsafe { self.plan.run(stream, workspace, &call, &outputs) }
    }
}

impl DeltaBackwardPlan {
    /// New tensors of the right shapes and types for a run on `inputs`.
    ///
    /// # Errors
    /// The plan does not admit the inputs.
    pub fn new_gradients(&self, inputs: DeltaBackwardInputs) -> Result<DeltaGradients> {
        DeltaGradients::for_call(&self.plan.device, &self.admitted(&inputs)?, Tensor::for_output)
    }

    /// Computes the gradients; on a GPU it only queues the work.
    ///
    /// # Errors
    /// As for [`DeltaPlan::run`].
    pub fn run<'out>(
        &self,
        stream: &Stream,
        inputs: DeltaBackwardInputs,
        gradients: impl Into<DeltaGradientsMut<'out>>,
    ) -> Result<()> {
        self.queue(stream, None, &inputs, gradients.into())
    }

    /// As [`AttentionPlan::run_in`](crate::AttentionPlan::run_in).
    ///
    /// # Errors
    /// As for [`DeltaPlan::run_in`].
    pub fn run_in<'out, 'workspace>(
        &self,
        stream: &Stream,
        workspace: impl Into<ViewMut<'workspace>>,
        inputs: DeltaBackwardInputs,
        gradients: impl Into<DeltaGradientsMut<'out>>,
    ) -> Result<()> {
        self.queue(stream, Some(workspace.into()), &inputs, gradients.into())
    }

    fn admitted<'a>(&self, inputs: &DeltaBackwardInputs<'a>) -> Result<BackwardCall<'a>> {
        let call = BackwardCall::new(&self.plan.device, &self.options, inputs)?;
        self.plan.admits(&call)?;
        Ok(call)
    }

    fn queue(
        &self,
        stream: &Stream,
        workspace: Option<ViewMut>,
        inputs: &DeltaBackwardInputs,
        gradients: DeltaGradientsMut,
    ) -> Result<()> {
        let call = self.admitted(inputs)?;
        let gradients = call.gradients(&self.plan.device, gradients)?;
        // SAFETY: the call is admitted, and the gradients are its own.
        unsafe { self.plan.run(stream, workspace, &call, &gradients) }
    }
}

/// What both plans tell about themselves.
macro_rules! impl_reports {
    ($($name:ident),*) => {$(
        impl $name {
            /// As [`AttentionPlan::workspace_bytes`](crate::AttentionPlan::workspace_bytes).
            pub fn workspace_bytes(&self) -> usize {
                self.plan.workspace_bytes()
            }

            /// Reports, once, an offset or slot out of range that any queued run has found on its GPU. If the plan has
            /// such tables, this waits for the device.
            ///
            /// # Errors
            /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) names the table and the sequence.
            pub fn check(&self) -> Result<()> {
                self.plan.check()
            }

            /// The name of its kernel.
            pub fn kernel(&self) -> &str {
                self.plan.name()
            }

            /// What was chosen and why, for people to read.
            pub fn explain(&self) -> &str {
                self.plan.explanation()
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                write!(f, "{}({} on {})", stringify!($name), self.kernel(), self.plan.device)
            }
        }
    )*};
}

impl_reports!(DeltaPlan, DeltaBackwardPlan);
