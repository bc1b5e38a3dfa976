//! The gated delta rule: its options, and the ways to run both passes.

mod plans;
mod results;

use std::time::Duration;

use flashcore_kernels::delta::{Backward, BackwardCall, Call, Options, Problem};

pub use self::plans::{DeltaBackwardPlan, DeltaPlan};
pub use self::results::{DeltaGradients, DeltaOutput};
use crate::plan::OwnedPlan;
use crate::plan_cache::OWN_PLANS;
use crate::policy::{Policy, kernel_names};
use crate::{
    DeltaBackwardInputs, DeltaGradientsMut, DeltaInputs, Device, PlanCache, Result, StateLayout, Stream, Tensor, Tuner,
    TuningReport, ViewMut,
};

/// The gated delta rule, which is the linear attention of Gated DeltaNet and of Kimi Delta Attention (KDA).
///
/// Each value head keeps a state `S` of key size × value size, in f32. For each token:
///
/// ```text
/// S ← diag(exp g) S
/// S ← S + β k (v − Sᵀk)ᵀ
/// out = scale · Sᵀq
/// ```
///
/// [`DeltaInputs`] has the shapes and types. Dispatch picks a chunked kernel for prompts, and a recurrent one for decoding.
///
/// ```
/// use flashcore_api::{DeltaInputs, DeltaRule, Device, Tensor};
///
/// let device = Device::best()?;
/// // Two tokens write to the same key. With β = 1 the second value replaces the first.
/// let k = Tensor::from_slice(&device, &[1.0_f32, 0.0, 1.0, 0.0], &[1, 2, 1, 2])?;
/// let v = Tensor::from_slice(&device, &[5.0_f32, 7.0], &[1, 2, 1, 1])?;
/// let g = Tensor::from_slice(&device, &[0.0_f32, 0.0], &[1, 2, 1])?;
/// let beta = Tensor::from_slice(&device, &[1.0_f32, 1.0], &[1, 2, 1])?;
/// let result = DeltaRule::new().scale(1.0).run(&device, DeltaInputs::new(&k, &k, &v, &g, &beta))?;
/// assert_eq!(result.out.to_f32()?, [5.0, 7.0]);
/// assert_eq!(result.final_state.to_f32()?, [7.0, 0.0]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeltaRule {
    options: Options,
    policy: Policy,
}

impl DeltaRule {
    /// With a scale of `1 / √(key size)`, no normalisation, and states whose keys come first.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the factor of the output.
    pub fn scale(mut self, scale: f32) -> Self {
        self.options.scale = Some(scale);
        self
    }

    /// Divides each row of `q` and `k` by `√(Σx² + 10⁻⁶)` inside the kernel. The recurrence is only stable for keys whose
    /// norm is at most 1.
    pub fn l2_norm(mut self) -> Self {
        self.options.l2_norm = true;
        self
    }

    /// Sets the order of the last two axes of every state and of its gradient.
    pub fn state_layout(mut self, layout: StateLayout) -> Self {
        self.options.state_layout = layout;
        self
    }

    /// Forces one of [`Self::kernels`], or for the backward pass one of [`Self::backward_kernels`].
    pub fn kernel(mut self, name: impl Into<String>) -> Self {
        self.policy.forced = Some(name.into());
        self
    }

    /// Tunes for at most about `budget` when a plan is made for a class of shapes that has no tuning yet. The inputs are
    /// then read, and a pool of states is left alone.
    pub fn tuned(mut self, budget: Duration) -> Self {
        self.policy.tuning_budget = Some(budget);
        self
    }

