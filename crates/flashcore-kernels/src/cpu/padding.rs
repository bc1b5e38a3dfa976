//! The rows of the results that are no sequence's valid queries. `padding.cuh` is the GPU's.

use flashcore_runtime::cpu::Cpu;

use super::call::{CpuInputs, write_row};
use crate::problem::{MAX_HEAD_DIM, Results};

/// The values of the results that one task looks after, which pay for handing it to another thread.
const TASK_VALUES: usize = 1 << 15;

impl CpuInputs<'_> {
    /// Gives them zeros and an `lse` of -∞, if the call asks for that.
    ///
    /// # Safety
    /// `results` is the call's, in host memory that no other thread is writing.
    pub unsafe fn fill_padding(&self, cpu: &Cpu, results: &Results) {
        static ZEROS: [f32; MAX_HEAD_DIM] = [0.0; _];
        let problem = self.problem;
        // Rows count through all batches of `q`.
        let batch_rows = problem.sizes.query_rows;
        let rows = problem.query_batches() * batch_rows;
        let padded_rows = rows.saturating_sub(self.batch.total_queries);
        if !self.call.fills_padding || padded_rows == 0 {
            return;
        }
        let zeros = &ZEROS[..problem.storage.value_dim];
        let row_values = (problem.query_heads * zeros.len()).max(1);
        let task_rows = if padded_rows * row_values <= TASK_VALUES { rows } else { TASK_VALUES.div_ceil(row_values) };
        cpu.for_each(rows.div_ceil(task_rows), |task| {
            let mut row = task * task_rows;
            while row < rows.min((task + 1) * task_rows) {
                if let Some((sequence, position)) = self.batch.query_at(row) {
                    row += sequence.queries.len() - position;
                    continue;
                }
                for head in 0..problem.query_heads {
                    // SAFETY: the caller's promise, and the row is within the batches', and this task's alone.
                    unsafe { write_row(results, [row / batch_rows, head, row % batch_rows], zeros, f32::NEG_INFINITY) };
                }
                row += 1;
            }
        });
    }
}
