//! The plain kernel: the reference's rows, rounded.

use flashcore_runtime::{Candidate, Kernel, PORTABLE, Rank, Result, Run};

use crate::cpu::{CpuInputs, Query, write_row};
use crate::forward::reference::{self, Precision};
use crate::problem::{Call, Problem, Results};

pub(super) fn candidate<'a>() -> Candidate<'a, Problem> {
    Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, |_| Ok(Portable))
}

struct Portable;

impl Kernel<Problem> for Portable {
    unsafe fn run(&self, run: &Run, call: &Call, results: &Results) -> Result<()> {
        // SAFETY: this kernel's device is the host.
        let inputs = unsafe { CpuInputs::new(call) }?;
        // SAFETY: the results are the call's, and no task has started.
        unsafe { inputs.fill_padding(run.cpu(), results) };
        let heads = call.problem.query_heads;
        run.cpu().for_each(call.problem.sizes.sequences * heads, |task| {
            let sequence = &inputs.batch.sequence(task / heads);
            for position in 0..sequence.queries.len() {
                let query = Query { sequence, head: task % heads, position };
                let row = reference::row(&inputs, &query, Precision::Exact);
                let values: Vec<f32> = row.out.iter().map(|&value| value as f32).collect();
                // SAFETY: checked sequences do not overlap, so no other task has this row.
                unsafe { write_row(results, query.place(), &values, row.lse as f32) };
            }
        });
        Ok(())
    }
}
