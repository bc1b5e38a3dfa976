//! Runs kernels, and owns the device memory that they are lent.

use std::sync::{Arc, OnceLock};

use crate::check::{expect_device, expect_rank, invalid};
use crate::cuda::{Allocation, Gpu, Workspaces, rows_are_aligned};
use crate::{Device, Kernel, Mistake, Operation, Result, Run, Stream, ViewMut};

/// The workspaces and the fault word of some kernels of one operation, on one device. On the CPU it holds nothing.
#[derive(Default)]
pub struct Runner {
    workspaces: Workspaces,
    fault_word: OnceLock<Allocation>,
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
    /// On `stream` and its device, in the runner's own memory.
    #[inline]
    pub fn on(stream: &'a Stream) -> Self {
        Self { device: stream.device(), stream, workspace: None }
    }
}

impl Runner {
    /// One that has already allocated all that `kernel` needs on one stream.
    pub fn ready_for<O: Operation>(device: &Device, kernel: &dyn Kernel<O>) -> Result<Self> {
        let runner = Self::default();
        let Some(gpu) = device.gpu() else { return Ok(runner) };
        if kernel.workspace_bytes() > 0 {
            runner.workspaces.reserve(gpu, kernel.workspace_bytes())?;
        }
        if kernel.reports_faults() {
            runner.fault_word(gpu)?;
        }
        Ok(runner)
    }

    fn fault_word(&self, gpu: &Arc<Gpu>) -> Result<u64> {
        if let Some(word) = self.fault_word.get() {
            return Ok(word.address());
        }
        let word = Allocation::from_slice(gpu, &[0_u32])?;
        Ok(self.fault_word.get_or_init(|| word).address())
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
        let fault_word = if kernel.reports_faults() { self.fault_word(gpu)? } else { 0 };
        match (kernel.workspace_bytes(), &place.workspace) {
            (0, _) => run_with(0, fault_word),
            (bytes, Some(given)) => run_with(callers_workspace(device, given, bytes)?, fault_word),
            (bytes, None) => self.workspaces.lend(gpu, stream.raw(), bytes, |address| run_with(address, fault_word)),
        }
    }

    /// Reports, once, a fault that a run found on the device. If a run could have found one, this waits for the device.
    pub fn check<O: Operation>(&self) -> Result<()> {
        let Some(word) = self.fault_word.get() else { return Ok(()) };
        let mut bytes = [0; 4];
        word.read(&mut bytes)?;
        let fault = u32::from_ne_bytes(bytes);
        if fault == 0 {
            return Ok(());
        }
        word.zero()?;
        Err(O::fault(fault))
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
