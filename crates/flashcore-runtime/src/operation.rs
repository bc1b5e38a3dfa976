//! What every operation gives to whoever plans, tunes and runs it.

use std::fmt::Debug;
use std::sync::Arc;

use crate::compile::{Folder, Source};
use crate::cpu::Cpu;
use crate::cuda::{Gpu, Specs};
use crate::error::invalid;
use crate::{Backend, Device, Error, Mistake, Rank, Result, Stream, Tensor, Tier};

/// The name of each device's plain kernel, which serves every problem and is chosen last.
pub const PORTABLE: &str = "portable";

/// An operation, by the type of its **problem**: a plain value with all that decides which kernels can serve a call.
pub trait Operation: Clone + Eq + Debug + Send + Sync + 'static {
    /// The checked inputs of a call.
    type Call<'a>;

    /// The checked, writable outputs of a call.
    type Outputs<'a>;

    /// The CUDA sources of its kernels.
    const FILES: &'static Folder;

    /// The problem that `call` poses.
    fn of<'c>(call: &'c Self::Call<'_>) -> &'c Self;

    /// Every kernel and configuration that serves it, the portable one among them.
    fn candidates(&self, hardware: Hardware, scope: Scope) -> Result<Vec<Candidate<'_, Self>>>;

    /// Checks that a kernel built for this problem can run `other`: the same, but for smaller sizes.
    fn admits(&self, other: &Self) -> Result<()>;

    /// Whatever the problem points to and does not own. A plan keeps it alive.
    fn held(&self) -> Option<Arc<dyn std::any::Any + Send + Sync>> {
        None
    }

    /// The largest problem of its class of sizes. It admits all of the class, so that they can share one plan.
    fn rounded_up(&self) -> Self {
        self.clone()
    }

    /// Itself, and a range of the problems that it admits.
    fn smaller(&self) -> Vec<Self> {
        vec![self.clone()]
    }

    /// What problems that share a tuning have in common, if it may have one.
    fn tuning_class(&self) -> Option<String> {
        None
    }

    /// The error that a kernel meant by writing `word` to [`Run::fault_word`].
    fn fault(word: u32) -> Error {
        invalid(Mistake::Index, "a table", "values in range", format!("fault {word}"))
    }

    /// Its candidates in the order of their ranks.
    fn ranked(&self, hardware: Hardware, scope: Scope) -> Result<Vec<Candidate<'_, Self>>> {
        let mut candidates = self.candidates(hardware, scope)?;
        candidates.sort_by_key(|candidate| candidate.rank);
        Ok(candidates)
    }
}

/// An operation that the tuner can run on outputs of its own.
pub trait Tunable: Operation {
    /// A tensor of zeros for each output of `call`.
    fn zeroed_outputs(call: &Self::Call<'_>, device: &Device) -> Result<Vec<Tensor>>;

    /// Those tensors, as the outputs of `call`.
    fn outputs_in<'o>(
        call: &'o Self::Call<'_>,
        device: &Device,
        tensors: &'o mut [Tensor],
    ) -> Result<Self::Outputs<'o>>;

    /// Whether a sample of those tensors, on the host, is as near to the f64 reference as kernels promise.
    fn is_accurate(call: &Self::Call<'_>, tensors: &[Tensor]) -> Result<bool>;
}

/// A kernel that is ready to run the problem that it was built for.
pub trait Kernel<O: Operation>: Send + Sync {
    /// Runs `call`, or queues it on a GPU.
    ///
    /// # Safety
    /// The kernel's problem [admits](Operation::admits) the call's, and `outputs` came from the call. All of them, and
    /// `run`, belong to the device that it was built for. `run` has the memory that the kernel asks for.
    unsafe fn run(&self, run: &Run, call: &O::Call<'_>, outputs: &O::Outputs<'_>) -> Result<()>;

    /// The device memory that a run needs between its launches.
    fn workspace_bytes(&self) -> usize {
        0
    }

    /// Whether a run may find a bad length or index on the device.
    fn reports_faults(&self) -> bool {
        false
    }

