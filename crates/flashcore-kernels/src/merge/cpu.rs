//! Merges partial results in host memory.

use std::ops::Range;

use flashcore_runtime::cpu::{Cpu, HostArray, Scratch};
use flashcore_runtime::{Candidate, Kernel, PORTABLE, Result, Run};

use super::call::{Merge, MergeCall};
use crate::host::write_row;
use crate::problem::{Results, extents, offset};

/// Enough work to be worth handing to another thread.
const ROWS_PER_TASK: usize = 64;

pub(super) fn candidate<'a>() -> Candidate<'a, Merge> {
    Candidate::on_cpu(PORTABLE.into(), f64::INFINITY, |_| Ok(MergeRows))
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
pub(crate) unsafe fn merge(cpu: &Cpu, call: &MergeCall, merged: &Results) {
    let [batches, heads, rows, columns] = extents(&merged.out);
    // SAFETY: the caller's promise.
    let covered = unsafe { covered_rows(call, rows) };
    let total = batches * heads * rows;
    cpu.for_each(total.div_ceil(ROWS_PER_TASK), |task| {
        let mut scratch = Scratch::new(2 * columns * size_of::<f32>());
        let mut arena = scratch.arena();
        let buffers = &mut [arena.take::<f32>(columns), arena.take::<f32>(columns)];
        for index in (task * ROWS_PER_TASK..total).take(ROWS_PER_TASK) {
            if covered.contains(&(index % rows)) {
                // SAFETY: the caller's promise, and no other task has this row.
                unsafe { merge_row(call, merged, [index / rows / heads, index / rows % heads, index % rows], buffers) };
            }
        }
    });
}

/// # Safety
/// All of `call` is host memory.
unsafe fn covered_rows(call: &MergeCall, rows: usize) -> Range<usize> {
    let Some(starts) = call.row_starts else { return 0..rows };
    // SAFETY: `cu_seqlens_q` is contiguous i32 with at least one entry.
    let entry = |at: usize| unsafe { *starts.as_ptr().cast::<i32>().add(at) } as usize;
    entry(0)..entry(starts.shape()[0] - 1)
}

/// # Safety
/// As for [`merge`], and no other thread is writing this row.
unsafe fn merge_row(call: &MergeCall, merged: &Results, place: [usize; 3], [sum, values]: &mut [&mut [f32]; 2]) {
    let [batch, head, row] = place;
    let batches = merged.out.shape()[0];
    let part =
        |index: usize| if index == 0 { (&call.first, batch) } else { (&call.rest, (index - 1) * batches + batch) };
    let lse_of = |index: usize| {
        let (results, batch) = part(index);
        // SAFETY: every part has the result's shape.
        results.lse.map_or(f32::NEG_INFINITY, |lse| unsafe { HostArray::of(&lse).get(offset(&lse, batch, head, row)) })
    };
    let peak = (0..call.parts).map(lse_of).fold(f32::NEG_INFINITY, f32::max);
    let base = if peak == f32::NEG_INFINITY { 0.0 } else { peak };
    let total_weight: f32 = (0..call.parts).map(|index| (lse_of(index) - base).exp()).sum();
    sum.fill(0.0);
    // An empty part may hold anything.
    for index in (0..call.parts).filter(|&index| lse_of(index) != f32::NEG_INFINITY) {
        let (Results { out, .. }, batch) = part(index);
        let share = (lse_of(index) - base).exp() / total_weight;
        // SAFETY: as above.
        unsafe { HostArray::of(out).read(offset(out, batch, head, row), out.strides()[3], values) };
        for (sum, value) in sum.iter_mut().zip(&**values) {
            *sum += share * value;
        }
    }
    // SAFETY: the caller's promise.
    unsafe { write_row(merged, place, sum, base + total_weight.ln()) };
}
