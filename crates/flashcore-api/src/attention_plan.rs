//! Attention's plans and their results.

use flashcore_kernels::{Append, AppendCall, Call, MergeCall, Options, Problem};
use flashcore_runtime::check::{invalid, try_zeroed};

use crate::plan::OwnedPlan;
use crate::plan_cache::OWN_PLANS;
use crate::policy::Policy;
use crate::{AttentionInputs, CacheUpdate, DType, Device, Mistake, Result, Stream, Tensor, View, ViewMut};

/// What [`Attention::run`](crate::Attention::run) returns.
///
/// ```
/// use flashcore_api::{Attention, AttentionOutput, DType, Device, Tensor};
///
/// let device = Device::best()?;
/// let x = Tensor::zeros(&device, DType::F16, &[1, 8, 16, 64])?;
/// let AttentionOutput { out, lse, .. } = Attention::new().run(&device, (&x, &x, &x))?;
/// assert_eq!(out.shape(), [1, 8, 16, 64]);
/// assert_eq!(lse.shape(), [1, 8, 16]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct AttentionOutput {
    /// In `q`'s layout and type, with the head size of `v`.
    pub out: Tensor,
    /// The natural log-sum-exp of each row's scores, in f32: `out`'s shape without its last axis.
    pub lse: Tensor,
}

/// A way to get a tensor with arbitrary contents.
pub(crate) type Allocate = fn(&Device, DType, &[usize]) -> Result<Tensor>;

impl AttentionOutput {
    pub(crate) fn for_call(device: &Device, call: &Call, allocate: Allocate) -> Result<Self> {
        let shape = call.output_shape();
        let rows = &shape[..shape.len() - 1];
        Ok(Self { out: allocate(device, call.dtype(), &shape)?, lse: allocate(device, DType::F32, rows)? })
    }

    /// Rows that a run does not write then read as rows that saw no key.
    fn empty(device: &Device, call: &Call) -> Result<Self> {
        let shape = call.output_shape();
        let rows = &shape[..shape.len() - 1];
        let mut lse: Vec<f32> = try_zeroed(rows)?;
        lse.fill(f32::NEG_INFINITY);
        Ok(Self { out: Tensor::zeros(device, call.dtype(), &shape)?, lse: Tensor::from_slice(device, &lse, rows)? })
    }
}

/// Attention with its kernel chosen and compiled. The same plan and input give the same bits.
///
/// ```
/// use flashcore_api::{Attention, DType, Device, Tensor};
///
/// let device = Device::best()?;
/// let stream = device.new_stream()?;
/// let q = Tensor::zeros(&device, DType::F16, &[1, 8, 1, 64])?;
/// let cache = Tensor::zeros(&device, DType::F16, &[1, 2, 512, 64])?;
/// let plan = Attention::new().plan(&device, (&q, &cache, &cache))?;
/// let mut out = plan.new_output((&q, &cache, &cache))?.out;
/// for keys in 1..4 {
///     let so_far = cache.view().narrow(2, 0..keys)?;
///     plan.run(&stream, (&q, so_far, so_far), &mut out, None)?;
/// }
/// # Ok::<(), flashcore_api::Error>(())
/// ```
pub struct AttentionPlan {
    options: Options,
    attention: OwnedPlan<Problem>,
    /// If the cache has lengths to append at.
    append: Option<OwnedPlan<Append>>,
}

impl AttentionPlan {
    pub(crate) fn new(device: &Device, options: Options, policy: &Policy, call: &Call) -> Result<Self> {
        let mut plan = Self { options, attention: OwnedPlan::for_call(device, call, policy)?, append: None };
        if let Some(append) = Append::into_cache_of(&call.problem) {
            plan.append = Some(OwnedPlan::new(device, append, &Policy::default())?);
        }
        Ok(plan)
    }

