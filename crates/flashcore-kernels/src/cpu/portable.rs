//! The plain kernel: the reference's rows, rounded.

use flashcore_runtime::cpu::Cpu;
use flashcore_runtime::{Result, Stream, ViewMut};

use super::host::{Host, Query, write_row};
use crate::{Call, Candidate, Kernel, Results, reference};

pub(super) fn candidate(cpu: &Cpu) -> Candidate<'_> {
    Candidate::portable(Vec::new(), Box::new(|| Ok(Box::new(Portable(cpu.clone())))))
}

struct Portable(Cpu);

impl Kernel for Portable {
    unsafe fn run(&self, _stream: &Stream, call: &Call, results: &Results, _: Option<&ViewMut>) -> Result<()> {
        // SAFETY: this kernel's device is the host.
        let (host, heads) = (unsafe { Host::new(call) }?, call.problem.query_heads);
        self.0.for_each(call.problem.sizes.sequences * heads, |task| {
            let sequence = &host.batch.sequence(task / heads);
            for query in (0..sequence.queries.len()).map(|position| Query { sequence, head: task % heads, position }) {
                let row = reference::row(&host, &query, None);
                let values: Vec<f32> = row.out.iter().map(|&value| value as f32).collect();
                // SAFETY: checked sequences do not overlap, so no other task has this row.
                unsafe { write_row(results, query.place(), &values, row.lse as f32) };
            }
        });
        Ok(())
    }
}