    /// Computes the output and the final states on the default stream, into new tensors. With `cu_seqlens` on a GPU it
    /// also waits for the device, to report a bad offset.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) names an input whose shape, type, device or offsets are
    /// wrong. A pool of states is refused too: it needs [`Self::plan`] or [`PlanCache::delta_rule`]. On a GPU, compiling
    /// or launching a kernel may fail.
    pub fn run(&self, device: &Device, inputs: DeltaInputs) -> Result<DeltaOutput> {
        let call = self.call(device, &inputs)?;
        let mut output = DeltaOutput::for_call(device, &call, Tensor::on_default_stream)?;
        let outputs = call.outputs(device, output.out.view_mut(), Some(output.final_state.view_mut()))?;
        OWN_PLANS.with(|plans| {
            // SAFETY: the call and its outputs were checked against this device.
            unsafe { plans.delta.tune_and_run(&device.default_stream(), &self.policy, &call, &outputs) }?;
            if call.problem.may_fault() { plans.delta.check_on(device) } else { Ok(()) }
        })?;
        Ok(output)
    }

    /// Chooses and compiles a kernel. `inputs` is not read: it gives the types, the strides' alignment, and the most
    /// sequences and tokens that runs will have.
    ///
    /// # Errors
    /// As for [`Self::run`], except that a pool is welcome. A forced kernel must serve the inputs.
    pub fn plan(&self, device: &Device, inputs: DeltaInputs) -> Result<DeltaPlan> {
        let call = self.call(device, &inputs)?;
        self.policy.tune_if_due::<Problem>(device, &call.without_pool())?;
        Ok(DeltaPlan { options: self.options, plan: OwnedPlan::new(device, call.problem, &self.policy)? })
    }

    /// The names of the kernels that serve `inputs` on `device`, in the cost model's order.
    ///
    /// # Errors
    /// An input is wrong.
    pub fn kernels(&self, device: &Device, inputs: DeltaInputs) -> Result<Vec<String>> {
        kernel_names(device, &self.call(device, &inputs)?.problem)
    }

    /// Finds the fastest kernel for `inputs`, and saves it for all later plans of their class of shapes.
    ///
    /// # Errors
    /// An input is wrong, the device is the emulator, or no tuned kernel gives the right result.
    pub fn tune(&self, device: &Device, inputs: DeltaInputs, tuner: Tuner) -> Result<TuningReport> {
        tuner.tune::<Problem>(device, &self.call(device, &inputs)?.without_pool())
    }

    /// Compiles, on all cores, the kernels that plans will choose for `inputs` and for a range of smaller sizes.
    ///
    /// # Errors
    /// As for [`Self::plan`].
    pub fn warm_up(&self, device: &Device, inputs: DeltaInputs) -> Result<()> {
        self.policy.warm_up(device, &self.call(device, &inputs)?.problem)
    }

    /// Computes the gradients of every input on the default stream, into new tensors. The same call always gives the same
    /// bits.
    ///
    /// ```
    /// use flashcore_api::{DeltaBackwardInputs, DeltaInputs, DeltaRule, Device, Tensor};
    ///
    /// let device = Device::best()?;
    /// let row = |value: f32| Tensor::from_slice(&device, &[value], &[1, 1, 1, 1]);
    /// let gate = |value: f32| Tensor::from_slice(&device, &[value], &[1, 1, 1]);
    /// let [q, k, v, g, beta, d_out] = [row(2.0)?, row(1.0)?, row(3.0)?, gate(0.0)?, gate(0.5)?, row(1.0)?];
    /// // From an empty state, one token's output is q · k · β · v.
    /// let inputs = DeltaBackwardInputs::new(DeltaInputs::new(&q, &k, &v, &g, &beta), &d_out);
    /// let gradients = DeltaRule::new().backward(&device, inputs)?;
    /// assert_eq!(gradients.d_beta.to_f32()?, [6.0]);
    /// # Ok::<(), flashcore_api::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Self::run`].
    pub fn backward(&self, device: &Device, inputs: DeltaBackwardInputs) -> Result<DeltaGradients> {
        let call = self.backward_call(device, &inputs)?;
        let mut gradients = DeltaGradients::for_call(device, &call, Tensor::on_default_stream)?;
        let views = call.gradients(device, (&mut gradients).into())?;
        OWN_PLANS.with(|plans| {
            // SAFETY: the call and its gradients were checked against this device.
            unsafe { plans.delta_backward.tune_and_run(&device.default_stream(), &self.policy, &call, &views) }?;
            if call.problem.forward.may_fault() { plans.delta_backward.check_on(device) } else { Ok(()) }
        })?;
        Ok(gradients)
    }

