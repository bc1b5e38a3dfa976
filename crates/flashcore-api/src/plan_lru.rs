//! The plans of one operation that were used last.
//!
//! It takes no lock: a thread that held one during a fork would leave the child waiting for ever. Readers see a
//! snapshot, and a writer swaps in a changed copy.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arc_swap::ArcSwapOption;
use flashcore_runtime::{Backend, Device, Operation, Place, Reporting, Result, Runner, Stream, Tunable, ViewMut};

use crate::plan::Plan;
use crate::policy::Policy;
use crate::table;

/// Enough for every class of sizes that a server's model meets. A product's plan holds its schedule, so there is a limit.
pub(crate) const CAPACITY: usize = 64;

/// A device, told apart as far as kernels are.
#[derive(Clone, Copy, PartialEq)]
enum Site {
    Cpu([usize; 2]),
    Gpu(usize),
}

impl Site {
    fn of(device: &Device) -> Self {
        match Backend::of(device) {
            Backend::Cpu(cpu) => Self::Cpu(cpu.identity()),
            Backend::Cuda(gpu) => Self::Gpu(gpu.ordinal),
        }
    }
}

struct Entry<O: Operation> {
    plan: Plan<O>,
    site: Site,
    policy: Policy,
    table_revision: usize,
    last_use: AtomicUsize,
}

#[derive(Clone)]
struct Snapshot<O: Operation> {
    entries: Vec<Arc<Entry<O>>>,
    /// All plans on one GPU share their workspaces and their fault word, which so outlive any one of them.
    runners: Vec<(Option<usize>, Arc<Runner>)>,
}

pub(crate) struct PlanLru<O: Operation> {
    snapshot: ArcSwapOption<Snapshot<O>>,
    clock: AtomicUsize,
    reporting: Reporting,
}

// A panic cannot leave a snapshot half changed.
impl<O: Operation> UnwindSafe for PlanLru<O> {}
impl<O: Operation> RefUnwindSafe for PlanLru<O> {}

impl<O: Operation> PlanLru<O> {
    pub const fn new(reporting: Reporting) -> Self {
        Self { snapshot: ArcSwapOption::const_empty(), clock: AtomicUsize::new(0), reporting }
    }

    pub fn len(&self) -> usize {
        self.snapshot.load().as_ref().map_or(0, |snapshot| snapshot.entries.len())
    }

    /// Runs `call` with the plan of its class of sizes.
    ///
    /// # Safety
    /// The call was checked against the stream's device, and `outputs` came from the call.
    #[inline]
    pub unsafe fn run(
        &self,
        stream: &Stream,
        policy: &Policy,
        call: &O::Call<'_>,
        outputs: &O::Outputs<'_>,
    ) -> Result<()> {
        let entry = self.entry_for_run(stream, policy, O::of(call))?;
        // SAFETY: the caller's promise, and the plan was made on this device for a problem that admits the call's.
        unsafe { entry.plan.runner.run(&*entry.plan.kernel, &Place::on(stream), call, outputs) }
    }

