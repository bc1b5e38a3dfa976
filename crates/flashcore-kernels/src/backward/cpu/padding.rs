//! Zeroes the rows of `d_q`, `d_k` and `d_v` that are in no sequence. Each unit takes those next to its own.

use std::ops::Range;

use flashcore_runtime::View;

use super::schedule::{Split, Unit};
use super::task::Context;
use crate::cpu::Sequence;
use crate::problem::{extents, offset};

/// Clears one share of the padding before a unit's rows, and of that after them if no sequence follows in the tensor.
///
/// # Safety
/// No other task has this unit and share.
pub(super) unsafe fn clear_around(context: &Context, unit: &Unit, share: Split) {
    let inputs = &context.rows.inputs;
    let problem = inputs.problem;
    if !problem.is_ragged() {
        return;
    }
    let index = unit.sequence.index;
    let clear_side = |gradient: &View, is_packed: bool, group: usize, rows_of: fn(&Sequence) -> Range<usize>| {
        let own = rows_of(&unit.sequence);
        let is_first = !is_packed || index == 0;
        let is_last = !is_packed || index + 1 == problem.sizes.sequences;
        let start = if is_first { 0 } else { rows_of(&inputs.batch.sequence(index - 1)).end };
        let end = if is_last { gradient.shape()[2] } else { own.end };
        let heads = unit.kv_head * group..(unit.kv_head + 1) * group;
        for rows in [start..own.start, own.end..end] {
            // SAFETY: the caller's promise, and sequences lie within the gradient's rows.
            unsafe { clear(gradient, if is_packed { 0 } else { index }, heads.clone(), share.run_of(rows)) };
        }
    };
    let gradients = context.gradients;
    clear_side(&gradients.d_q, problem.storage.packed_queries, problem.group(), |sequence| sequence.queries.clone());
    for gradient in [&gradients.d_k, &gradients.d_v] {
        clear_side(gradient, problem.storage.packed_keys, 1, |sequence| sequence.keys.clone());
    }
}

/// Clears all rows, for a batch of no sequences.
///
/// # Safety
/// No task is running.
pub(super) unsafe fn clear_all(context: &Context) {
    for gradient in [&context.gradients.d_q, &context.gradients.d_k, &context.gradients.d_v] {
        let [batches, heads, rows, _] = extents(gradient);
        for batch in 0..batches {
            // SAFETY: the caller's promise.
            unsafe { clear(gradient, batch, 0..heads, 0..rows) };
        }
    }
}

/// # Safety
/// `gradient` is writable host memory with these rows, which no other thread is using.
unsafe fn clear(gradient: &View, batch: usize, heads: Range<usize>, rows: Range<usize>) {
    let size = gradient.dtype().size();
    let columns = gradient.shape()[3];
    let stride = gradient.strides()[3];
    let (runs, run_bytes) = if stride == 1 { (1, columns * size) } else { (columns, size) };
    for head in heads {
        for row in rows.clone() {
            for run in 0..runs {
                let start = (offset(gradient, batch, head, row) + run * stride) * size;
                // SAFETY: the caller's promise, and zero bits are the value zero in every type.
                unsafe { gradient.as_ptr().cast::<u8>().cast_mut().add(start).write_bytes(0, run_bytes) };
            }
        }
    }
}
