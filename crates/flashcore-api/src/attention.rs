//! Attention: its options, its plans and their results.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use flashcore_kernels::reference::Accuracy;
use flashcore_kernels::{Append, Call, Candidate, FILES, Kernel, Merge, Options, Problem, candidates};
use flashcore_runtime::compile::fingerprint;
use flashcore_runtime::{Scope, sample};

use crate::dispatch::{Chosen, Policy, Subject, compile_all};
use crate::plan_cache::{OWN_PLANS, PlanCache};
use crate::tuning::{Key, Tuner, TuningReport};
use crate::{Alignment, AttentionInputs, CacheUpdate, DType, Device, Layout, Result, Stream, Tensor, View, ViewMut};

/// `softmax(scale · Q Kᵀ) V`, fused. [`AttentionInputs`] has the tensors, with masks, lengths and paged caches.
///
/// A row that sees no key gives zeros, and a log-sum-exp of -∞.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention {
    options: Options,
    policy: Policy,
}

/// What [`Attention::run`] returns.
#[derive(Debug)]
#[non_exhaustive]
pub struct AttentionOutput {
    /// In `q`'s layout and type, with the head size of `v`.
    pub out: Tensor,
    /// The natural log-sum-exp of each row's scores, in f32: `out`'s shape without its last axis.
    pub lse: Tensor,
}

impl Attention {
    /// Plain attention, scaled by `1 / √D`.
    pub fn new() -> Self {
        Self::default()
    }

    /// The axis order of batched tensors.
    pub fn layout(mut self, layout: Layout) -> Self {
        self.options.layout = layout;
        self
    }

    /// What the dot products are multiplied by. It may be zero or negative.
    pub fn scale(mut self, scale: f32) -> Self {
        self.options.scale = Some(scale);
        self
    }

    /// Turns each scaled score `s` into `cap · tanh(s / cap)`, before any mask or bias. 0 is off.
    pub fn softcap(mut self, cap: f32) -> Self {
        self.options.softcap = cap;
        self
    }

    /// Hides the keys after each query's own place.
    pub fn causal(mut self) -> Self {
        self.options.causal = true;
        self
    }

    /// Shows each query only this many keys before and after its own place. `None` is unbounded.
    pub fn window(mut self, before: Option<usize>, after: Option<usize>) -> Self {
        self.options.window = [before, after];
        self
    }

    /// Where queries stand among the keys. A causal mask, a window or ALiBi needs it if their numbers may differ.
    pub fn align(mut self, alignment: Alignment) -> Self {
        self.options.alignment = Some(alignment);
        self
    }

    /// Makes a sequence's bits independent of what else is in the batch. Small batches of long sequences get slower.
    pub fn batch_invariant(mut self) -> Self {
        self.options.batch_invariant = true;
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
    pub fn kernels<'a>(&self, device: &Device, inputs: impl Into<AttentionInputs<'a>>) -> Result<Vec<String>> {
        Task { device, call: &Call::new(device, &self.options, &inputs.into())? }.kernel_names()
    }

