//! Runs kernels, and owns the device memory that they are lent.

use std::any::TypeId;
use std::sync::{Arc, OnceLock};

use crate::check::{expect_device, expect_rank, invalid};
use crate::cuda::{Allocation, Gpu, Workspaces, rows_are_aligned};
use crate::{Device, Kernel, Mistake, Operation, Result, Run, Stream, ViewMut};

/// Who hears of a bad length or index that a GPU finds.
#[derive(Clone, Copy, Debug, Default)]
pub enum Reporting {
    /// Only [`Runner::check`], for a caller that waits for each of its runs.
    #[default]
    Private,
    /// The next call or check on that GPU, from any thread.
    DeviceWide,
}

/// The workspaces and the fault word of some kernels of one operation, on one device. On the CPU it holds nothing.
#[derive(Default)]
pub struct Runner {
    reporting: Reporting,
    workspaces: Workspaces,
    fault_word: OnceLock<FaultWord>,
}

enum FaultWord {
    Private(Allocation),
    DeviceWide { gpu: Arc<Gpu>, address: u64 },
}

/// Where a run goes.
pub struct Place<'a> {
    /// The device that the kernel was built for.
    pub device: &'a Device,
    /// One of its streams.
    pub stream: &'a Stream,
    /// The caller's memory, to use in place of the runner's.
    pub workspace: Option<ViewMut<'a>>,
}

impl<'a> Place<'a> {
    /// On `stream` and its device, in the memory of the stream's allocator or else the runner's own.
    #[inline]
    pub fn on(stream: &'a Stream) -> Self {
        Self { device: stream.device(), stream, workspace: None }
    }
}

impl Runner {
    /// One that allocates when it first runs.
    pub fn new(reporting: Reporting) -> Self {
        Self { reporting, ..Self::default() }
    }

    /// One for queued runs, which has already allocated all that `kernel` needs on one stream.
    pub fn ready_for<O: Operation>(device: &Device, kernel: &dyn Kernel<O>) -> Result<Self> {
        let runner = Self::new(Reporting::DeviceWide);
        if let Some(gpu) = device.gpu()
            && kernel.workspace_bytes() > 0
        {
            runner.workspaces.reserve(gpu, kernel.workspace_bytes())?;
        }
        Ok(runner)
    }

    fn fault_word<O: Operation>(&self, gpu: &Arc<Gpu>, stream: &Stream) -> Result<u64> {
        let word = match self.fault_word.get() {
            Some(word) => word,
            None => {
                let word = match self.reporting {
                    Reporting::Private => FaultWord::Private(Allocation::from_slice(gpu, &[0_u32])?),
                    Reporting::DeviceWide => {
                        let address = gpu.faults.word_of((TypeId::of::<O>(), O::fault));
                        FaultWord::DeviceWide { gpu: gpu.clone(), address }
                    }
                };
                self.fault_word.get_or_init(|| word)
            }
        };
        match word {
            FaultWord::Private(memory) => stream.note_plan_memory().map(|()| memory.address()),
            FaultWord::DeviceWide { address, .. } => Ok(*address),
        }
    }

    /// Runs `call`, or queues it on a GPU.
    ///
    /// # Safety
    /// The kernel's problem admits the call's, and `outputs` came from the call. They and the kernel belong to the
    /// place's device, which is the same in each run of this runner.
    #[inline]
    pub unsafe fn run<O: Operation>(
        &self,
        kernel: &dyn Kernel<O>,
        place: &Place,
        call: &O::Call<'_>,
        outputs: &O::Outputs<'_>,
    ) -> Result<()> {
        let Place { device, stream, .. } = *place;
        stream.expect_device(device)?;
        let run_with = |workspace, fault_word| {
            // SAFETY: the caller's promise, and each use below lends the memory that the kernel asks for.
            unsafe { kernel.run(&Run { device, stream, workspace, fault_word }, call, outputs) }
        };
        let Some(gpu) = device.gpu() else { return run_with(0, 0) };
        let fault_word = if kernel.reports_faults() { self.fault_word::<O>(gpu, stream)? } else { 0 };
        if kernel.owns_memory() {
            stream.note_plan_memory()?;
        }
        let queue = |workspace| run_with(workspace, fault_word);
        match (kernel.workspace_bytes(), &place.workspace, stream.allocator()) {
            (0, _, _) => queue(0),
            (bytes, Some(given), _) => queue(callers_workspace(device, given, bytes)?),
            (bytes, None, Some(allocator)) => allocator.lend(gpu.ordinal, bytes, &queue),
            (bytes, None, None) => {
                stream.note_plan_memory()?;
                self.workspaces.lend(gpu, stream.raw(), bytes, queue)
            }
        }
    }

    /// Reports, once, a fault that a run found on the device. If a run could have found one, this waits for the device.
    pub fn check<O: Operation>(&self) -> Result<()> {
        match self.fault_word.get() {
            None => Ok(()),
            Some(FaultWord::DeviceWide { gpu, .. }) => gpu.check(),
            Some(FaultWord::Private(word)) => {
                let mut bytes = [0; 4];
                word.read(&mut bytes)?;
                match u32::from_ne_bytes(bytes) {
                    0 => Ok(()),
                    fault => word.zero().and(Err(O::fault(fault))),
                }
            }
        }
    }
}

fn callers_workspace(device: &Device, workspace: &ViewMut, needed_bytes: usize) -> Result<u64> {
    let view = workspace.as_view();
    expect_device("workspace", &view, device)?;
    let [length] = expect_rank("workspace", &view, "of any type")?;
    let bytes = length * view.dtype().size();
    if bytes < needed_bytes || !rows_are_aligned(&view) {
        let expected = format!("{needed_bytes} contiguous bytes at a multiple of 16");
        let got = format!("{bytes} with stride {:?} at {:p}", view.strides(), view.as_ptr());
        return Err(invalid(Mistake::Shape, "workspace", expected, got));
    }
    Ok(view.as_ptr() as u64)
}