    /// As [`Self::plan`], for the backward pass.
    ///
    /// # Errors
    /// As for [`Self::run`].
    pub fn plan_backward(&self, device: &Device, inputs: DeltaBackwardInputs) -> Result<DeltaBackwardPlan> {
        let plan = OwnedPlan::for_call(device, &self.backward_call(device, &inputs)?, &self.policy)?;
        Ok(DeltaBackwardPlan { options: self.options, plan })
    }

    /// As [`Self::kernels`], for the backward pass.
    ///
    /// # Errors
    /// An input is wrong.
    pub fn backward_kernels(&self, device: &Device, inputs: DeltaBackwardInputs) -> Result<Vec<String>> {
        kernel_names(device, &self.backward_call(device, &inputs)?.problem)
    }

    /// As [`Self::tune`], for the backward pass.
    ///
    /// # Errors
    /// As for [`Self::tune`].
    pub fn tune_backward(&self, device: &Device, inputs: DeltaBackwardInputs, tuner: Tuner) -> Result<TuningReport> {
        tuner.tune::<Backward>(device, &self.backward_call(device, &inputs)?)
    }

    fn call<'a>(&self, device: &Device, inputs: &DeltaInputs<'a>) -> Result<Call<'a>> {
        Call::new(device, &self.options, inputs)
    }

    fn backward_call<'a>(&self, device: &Device, inputs: &DeltaBackwardInputs<'a>) -> Result<BackwardCall<'a>> {
        BackwardCall::new(device, &self.options, inputs)
    }
}

impl PlanCache {
    /// As [`DeltaPlan::run`].
    ///
    /// # Errors
    /// As for [`DeltaRule::plan`] and [`DeltaPlan::run`].
    pub fn delta_rule<'out>(
        &self,
        rule: &DeltaRule,
        stream: &Stream,
        inputs: DeltaInputs,
        out: impl Into<ViewMut<'out>>,
        state: Option<ViewMut>,
    ) -> Result<()> {
        let device = stream.device();
        let call = rule.call(device, &inputs)?;
        let outputs = call.outputs(device, out.into(), state)?;
        if rule.policy.tuning_budget.is_some() {
            self.delta.tune_if_new(device, &rule.policy, &call.without_pool())?;
        }
        // SAFETY: the call and its outputs were checked against the stream's device.
        unsafe { self.delta.run(stream, &rule.policy, &call, &outputs) }
    }

    /// As [`DeltaBackwardPlan::run`].
    ///
    /// # Errors
    /// As for [`DeltaRule::plan_backward`] and [`DeltaBackwardPlan::run`].
    pub fn delta_rule_backward<'out>(
        &self,
        rule: &DeltaRule,
        stream: &Stream,
        inputs: DeltaBackwardInputs,
        gradients: impl Into<DeltaGradientsMut<'out>>,
    ) -> Result<()> {
        let call = rule.backward_call(stream.device(), &inputs)?;
        let gradients = call.gradients(stream.device(), gradients.into())?;
        // SAFETY: the call and its gradients were checked against the stream's device.
        unsafe { self.delta_backward.tune_and_run(stream, &rule.policy, &call, &gradients) }
    }

    /// As [`DeltaPlan::explain`], for the plan that [`Self::delta_rule`] runs on `inputs`.
    #[doc(hidden)]
    pub fn explain_delta_rule(&self, rule: &DeltaRule, device: &Device, inputs: DeltaInputs) -> Result<String> {
        self.delta.explain(device, &rule.policy, &rule.call(device, &inputs)?.problem)
    }
}
