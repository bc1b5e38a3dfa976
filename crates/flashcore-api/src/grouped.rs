//! Grouped products, as in a mixture of experts: their options and their plans.

use std::time::Duration;

use flashcore_sparse::{Call, Options, Problem};

use crate::plan::OwnedPlan;
use crate::plan_cache::{OWN_PLANS, PlanCache};
use crate::policy::{Policy, kernel_names};
use crate::tuning::{Tuner, TuningReport};
use crate::{Activation, DType, Device, GroupedInputs, Result, Stream, Tensor, ViewMut};

/// `activation(A B + bias)`, where each group of rows of `A` has its own `B`, summed in f32. The groups' offsets are
/// read on the device, so one plan or graph serves every routing of its tokens. See [`GroupedInputs`].
///
/// ```
/// use flashcore_api::{DType, Device, GroupedMatmul, Tensor};
///
/// let device = Device::best()?;
/// let tokens = Tensor::from_f32(&device, DType::F16, &[1.0, 2.0, 3.0], &[3, 1])?;
/// let experts = Tensor::from_f32(&device, DType::F16, &[10.0, 20.0, 30.0], &[3, 1, 1])?;
/// // Two tokens for the first expert, none for the second, and one for the third.
/// let offsets = Tensor::from_slice(&device, &[2, 2, 3], &[3])?;
/// let out = GroupedMatmul::new().run(&device, (&tokens, &experts, &offsets))?;
/// assert_eq!(out.to_f32()?, [10.0, 20.0, 90.0]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GroupedMatmul {
    options: Options,
    policy: Policy,
}

impl GroupedMatmul {
    /// The plain grouped product, with an f32 output.
    pub fn new() -> Self {
        Self::default()
    }

    /// The function that is applied last.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.options.activation = activation;
        self
    }

    /// Makes the first half of `B`'s columns gates: each is activated, and multiplied by its partner in the second
    /// half. The output has half as many columns. With [`Activation::Silu`] this is SwiGLU.
    pub fn gated(mut self) -> Self {
        self.options.gated = true;
        self
    }

    /// As [`Matmul::out_dtype`](crate::Matmul::out_dtype).
    pub fn out_dtype(mut self, dtype: DType) -> Self {
        self.options.out_dtype = dtype;
        self
    }

    /// Forces one of [`Self::kernels`].
    pub fn kernel(mut self, name: impl Into<String>) -> Self {
        self.policy.forced = Some(name.into());
        self
    }

    /// As [`Matmul::tuned`](crate::Matmul::tuned).
    pub fn tuned(mut self, budget: Duration) -> Self {
        self.policy.tuning_budget = Some(budget);
        self
    }

    /// The names of the kernels that serve `inputs` on `device`, in the cost model's order.
    pub fn kernels<'a>(&self, device: &Device, inputs: impl Into<GroupedInputs<'a>>) -> Result<Vec<String>> {
        kernel_names(device, &self.call(device, inputs)?.problem)
    }

    /// Finds the fastest kernel for `inputs`, whose offsets should be typical, and saves it for their class of shapes.
    pub fn tune<'a>(
        &self,
        device: &Device,
        inputs: impl Into<GroupedInputs<'a>>,
        tuner: Tuner,
    ) -> Result<TuningReport> {
        tuner.tune::<Problem>(device, &self.call(device, inputs)?)
    }

    /// As [`Matmul::warm_up`](crate::Matmul::warm_up).
    pub fn warm_up<'a>(&self, device: &Device, inputs: impl Into<GroupedInputs<'a>>) -> Result<()> {
        self.policy.warm_up(device, &self.call(device, inputs)?.problem)
    }

    /// Computes the product on the default stream, into a new tensor. It waits for the device, to report a bad offset
    /// or index.
    pub fn run<'a>(&self, device: &Device, inputs: impl Into<GroupedInputs<'a>>) -> Result<Tensor> {
        let call = self.call(device, inputs)?;
        let mut out = Tensor::on_default_stream(device, call.out_dtype(), &call.output_shape())?;
        let operands = call.with_output(device, out.view_mut())?;
        OWN_PLANS.with(|plans| {
            // SAFETY: the call and its operands were checked against this device.
            unsafe { plans.matmul.tune_and_run(&device.default_stream(), &self.policy, &call, &operands) }?;
            plans.matmul.check_on(device)
        })?;
        Ok(out)
    }

    /// Chooses and compiles a kernel. No value is read: `inputs` gives the types, the memory order, and the most tokens
    /// that runs will have.
    pub fn plan<'a>(&self, device: &Device, inputs: impl Into<GroupedInputs<'a>>) -> Result<GroupedMatmulPlan> {
        let plan = OwnedPlan::for_call(device, &self.call(device, inputs)?, &self.policy)?;
        Ok(GroupedMatmulPlan { options: self.options, plan })
    }

    #[inline]
    fn call<'a>(&self, device: &Device, inputs: impl Into<GroupedInputs<'a>>) -> Result<Call<'a>> {
        Call::grouped(device, &self.options, &inputs.into())
    }
}