    /// Whether its launches read device memory that is freed with it.
    fn owns_memory(&self) -> bool {
        false
    }
}

/// Where a kernel runs, and the device memory that it is lent.
pub struct Run<'a> {
    /// On the CPU, this device's threads do the work.
    pub device: &'a Device,
    /// On a GPU, the work goes here.
    pub stream: &'a Stream,
    /// The address of [`Kernel::workspace_bytes`] bytes, at a multiple of 16, with arbitrary contents.
    pub workspace: u64,
    /// The address of a u32 that is zero until a kernel raises it, if the kernel [reports faults](Kernel::reports_faults).
    pub fault_word: u64,
}

impl Run<'_> {
    /// The threads for a kernel of the CPU's.
    ///
    /// # Panics
    /// On a GPU.
    pub fn cpu(&self) -> &Cpu {
        match Backend::of(self.device) {
            Backend::Cpu(cpu) => cpu,
            Backend::Cuda(_) => panic!("a kernel of the CPU's was run on a GPU"),
        }
    }
}

/// What candidates are listed for. A GPU's sizes are enough, so its kernels can be listed and compiled without it.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Hardware<'a> {
    Cpu(&'a Cpu),
    Gpu(Specs),
}

impl<'a> Hardware<'a> {
    /// That of `device`.
    pub fn of(device: &'a Device) -> Self {
        match Backend::of(device) {
            Backend::Cpu(cpu) => Self::Cpu(cpu),
            Backend::Cuda(gpu) => Self::Gpu(gpu.specs),
        }
    }
}

/// Which configurations are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Those that the cost model can tell apart.
    Defaults,
    /// Also those that only a measurement can.
    All,
}

type Build<'a, O> = Box<dyn FnOnce(&Device) -> Result<Box<dyn Kernel<O>>> + 'a>;

/// One kernel in one configuration that serves a problem.
pub struct Candidate<'a, O: Operation> {
    /// The name that reports show and that forces this candidate.
    pub name: String,
    /// Its place among the candidates of its problem.
    pub rank: Rank,
    /// The CUDA sources that it compiles, its own first.
    pub sources: Vec<Source>,
    build: Build<'a, O>,
}

impl<'a, O: Operation> Candidate<'a, O> {
    /// One that is made of other candidates, on whichever device those are for.
    pub fn new(
        name: String,
        rank: Rank,
        sources: Vec<Source>,
        build: impl FnOnce(&Device) -> Result<Box<dyn Kernel<O>>> + 'a,
    ) -> Self {
        Self { name, rank, sources, build: Box::new(build) }
    }

    /// One for the CPU.
    pub fn on_cpu<K: Kernel<O> + 'static>(
        name: String,
        rank: Rank,
        build: impl FnOnce(&Cpu) -> Result<K> + 'a,
    ) -> Self {
        let build: Build<O> = Box::new(|device| match Backend::of(device) {
            Backend::Cpu(cpu) => Ok(Box::new(build(cpu)?)),
            Backend::Cuda(_) => Err(invalid(Mistake::Device, "device", "the CPU", device)),
        });
        Self { name, rank, sources: Vec::new(), build }
    }

    /// One for a GPU.
    pub fn on_gpu<K: Kernel<O> + 'static>(
        name: String,
        rank: Rank,
        sources: Vec<Source>,
        build: impl FnOnce(&Arc<Gpu>) -> Result<K> + 'a,
    ) -> Self {
        let build: Build<O> = Box::new(|device| match Backend::of(device) {
            Backend::Cuda(gpu) => Ok(Box::new(build(gpu)?)),
            Backend::Cpu(_) => Err(invalid(Mistake::Device, "device", "a GPU", device)),
        });
        Self { name, rank, sources, build }
    }

    /// Compiles it, and does its one-time preparation.
    pub fn build(self, device: &Device) -> Result<Box<dyn Kernel<O>>> {
        (self.build)(device)
    }

    /// Keeps those that the tuner may pick. A run cannot be cut short, so one that the model puts far behind could
    /// take many times the tuner's budget.
    pub fn keep_tunable(candidates: &mut Vec<Self>) {
        const HOPELESS: f64 = 50.0;
        let Some(best) = candidates.iter().map(|candidate| candidate.rank).min() else { return };
        let last_tier = best.tier.max(Tier::Alternative);
        candidates.retain(|Self { rank, .. }| rank.tier <= last_tier && rank.cost <= HOPELESS * best.cost);
    }
}
