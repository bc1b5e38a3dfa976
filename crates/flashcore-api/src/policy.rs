//! Picks one of a problem's candidates: the one asked for, else a measured one, else the cost model's.

use std::time::Duration;

use flashcore_runtime::check::invalid;
use flashcore_runtime::{Candidate, Device, Hardware, Mistake, Operation, Result, Scope, Tunable};

use crate::table::{self, Key};
use crate::tuning::{Tuner, compile_all};

/// How many of the cost model's next choices an explanation names.
const NAMED_RUNNERS_UP: usize = 4;

/// How the caller wants the kernel chosen.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Policy {
    pub forced: Option<String>,
    pub tuning_budget: Option<Duration>,
}

/// A candidate, and why it was chosen.
pub(crate) struct Choice<'a, O: Operation> {
    pub candidate: Candidate<'a, O>,
    pub reason: String,
}

/// The names of the kernels that serve `problem`, in the cost model's order.
pub(crate) fn kernel_names(device: &Device, problem: &impl Operation) -> Result<Vec<String>> {
    let ranked = problem.ranked(Hardware::of(device), Scope::All)?;
    Ok(ranked.into_iter().map(|candidate| candidate.name).collect())
}

fn named<'a, O: Operation>(device: &Device, problem: &'a O, name: &str) -> Result<Option<Candidate<'a, O>>> {
    let candidates = problem.candidates(Hardware::of(device), Scope::All)?;
    Ok(candidates.into_iter().find(|candidate| candidate.name == name))
}

impl Policy {
    /// Tunes the class of `call` if the caller gave time for that, and the class has no tuning yet.
    pub fn tune_if_due<O: Tunable>(&self, device: &Device, call: &O::Call<'_>) -> Result<()> {
        if let Some(budget) = self.tuning_budget
            && self.forced.is_none()
            && let Some(key) = Key::of(device, O::of(call))?
            && table::look_up(&key).is_none()
        {
            Tuner::within(budget).tune::<O>(device, call)?;
        }
        Ok(())
    }

    pub fn choose<'a, O: Operation>(&self, device: &Device, problem: &'a O) -> Result<Choice<'a, O>> {
        if let Some(name) = &self.forced {
            let Some(candidate) = named(device, problem, name)? else {
                let names = kernel_names(device, problem)?.join(", ");
                let expected = format!("one that serves this problem on {device}: {names}");
                return Err(invalid(Mistake::Value, "kernel", expected, format!("{name:?}")));
            };
            return Ok(Choice { candidate, reason: "it was asked for by name".into() });
        }
        // A damaged table is reported at the first plan, whether or not that has a class.
        table::load();
        // A class spans many sizes, and its kernel may not serve them all.
        if let Some(key) = Key::of(device, problem)?
            && let Some(entry) = table::look_up(&key)
            && let Some(candidate) = named(device, problem, &entry.kernel)?
        {
            let reason = format!("it was measured at {:.2} times the speed of the cost model's choice", entry.speedup);
            return Ok(Choice { candidate, reason });
        }
        let mut ranked = problem.ranked(Hardware::of(device), Scope::Defaults)?;
        let candidate = ranked.remove(0);
        let runners_up: Vec<&str> = ranked.iter().take(NAMED_RUNNERS_UP).map(|other| other.name.as_str()).collect();
        let reason = if runners_up.is_empty() {
            "no other kernel serves this problem".into()
        } else {
            let others = runners_up.join(", ");
            format!("nothing has been measured for this class of shapes, and the cost model ranks it before {others}")
        };
        Ok(Choice { candidate, reason })
    }

    /// Compiles, on all cores, the kernels that it will choose for `problem` and for a range of smaller ones.
    pub fn warm_up<O: Operation>(&self, device: &Device, problem: &O) -> Result<()> {
        let mut sources = self.choose(device, problem)?.candidate.sources;
        for smaller in problem.smaller() {
            // A kernel that was asked for by name need not serve every size.
            if let Ok(choice) = self.choose(device, &smaller) {
                sources.extend(choice.candidate.sources);
            }
        }
        compile_all(device, sources)
    }
}