    /// Finds the fastest kernel for `inputs`, and saves it for all later plans of their class of shapes.
    pub fn tune<'a>(
        &self,
        device: &Device,
        inputs: impl Into<AttentionInputs<'a>>,
        tuner: Tuner,
    ) -> Result<TuningReport> {
        tuner.tune(&Task { device, call: &Call::new(device, &self.options, &inputs.into())? })
    }

    /// Compiles, on all cores, the kernels that plans will choose for `inputs` and for a range of smaller sizes, so that
    /// serving does not wait for the compiler. No tensor is read.
    pub fn warm_up<'a>(&self, device: &Device, inputs: impl Into<AttentionInputs<'a>>) -> Result<()> {
        let (mut call, mut sources) = (Call::new(device, &self.options, &inputs.into())?, Vec::new());
        for problem in call.problem.smaller() {
            call.problem = problem;
            sources.extend(self.policy.select(&Task { device, call: &call })?.0.sources);
        }
        compile_all(device, sources)
    }

    /// Computes attention on the default stream, into new tensors. With lengths or pages on a GPU it also waits for
    /// the device, to report a bad one.
    pub fn run<'a>(&self, device: &Device, inputs: impl Into<AttentionInputs<'a>>) -> Result<AttentionOutput> {
        let stream = &device.default_stream();
        let (plan, call) = OWN_PLANS.with(|plans| self.recent_plan(plans, stream, &inputs.into()))?;
        let mut output = AttentionOutput::for_call(device, &call)?;
        plan.run_call(stream, None, &call, output.out.view_mut(), Some(output.lse.view_mut()))?;
        plan.check().map(|()| output)
    }

    /// The call that `inputs` make, and a plan that admits it.
    #[inline]
    pub(crate) fn recent_plan<'a>(
        &self,
        plans: &PlanCache,
        stream: &Stream,
        inputs: &AttentionInputs<'a>,
    ) -> Result<(Arc<AttentionPlan>, Call<'a>)> {
        let device = stream.device();
        let mut call = Call::new(device, &self.options, inputs)?;
        // Tuning runs the call, so that needs its own sizes.
        let own = call.problem;
        let roomy = if self.policy.tuning_budget.is_some() { own } else { own.with_room_to_grow() };
        let fits = |plan: &AttentionPlan| plan.problem == roomy && plan.chosen.still_suits(device, &self.policy);
        let make = || {
            call.problem = roomy;
            self.plan_call(device, &call)
        };
        let plan = plans.attention.get_or_make(stream, fits, make, AttentionPlan::check)?;
        call.problem = own;
        Ok((plan, call))
    }

    /// Chooses and compiles a kernel. `inputs` is not read: it gives the types, the strides' alignment, and the largest
    /// batch and lengths that runs will have.
    pub fn plan<'a>(&self, device: &Device, inputs: impl Into<AttentionInputs<'a>>) -> Result<AttentionPlan> {
        self.plan_call(device, &Call::new(device, &self.options, &inputs.into())?)
    }

    fn plan_call(&self, device: &Device, call: &Call) -> Result<AttentionPlan> {
        let chosen = self.policy.choose(&Task { device, call })?;
        Ok(AttentionPlan { options: self.options, problem: call.problem, chosen })
    }
}

impl AttentionOutput {
    fn for_call(device: &Device, call: &Call) -> Result<Self> {
        // Rows outside every packed sequence are never written.
        if call.problem.is_packed() {
            return Self::cleared(device, call);
        }
        let shape = call.output_shape();
        Ok(Self {
            out: Tensor::for_output(device, call.dtype(), &shape)?,
            lse: Tensor::for_output(device, DType::F32, &shape[..shape.len() - 1])?,
        })
    }

    /// Rows that have seen no key.
    fn cleared(device: &Device, call: &Call) -> Result<Self> {
        let shape = call.output_shape();
        let (out, rows) = (Tensor::zeros(device, call.dtype(), &shape)?, &shape[..shape.len() - 1]);
        Ok(Self { out, lse: Tensor::from_slice(device, &vec![f32::NEG_INFINITY; rows.iter().product()], rows)? })
    }
}

/// Attention with its kernel chosen and compiled. The same plan and input give the same bits.
pub struct AttentionPlan {
    options: Options,
    problem: Problem,
    chosen: Chosen<dyn Kernel>,
}

