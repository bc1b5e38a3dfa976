//! Launches `merge.cu`.

use flashcore_runtime::check::invalid;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Function, Operand};
use flashcore_runtime::{Candidate, Kernel, Mistake, PORTABLE, Rank, Result, Run, apply, device_struct};

use super::call::{Merge, MergeCall};
use crate::gpu::FILES;
use crate::problem::{Results, extents};

const WARPS: usize = 4;

#[apply(device_struct)]
struct DeviceResult {
    out: Operand,
    lse: Operand,
}

#[apply(device_struct)]
struct MergeParams {
    /// The `out` and `lse` of both parts, then of the result.
    parts: [DeviceResult; 2],
    merged: DeviceResult,
    chunks: Divisor,
    rows: Divisor,
    heads: Divisor,
    warps: u32,
    columns: u32,
}

pub(super) fn candidate<'a>(merge: &Merge) -> Candidate<'a, Merge> {
    let source = Source::new::<MergeParams>("merge", FILES, 32 * WARPS, 0).set_type("Element", merge.float.dtype());
    let sources = vec![source.clone()];
    Candidate::on_gpu(PORTABLE.into(), Rank::PORTABLE, sources, move |gpu| Ok(Launcher(gpu.function(&source)?)))
}

struct Launcher(Function);

impl Kernel<Merge> for Launcher {
    unsafe fn run(&self, run: &Run, call: &MergeCall, merged: &Results) -> Result<()> {
        let [batches, heads, rows, columns] = extents(&merged.out);
        let chunks = columns.div_ceil(32).max(1);
        let warps = batches * heads * rows * chunks;
        if warps == 0 {
            return Ok(());
        }
        if warps > i32::MAX as usize || columns == 0 || columns > i32::MAX as usize {
            let shape = format!("{:?}", merged.out.shape());
            return Err(invalid(Mistake::Shape, "out", "1 to 2^31 pieces of 32 columns", shape));
        }
        let [first, second, merged] = [&call.first, &call.second, merged]
            .map(|part| DeviceResult { out: Operand::of(part.out), lse: Operand::of(part.lse) });
        let params = MergeParams {
            parts: [first, second],
            merged,
            chunks: Divisor::new(chunks),
            rows: Divisor::new(rows),
            heads: Divisor::new(heads),
            warps: warps as u32,
            columns: columns as u32,
        };
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(run.stream, warps.div_ceil(WARPS), &params) }
    }
}
