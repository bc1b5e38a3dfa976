//! Picks one of a problem's candidates.

use flashcore_runtime::check::invalid;
use flashcore_runtime::{Candidate, Device, Mistake, Result};

/// How the caller wants the kernel chosen.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Policy {
    pub forced: Option<String>,
}

/// A kernel that is ready to run, and why it was chosen.
pub(crate) struct Chosen<Kernel: ?Sized> {
    pub device: Device,
    pub name: String,
    pub explanation: String,
    pub kernel: Box<Kernel>,
}

/// The names of `candidates`, in the cost model's order.
pub(crate) fn names<Kernel: ?Sized>(mut candidates: Vec<Candidate<Kernel>>) -> Vec<String> {
    candidates.sort_by(|a, b| a.cost.total_cmp(&b.cost));
    candidates.into_iter().map(|candidate| candidate.name).collect()
}

impl Policy {
    pub fn choose<Kernel: ?Sized>(
        &self,
        device: &Device,
        mut candidates: Vec<Candidate<Kernel>>,
    ) -> Result<Chosen<Kernel>> {
        candidates.sort_by(|a, b| a.cost.total_cmp(&b.cost));
        let (at, reason) = match &self.forced {
            None => (0, "the cost model ranks it first"),
            Some(name) => match candidates.iter().position(|candidate| candidate.name == *name) {
                Some(at) => (at, "it was asked for by name"),
                None => {
                    let expected =
                        format!("one that serves this problem on {device}: {}", names(candidates).join(", "));
                    return Err(invalid(Mistake::Value, "kernel", expected, format!("{name:?}")));
                }
            },
        };
        let Candidate { name, build, .. } = candidates.remove(at);
        let explanation = format!(
            "{name} on {device}, because {reason}. The others, in the model's order: {}.",
            names(candidates).join(", ")
        );
        tracing::debug!(kernel = name, %device, reason, "chose a kernel");
        Ok(Chosen { device: device.clone(), name, explanation, kernel: build()? })
    }
}
