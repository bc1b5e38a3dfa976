//! The plans that were used last.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{
    Attention, AttentionInputs, AttentionPlan, CacheUpdate, Layout, Matmul, MatmulInputs, MatmulPlan, Result, Stream,
    ViewMut,
};

/// A plan on a GPU holds device memory, so only a few are kept.
const CAPACITY: usize = 32;

/// Runs operations on your stream and into your output, and keeps the last 32 plans of each. It suits a framework,
/// which does not know its shapes ahead. Give each sparse layer its own, since each pattern needs its own plans.
///
/// Make a call once before you capture it in a CUDA graph. A captured plan is never freed.
///
/// ```
/// use flashcore_api::{Attention, DType, Device, PlanCache, Tensor};
///
/// let (device, plans) = (Device::best()?, PlanCache::new());
/// let x = Tensor::from_f32(&device, DType::F16, &[2.0; 64], &[1, 1, 1, 64])?;
/// let mut out = Tensor::zeros(&device, DType::F16, &[1, 1, 1, 64])?;
/// plans.attention(&Attention::new(), &device.default_stream(), (&x, &x, &x), &mut out, None)?;
/// assert_eq!(out.to_f32()?, [2.0; 64]);
/// # Ok::<(), flashcore_api::Error>(())
/// ```
#[derive(Debug)]
pub struct PlanCache {
    pub(crate) attention: Recent<AttentionPlan>,
    pub(crate) matmul: Recent<MatmulPlan>,
}

thread_local! {
    /// The plans of the one-line calls. Each thread has its own, so calls never wait for each other.
    pub(crate) static OWN_PLANS: PlanCache = const { PlanCache::new() };
}

impl PlanCache {
    /// One with no plans.
    pub const fn new() -> Self {
        Self { attention: Recent::new(), matmul: Recent::new() }
    }

    /// As [`AttentionPlan::run`]. The steps of a generation share one plan.
    pub fn attention<'a, 'out>(
        &self,
        attention: &Attention,
        stream: &Stream,
        inputs: impl Into<AttentionInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
        lse: Option<ViewMut>,
    ) -> Result<()> {
        let (plan, call) = attention.recent_plan(self, stream, &inputs.into())?;
        plan.run_call(stream, None, &call, out.into(), lse)
    }

    /// As [`AttentionPlan::append`], for tensors in `layout`.
    pub fn append(&self, layout: Layout, stream: &Stream, update: CacheUpdate) -> Result<()> {
        // This plan's attention never runs, so it takes the kernel that compiles soonest.
        let attention = Attention::new().layout(layout).kernel("portable");
        let (plan, _) = attention.recent_plan(self, stream, &update.as_attention())?;
        plan.append(stream, update)
    }

    /// As [`MatmulPlan::run`].
    pub fn matmul<'a, 'out>(
        &self,
        matmul: &Matmul,
        stream: &Stream,
        inputs: impl Into<MatmulInputs<'a>>,
        out: impl Into<ViewMut<'out>>,
    ) -> Result<()> {
        let (plan, call) = matmul.recent_plan(self, stream, &inputs.into())?;
        plan.run_call(stream, None, &call, out.into())
    }

    /// As [`AttentionPlan::check`], for all its plans. A call that drops a plan to make room reports for that plan.
    pub fn check(&self) -> Result<()> {
        self.attention.lock().iter().try_for_each(|plan| plan.check())
    }
}

impl Default for PlanCache {
    fn default() -> Self {
        Self::new()
    }
}

/// The most recent plan is first.
#[derive(Debug)]
pub(crate) struct Recent<Plan>(Mutex<Vec<Arc<Plan>>>);

impl<Plan> Recent<Plan> {
    const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<Plan>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A plan to run on `stream`. `retire` has the last look at one that is dropped to make room.
    pub fn get_or_make(
        &self,
        stream: &Stream,
        fits: impl Fn(&Plan) -> bool,
        make: impl FnOnce() -> Result<Plan>,
        retire: impl Fn(&Plan) -> Result<()>,
    ) -> Result<Arc<Plan>> {
        let mut plans = self.lock();
        if let Some(at) = plans.iter().position(|plan| fits(plan)) {
            plans[..=at].rotate_right(1);
        } else {
            // Other threads should not wait for the compiler.
            drop(plans);
            let made = Arc::new(make()?);
            plans = self.lock();
            plans.insert(0, made);
        }
        let plan = plans[0].clone();
        if stream.is_capturing()? {
            // The graph holds the plan's device memory by address, and may be replayed at any later time.
            std::mem::forget(plan.clone());
        } else if plans.len() > CAPACITY {
            plans.drain(CAPACITY..).try_for_each(|plan| retire(&plan))?;
        }
        Ok(plan)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_bounded_and_keeps_what_is_in_use() {
        let (cache, stream) = (Recent::new(), &crate::Device::cpu().default_stream());
        cache.get_or_make(stream, |_| false, || Ok(0), |_| Ok(())).unwrap();
        for size in 1..1000 {
            cache.get_or_make(stream, |&plan| plan == size, || Ok(size), |_| Ok(())).unwrap();
            cache.get_or_make(stream, |&plan| plan == 0, || panic!("the plan in use was dropped"), |_| Ok(())).unwrap();
        }
        assert_eq!(cache.lock().len(), CAPACITY);
    }
}
