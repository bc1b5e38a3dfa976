//! Merges partial results.

use flashcore_runtime::View;
use flashcore_runtime::cpu::{Cpu, HostArray, Scratch};

use super::{host, scores};
use crate::sequence::{extents, offset};
use crate::{Merge, Results};

/// # Safety
/// All of `merge` is host memory, and its result is writable.
pub(crate) unsafe fn merge(cpu: &Cpu, merge: &Merge) {
    const ROWS_PER_TASK: usize = 64;
    let [batches, heads, rows, columns] = extents(&merge.merged.out);
    // SAFETY: `cu_seqlens_q` is contiguous i32 with at least one entry.
    let entry = |starts: &View, at: usize| unsafe { *starts.as_ptr().cast::<i32>().add(at) } as usize;
    let covered = merge.row_starts.map_or(0..rows, |starts| entry(&starts, 0)..entry(&starts, starts.shape()[0] - 1));
    let total = batches * heads * rows;
    cpu.for_each(total.div_ceil(ROWS_PER_TASK), |task| {
        let mut scratch = Scratch::new(2 * columns * size_of::<f32>());
        let mut arena = scratch.arena();
        let (sum, values) = (arena.take::<f32>(columns), arena.take::<f32>(columns));
        for index in (task * ROWS_PER_TASK..total).take(ROWS_PER_TASK).filter(|index| covered.contains(&(index % rows)))
        {
            let (batch, head, row) = (index / rows / heads, index / rows % heads, index % rows);
            let parts = (0..merge.parts).map(|part| match part {
                0 => (merge.first, batch),
                _ => (merge.rest, (part - 1) * batches + batch),
            });
            // SAFETY: every part has the result's shape, and no other task has this row.
            unsafe {
                let lse = |(part, batch): (Results, usize)| {
                    part.lse.map_or(f32::NEG_INFINITY, |lse| HostArray::of(&lse).get(offset(&lse, batch, head, row)))
                };
                let base = scores::finite_or_zero(parts.clone().map(lse).fold(f32::NEG_INFINITY, f32::max));
                let weight_sum: f32 = parts.clone().map(|part| (lse(part) - base).exp()).sum();
                sum.fill(0.0);
                // An empty part may hold anything.
                for (part, batch) in parts.filter(|&part| lse(part) != f32::NEG_INFINITY) {
                    let share = (lse((part, batch)) - base).exp() / weight_sum;
                    HostArray::of(&part.out).read(offset(&part.out, batch, head, row), part.out.strides()[3], values);
                    sum.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += share * value);
                }
                host::write_row(&merge.merged, [batch, head, row], sum, base + weight_sum.ln());
            }
        }
    });
}
