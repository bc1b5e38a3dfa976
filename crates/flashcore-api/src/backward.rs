//! The backward pass of attention: its results, its plans, and the ways to run it.

use std::collections::BTreeMap;

use flashcore_kernels::{Backward, BackwardCall, Options};

use crate::attention_plan::Allocate;
use crate::plan::OwnedPlan;
use crate::plan_cache::OWN_PLANS;
use crate::policy::kernel_names;
use crate::{
    Attention, BackwardInputs, Device, GradientsMut, PlanCache, Result, Stream, Tensor, Tuner, TuningReport, ViewMut,
};

/// What [`Attention::backward`] returns. The same call always gives the same bits.
///
/// ```
/// use flashcore_api::{Attention, BackwardInputs, DType, Device, Tensor};
///
/// let device = Device::best()?;
/// let filled = |value| Tensor::from_f32(&device, DType::F16, &[value; 4 * 64], &[1, 1, 4, 64]);
/// let [q, k, v, d_out] = [filled(0.1)?, filled(0.2)?, filled(0.3)?, filled(1.0)?];
/// let attention = Attention::new();
/// let result = attention.run(&device, (&q, &k, &v))?;
/// let gradients = attention.backward(&device, BackwardInputs::new((&q, &k, &v), &result.out, &result.lse, &d_out))?;
/// // Each of four queries gives each value a quarter of its weight.
/// assert_eq!(gradients.d_v.to_f32()?, [1.0; 4 * 64]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Gradients {
    /// Of `q`'s shape and type.
    pub d_q: Tensor,
    /// Of `k`'s shape and type.
    pub d_k: Tensor,
    /// Of `v`'s shape and type.
    pub d_v: Tensor,
    /// In f32 and of the mask's shape, if [`BackwardInputs::mask_gradient`] asked for it.
    pub d_mask: Option<Tensor>,
    /// In f32, if there are sinks.
    pub d_sinks: Option<Tensor>,
    /// In f32, by each captured table's number, if [`BackwardInputs::table_gradient`] asked for it.
    pub d_tables: BTreeMap<usize, Tensor>,
}

impl Gradients {
    fn for_call(device: &Device, call: &BackwardCall, allocate: Allocate) -> Result<Self> {
        let tensors = call.gradient_forms().map(|form| form.map(|(dtype, shape)| allocate(device, dtype, shape)));
        let [Some(d_q), Some(d_k), Some(d_v), d_mask, d_sinks, tables @ ..] = tensors else {
            unreachable!("every call has the first three gradients")
        };
        let mut d_tables = BTreeMap::new();
        for (table, tensor) in tables.into_iter().enumerate() {
            d_tables.extend(tensor.transpose()?.map(|tensor| (table, tensor)));
        }
        Ok(Self {
            d_q: d_q?,
            d_k: d_k?,
            d_v: d_v?,
            d_mask: d_mask.transpose()?,
            d_sinks: d_sinks.transpose()?,
            d_tables,
        })
    }
}

impl<'a> From<&'a mut Gradients> for GradientsMut<'a> {
    fn from(gradients: &'a mut Gradients) -> Self {
        let mut views = Self::new(&mut gradients.d_q, &mut gradients.d_k, &mut gradients.d_v);
        if let Some(d_mask) = &mut gradients.d_mask {
            views = views.d_mask(d_mask);
        }
        if let Some(d_sinks) = &mut gradients.d_sinks {
            views = views.d_sinks(d_sinks);
        }
        for (&table, d_table) in &mut gradients.d_tables {
            views = views.d_table(table, d_table);
        }
        views
    }
}

/// The backward pass takes the options of the forward pass that it follows, except that [`Self::kernel`] then names one
/// of [`Self::backward_kernels`].
impl Attention {
    /// Computes the gradients on the default stream, into new tensors. With lengths on a GPU it also waits for the
    /// device, to report a bad one.
    ///
    /// # Errors
    /// As for [`Self::run`]. Paged, latent and 8-bit caches, selected keys and draft masks have no backward pass, and are
    /// refused by name.
    pub fn backward(&self, device: &Device, inputs: BackwardInputs) -> Result<Gradients> {
        let call = self.backward_call(device, &inputs)?;
        let mut gradients = Gradients::for_call(device, &call, Tensor::on_default_stream)?;
        let views = call.gradients(device, (&mut gradients).into())?;
        OWN_PLANS.with(|plans| {
            // SAFETY: the call and its gradients were checked against this device.
            unsafe { plans.backward.tune_and_run(&device.default_stream(), &self.policy, &call, &views) }?;
            if call.problem.is_ragged() { plans.backward.check_on(device) } else { Ok(()) }
        })?;
        Ok(gradients)
    }

    /// As [`Self::plan`], for the backward pass.
    pub fn plan_backward(&self, device: &Device, inputs: BackwardInputs) -> Result<BackwardPlan> {
        let plan = OwnedPlan::for_call(device, &self.backward_call(device, &inputs)?, &self.policy)?;
        Ok(BackwardPlan { options: self.options, plan })
    }

