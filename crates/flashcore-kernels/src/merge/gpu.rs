//! Launches `merge.cu`.

use flashcore_runtime::check::invalid;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Function, Operand};
use flashcore_runtime::{Candidate, Float, Kernel, Mistake, PORTABLE, Result, Run, Stream};

use super::call::{Merge, MergeCall};
use crate::device::FILES;
use crate::problem::{Results, extents};

const WARPS: usize = 4;

#[repr(C)]
struct MergeParams {
    results: [[Operand; 2]; 3],
    row_starts: u64,
    chunks_rows_heads: [Divisor; 3],
    warps: u32,
    parts: u32,
    batches: u32,
    columns: u32,
    sequences: u32,
}

pub(super) fn candidate<'a>(&Merge { float }: &Merge) -> Candidate<'a, Merge> {
    let build =
        move |gpu: &std::sync::Arc<flashcore_runtime::cuda::Gpu>| Ok(Launcher(gpu.function(&source(float, float))?));
    Candidate::on_gpu(PORTABLE.into(), f64::INFINITY, vec![source(float, float)], build)
}

struct Launcher(Function);

impl Kernel<Merge> for Launcher {
    unsafe fn run(&self, run: &Run, call: &MergeCall, merged: &Results) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { launch(&self.0, run.stream, call, merged) }
    }
}

pub(crate) fn source(part: Float, output: Float) -> Source {
    Source::new::<MergeParams>("merge", FILES, 32 * WARPS, 0)
        .set_type("Part", part.dtype())
        .set_type("Output", output.dtype())
}

/// # Safety
/// The function was compiled for the types of `merge`, all of which is on the stream's GPU.
pub(crate) unsafe fn launch(function: &Function, stream: &Stream, merge: &MergeCall, merged: &Results) -> Result<()> {
    let [batches, heads, rows, columns] = extents(&merged.out);
    let chunks = columns.div_ceil(32).max(1);
    let warps = batches * heads * rows * chunks;
    if warps == 0 {
        return Ok(());
    }
    if warps > i32::MAX as usize || columns == 0 || columns > i32::MAX as usize {
        return Err(invalid(
            Mistake::Shape,
            "out",
            "1 to 2^31 pieces of 32 columns",
            format!("{:?}", merged.out.shape()),
        ));
    }
    let params = MergeParams {
        results: [merge.first, merge.rest, *merged].map(|results| [Operand::of(results.out), Operand::of(results.lse)]),
        row_starts: merge.row_starts.map_or(0, |starts| starts.as_ptr() as u64),
        chunks_rows_heads: [chunks, rows, heads].map(Divisor::new),
        warps: warps as u32,
        parts: merge.parts as u32,
        batches: batches as u32,
        columns: columns as u32,
        sequences: merge.row_starts.map_or(0, |starts| starts.shape()[0] as u32 - 1),
    };
    // SAFETY: the caller's promise.
    unsafe { function.launch(stream, warps.div_ceil(WARPS), &params) }
}
