//! The plain kernel: the reference's rows, rounded.

use flashcore_runtime::cpu::{Cpu, HostArray};
use flashcore_runtime::{Candidate, Kernel, PORTABLE, Rank, Result, Run, View};

use crate::backward::reference::{Reference, Sum};
use crate::backward::rows::{HostRows, write_gradient};
use crate::backward::{Backward, BackwardCall, GradientViews};
use crate::cpu::Query;
use crate::forward::reference::Precision;
use crate::problem::extents;

/// The keys that share one pass over the queries.
const KEYS_AT_ONCE: usize = 64;

pub(super) fn candidate<'a>() -> Candidate<'a, Backward> {
    Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, |_| Ok(Portable))
}

struct Portable;

fn rounded(sums: &[Sum]) -> Vec<f32> {
    sums.iter().map(|sum| sum.value as f32).collect()
}

/// # Safety
/// `gradient` is writable host memory.
unsafe fn fill_rows(cpu: &Cpu, gradient: &View, row_at: impl Fn([usize; 3]) -> Vec<Sum> + Sync) {
    let [batches, heads, rows, _] = extents(gradient);
    cpu.for_each(batches * heads * rows, |task| {
        let place = [task / rows / heads, task / rows % heads, task % rows];
        // SAFETY: the caller's promise, and each task has its own row.
        unsafe { write_gradient(gradient, place, &rounded(&row_at(place))) };
    });
}

impl Kernel<Backward> for Portable {
    unsafe fn run(&self, run: &Run, call: &BackwardCall, gradients: &GradientViews) -> Result<()> {
        // SAFETY: this kernel's device is the host.
        let rows = unsafe { HostRows::new(call) }?;
        let reference = Reference { rows: &rows, precision: Precision::Exact };
        let GradientViews { d_q, d_k, d_v, d_mask, d_sinks, d_tables } = gradients;
        let cpu = run.cpu();
        // SAFETY: the gradients are this call's.
        unsafe {
            // Rows that are in no sequence stay zero.
            for gradient in [d_q, d_k, d_v] {
                fill_rows(cpu, gradient, |_| vec![Sum::default(); gradient.shape()[3]]);
            }
            if let Some(d_mask) = d_mask {
                fill_rows(cpu, d_mask, |place| reference.d_mask(extents(d_mask), place));
            }
            if let Some(d_sinks) = d_sinks {
                fill_rows(cpu, d_sinks, |[_, head, _]| vec![reference.d_sink(head)]);
            }
            for (table, view) in d_tables.iter().enumerate() {
                let Some(view) = view else { continue };
                let values = rounded(&reference.d_table(table, view.shape().iter().product()));
                HostArray::of(view).write(0, 1, &values);
            }
        }

        let problem = &call.problem.forward;
        cpu.for_each(problem.sizes.sequences * problem.query_heads, |task| {
            let sequence = &rows.inputs.batch.sequence(task / problem.query_heads);
            for position in 0..sequence.queries.len() {
                let query = Query { sequence, head: task % problem.query_heads, position };
                // SAFETY: checked sequences do not overlap, so no other task has this row.
                unsafe { write_gradient(d_q, query.place(), &rounded(&reference.d_q(query))) };
            }
        });
        let kv_heads = problem.storage.kv_heads;
        cpu.for_each(problem.sizes.sequences * kv_heads, |task| {
            let sequence = &rows.inputs.batch.sequence(task / kv_heads);
            let all_keys: Vec<usize> = (0..sequence.keys.len()).collect();
            for keys in all_keys.chunks(KEYS_AT_ONCE) {
                for (&key, sums) in keys.iter().zip(reference.d_keys(sequence, task % kv_heads, keys)) {
                    for (gradient, sums) in [d_k, d_v].into_iter().zip(sums) {
                        // SAFETY: as above.
                        unsafe {
                            write_gradient(gradient, rows.key_place(sequence, task % kv_heads, key), &rounded(&sums))
                        };
                    }
                }
            }
        });
        Ok(())
    }
}