impl PlanCache {
    /// As [`GroupedMatmulPlan::run`].
    pub fn grouped_matmul<'a, 'out>(
        &self,
        grouped: &GroupedMatmul,
        stream: &Stream,
        inputs: impl Into<GroupedInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
    ) -> Result<()> {
        let call = grouped.call(stream.device(), inputs)?;
        let operands = call.with_output(stream.device(), out.into())?;
        // SAFETY: the call and its operands were checked against the stream's device.
        unsafe { self.matmul.tune_and_run(stream, &grouped.policy, &call, &operands) }
    }
}

/// A grouped product with its kernel chosen and compiled. The same plan and input give the same bits.
///
/// ```
/// use flashcore_api::{Activation, DType, Device, GroupedInputs, GroupedMatmul, Tensor};
///
/// let device = Device::best()?;
/// let tokens = Tensor::from_f32(&device, DType::F16, &[1.0, -1.0], &[2, 1])?;
/// // One expert with a gate of 2 and a partner of 3, for the second token and then the first.
/// let expert = Tensor::from_f32(&device, DType::F16, &[2.0, 3.0], &[1, 1, 2])?;
/// let offsets = Tensor::from_slice(&device, &[2], &[1])?;
/// let order = Tensor::from_slice(&device, &[1, 0], &[2])?;
/// let inputs = GroupedInputs::new(&tokens, &expert, &offsets).gather(&order);
///
/// let plan = GroupedMatmul::new().activation(Activation::Relu).gated().plan(&device, inputs)?;
/// let mut out = plan.new_output(inputs)?;
/// plan.run(&device.default_stream(), inputs, &mut out)?;
/// plan.check()?;
/// assert_eq!(out.to_f32()?, [0.0, 6.0]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
pub struct GroupedMatmulPlan {
    options: Options,
    plan: OwnedPlan<Problem>,
}

impl GroupedMatmulPlan {
    /// A new tensor of the right shape and type for a run on `inputs`.
    pub fn new_output<'a>(&self, inputs: impl Into<GroupedInputs<'a>>) -> Result<Tensor> {
        let call = self.admitted(&inputs.into())?;
        Tensor::for_output(&self.plan.device, call.out_dtype(), &call.output_shape())
    }

    /// Computes `out`; on a GPU it only queues the work. The inputs may have fewer tokens than the plan's.
    pub fn run<'a, 'out>(
        &self,
        stream: &Stream,
        inputs: impl Into<GroupedInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
    ) -> Result<()> {
        self.queue(stream, None, &inputs.into(), out.into())
    }

    /// As [`Self::run`], in the caller's workspace: see [`AttentionPlan::run_in`](crate::AttentionPlan::run_in).
    pub fn run_in<'a, 'out, 'workspace>(
        &self,
        stream: &Stream,
        workspace: impl Into<ViewMut<'workspace>>,
        inputs: impl Into<GroupedInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
    ) -> Result<()> {
        self.queue(stream, Some(workspace.into()), &inputs.into(), out.into())
    }

    /// As [`AttentionPlan::check`](crate::AttentionPlan::check), for a bad offset or index. Such a run stays within its
    /// tensors, and where its groups are of rows, its whole output is NaN.
    pub fn check(&self) -> Result<()> {
        self.plan.check()
    }

    /// The device memory that a run needs between its launches.
    pub fn workspace_bytes(&self) -> usize {
        self.plan.workspace_bytes()
    }

    /// The name of its kernel.
    pub fn kernel(&self) -> &str {
        self.plan.name()
    }

    /// What was chosen and why, for people to read.
    pub fn explain(&self) -> &str {
        self.plan.explanation()
    }

    #[inline]
    fn admitted<'a>(&self, inputs: &GroupedInputs<'a>) -> Result<Call<'a>> {
        let call = Call::grouped(&self.plan.device, &self.options, inputs)?;
        self.plan.admits(&call)?;
        Ok(call)
    }

    fn queue(&self, stream: &Stream, workspace: Option<ViewMut>, inputs: &GroupedInputs, out: ViewMut) -> Result<()> {
        let call = self.admitted(inputs)?;
        let operands = call.with_output(&self.plan.device, out)?;
        // SAFETY: the call is admitted, and the operands are its own.
        unsafe { self.plan.run(stream, workspace, &call, &operands) }
    }
}

impl std::fmt::Debug for GroupedMatmulPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "GroupedMatmulPlan({} on {})", self.kernel(), self.plan.device)
    }
}
