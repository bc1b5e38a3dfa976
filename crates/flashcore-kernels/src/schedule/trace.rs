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

/// What one work item held: a tile, or a stream-K range. A step is one tile of keys for one tile of queries.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct TracedItem {
    /// The block that took it, if the schedule is [static](Trace::is_static).
    pub block: u32,
    /// Its tiles and splits of tiles.
    pub tiles: u32,
    /// Their steps.
    pub steps: u32,
    /// Its tiles, each counted once for each 64 rows that it has.
    pub warpgroup_tiles: u32,
    /// Its steps, counted likewise.
    pub warpgroup_steps: u32,
    /// The tiles of stream-K that start in it.
    pub stream_k_tiles: u32,
    /// Its steps that stream-K scheduled.
    pub stream_k_steps: u32,
    /// Its splits of tiles whose rows are all in use.
    pub full_splits: u32,
}

/// A call's work, as a GPU would schedule it.
#[derive(Debug)]
pub struct Trace {
    /// The name of the kernel.
    pub kernel: String,
    /// In the order in which they start.
    pub items: Vec<TracedItem>,
    /// The blocks that the GPU holds at once.
    pub resident_blocks: usize,
    /// Whether each item has its block from the start. If not, it goes to the first block that is free.
    pub is_static: bool,
    /// The rows and the keys of a tile.
    pub tile: [usize; 2],
}

#[apply(device_struct)]
struct TraceParams {
    work: Work,
    items: u64,
}

/// `call` is on `device`, whose GPU is `gpu`. It is scheduled as on a GPU of `specs`.
pub(crate) fn trace(
    device: &Device,
    gpu: &Arc<Gpu>,
    specs: Specs,
    call: &Call,
    tiling: Tiling,
    kernel: String,
) -> Result<Trace> {
    let problem = &call.problem;
    let tiling = Tiling { pdl: false, ..tiling };
    let preparation = Preparation::new(gpu, specs, problem, tiling)?;
    let function =
        gpu.function(&tiling.configure_scheduler(Source::new::<TraceParams>("trace_schedule", FILES, 32, 0), problem))?;
    let workspace = Tensor::for_output(device, DType::Bool, &[preparation.workspace_bytes()])?;
    let fault_word = Tensor::zeros(device, DType::I32, &[1])?;
    let address = |tensor: &Tensor| tensor.view().as_ptr() as u64;
    let stream = &device.default_stream();
    let run = Run { device, stream, workspace: address(&workspace), fault_word: address(&fault_word) };
    // SAFETY: the preparation was made for this call, and the run has its workspace.
    let (strategy, work) = unsafe { preparation.queue(&run, call) }?;
    let resident_blocks = tiling.resident_blocks(&specs);
    // At most one tile for each block is halved.
    let most_items = strategy.whole_tiles + resident_blocks + strategy.ranges;
    let records = Tensor::zeros(device, DType::I32, &[most_items, size_of::<TracedItem>() / 4])?;
    // SAFETY: the kernel reads only the call's tables, and there is a record for each item.
    unsafe { function.launch(stream, strategy.blocks, &TraceParams { work, items: address(&records) }) }?;
    Ok(Trace {
        kernel,
        items: bytemuck::cast_slice(&records.to_vec::<i32>()?).to_vec(),
        resident_blocks,
        is_static: tiling.persistent && !strategy.is_sorted,
        tile: [tiling.rows, tiling.keys],
    })
}
