//! The recent plans of every operation.

use flashcore_kernels::{Append, AppendCall, Backward, Classify, CopyPages, CopyPagesCall, Merge, ReadLists, delta};
use flashcore_runtime::Reporting;
use flashcore_sparse::{Permute, Unpermute};

use crate::plan_lru::PlanLru;
use crate::policy::Policy;
use crate::{CacheUpdate, Layout, Result, Stream, View, ViewMut};

/// Runs operations on your stream and into your output, and keeps the last 64 plans of each. It suits a framework,
/// which does not know its shapes ahead. Give each sparse layer its own, since each pattern needs its own plans.
///
/// A plan serves a whole class of sizes, so a batch that changes at every step needs only a few. Threads may share a
/// cache, and a graph keeps the plans that it has captured.
///
/// ```
/// use flashcore_api::{Attention, DType, Device, PlanCache, Tensor};
///
/// let device = Device::best()?;
/// let plans = PlanCache::new();
/// let x = Tensor::from_f32(&device, DType::F16, &[2.0; 64], &[1, 1, 1, 64])?;
/// let mut out = Tensor::zeros(&device, DType::F16, &[1, 1, 1, 64])?;
/// plans.attention(&Attention::new(), &device.default_stream(), (&x, &x, &x), &mut out, None)?;
/// assert_eq!(out.to_f32()?, [2.0; 64]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
#[derive(Debug)]
pub struct PlanCache {
    pub(crate) attention: PlanLru<flashcore_kernels::Problem>,
    pub(crate) backward: PlanLru<Backward>,
    pub(crate) append: PlanLru<Append>,
    pub(crate) classify: PlanLru<Classify>,
    pub(crate) read_lists: PlanLru<ReadLists>,
    pub(crate) copy_pages: PlanLru<CopyPages>,
    pub(crate) merge: PlanLru<Merge>,
    pub(crate) delta: PlanLru<delta::Problem>,
    pub(crate) delta_backward: PlanLru<delta::Backward>,
    pub(crate) matmul: PlanLru<flashcore_sparse::Problem>,
    pub(crate) permute: PlanLru<Permute>,
    pub(crate) unpermute: PlanLru<Unpermute>,
}

thread_local! {
    /// The plans of the one-line calls. Each thread has its own, so that a call hears only of its own faults.
    pub(crate) static OWN_PLANS: PlanCache = const { PlanCache::reporting(Reporting::Private) };
}

impl PlanCache {
    /// One with no plans.
    pub const fn new() -> Self {
        Self::reporting(Reporting::DeviceWide)
    }

    const fn reporting(reporting: Reporting) -> Self {
        Self {
            attention: PlanLru::new(reporting),
            backward: PlanLru::new(reporting),
            append: PlanLru::new(reporting),
            classify: PlanLru::new(reporting),
            read_lists: PlanLru::new(reporting),
            copy_pages: PlanLru::new(reporting),
            merge: PlanLru::new(reporting),
            delta: PlanLru::new(reporting),
            delta_backward: PlanLru::new(reporting),
            matmul: PlanLru::new(reporting),
            permute: PlanLru::new(reporting),
            unpermute: PlanLru::new(reporting),
        }
    }

    /// As [`AttentionPlan::append`](crate::AttentionPlan::append), for tensors in `layout`.
    pub fn append(&self, layout: Layout, stream: &Stream, update: CacheUpdate) -> Result<()> {
        let call = AppendCall::new(stream.device(), layout, update)?;
        // SAFETY: the call was checked against the stream's device.
        unsafe { self.append.run(stream, &Policy::default(), &call, &()) }
    }

    /// Copies whole pages within a cache, as when a sequence forks. The first axis of `cache` counts its pages, and `pairs`
    /// is i32, `[copies, 2]`: from which page to which. A pair with a -1 does nothing, so a graph can hold this call for
    /// every step. No pair may write a page that another reads or writes.
    ///
    /// ```
    /// use flashcore_api::{Device, PlanCache, Tensor};
    ///
    /// let device = Device::best()?;
    /// let mut cache = Tensor::from_slice(&device, &[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[3, 2])?;
    /// let pairs = Tensor::from_slice(&device, &[0, 2, -1, -1], &[2, 2])?;
    /// PlanCache::new().copy_pages(&device.default_stream(), &mut cache, &pairs)?;
    /// assert_eq!(cache.to_f32()?, [1.0, 2.0, 3.0, 4.0, 1.0, 2.0]);
    /// # Ok::<(), flashcore_api::Error>(())
    /// ```
    pub fn copy_pages<'a>(
        &self,
        stream: &Stream,
        cache: impl Into<ViewMut<'a>>,
        pairs: impl Into<View<'a>>,
    ) -> Result<()> {
        let call = CopyPagesCall::new(stream.device(), cache.into(), pairs.into())?;
        // SAFETY: the call was checked against the stream's device.
        unsafe { self.copy_pages.run(stream, &Policy::default(), &call, &()) }
    }

    /// As [`AttentionPlan::check`](crate::AttentionPlan::check), on each GPU that it has used.
    pub fn check(&self) -> Result<()> {
        self.copy_pages.check()?;
        self.append.check()?;
        self.attention.check()?;
        self.backward.check()?;
        self.delta.check()?;
        self.delta_backward.check()?;
        self.matmul.check()
    }

    /// As [`Self::check`], on every GPU that any cache or plan has used.
    #[doc(hidden)]
    pub fn check_all() -> Result<()> {
        flashcore_runtime::cuda::Gpu::check_all()
    }

    /// The plans that it holds.
    #[doc(hidden)]
    pub fn plan_count(&self) -> usize {
        let of_attention =
            self.attention.len() + self.backward.len() + self.classify.len() + self.read_lists.len() + self.merge.len();
        of_attention
            + self.append.len()
            + self.copy_pages.len()
            + self.delta.len()
            + self.delta_backward.len()
            + self.matmul.len()
            + self.permute.len()
            + self.unpermute.len()
    }
}

impl Default for PlanCache {
    fn default() -> Self {
        Self::new()
    }
}
