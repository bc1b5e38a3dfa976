//! Matrix products: their options and their plans.

use std::time::Duration;

use flashcore_sparse::{Call, Options, Problem};

use crate::plan::OwnedPlan;
use crate::plan_cache::{OWN_PLANS, PlanCache};
use crate::policy::{Policy, kernel_names};
use crate::tuning::{Tuner, TuningReport};
use crate::{Activation, DType, Device, MatmulInputs, Result, Stream, Tensor, ViewMut};

/// `activation(alpha · A B + beta · out + bias)`, summed in f32. Either factor may be block-sparse, or both, or the
/// output: see [`MatmulInputs`].
///
/// ```
/// use flashcore_api::{BsrMatrix, DType, Device, Matmul, Tensor};
///
/// let device = Device::best()?;
/// let w = BsrMatrix::from_dense([2, 4], [1, 2], &[1.0, 2.0, 0.0, 0.0, 0.0, 0.0, 3.0, 4.0])?.to_device(&device, DType::F16)?;
/// let x = Tensor::from_f32(&device, DType::F16, &[1.0; 4], &[1, 4])?;
/// let y = Matmul::new().run(&device, (&x, w.view().transpose()))?;
/// assert_eq!(y.to_f32()?, [3.0, 7.0]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Matmul {
    options: Options,
    policy: Policy,
}

impl Matmul {
    /// The plain product, with an f32 output.
    pub fn new() -> Self {
        Self::default()
    }

    /// What the product is multiplied by.
    pub fn alpha(mut self, alpha: f32) -> Self {
        self.options.alpha = alpha;
        self
    }

    /// What the output's old values are multiplied by. With 0 they are never read.
    pub fn beta(mut self, beta: f32) -> Self {
        self.options.beta = beta;
        self
    }

    /// The function that is applied last.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.options.activation = activation;
        self
    }

    /// The output's type: f32, f16 or bf16. A result too large for it becomes infinite.
    pub fn out_dtype(mut self, dtype: DType) -> Self {
        self.options.out_dtype = dtype;
        self
    }

    /// Forces one of [`Self::kernels`]. `portable` is the plain one; other names may change between releases.
    pub fn kernel(mut self, name: impl Into<String>) -> Self {
        self.policy.forced = Some(name.into());
        self
    }

    /// Tunes for at most about `budget` when a plan is made for a class of shapes that has no tuning yet. The inputs are
    /// then read.
    pub fn tuned(mut self, budget: Duration) -> Self {
        self.policy.tuning_budget = Some(budget);
        self
    }

    /// The names of the kernels that serve `inputs` on `device`, in the cost model's order.
    pub fn kernels<'a>(&self, device: &Device, inputs: impl Into<MatmulInputs<'a>>) -> Result<Vec<String>> {
        kernel_names(device, &self.call(device, inputs)?.problem)
    }

    /// Finds the fastest kernel for `inputs`, and saves it for all later plans of their class of shapes.
    pub fn tune<'a>(&self, device: &Device, inputs: impl Into<MatmulInputs<'a>>, tuner: Tuner) -> Result<TuningReport> {
        tuner.tune::<Problem>(device, &self.call(device, inputs)?)
    }

    /// Compiles, on all cores, the kernels that plans will choose for `inputs` and for a range of smaller sizes, so that
    /// serving does not wait for the compiler. No tensor is read.
    pub fn warm_up<'a>(&self, device: &Device, inputs: impl Into<MatmulInputs<'a>>) -> Result<()> {
        self.policy.warm_up(device, &self.call(device, inputs)?.problem)
    }

    /// Computes the product on the default stream, into a new tensor whose old values count as zeros.
    pub fn run<'a>(&self, device: &Device, inputs: impl Into<MatmulInputs<'a>>) -> Result<Tensor> {
        let call = self.call(device, inputs)?;
        let allocate = if call.problem.overwrites_all_output() { Tensor::on_default_stream } else { Tensor::zeros };
        let mut out = allocate(device, call.out_dtype(), &call.output_shape())?;
        let operands = call.with_output(device, out.view_mut())?;
        let stream = &device.default_stream();
        // SAFETY: the call and its operands were checked against this device.
        OWN_PLANS.with(|plans| unsafe { plans.matmul.tune_and_run(stream, &self.policy, &call, &operands) })?;
        Ok(out)
    }

    /// Chooses and compiles a kernel, and works out which blocks meet. No value is read: `inputs` gives the patterns,
    /// the types, the memory order, and the largest batch and dense factor that runs will have.
    pub fn plan<'a>(&self, device: &Device, inputs: impl Into<MatmulInputs<'a>>) -> Result<MatmulPlan> {
        let plan = OwnedPlan::for_call(device, &self.call(device, inputs)?, &self.policy)?;
        Ok(MatmulPlan { options: self.options, plan })
    }

    #[inline]
    fn call<'a>(&self, device: &Device, inputs: impl Into<MatmulInputs<'a>>) -> Result<Call<'a>> {
        Call::new(device, &self.options, &inputs.into())
    }
}

