//! Runs the real planner and the real walk with no products behind them, so that the audit can follow each block's turns.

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

/// One key tile, or a part of one.
#[derive(Debug)]
pub struct WalkedUnit {
    /// For each step: the record of dQ that it adds to, and how many add to that before it.
    pub steps: Vec<[u32; 2]>,
    /// The parts that its tile was cut into.
    pub parts: u32,
}

/// A backward call's work, as a GPU would deal it.
#[derive(Debug)]
pub struct BackwardWalk {
    /// The name of the kernel.
    pub kernel: String,
    /// In the order of their tickets.
    pub work_list: Vec<WalkedUnit>,
    /// The blocks that the GPU holds at once.
    pub resident_blocks: usize,
}

#[apply(device_struct)]
struct WalkParams {
    common: Params,
    work_list: u64,
    steps: u64,
}

/// How a GPU of `specs` would deal out `call`, with the kernel that the cost model gives its class of sizes. The call's
/// tables and masks are read on `device`, which may be any GPU; nothing else is.
pub fn walk_backward_schedule(device: &Device, specs: Specs, call: &BackwardCall) -> Result<BackwardWalk> {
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
    let walker =
        gpu.function(&Params::configure_main(Source::new::<WalkParams>("walk_units", FILES, 32, 0), problem, &scheme))?;

    // The sums and the parts' places come first, and neither kernel touches them.
    let (unplaced, end) = Arrays::lay_out(&call.problem, &scheme, &specs, 0);
    let address = |tensor: &Tensor| tensor.view().as_ptr() as u64;
    let used = Tensor::for_output(device, DType::Bool, &[(end - unplaced.work_list.list) as usize])?;
    let (arrays, _) = Arrays::lay_out(&call.problem, &scheme, &specs, address(&used) - unplaced.work_list.list);
    let classes = Tensor::for_output(device, DType::Bool, &[preparation.workspace_bytes()])?;
    let fault_word = Tensor::zeros(device, DType::I32, &[1])?;
    let most_steps = records(problem, &scheme) * problem.sizes.max_keys.div_ceil(scheme.tiling.keys);
    let work_list = Tensor::zeros(device, DType::I32, &[arrays.work_list.capacity as usize, 4])?;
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
        walker.launch(
            stream,
            arrays.work_list.capacity as usize,
            &WalkParams { common, work_list: address(&work_list), steps: address(&steps) },
        )?;
    }
    let steps = steps.to_vec::<i32>()?;
    let steps: &[[u32; 2]] = bytemuck::cast_slice(&steps);
    let mut walked = Vec::new();
    for &[first, count, parts, _] in bytemuck::cast_slice::<i32, [u32; 4]>(&work_list.to_vec()?) {
        if parts > 0 {
            walked.push(WalkedUnit { steps: steps[first as usize..][..count as usize].to_vec(), parts });
        }
    }
    Ok(BackwardWalk { kernel: chosen.name, work_list: walked, resident_blocks: scheme.tiling.resident_blocks(&specs) })
}
