//! Runs a kernel's launches one after another, all with the same parameter.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Function;
use flashcore_runtime::{Candidate, Kernel, Operation, Rank, Result, Run};

use super::grid::{Grid, Launch};
use super::params::DeltaParams;
use super::workspace::Workspace;
use crate::delta::call::{BackwardCall, Call, GradientViews, Outputs};
use crate::delta::problem::{Backward, Problem};

/// One configuration of a kernel, before it is compiled.
pub(super) struct Schedule {
    pub name: String,
    pub rank: Rank,
    /// In the order that they run in.
    pub launches: Vec<Launch>,
    /// The place among them of the one that reports know it by.
    pub main: usize,
    /// The sizes of its parts.
    pub workspace: Workspace,
    pub reports_faults: bool,
}

impl Schedule {
    pub fn into_candidate<'a, O: Operation>(self) -> Candidate<'a, O>
    where
        Launcher: Kernel<O>,
    {
        let Self { name, rank, launches, main, workspace, reports_faults } = self;
        let mut sources: Vec<Source> = launches.iter().map(|launch| launch.source.clone()).collect();
        sources[..=main].rotate_right(1);
        Candidate::on_gpu(name, rank, sources, move |gpu| {
            let load = |launch: &Launch| Ok((gpu.function(&launch.source)?, launch.grid));
            Ok(Launcher { launches: launches.iter().map(load).collect::<Result<_>>()?, workspace, reports_faults })
        })
    }
}

pub(super) struct Launcher {
    launches: Vec<(Function, Grid)>,
    workspace: Workspace,
    reports_faults: bool,
}

impl Launcher {
    /// # Safety
    /// As for [`Kernel::run`], and `params` describes that call, whose problem this is.
    unsafe fn launch(&self, run: &Run, problem: &Problem, params: &DeltaParams) -> Result<()> {
        for (function, grid) in &self.launches {
            let blocks = grid.blocks(problem);
            if blocks > 0 {
                // SAFETY: the caller's promise; the kernels check each offset and slot before they follow it.
                unsafe { function.launch(run.stream, blocks, params) }?;
            }
        }
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.workspace.place(0).1 as usize
    }
}

impl Kernel<Problem> for Launcher {
    unsafe fn run(&self, run: &Run, call: &Call, outputs: &Outputs) -> Result<()> {
        let params = DeltaParams::forward(call, outputs, self.workspace.place(run.workspace).0, run.fault_word);
        // SAFETY: the caller's promise.
        unsafe { self.launch(run, &call.problem, &params) }
    }

    fn workspace_bytes(&self) -> usize {
        self.bytes()
    }

    fn reports_faults(&self) -> bool {
        self.reports_faults
    }
}

impl Kernel<Backward> for Launcher {
    unsafe fn run(&self, run: &Run, call: &BackwardCall, gradients: &GradientViews) -> Result<()> {
        let params = DeltaParams::backward(call, gradients, self.workspace.place(run.workspace).0, run.fault_word);
        // SAFETY: the caller's promise.
        unsafe { self.launch(run, &call.problem.forward, &params) }
    }

    fn workspace_bytes(&self) -> usize {
        self.bytes()
    }

    fn reports_faults(&self) -> bool {
        self.reports_faults
    }
}