    /// New tensors of the right shapes and types for a run on `inputs`.
    pub fn new_output<'a>(&self, inputs: impl Into<AttentionInputs<'a>>) -> Result<AttentionOutput> {
        let call = self.admitted(&inputs.into())?;
        if call.problem.may_skip_rows() {
            return AttentionOutput::empty(&self.attention.device, &call);
        }
        AttentionOutput::for_call(&self.attention.device, &call, Tensor::for_output)
    }

    /// Computes `out` and, if it is given, `lse`; on a GPU it only queues the work. The inputs are those of the plan,
    /// or have a smaller batch or shorter sequences.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) names a tensor that the plan does not admit. On the CPU
    /// it also names a length or page out of range. A GPU finds those later, so that they come from [`Self::check`], or
    /// from a later run as [`Error::EarlierCall`](crate::Error::EarlierCall).
    pub fn run<'a, 'out>(
        &self,
        stream: &Stream,
        inputs: impl Into<AttentionInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
        lse: Option<ViewMut>,
    ) -> Result<()> {
        self.queue(stream, None, &inputs.into(), out.into(), lse)
    }

    /// The device memory that a run needs between its launches. The plan has its own for the first stream that it runs
    /// on, and allocates as much again for each further stream and each captured graph.
    pub fn workspace_bytes(&self) -> usize {
        self.attention.workspace_bytes()
    }

    /// As [`Self::run`], in the caller's workspace: one axis of at least [`Self::workspace_bytes`], of any type. Streams
    /// and graphs that run at the same time each need their own.
    pub fn run_in<'a, 'out, 'workspace>(
        &self,
        stream: &Stream,
        workspace: impl Into<ViewMut<'workspace>>,
        inputs: impl Into<AttentionInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
        lse: Option<ViewMut>,
    ) -> Result<()> {
        self.queue(stream, Some(workspace.into()), &inputs.into(), out.into(), lse)
    }

    #[inline]
    fn admitted<'a>(&self, inputs: &AttentionInputs<'a>) -> Result<Call<'a>> {
        let call = Call::new(&self.attention.device, &self.options, inputs)?;
        self.attention.admits(&call)?;
        Ok(call)
    }

    fn queue(
        &self,
        stream: &Stream,
        workspace: Option<ViewMut>,
        inputs: &AttentionInputs,
        out: ViewMut,
        lse: Option<ViewMut>,
    ) -> Result<()> {
        let call = self.admitted(inputs)?;
        let results = call.results(&self.attention.device, out, lse)?;
        // SAFETY: the call is admitted, and the results are its own.
        unsafe { self.attention.run(stream, workspace, &call, &results) }
    }

    /// Writes new keys and values at the end of their sequences in the cache that this plan reads, with whatever rotation
    /// and rounding the update asks for. Its lengths already count the new tokens.
    ///
    /// # Errors
    /// As for [`Self::run`], or if the plan was made without `kv_lens`.
    pub fn append(&self, stream: &Stream, update: CacheUpdate) -> Result<()> {
        let Some(plan) = &self.append else {
            return Err(invalid(Mistake::Value, "kv_lens", "a plan that was made with lengths", "one without"));
        };
        let call = AppendCall::new(&plan.device, self.options.layout, update)?;
        plan.admits(&call)?;
        // SAFETY: the call is admitted.
        unsafe { plan.run(stream, None, &call, &()) }
    }

    /// Reports, once, a length or page out of range that any queued run has found on its GPU; that sequence's output is
    /// NaN. If the plan has lengths or pages, this waits for the device.
    ///
    /// Without a check, the first run on that GPU after the fault was found returns it, as
    /// [`Error::EarlierCall`](crate::Error::EarlierCall). On the CPU the run itself returns the error.
    pub fn check(&self) -> Result<()> {
        if let Some(append) = &self.append {
            append.check()?;
        }
        self.attention.check()
    }

    /// The name of its kernel.
    pub fn kernel(&self) -> &str {
        self.attention.name()
    }

    /// What was chosen and why, for people to read.
    pub fn explain(&self) -> &str {
        self.attention.explanation()
    }
}

impl std::fmt::Debug for AttentionPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "AttentionPlan({} on {})", self.kernel(), self.attention.device)
    }
}

/// Merges the `(out, lse)` of attention over two sets of keys into that over both, as ring and shared-prefix attention
/// need. Two rows that saw no key give one that saw none.
///
/// Each `out` is `[.., columns]` in f16, bf16 or f32, and each `lse` is f32 and lacks that last axis.
///
/// # Errors
/// [`Error::InvalidArgument`](crate::Error::InvalidArgument) names a tensor whose shape, type or device differs from the first's.
///
/// ```
/// use flashcore_api::{Device, View, ViewMut, merge};
///
/// let equal_weight = View::from_slice(&[0.0_f32], &[1])?;
/// let first = (View::from_slice(&[1.0_f32], &[1, 1])?, equal_weight);
/// let second = (View::from_slice(&[3.0_f32], &[1, 1])?, equal_weight);
/// let mut out = [0.0_f32];
/// let mut lse = [0.0_f32];
/// let merged = (ViewMut::from_slice(&mut out, &[1, 1])?, ViewMut::from_slice(&mut lse, &[1])?);
/// merge(&Device::cpu().default_stream(), first, second, merged)?;
/// assert_eq!(out, [2.0]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
pub fn merge(stream: &Stream, first: (View, View), second: (View, View), merged: (ViewMut, ViewMut)) -> Result<()> {
    let (call, results) = MergeCall::new(stream.device(), first, second, merged)?;
    // SAFETY: the call and its results were checked against the stream's device.
    OWN_PLANS.with(|plans| unsafe { plans.merge.run(stream, &Policy::default(), &call, &results) })
}