impl PlanCache {
    /// As [`MatmulPlan::run`].
    pub fn matmul<'a, 'out>(
        &self,
        matmul: &Matmul,
        stream: &Stream,
        inputs: impl Into<MatmulInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
    ) -> Result<()> {
        let call = matmul.call(stream.device(), inputs)?;
        let operands = call.with_output(stream.device(), out.into())?;
        // SAFETY: the call and its operands were checked against the stream's device.
        unsafe { self.matmul.tune_and_run(stream, &matmul.policy, &call, &operands) }
    }

    /// As [`MatmulPlan::explain`], for the plan that [`Self::matmul`] runs on `inputs`.
    #[doc(hidden)]
    pub fn explain_matmul(&self, matmul: &Matmul, device: &Device, inputs: MatmulInputs) -> Result<String> {
        self.matmul.explain(device, &matmul.policy, &matmul.call(device, inputs)?.problem)
    }
}

/// A product with its kernel chosen and compiled. The same plan and input give the same bits.
///
/// ```
/// use flashcore_api::{BsrMatrix, DType, Device, Matmul, Tensor};
///
/// let device = Device::best()?;
/// let a = BsrMatrix::from_dense([2, 2], [1, 1], &[2.0, 0.0, 0.0, 3.0])?.to_device(&device, DType::F16)?;
/// let b = Tensor::from_f32(&device, DType::F16, &[1.0; 4], &[2, 2])?;
/// let plan = Matmul::new().plan(&device, (&a, &b))?;
/// let mut c = plan.new_output((&a, &b))?;
/// plan.run(&device.default_stream(), (&a, &b), &mut c)?;
/// assert_eq!(c.to_f32()?, [2.0, 2.0, 3.0, 3.0]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
pub struct MatmulPlan {
    options: Options,
    plan: OwnedPlan<Problem>,
}

impl MatmulPlan {
    /// A new tensor of the right shape and type for a run on `inputs`.
    pub fn new_output<'a>(&self, inputs: impl Into<MatmulInputs<'a>>) -> Result<Tensor> {
        let call = self.admitted(&inputs.into())?;
        let allocate = if call.problem.overwrites_all_output() { Tensor::for_output } else { Tensor::zeros };
        allocate(&self.plan.device, call.out_dtype(), &call.output_shape())
    }

    /// Computes `out`; on a GPU it only queues the work. The inputs have the plan's patterns and any values, and may
    /// have a smaller batch or dense factor. Any strides will do for `out`, and row-major is fastest.
    pub fn run<'a, 'out>(
        &self,
        stream: &Stream,
        inputs: impl Into<MatmulInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
    ) -> Result<()> {
        self.queue(stream, None, &inputs.into(), out.into())
    }

    /// The device memory that a run needs between its launches: see
    /// [`AttentionPlan::workspace_bytes`](crate::AttentionPlan::workspace_bytes).
    pub fn workspace_bytes(&self) -> usize {
        self.plan.workspace_bytes()
    }

    /// As [`Self::run`], in the caller's workspace: see [`AttentionPlan::run_in`](crate::AttentionPlan::run_in).
    pub fn run_in<'a, 'out, 'workspace>(
        &self,
        stream: &Stream,
        workspace: impl Into<ViewMut<'workspace>>,
        inputs: impl Into<MatmulInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
    ) -> Result<()> {
        self.queue(stream, Some(workspace.into()), &inputs.into(), out.into())
    }

    #[inline]
    fn admitted<'a>(&self, inputs: &MatmulInputs<'a>) -> Result<Call<'a>> {
        let call = Call::new(&self.plan.device, &self.options, inputs)?;
        self.plan.admits(&call)?;
        Ok(call)
    }

    fn queue(&self, stream: &Stream, workspace: Option<ViewMut>, inputs: &MatmulInputs, out: ViewMut) -> Result<()> {
        let call = self.admitted(inputs)?;
        let operands = call.with_output(&self.plan.device, out)?;
        // SAFETY: the call is admitted, and the operands are its own.
        unsafe { self.plan.run(stream, workspace, &call, &operands) }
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

impl std::fmt::Debug for MatmulPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "MatmulPlan({} on {})", self.kernel(), self.plan.device)
    }
}
