//! Merges a caller's two results in host memory. The CPU's own splits never come here.

use flashcore_runtime::cpu::{Cpu, HostArray, Scratch};
use flashcore_runtime::{Candidate, Kernel, PORTABLE, Rank, Result, Run};

use super::call::{Merge, MergeCall};
use crate::cpu::{PartialOutput, SoftmaxStats};
use crate::problem::{Results, extents, offset};

/// Enough work to be worth handing to another thread.
const ROWS_PER_TASK: usize = 64;

pub(super) fn candidate<'a>() -> Candidate<'a, Merge> {
    Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, |_| Ok(MergeRows))
}

struct MergeRows;

impl Kernel<Merge> for MergeRows {
    unsafe fn run(&self, run: &Run, call: &MergeCall, merged: &Results) -> Result<()> {
        // SAFETY: this kernel's device is the host.
        unsafe { merge(run.cpu(), call, merged) };
        Ok(())
    }
}

/// # Safety
/// All of `call` is host memory, and `merged` is its writable result.
unsafe fn merge(cpu: &Cpu, call: &MergeCall, merged: &Results) {
    let [batches, heads, rows, columns] = extents(&merged.out);
    let all_rows = batches * heads * rows;
    cpu.for_each(all_rows.div_ceil(ROWS_PER_TASK), |task| {
        let mut scratch = Scratch::new(PartialOutput::len(columns) * size_of::<f64>() + columns * size_of::<f32>());
        let mut arena = scratch.arena();
        let mut partial = PartialOutput(arena.take(PartialOutput::len(columns)));
        let values = arena.take::<f32>(columns);
        for index in (task * ROWS_PER_TASK..all_rows).take(ROWS_PER_TASK) {
            let place = [index / rows / heads, index / rows % heads, index % rows];
            partial.0.fill(0.0);
            // SAFETY: the caller's promise. Both parts have the result's shape, and no other task has this row.
            unsafe {
                for part in [&call.first, &call.second] {
                    // FlashAttention marks a row that saw no key by +∞.
                    if lse_of(part, place) != f32::INFINITY {
                        add_row(part, place, &mut partial, values);
                    }
                }
                partial.finish(None, merged, place, values);
            }
        }
    });
}

/// # Safety
/// `part` is host memory that has this row.
unsafe fn lse_of(part: &Results, [batch, head, row]: [usize; 3]) -> f32 {
    let Some(lse) = &part.lse else { return f32::NEG_INFINITY };
    // SAFETY: the caller's promise.
    unsafe { HostArray::of(lse).get(offset(lse, batch, head, row)) }
}

/// # Safety
/// `part` is host memory that has this row, of as many columns as `spare`.
pub(crate) unsafe fn add_row(part: &Results, place: [usize; 3], partial: &mut PartialOutput, spare: &mut [f32]) {
    let [batch, head, row] = place;
    let out = &part.out;
    // SAFETY: the caller's promise.
    unsafe {
        HostArray::of(out).read(offset(out, batch, head, row), out.strides()[3], spare);
        partial.add(SoftmaxStats::of_logit(lse_of(part, place)), spare);
    }
}