    /// As [`Self::run`], in a workspace that `allocate` gives, if the kernel needs one.
    ///
    /// # Safety
    /// As for [`Self::run`].
    pub unsafe fn run_in<'workspace>(
        &self,
        stream: &Stream,
        policy: &Policy,
        call: &O::Call<'_>,
        outputs: &O::Outputs<'_>,
        allocate: impl FnOnce(usize) -> Result<ViewMut<'workspace>>,
    ) -> Result<()> {
        let entry = self.entry_for_run(stream, policy, O::of(call))?;
        let workspace = match entry.plan.kernel.workspace_bytes() {
            0 => None,
            bytes => Some(allocate(bytes)?),
        };
        // SAFETY: as in `run`.
        unsafe { entry.plan.runner.run(&*entry.plan.kernel, &Place { workspace, ..Place::on(stream) }, call, outputs) }
    }

    /// Tunes the class of `call` if it has no plan yet, and the policy says so.
    #[inline]
    pub fn tune_if_new(&self, device: &Device, policy: &Policy, call: &O::Call<'_>) -> Result<()>
    where
        O: Tunable,
    {
        if policy.tuning_budget.is_some() && self.find(device, policy, &O::of(call).rounded_up()).is_none() {
            policy.tune_if_due::<O>(device, call)?;
        }
        Ok(())
    }

    /// As [`Self::run`], after tuning the class if the policy says so.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline]
    pub unsafe fn tune_and_run(
        &self,
        stream: &Stream,
        policy: &Policy,
        call: &O::Call<'_>,
        outputs: &O::Outputs<'_>,
    ) -> Result<()>
    where
        O: Tunable,
    {
        self.tune_if_new(stream.device(), policy, call)?;
        // SAFETY: the caller's promise.
        unsafe { self.run(stream, policy, call, outputs) }
    }

    /// What a run of `problem` gets, and why.
    pub fn explain(&self, device: &Device, policy: &Policy, problem: &O) -> Result<String> {
        Ok(self.entry(device, policy, problem)?.plan.explanation.clone())
    }

    /// Reports, once, a fault that any of its runs found.
    pub fn check(&self) -> Result<()> {
        let Some(snapshot) = self.snapshot.load_full() else { return Ok(()) };
        snapshot.runners.iter().try_for_each(|(_, runner)| runner.check::<O>())
    }

    /// As [`Self::check`], on one device.
    pub fn check_on(&self, device: &Device) -> Result<()> {
        self.runner(device).check::<O>()
    }

    #[inline]
    fn entry_for_run(&self, stream: &Stream, policy: &Policy, problem: &O) -> Result<Arc<Entry<O>>> {
        stream.expect_no_fault()?;
        let entry = self.entry(stream.device(), policy, problem)?;
        stream.keep_in_graph(&entry)?;
        Ok(entry)
    }

    #[inline]
    fn entry(&self, device: &Device, policy: &Policy, problem: &O) -> Result<Arc<Entry<O>>> {
        // A kernel that was asked for by name may serve the call and not all of its class.
        let class = if policy.forced.is_some() { problem.clone() } else { problem.rounded_up() };
        let entry = match self.find(device, policy, &class) {
            Some(entry) => entry,
            None => self.add(device, policy, class)?,
        };
        entry.last_use.store(self.clock.fetch_add(1, Relaxed), Relaxed);
        Ok(entry)
    }

    #[inline]
    fn find(&self, device: &Device, policy: &Policy, class: &O) -> Option<Arc<Entry<O>>> {
        let site = Site::of(device);
        let table_revision = table::revision();
        let snapshot = self.snapshot.load();
        let suits = |entry: &&Arc<Entry<O>>| {
            entry.plan.problem == *class
                && entry.site == site
                && entry.policy == *policy
                && entry.table_revision == table_revision
        };
        snapshot.as_ref()?.entries.iter().rev().find(suits).cloned()
    }

    #[cold]
    fn add(&self, device: &Device, policy: &Policy, class: O) -> Result<Arc<Entry<O>>> {
        let entry = Arc::new(Entry {
            table_revision: table::revision(),
            plan: Plan::new(device, class, policy, Some(self.runner(device)))?,
            site: Site::of(device),
            policy: policy.clone(),
            last_use: self.clock.load(Relaxed).into(),
        });
        self.change(|Snapshot { entries, .. }| {
            if entries.len() == CAPACITY {
                let oldest = (0..CAPACITY).min_by_key(|&at| entries[at].last_use.load(Relaxed));
                entries.remove(oldest.unwrap_or(0));
            }
            entries.push(entry.clone());
        });
        Ok(entry)
    }

    fn runner(&self, device: &Device) -> Arc<Runner> {
        let ordinal = device.cuda_ordinal();
        let own = |snapshot: &Snapshot<O>| snapshot.runners.iter().find(|(other, _)| *other == ordinal).cloned();
        loop {
            if let Some((_, runner)) = self.snapshot.load().as_deref().and_then(own) {
                return runner;
            }
            self.change(|snapshot| {
                if own(snapshot).is_none() {
                    snapshot.runners.push((ordinal, Arc::new(Runner::new(self.reporting))));
                }
            });
        }
    }

    /// `edit` runs again if another thread changed the snapshot meanwhile.
    fn change(&self, edit: impl Fn(&mut Snapshot<O>)) {
        self.snapshot.rcu(|current| {
            let mut changed =
                current.as_deref().cloned().unwrap_or(Snapshot { entries: Vec::new(), runners: Vec::new() });
            edit(&mut changed);
            Some(Arc::new(changed))
        });
    }
}

impl<O: Operation> std::fmt::Debug for PlanLru<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} plans", self.len())
    }
}

#[cfg(test)]
mod tests {
    use flashcore_kernels::{Call, Options, Problem};
    use flashcore_runtime::View;

    use super::*;

    #[test]
    fn it_is_bounded_and_keeps_what_is_in_use() {
        let device = Device::cpu();
        let recent = PlanLru::<Problem>::new(Reporting::Private);
        let x = View::from_slice(&[0.0_f32], &[1; 4]).unwrap();
        let entry = |scale: usize| {
            let options = Options { scale: Some(scale as f32), ..Options::default() };
            let call = Call::new(&device, &options, &(x, x, x).into()).unwrap();
            recent.entry(&device, &Policy::default(), &call.problem).unwrap()
        };
        let in_use = entry(0);
        for scale in 1..300 {
            entry(scale);
            assert!(Arc::ptr_eq(&entry(0), &in_use), "the plan in use was dropped");
        }
        assert_eq!(recent.len(), CAPACITY);
    }
}
