//! Runs the real scheduler with no attention behind it, so that the audit can count each block's work.

use std::sync::Arc;

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Gpu, Specs};
use flashcore_runtime::{DType, Device, Result, Run, Tensor, apply, device_struct};

use super::preparation::Preparation;
use super::tiling::Tiling;
use super::work::Work;
use crate::gpu::FILES;
use crate::problem::Call;

/// What one unit of work held. A step is one tile of keys for one tile of queries.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Unit {
    /// The block that took it, if the deal is [fixed](Walk::is_fixed).
    pub block: u32,
    /// Its tiles and parts of tiles.
    pub tiles: u32,
    /// Their steps.
    pub steps: u32,
    /// The tiles of the stream that start in it.
    pub streamed_tiles: u32,
    /// Its steps that are in the stream.
    pub streamed_steps: u32,
    /// Its parts of cut tiles whose rows are all in use.
    pub full_parts: u32,
}

/// A call's work, as a GPU would deal it.
#[derive(Debug)]
pub struct Walk {
    /// The name of the kernel.
    pub kernel: String,
    /// In the order in which they start.
    pub units: Vec<Unit>,
    /// The blocks that the GPU holds at once.
    pub resident_blocks: usize,
    /// Whether each unit has its block from the start. If not, it goes to the first block that is free.
    pub is_fixed: bool,
    /// The rows and the keys of a tile.
    pub tile: [usize; 2],
}

#[apply(device_struct)]
struct WalkParams {
    work: Work,
    units: u64,
}

/// `call` is on `device`, whose GPU is `gpu`. It is dealt as on a GPU of `specs`.
pub(crate) fn walk(
    device: &Device,
    gpu: &Arc<Gpu>,
    specs: Specs,
    call: &Call,
    tiling: Tiling,
    kernel: String,
) -> Result<Walk> {
    let problem = &call.problem;
    let tiling = Tiling { pdl: false, ..tiling };
    let preparation = Preparation::new(gpu, specs, problem, tiling)?;
    let function =
        gpu.function(&tiling.configure_scheduler(Source::new::<WalkParams>("walk_schedule", FILES, 32, 0), problem))?;
    let workspace = Tensor::for_output(device, DType::Bool, &[preparation.workspace_bytes()])?;
    let fault_word = Tensor::zeros(device, DType::I32, &[1])?;
    let address = |tensor: &Tensor| tensor.view().as_ptr() as u64;
    let stream = &device.default_stream();
    let run = Run { device, stream, workspace: address(&workspace), fault_word: address(&fault_word) };
    // SAFETY: the preparation was made for this call, and the run has its workspace.
    let (strategy, work) = unsafe { preparation.queue(&run, call) }?;
    let records = Tensor::zeros(device, DType::I32, &[strategy.whole_tiles + strategy.shares, size_of::<Unit>() / 4])?;
    // SAFETY: the kernel reads only the call's tables, and there is a record for each unit.
    unsafe { function.launch(stream, strategy.blocks, &WalkParams { work, units: address(&records) }) }?;
    Ok(Walk {
        kernel,
        units: bytemuck::cast_slice(&records.to_vec::<i32>()?).to_vec(),
        resident_blocks: tiling.resident_blocks(&specs),
        is_fixed: tiling.persistent && !strategy.is_sorted,
        tile: [tiling.rows, tiling.keys],
    })
}
