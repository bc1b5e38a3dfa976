//! A plan of any operation: its kernel, chosen and compiled, and the memory that the kernel is lent.

use std::sync::Arc;

use flashcore_runtime::cuda::Capture;
use flashcore_runtime::{Device, Kernel, Operation, Place, Result, Runner, Stream, Tunable, ViewMut};

use crate::policy::{Choice, Policy};

/// It does not hold its device, so one that lies in a cache keeps no CPU threads alive.
pub(crate) struct Plan<O: Operation> {
    pub problem: O,
    pub name: String,
    pub explanation: String,
    pub kernel: Box<dyn Kernel<O>>,
    pub runner: Arc<Runner>,
    /// What `problem` and `kernel` point to, and so the last to be dropped.
    _held: Option<Arc<dyn std::any::Any + Send + Sync>>,
}

impl<O: Operation> Plan<O> {
    /// Without a `shared` runner it gets its own, with all memory allocated.
    pub fn new(device: &Device, problem: O, policy: &Policy, shared: Option<Arc<Runner>>) -> Result<Self> {
        let Choice { candidate, reason } = policy.choose(device, &problem)?;
        let name = candidate.name.clone();
        tracing::debug!(kernel = name, %device, reason, "chose a kernel");
        let kernel = candidate.build(device)?;
        let runner = match shared {
            Some(runner) => runner,
            None => Arc::new(Runner::ready_for(device, &*kernel)?),
        };
        let explanation = format!("{name} on {device}, because {reason}.");
        Ok(Self { _held: problem.held(), problem, name, explanation, kernel, runner })
    }
}

/// A plan that its caller keeps. The public plans are faces on this.
pub(crate) struct OwnedPlan<O: Operation> {
    pub device: Device,
    plan: Arc<Plan<O>>,
}

impl<O: Operation> OwnedPlan<O> {
    pub fn new(device: &Device, problem: O, policy: &Policy) -> Result<Self> {
        Ok(Self { device: device.clone(), plan: Arc::new(Plan::new(device, problem, policy, None)?) })
    }

    /// For the problem of `call`, which is tuned first if the policy says so.
    pub fn for_call(device: &Device, call: &O::Call<'_>, policy: &Policy) -> Result<Self>
    where
        O: Tunable,
    {
        policy.tune_if_due::<O>(device, call)?;
        Self::new(device, O::of(call).clone(), policy)
    }

    /// Checks that it can run `call`.
    #[inline]
    pub fn admits(&self, call: &O::Call<'_>) -> Result<()> {
        self.plan.problem.admits(O::of(call))
    }

    /// # Safety
    /// It [admits](Self::admits) the call, which was checked against its device, and `outputs` came from the call.
    #[inline]
    pub unsafe fn run(
        &self,
        stream: &Stream,
        workspace: Option<ViewMut>,
        call: &O::Call<'_>,
        outputs: &O::Outputs<'_>,
    ) -> Result<()> {
        stream.expect_no_fault()?;
        // Whoever captures by other means keeps the plan alive, so an ordinary run need not ask the driver.
        if Capture::any_is_ours() {
            stream.keep_in_graph(&self.plan)?;
        }
        let place = Place { device: &self.device, stream, workspace };
        // SAFETY: the caller's promise, and the kernel was built for this device.
        unsafe { self.plan.runner.run(&*self.plan.kernel, &place, call, outputs) }
    }

    pub fn workspace_bytes(&self) -> usize {
        self.plan.kernel.workspace_bytes()
    }

    pub fn check(&self) -> Result<()> {
        self.plan.runner.check::<O>()
    }

    pub fn name(&self) -> &str {
        &self.plan.name
    }

    pub fn explanation(&self) -> &str {
        &self.plan.explanation
    }
}