    /// As [`Self::kernels`], for the backward pass.
    pub fn backward_kernels(&self, device: &Device, inputs: BackwardInputs) -> Result<Vec<String>> {
        kernel_names(device, &self.backward_call(device, &inputs)?.problem)
    }

    /// As [`Self::tune`], for the backward pass.
    pub fn tune_backward(&self, device: &Device, inputs: BackwardInputs, tuner: Tuner) -> Result<TuningReport> {
        tuner.tune::<Backward>(device, &self.backward_call(device, &inputs)?)
    }

    fn backward_call<'a>(&self, device: &Device, inputs: &BackwardInputs<'a>) -> Result<BackwardCall<'a>> {
        BackwardCall::new(device, &self.options, inputs)
    }
}

/// The backward pass with its kernel chosen and compiled. Its runs allocate nothing, and can be captured in a graph.
///
/// ```
/// use flashcore_api::{Attention, BackwardInputs, DType, Device, Tensor};
///
/// let device = Device::best()?;
/// let x = Tensor::zeros(&device, DType::BF16, &[1, 2, 16, 64])?;
/// let attention = Attention::new().causal();
/// let result = attention.run(&device, (&x, &x, &x))?;
/// let inputs = BackwardInputs::new((&x, &x, &x), &result.out, &result.lse, &x);
/// let plan = attention.plan_backward(&device, inputs)?;
/// let mut gradients = plan.new_gradients(inputs)?;
/// plan.run(&device.default_stream(), inputs, &mut gradients)?;
/// assert_eq!(gradients.d_q.to_f32()?, [0.0; 2 * 16 * 64]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
pub struct BackwardPlan {
    options: Options,
    plan: OwnedPlan<Backward>,
}

impl BackwardPlan {
    /// New tensors of the right shapes and types for a run on `inputs`.
    pub fn new_gradients(&self, inputs: BackwardInputs) -> Result<Gradients> {
        Gradients::for_call(&self.plan.device, &self.admitted(&inputs)?, Tensor::for_output)
    }

    /// Computes the gradients; on a GPU it only queues the work. The inputs are those of the plan, or have a smaller
    /// batch or shorter sequences.
    ///
    /// # Errors
    /// As for [`AttentionPlan::run`](crate::AttentionPlan::run).
    pub fn run<'out>(
        &self,
        stream: &Stream,
        inputs: BackwardInputs,
        gradients: impl Into<GradientsMut<'out>>,
    ) -> Result<()> {
        self.queue(stream, None, &inputs, gradients.into())
    }

    /// As [`AttentionPlan::workspace_bytes`](crate::AttentionPlan::workspace_bytes). Most of it is `d_q` in f32.
    pub fn workspace_bytes(&self) -> usize {
        self.plan.workspace_bytes()
    }

    /// As [`AttentionPlan::run_in`](crate::AttentionPlan::run_in).
    pub fn run_in<'out, 'workspace>(
        &self,
        stream: &Stream,
        workspace: impl Into<ViewMut<'workspace>>,
        inputs: BackwardInputs,
        gradients: impl Into<GradientsMut<'out>>,
    ) -> Result<()> {
        self.queue(stream, Some(workspace.into()), &inputs, gradients.into())
    }

    /// As [`AttentionPlan::check`](crate::AttentionPlan::check).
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

    fn admitted<'a>(&self, inputs: &BackwardInputs<'a>) -> Result<BackwardCall<'a>> {
        let call = BackwardCall::new(&self.plan.device, &self.options, inputs)?;
        self.plan.admits(&call)?;
        Ok(call)
    }

    fn queue(
        &self,
        stream: &Stream,
        workspace: Option<ViewMut>,
        inputs: &BackwardInputs,
        gradients: GradientsMut,
    ) -> Result<()> {
        let call = self.admitted(inputs)?;
        let gradients = call.gradients(&self.plan.device, gradients)?;
        // SAFETY: the call is admitted, and the gradients are its own.
        unsafe { self.plan.run(stream, workspace, &call, &gradients) }
    }
}

impl std::fmt::Debug for BackwardPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "BackwardPlan({} on {})", self.kernel(), self.plan.device)
    }
}

impl PlanCache {
    /// As [`BackwardPlan::run_in`]. The workspace is large, so it comes from the framework's own allocator: on a GPU,
    /// `workspace` is called with the bytes that are needed, and they may be reused in the stream's order after this.
    pub fn attention_backward<'out, 'workspace>(
        &self,
        attention: &Attention,
        stream: &Stream,
        inputs: BackwardInputs,
        gradients: impl Into<GradientsMut<'out>>,
        workspace: impl FnOnce(usize) -> Result<ViewMut<'workspace>>,
    ) -> Result<()> {
        let call = attention.backward_call(stream.device(), &inputs)?;
        let gradients = call.gradients(stream.device(), gradients.into())?;
        self.backward.tune_if_new(stream.device(), &attention.policy, &call)?;
        // SAFETY: the call and its gradients were checked against the stream's device.
        unsafe { self.backward.run_in(stream, &attention.policy, &call, &gradients, workspace) }
    }
}
