//! Matrix products: their options and their plans.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use flashcore_runtime::compile::fingerprint;
use flashcore_runtime::{Scope, sample};
use flashcore_sparse::reference::Accuracy;
use flashcore_sparse::{Call, Candidate, FILES, Kernel, Options, Problem, candidates};

use crate::dispatch::{Chosen, Policy, Subject, compile_all};
use crate::plan_cache::{OWN_PLANS, PlanCache};
use crate::tuning::{Key, Tuner, TuningReport};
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
        Task { device, call: &Call::new(device, &self.options, &inputs.into())? }.kernel_names()
    }

    /// Finds the fastest kernel for `inputs`, and saves it for all later plans of their class of shapes.
    pub fn tune<'a>(&self, device: &Device, inputs: impl Into<MatmulInputs<'a>>, tuner: Tuner) -> Result<TuningReport> {
        tuner.tune(&Task { device, call: &Call::new(device, &self.options, &inputs.into())? })
    }

    /// Compiles, on all cores, the kernels that plans will choose for `inputs` and for a range of smaller sizes, so that
    /// serving does not wait for the compiler. No tensor is read.
    pub fn warm_up<'a>(&self, device: &Device, inputs: impl Into<MatmulInputs<'a>>) -> Result<()> {
        let (mut call, mut sources) = (Call::new(device, &self.options, &inputs.into())?, Vec::new());
        for problem in call.problem.smaller() {
            call.problem = problem;
            sources.extend(self.policy.select(&Task { device, call: &call })?.0.sources);
        }
        compile_all(device, sources)
    }

    /// Computes the product on the default stream, into a new tensor whose old values count as zeros.
    pub fn run<'a>(&self, device: &Device, inputs: impl Into<MatmulInputs<'a>>) -> Result<Tensor> {
        let stream = &device.default_stream();
        let (plan, call) = OWN_PLANS.with(|plans| self.recent_plan(plans, stream, &inputs.into()))?;
        let mut out = new_output(device, &call)?;
        plan.run_call(stream, None, &call, out.view_mut()).map(|()| out)
    }

    /// The call that `inputs` make, and a plan that admits it.
    #[inline]
    pub(crate) fn recent_plan<'a>(
        &self,
        plans: &PlanCache,
        stream: &Stream,
        inputs: &MatmulInputs<'a>,
    ) -> Result<(Arc<MatmulPlan>, Call<'a>)> {
        let device = stream.device();
        let call = Call::new(device, &self.options, inputs)?;
        let fits = |plan: &MatmulPlan| plan.problem == call.problem && plan.chosen.still_suits(device, &self.policy);
        Ok((plans.matmul.get_or_make(stream, fits, || self.plan_call(device, &call), |_| Ok(()))?, call))
    }

    /// Chooses and compiles a kernel, and works out which blocks meet. No value is read: `inputs` gives the patterns,
    /// the types, the memory order, and the largest batch and dense factor that runs will have.
    pub fn plan<'a>(&self, device: &Device, inputs: impl Into<MatmulInputs<'a>>) -> Result<MatmulPlan> {
        self.plan_call(device, &Call::new(device, &self.options, &inputs.into())?)
    }

    fn plan_call(&self, device: &Device, call: &Call) -> Result<MatmulPlan> {
        let chosen = self.policy.choose(&Task { device, call })?;
        Ok(MatmulPlan { options: self.options, problem: call.problem.clone(), chosen })
    }
}

fn new_output(device: &Device, call: &Call) -> Result<Tensor> {
    let make = if call.problem.overwrites_all_output() { Tensor::for_output } else { Tensor::zeros };
    make(device, call.out_dtype(), &call.output_shape())
}

/// A product with its kernel chosen and compiled. The same plan and input give the same bits.
pub struct MatmulPlan {
    options: Options,
    problem: Problem,
    chosen: Chosen<dyn Kernel>,
}

