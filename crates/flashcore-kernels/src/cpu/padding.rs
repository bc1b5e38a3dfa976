//! The rows of the results that are no sequence's valid queries. `padding.cuh` is the GPU's.

use std::ops::Range;

use super::call::{CpuInputs, write_row};
use crate::problem::{MAX_HEAD_DIM, Results};

impl CpuInputs<'_> {
    /// Gives them zeros and an `lse` of -∞, if the call asks for that.
    ///
    /// # Safety
    /// `results` is the call's, in host memory that no other thread is writing.
    pub unsafe fn fill_padding(&self, results: &Results) {
        static ZEROS: [f32; MAX_HEAD_DIM] = [0.0; _];
        let problem = self.problem;
        if !self.call.fills_padding {
            return;
        }
        let zeros = &ZEROS[..problem.storage.value_dim];
        // Rows count through all batches of `q`.
        let batch_rows = problem.sizes.query_rows;
        let fill = |rows: Range<usize>| {
            for row in rows {
                for head in 0..problem.query_heads {
                    // SAFETY: the caller's promise, and sequences lie within the batches' rows.
                    unsafe { write_row(results, [row / batch_rows, head, row % batch_rows], zeros, f32::NEG_INFINITY) };
                }
            }
        };
        let mut end = 0;
        for index in 0..problem.sizes.sequences {
            let sequence = self.batch.sequence(index);
            let rows_before = sequence.query_batch * batch_rows;
            fill(end..rows_before + sequence.queries.start);
            end = rows_before + sequence.queries.end;
        }
        fill(end..problem.query_batches() * batch_rows);
    }
}
