//! Attention's options, and the ways to run it.

use std::time::Duration;

use flashcore_kernels::{Append, Call, Options, Problem};

use crate::attention_plan::{AttentionOutput, AttentionPlan};
use crate::plan_cache::{OWN_PLANS, PlanCache};
use crate::policy::{Policy, kernel_names};
use crate::tuning::{Tuner, TuningReport};
use crate::{Alignment, AttentionInputs, Device, Layout, Result, Stream, Tensor, ViewMut};

/// Fused attention: `softmax(scale · Q Kᵀ) V`, without the matrix of scores in memory.
///
/// This builder holds the options, and [`AttentionInputs`] the tensors, with any masks, lengths and page tables. In the
/// default layout `q` is `[batch, heads, queries, D]`, `k` is `[batch, KV heads, keys, D]` and `v` is
/// `[batch, KV heads, keys, Dv]`, in f16, bf16 or f32. The KV heads divide the heads (GQA). The output is
/// `[batch, heads, queries, Dv]`. A row that sees no key gives zeros, and a log-sum-exp of -∞.
///
/// [`Self::run`] is the one-line form. [`Self::plan`] is for a loop that allocates nothing, and [`Self::backward`] gives
/// the gradients.
///
/// ```
/// use flashcore_api::{Alignment, Attention, DType, Device, Layout, Tensor};
///
/// let device = Device::best()?;
/// // One new token of 8 heads, against 100 cached ones of 2 heads.
/// let q = Tensor::zeros(&device, DType::BF16, &[1, 1, 8, 64])?;
/// let cache = Tensor::from_f32(&device, DType::BF16, &[0.5; 100 * 2 * 64], &[1, 100, 2, 64])?;
/// let attention = Attention::new().layout(Layout::Bshd).causal().align(Alignment::BottomRight);
/// assert_eq!(attention.run(&device, (&q, &cache, &cache))?.out.to_f32()?, [0.5; 8 * 64]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention {
    pub(crate) options: Options,
    pub(crate) policy: Policy,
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

    /// Zeroes each weight with this probability, and scales the others up to make up for it. `lse` still counts them all.
    ///
    /// It needs [`AttentionInputs::dropout_seed`]. One seed drops the same weights on every device, in both passes.
    pub fn dropout(mut self, probability: f32) -> Self {
        self.options.dropout = probability;
        self
    }

    /// Adds your own [rules](crate::rules). The score rule follows the scale, the soft cap and ALiBi, and comes before an
    /// additive mask. The mask rule intersects with all other masks.
    pub fn rules(mut self, rules: crate::rules::Rules) -> Self {
        self.options.rules = Some(rules);
        self
    }

    /// Makes a sequence's bits independent of what else is in the batch. Small batches of long sequences get slower.
    pub fn batch_invariant(mut self) -> Self {
        self.options.batch_invariant = true;
        self
    }

    /// Reads the first pages that neighbouring sequences of a paged cache have in common only once. Each run finds them in
    /// the page table, at the cost of a few small launches. It changes nothing beside a window to the left, a mask, ALiBi,
    /// selected keys, `q_lens` or [`Self::batch_invariant`].
    pub fn share_prefixes(mut self) -> Self {
        self.options.shares_prefixes = true;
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
        kernel_names(device, &self.call(device, inputs)?.problem)
    }

    /// Finds the fastest kernel for `inputs`, and saves it for all later plans of their class of shapes.
    ///
    /// # Errors
    /// As for [`Self::run`], or if no tuned kernel gives a right result. Nothing is then saved.
    pub fn tune<'a>(
        &self,
        device: &Device,
        inputs: impl Into<AttentionInputs<'a>>,
        tuner: Tuner,
    ) -> Result<TuningReport> {
        tuner.tune::<Problem>(device, &self.call(device, inputs)?)
    }

    /// Compiles, on all cores, the kernels that plans will choose for `inputs` and for a range of smaller sizes, so that
    /// serving does not wait for the compiler. No tensor is read.
    pub fn warm_up<'a>(&self, device: &Device, inputs: impl Into<AttentionInputs<'a>>) -> Result<()> {
        let problem = self.call(device, inputs)?.problem;
        self.policy.warm_up(device, &problem)?;
        match Append::into_cache_of(&problem) {
            Some(append) => Policy::default().warm_up(device, &append),
            None => Ok(()),
        }
    }

    /// Computes attention on the default stream, into new tensors. With lengths or pages on a GPU it also waits for
    /// the device, to report a bad one.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) names a tensor or an option that has the wrong shape,
    /// type, device or value, or a length or page out of range. On a GPU, a kernel that is not cached needs NVRTC, and
    /// [`Error::NoNvrtc`](crate::Error::NoNvrtc) says how to get it. Allocations and the driver can fail too.
    pub fn run<'a>(&self, device: &Device, inputs: impl Into<AttentionInputs<'a>>) -> Result<AttentionOutput> {
        let call = self.call(device, inputs.into().fill_padding())?;
        let mut output = AttentionOutput::for_call(device, &call, Tensor::on_default_stream)?;
        let results = call.results(device, output.out.view_mut(), Some(output.lse.view_mut()))?;
        OWN_PLANS.with(|plans| {
            // SAFETY: the call and its results were checked against this device.
            unsafe { plans.attention.tune_and_run(&device.default_stream(), &self.policy, &call, &results) }?;
            if call.problem.may_find_faults() { plans.attention.check_on(device) } else { Ok(()) }
        })?;
        Ok(output)
    }

    /// Chooses and compiles a kernel. `inputs` is not read: it gives the types, the strides' alignment, and the largest
    /// batch and lengths that runs will have.
    ///
    /// # Errors
    /// As for [`Self::run`], but for values out of range, which only a run can find.
    pub fn plan<'a>(&self, device: &Device, inputs: impl Into<AttentionInputs<'a>>) -> Result<AttentionPlan> {
        AttentionPlan::new(device, self.options, &self.policy, &self.call(device, inputs)?)
    }

    #[inline]
    fn call<'a>(&self, device: &Device, inputs: impl Into<AttentionInputs<'a>>) -> Result<Call<'a>> {
        Call::new(device, &self.options, &inputs.into())
    }
}

impl PlanCache {
    /// As [`AttentionPlan::run`].
    pub fn attention<'a, 'out>(
        &self,
        attention: &Attention,
        stream: &Stream,
        inputs: impl Into<AttentionInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
        lse: Option<ViewMut>,
    ) -> Result<()> {
        let call = attention.call(stream.device(), inputs)?;
        let results = call.results(stream.device(), out.into(), lse)?;
        // SAFETY: the call and its results were checked against the stream's device.
        unsafe { self.attention.tune_and_run(stream, &attention.policy, &call, &results) }
    }

    /// As [`AttentionPlan::explain`], for the plan that [`Self::attention`] runs on `inputs`.
    #[doc(hidden)]
    pub fn explain_attention(&self, attention: &Attention, device: &Device, inputs: AttentionInputs) -> Result<String> {
        self.attention.explain(device, &attention.policy, &attention.call(device, inputs)?.problem)
    }
}
