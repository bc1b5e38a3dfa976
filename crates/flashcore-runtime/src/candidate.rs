//! How an operation offers its kernels to whoever chooses among them.

use crate::Result;
use crate::compile::Source;

/// Which configurations are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Those that the cost model can tell apart.
    Defaults,
    /// Also those that only a measurement can.
    All,
}

/// Compiles a candidate and does its one-time preparation.
pub type Build<'a, Kernel> = Box<dyn FnOnce() -> Result<Box<Kernel>> + 'a>;

/// One kernel in one configuration that serves a problem.
pub struct Candidate<'a, Kernel: ?Sized> {
    /// The name that reports show and that forces this candidate.
    pub name: String,
    /// A model's estimate that ranks the candidates of one problem, lowest first. It is not a time.
    pub cost: f64,
    /// The CUDA sources that it compiles.
    pub sources: Vec<Source>,
    /// Makes it ready to run.
    pub build: Build<'a, Kernel>,
}

impl<'a, Kernel: ?Sized> Candidate<'a, Kernel> {
    /// The name of each device's plain kernel, which serves every problem and is chosen last.
    pub const PORTABLE: &'static str = "portable";

    /// The plain kernel.
    pub fn portable(sources: Vec<Source>, build: Build<'a, Kernel>) -> Self {
        Self { name: Self::PORTABLE.into(), cost: f64::INFINITY, sources, build }
    }

    /// Keeps those that the tuner may pick. A run cannot be cut short, so one that the model puts far behind could
    /// take many times the tuner's budget.
    pub fn keep_tunable(candidates: &mut Vec<Self>) {
        const HOPELESS: f64 = 50.0;
        let least = candidates.iter().map(|candidate| candidate.cost).fold(f64::INFINITY, f64::min);
        candidates.retain(|candidate| candidate.cost <= HOPELESS * least);
    }
}
