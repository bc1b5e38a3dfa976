//! Launches `merge.cu`.

use flashcore_runtime::check::invalid;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Function, Operand};
use flashcore_runtime::{DType, Mistake, Result, Stream};

use super::FILES;
use crate::Merge;
use crate::sequence::extents;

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

pub(crate) fn source(part: DType, output: DType) -> Source {
    Source::new::<MergeParams>("merge", FILES, 32 * WARPS, 0).set_type("Part", part).set_type("Output", output)
}

/// # Safety
/// The function was compiled for the types of `merge`, all of which is on the stream's GPU.
pub(crate) unsafe fn launch(function: &Function, stream: &Stream, merge: &Merge) -> Result<()> {
    let [batches, heads, rows, columns] = extents(&merge.merged.out);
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
            format!("{:?}", merge.merged.out.shape()),
        ));
    }
    let params = MergeParams {
        results: [merge.first, merge.rest, merge.merged]
            .map(|results| [Operand::of(results.out), Operand::of(results.lse)]),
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