impl MatmulPlan {
    /// A new tensor of the right shape and type for a run on `inputs`.
    pub fn new_output<'a>(&self, inputs: impl Into<MatmulInputs<'a>>) -> Result<Tensor> {
        new_output(&self.chosen.device, &self.call(inputs.into())?)
    }

    /// Computes `out`; on a GPU it only queues the work. The inputs have the plan's patterns and any values, and may
    /// have a smaller batch or dense factor. Any strides will do for `out`, and row-major is fastest.
    pub fn run<'a, 'out>(
        &self,
        stream: &Stream,
        inputs: impl Into<MatmulInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
    ) -> Result<()> {
        stream.expect_device(&self.chosen.device)?;
        self.run_call(stream, None, &self.call(inputs.into())?, out.into())
    }

    /// The device memory that a run needs between its launches. The plan has its own, which runs take turns to use.
    pub fn workspace_bytes(&self) -> usize {
        self.chosen.kernel.workspace_bytes()
    }

    /// As [`Self::run`], in the caller's workspace: see [`AttentionPlan::run_in`](crate::AttentionPlan::run_in).
    pub fn run_in<'a, 'out, 'workspace>(
        &self,
        stream: &Stream,
        workspace: impl Into<ViewMut<'workspace>>,
        inputs: impl Into<MatmulInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
    ) -> Result<()> {
        stream.expect_device(&self.chosen.device)?;
        self.run_call(stream, Some(&workspace.into()), &self.call(inputs.into())?, out.into())
    }

    fn call<'a>(&self, inputs: MatmulInputs<'a>) -> Result<Call<'a>> {
        let call = Call::new(&self.chosen.device, &self.options, &inputs)?;
        self.problem.admits(&call.problem).map(|()| call)
    }

    pub(crate) fn run_call(
        &self,
        stream: &Stream,
        workspace: Option<&ViewMut>,
        call: &Call,
        mut out: ViewMut,
    ) -> Result<()> {
        let operands = call.with_output(&self.chosen.device, &mut out)?;
        // SAFETY: each caller has checked the stream, and that the plan's problem admits the call's.
        unsafe { self.chosen.kernel.run(stream, &operands, workspace) }
    }

    /// The name of its kernel.
    pub fn kernel(&self) -> &str {
        &self.chosen.name
    }

    /// What was chosen and why, for people to read.
    pub fn explain(&self) -> &str {
        &self.chosen.explanation
    }
}

impl std::fmt::Debug for MatmulPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "MatmulPlan({} on {})", self.chosen.name, self.chosen.device)
    }
}

struct Task<'a> {
    device: &'a Device,
    call: &'a Call<'a>,
}

impl Subject for Task<'_> {
    type Kernel = dyn Kernel;
    type Output = Tensor;

    fn device(&self) -> &Device {
        self.device
    }

    fn key(&self) -> Option<Key> {
        static SOURCES: LazyLock<String> = LazyLock::new(|| fingerprint(FILES));
        Some(Key::new(self.device, &SOURCES, self.call.problem.class()))
    }

    fn candidates(&self, scope: Scope) -> Result<Vec<Candidate<'_>>> {
        candidates(&self.call.problem, self.device, scope)
    }

    fn new_output(&self) -> Result<Tensor> {
        Tensor::zeros(self.device, self.call.out_dtype(), &self.call.output_shape())
    }

    unsafe fn run(&self, kernel: &Self::Kernel, stream: &Stream, output: &mut Tensor) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { kernel.run(stream, &self.call.with_output(self.device, &mut output.view_mut())?, None) }
    }

    fn is_right(&self, output: &Tensor, portable: Option<&Tensor>) -> Result<bool> {
        let out = output.to_f32()?;
        Ok(match portable {
            Some(wanted) => sample::agrees(&out, &wanted.to_f32()?, output.dtype()),
            // The CPU's portable kernel is the reference, and too slow for more than a sample of the elements.
            None => Accuracy::of(self.call, &out, None, sample::stride(out.len(), 512))?.is_within_bounds(),
        })
    }
}
