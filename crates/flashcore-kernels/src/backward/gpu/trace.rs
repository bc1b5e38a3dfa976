//! Runs the real planner and the real walk with no products behind them, so that the audit can follow each block's waits.

use flashcore_runtime::check::invalid;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Backend, DType, Device, Mistake, Operation, Result, Run, Scope, Tensor, apply, device_struct};

use super::dispatch::variants;
use super::launcher::prepare_source;
use super::params::Params;
use super::workspace::{Arrays, records};
use crate::backward::call::{BackwardCall, GradientViews};
use crate::gpu::FILES;
use crate::schedule::Preparation;

/// One key tile, or a split of one.
#[derive(Debug)]
pub struct TracedWorkTile {
    /// For each step: the accumulator of dQ that it adds to, and how many add to that before it.
    pub steps: Vec<[u32; 2]>,
    /// The splits of its key tile.
    pub splits: u32,
}

/// A backward call's work, as a GPU would schedule it.
#[derive(Debug)]
pub struct BackwardTrace {
    /// The name of the kernel.
    pub kernel: String,
    /// In the order in which blocks take them.
    pub work_tiles: Vec<TracedWorkTile>,
    /// The blocks that the GPU holds at once.
    pub resident_blocks: usize,
    /// The steps whose dQ a block can hold while they wait for their semaphores.
    pub sum_buffers: usize,
    /// The accumulators of each tile of dQ, which have neighbouring numbers.
    pub accumulators: usize,
    /// The rows and the keys of a step.
    pub tile: [usize; 2],
}

#[apply(device_struct)]
struct TraceParams {
    common: Params,
    work_tiles: u64,
    steps: u64,
}

/// How a GPU of `specs` would schedule `call`, with the kernel that the cost model gives its class of sizes. The call's
/// tables and masks are read on `device`, which may be any GPU; nothing else is.
pub fn trace_backward_schedule(device: &Device, specs: Specs, call: &BackwardCall) -> Result<BackwardTrace> {
    let Backend::Cuda(gpu) = Backend::of(device) else {
        return Err(invalid(Mistake::Device, "device", "a GPU", device));
    };
    let variants = variants(&call.problem.rounded_up(), &specs, Scope::Defaults);
    let chosen = variants.into_iter().min_by_key(|variant| variant.rank).expect("the portable kernel is there");
    let problem = &call.problem.forward;
    let mut scheme = chosen.tiling;
    scheme.tiling.pdl = false;
    let preparation = Preparation::new(gpu, specs, problem, scheme.tiling)?;
    let planner = gpu.function(&prepare_source(problem, &scheme))?;
    let tracer = gpu.function(&Params::configure_main(
        Source::new::<TraceParams>("trace_work_tiles", FILES, 32, 0),
        problem,
        &scheme,
    ))?;

    // The sums and the partial results come first, and neither kernel touches them.
    let (unplaced, end) = Arrays::lay_out(&call.problem, &scheme, &specs, 0);
    let address = |tensor: &Tensor| tensor.view().as_ptr() as u64;
    let used = Tensor::for_output(device, DType::Bool, &[(end - unplaced.work_list.list) as usize])?;
    let (arrays, _) = Arrays::lay_out(&call.problem, &scheme, &specs, address(&used) - unplaced.work_list.list);
    let classes = Tensor::for_output(device, DType::Bool, &[preparation.workspace_bytes()])?;
    let fault_word = Tensor::zeros(device, DType::I32, &[1])?;
    let most_steps = records(problem, &scheme) * problem.sizes.max_keys.div_ceil(scheme.tiling.keys);
    let work_tiles = Tensor::zeros(device, DType::I32, &[arrays.work_list.capacity as usize, 4])?;
    let steps = Tensor::zeros(device, DType::I32, &[1 + most_steps, 2])?;

    let stream = &device.default_stream();
    let run = Run { device, stream, workspace: address(&classes), fault_word: address(&fault_word) };
    let batch = &call.forward.batch;
    let unwritten = GradientViews {
        d_q: call.forward.q,
        d_k: batch.k,
        d_v: batch.v,
        d_mask: None,
        d_sinks: None,
        d_tables: Default::default(),
    };
    // SAFETY: all three were made for this call. The planner's one block and the walk read only its tables and masks,
    // and there is room for all that they write.
    unsafe {
        let (_, work) = preparation.queue(&run, &call.forward)?;
        let common = Params::new(call, &unwritten, work, arrays);
        planner.launch(stream, 1, &common)?;
        tracer.launch(
            stream,
            arrays.work_list.capacity as usize,
            &TraceParams { common, work_tiles: address(&work_tiles), steps: address(&steps) },
        )?;
    }
    let steps = steps.to_vec::<i32>()?;
    let steps: &[[u32; 2]] = bytemuck::cast_slice(&steps);
    let mut traced = Vec::new();
    for &[first, count, splits, _] in bytemuck::cast_slice::<i32, [u32; 4]>(&work_tiles.to_vec()?) {
        if splits > 0 {
            traced.push(TracedWorkTile { steps: steps[first as usize..][..count as usize].to_vec(), splits });
        }
    }
    let sum_buffers = chosen.source.setting("sum_stages").and_then(|stages| stages.parse().ok()).unwrap_or(1);
    Ok(BackwardTrace {
        kernel: chosen.name,
        work_tiles: traced,
        resident_blocks: scheme.tiling.resident_blocks(&specs),
        sum_buffers,
        accumulators: arrays.accumulators,
        tile: [scheme.tiling.rows, scheme.tiling.keys],
    })
}