impl AttentionPlan {
    /// New tensors of the right shapes and types for a run on `inputs`.
    pub fn new_output<'a>(&self, inputs: impl Into<AttentionInputs<'a>>) -> Result<AttentionOutput> {
        AttentionOutput::for_call(&self.chosen.device, &self.call(inputs.into())?)
    }

    /// Computes `out` and, if it is given, `lse`; on a GPU it only queues the work. The inputs are those of the plan,
    /// or have a smaller batch or shorter sequences.
    pub fn run<'a, 'out>(
        &self,
        stream: &Stream,
        inputs: impl Into<AttentionInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
        lse: Option<ViewMut>,
    ) -> Result<()> {
        stream.expect_device(&self.chosen.device)?;
        self.run_call(stream, None, &self.call(inputs.into())?, out.into(), lse)
    }

    /// The device memory that a run needs between its launches. The plan has its own, which runs take turns to use.
    pub fn workspace_bytes(&self) -> usize {
        self.chosen.kernel.workspace_bytes()
    }

    /// As [`Self::run`], in the caller's workspace: one axis of at least [`Self::workspace_bytes`], of any type. Streams
    /// and graphs that run one plan at the same time each need their own.
    pub fn run_in<'a, 'out, 'workspace>(
        &self,
        stream: &Stream,
        workspace: impl Into<ViewMut<'workspace>>,
        inputs: impl Into<AttentionInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
        lse: Option<ViewMut>,
    ) -> Result<()> {
        stream.expect_device(&self.chosen.device)?;
        self.run_call(stream, Some(&workspace.into()), &self.call(inputs.into())?, out.into(), lse)
    }

    fn call<'a>(&self, inputs: AttentionInputs<'a>) -> Result<Call<'a>> {
        let call = Call::new(&self.chosen.device, &self.options, &inputs)?;
        self.problem.admits(&call.problem).map(|()| call)
    }

    pub(crate) fn run_call(
        &self,
        stream: &Stream,
        workspace: Option<&ViewMut>,
        call: &Call,
        mut out: ViewMut,
        mut lse: Option<ViewMut>,
    ) -> Result<()> {
        let results = call.results(&self.chosen.device, &mut out, lse.as_mut())?;
        // SAFETY: each caller has checked the stream, and that the plan's problem admits the call's.
        unsafe { self.chosen.kernel.run(stream, call, &results, workspace) }
    }

    /// Copies new keys and values to the end of their sequences in the cache that this plan reads.
    pub fn append(&self, stream: &Stream, mut update: CacheUpdate) -> Result<()> {
        stream.expect_device(&self.chosen.device)?;
        let append = Append::new(&self.chosen.device, &self.problem, &mut update)?;
        // SAFETY: the stream and the update were checked against this plan's device and problem.
        unsafe { self.chosen.kernel.append(stream, &append) }
    }

    /// Reports, once, a length or page out of range that a run found on the GPU; that sequence's output is zeros. If
    /// the plan has lengths or pages, this waits for the device. On the CPU the run itself returns the error.
    pub fn check(&self) -> Result<()> {
        self.chosen.kernel.check()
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

impl std::fmt::Debug for AttentionPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "AttentionPlan({} on {})", self.chosen.name, self.chosen.device)
    }
}

/// Merges the `(out, lse)` of attention over two sets of keys into that over both, as ring and shared-prefix attention
/// need. Two rows that saw no key give one that saw none.
pub fn merge(stream: &Stream, first: (View, View), second: (View, View), merged: (ViewMut, ViewMut)) -> Result<()> {
    Merge::run(stream, first, second, merged)
}

struct Task<'a> {
    device: &'a Device,
    call: &'a Call<'a>,
}

impl Subject for Task<'_> {
    type Kernel = dyn Kernel;
    type Output = AttentionOutput;

    fn device(&self) -> &Device {
        self.device
    }

    fn key(&self) -> Option<Key> {
        static SOURCES: LazyLock<String> = LazyLock::new(|| fingerprint(FILES));
        Some(Key::new(self.device, &SOURCES, self.call.problem.class()?))
    }

    fn candidates(&self, scope: Scope) -> Result<Vec<Candidate<'_>>> {
        Ok(candidates(&self.call.problem, self.device, scope))
    }

    fn new_output(&self) -> Result<AttentionOutput> {
        AttentionOutput::cleared(self.device, self.call)
    }

    unsafe fn run(&self, kernel: &Self::Kernel, stream: &Stream, output: &mut AttentionOutput) -> Result<()> {
        let (mut out, mut lse) = (output.out.view_mut(), output.lse.view_mut());
        // SAFETY: the caller's promise.
        unsafe { kernel.run(stream, self.call, &self.call.results(self.device, &mut out, Some(&mut lse))?, None) }
    }

    fn is_right(&self, output: &AttentionOutput, portable: Option<&AttentionOutput>) -> Result<bool> {
        let (out, lse, dtype) = (output.out.to_f32()?, output.lse.to_f32()?, self.call.dtype());
        Ok(match portable {
            Some(wanted) => {
                sample::agrees(&out, &wanted.out.to_f32()?, dtype) && sample::agrees(&lse, &wanted.lse.to_f32()?, dtype)
            }
            // The CPU's portable kernel is the reference, and too slow for more than a sample of the rows.
            None => Accuracy::of(self.call, &out, Some(&lse), sample::stride(lse.len(), 64))?.is_within_bounds(),
        })
    }
}
