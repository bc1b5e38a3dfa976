//! Picks one of a problem's candidates: the one asked for, else a measured one, else the cost model's.

use std::time::Duration;

use flashcore_runtime::check::invalid;
use flashcore_runtime::compile::Source;
use flashcore_runtime::{Backend, Candidate, Device, Mistake, Result, Scope, Stream};

use crate::tuning::{Key, Tuner, table};

/// A call of either operation, as dispatch and tuning see it.
pub(crate) trait Subject {
    type Kernel: ?Sized;
    type Output;

    fn device(&self) -> &Device;

    /// Where its tuning is kept, if it may have one.
    fn key(&self) -> Option<Key>;

    fn candidates(&self, scope: Scope) -> Result<Vec<Candidate<'_, Self::Kernel>>>;

    fn new_output(&self) -> Result<Self::Output>;

    /// # Safety
    /// `kernel` was built from one of its candidates, and the stream is its device's.
    unsafe fn run(&self, kernel: &Self::Kernel, stream: &Stream, output: &mut Self::Output) -> Result<()>;

    /// Whether `output` is what the portable kernel gives. On a GPU that kernel's output comes with it.
    fn is_right(&self, output: &Self::Output, portable: Option<&Self::Output>) -> Result<bool>;

    /// Its candidates in the cost model's order.
    fn ranked(&self, scope: Scope) -> Result<Vec<Candidate<'_, Self::Kernel>>> {
        let mut candidates = self.candidates(scope)?;
        candidates.sort_by(|a, b| a.cost.total_cmp(&b.cost));
        Ok(candidates)
    }

    fn kernel_names(&self) -> Result<Vec<String>> {
        Ok(self.ranked(Scope::All)?.into_iter().map(|candidate| candidate.name).collect())
    }
}

/// How the caller wants the kernel chosen.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Policy {
    pub forced: Option<String>,
    pub tuning_budget: Option<Duration>,
}

/// A kernel that is ready to run, and why it was chosen.
pub(crate) struct Chosen<Kernel: ?Sized> {
    pub device: Device,
    pub name: String,
    pub explanation: String,
    pub kernel: Box<Kernel>,
    policy: Policy,
    table_revision: usize,
}

impl<Kernel: ?Sized> Chosen<Kernel> {
    /// Whether the same problem would get the same kernel again.
    pub fn still_suits(&self, device: &Device, policy: &Policy) -> bool {
        self.device == *device && self.policy == *policy && self.table_revision == table::revision()
    }
}

impl Policy {
    pub fn choose<S: Subject>(&self, subject: &S) -> Result<Chosen<S::Kernel>> {
        let measured = || subject.key().and_then(|key| table::look_up(&key));
        if let Some(budget) =
            self.tuning_budget.filter(|_| self.forced.is_none() && subject.key().is_some() && measured().is_none())
        {
            Tuner::within(budget).tune(subject)?;
        }
        let (device, table_revision) = (subject.device().clone(), table::revision());
        let (Candidate { name, build, .. }, reason) = self.select(subject)?;
        tracing::debug!(kernel = name, %device, reason, "chose a kernel");
        let explanation = format!("{name} on {device}, because {reason}.");
        Ok(Chosen { device, name, explanation, kernel: build()?, policy: self.clone(), table_revision })
    }

    pub fn select<'a, S: Subject>(&self, subject: &'a S) -> Result<(Candidate<'a, S::Kernel>, String)> {
        let find =
            |name: &str| Ok(subject.candidates(Scope::All)?.into_iter().find(|candidate| candidate.name == name));
        if let Some(name) = &self.forced {
            let Some(found) = find(name)? else {
                let expected = format!(
                    "one that serves this problem on {}: {}",
                    subject.device(),
                    subject.kernel_names()?.join(", ")
                );
                return Err(invalid(Mistake::Value, "kernel", expected, format!("{name:?}")));
            };
            return Ok((found, "it was asked for by name".into()));
        }
        // A class spans many sizes, and its kernel may not serve them all.
        if let Some(entry) = subject.key().and_then(|key| table::look_up(&key))
            && let Some(found) = find(&entry.kernel)?
        {
            return Ok((
                found,
                format!("it was measured at {:.2} times the speed of the cost model's choice", entry.speedup),
            ));
        }
        let mut ranked = subject.ranked(Scope::Defaults)?;
        let others: Vec<_> = ranked.drain(1..).take(4).map(|candidate| candidate.name).collect();
        Ok((
            ranked.remove(0),
            format!(
                "nothing has been measured for this class of shapes, and the cost model ranks it before {}",
                others.join(", ")
            ),
        ))
    }
}

/// Compiles and loads kernels on all cores. Returns the first failure, once all have been tried.
pub(crate) fn compile_all(device: &Device, sources: impl IntoIterator<Item = Source>) -> Result<()> {
    let Backend::Cuda(gpu) = Backend::of(device) else { return Ok(()) };
    flashcore_runtime::compile::in_parallel(sources, |source| gpu.function(source).map(drop))
}
