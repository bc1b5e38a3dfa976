//! Turns a call with selected keys into one that any kernel can run: each query becomes a sequence of its own, whose
//! keys are those that it has selected within its window. What else depends on a key's place becomes a bias.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use flashcore_runtime::cpu::{Cpu, Scratch};
use flashcore_runtime::{Float, Result, View};

use super::batch::SelectedRows;
use super::block::Block;
use super::call::{CpuInputs, Query};
use super::configuration::Shared;
use super::rows::{Rows, TILE_KEYS};
use crate::problem::{Call, MaskType, Problem, Scoring, Sizes, Storage};

/// The indices that one task reads: a few microseconds of work.
const TASK_INDICES: usize = 4096;

/// The rules of the call that a selection was made from, if any of them depends on a key's place.
#[derive(Clone, Copy)]
pub(crate) struct Biases<'a>(&'a CpuInputs<'a>);

/// Checks any selected keys, and calls `run` with a call that stands for that of `inputs` and selects none.
pub(crate) fn with_selection(
    inputs: &CpuInputs,
    cpu: &Cpu,
    run: impl FnOnce(&CpuInputs, Option<Biases>) -> Result<()>,
) -> Result<()> {
    let problem = inputs.problem;
    let Some(slots) = problem.selected_keys else { return run(inputs, None) };
    let queries = problem.query_batches() * problem.sizes.query_rows;
    let query_words = SelectedRows::words(slots);
    let mut scratch = Scratch::try_new(queries.saturating_mul(query_words * size_of::<u32>()))?;
    let words = scratch.arena().take::<u32>(queries * query_words);
    let shared = Shared(words.as_mut_ptr());
    let is_refused = AtomicBool::new(false);
    let task_queries = TASK_INDICES.div_ceil(query_words);
    cpu.for_each(queries.div_ceil(task_queries), |task| {
        for query in task * task_queries..queries.min((task + 1) * task_queries) {
            // SAFETY: no other task has this query's words.
            let words = unsafe { shared.part(query * query_words, query_words) };
            SelectedRows::set_empty(words);
            let Some((sequence, position)) = &inputs.batch.query_at(query) else { continue };
            if SelectedRows::set(words, sequence, |rows| inputs.list_selected_rows(sequence, *position, rows)).is_err()
            {
                is_refused.store(true, Ordering::Relaxed);
            }
        }
    });
    if is_refused.into_inner() {
        // This names the first fault, whichever thread met one.
        inputs.expect_indices_in_range()?;
    }
    let rows = SelectedRows::new(words, slots);

    let has_biases = problem.scoring.has_masks() || problem.scoring.alibi || problem.scoring.draft_mask;
    let call = call_of_single_queries(inputs.call, queries, has_biases);
    run(
        &CpuInputs { problem: &call.problem, batch: inputs.batch.selecting(&rows), call: &call },
        has_biases.then_some(Biases(inputs)),
    )
}

fn call_of_single_queries<'a>(call: &Call<'a>, queries: usize, has_biases: bool) -> Call<'a> {
    let problem = &call.problem;
    let scoring = Scoring {
        window: [None; 2],
        mask: has_biases.then_some(MaskType::Additive(Float::F32)),
        block_mask: None,
        alibi: false,
        draft_mask: false,
        rules: None,
        ..problem.scoring
    };
    let max_keys = problem.selected_keys.unwrap_or(0);
    let mut single = *call;
    single.problem = Problem {
        storage: Storage { packed_queries: false, ..problem.storage },
        scoring,
        sizes: Sizes { sequences: queries, query_rows: 1, max_queries: 1, max_keys },
        ..*problem
    };
    single.mask = None;
    single.block_mask = None;
    single.full_blocks = None;
    single.rules = None;
    single.alibi_slopes = None;
    single.serving.draft_mask = None;
    single
}

impl Biases<'_> {
    /// What they add to the scores of a block of `selecting` at some of its keys. The result points into `memory`.
    ///
    /// # Safety
    /// The result is not used once `memory` has changed.
    #[cold]
    pub unsafe fn of(self, selecting: &CpuInputs, block: &Block, keys: &Range<usize>, memory: &mut Vec<f32>) -> Rows {
        let Self(inputs) = self;
        let sequence = &inputs.batch.sequence(block.sequence.index);
        let position = block.sequence.queries.start.wrapping_sub(sequence.queries.start);
        memory.clear();
        memory.resize(block.len() * TILE_KEYS, f32::NEG_INFINITY);
        block.for_each(|row, Query { head, .. }| {
            let query = Query { sequence, head, position };
            for (slot, bias) in keys.clone().zip(&mut memory[row * TILE_KEYS..]) {
                let key = selecting.batch.row_of_key(block.sequence, slot).wrapping_sub(sequence.keys.start);
                // The lengths have been read again.
                if position < sequence.queries.len() && key < sequence.keys.len() {
                    let distance = (key as isize).abs_diff(inputs.diagonal(sequence, position)) as f32;
                    *bias = inputs.bias(&query, key) - inputs.slope(&query) * distance;
                }
            }
        });
        let view = View::from_slice(memory, &[1, 1, block.len(), TILE_KEYS]).expect("the memory has this shape");
        // SAFETY: the caller's promise, and the view has these rows.
        unsafe { Rows::evenly_spaced(&view, 0, TILE_KEYS, block.len(), 0..keys.len()) }
    }
}
