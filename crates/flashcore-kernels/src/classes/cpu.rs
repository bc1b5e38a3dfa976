//! Classes blocks on the CPU, a tile at a time.

use std::ops::Range;

use flashcore_runtime::cpu::{Cpu, Isa, Simd, WithSimd};
use flashcore_runtime::{Candidate, Kernel, Rank, Result, Run, View};

use super::call::{Classify, ClassifyCall};
use crate::cpu::{MAX_ROWS, Places, TILE_KEYS};
use crate::expression::{Evaluator, RowRun};

pub(super) fn candidate<'a>(cpu: &Cpu) -> Candidate<'a, Classify> {
    let isa = cpu.isas()[0];
    Candidate::on_cpu(format!("{}_classify", isa.name()), Rank::preferred(1.0), move |_| Ok(Tiled(isa)))
}

struct Tiled(Isa);

impl Kernel<Classify> for Tiled {
    unsafe fn run(&self, run: &Run, call: &ClassifyCall, results: &[View; 2]) -> Result<()> {
        let routine = call.bound.rules.0.mask.as_ref().expect("the call was checked to have a mask");
        // SAFETY: this kernel's device is the host.
        let mask = &unsafe { Evaluator::new(routine, &call.bound) };
        let [sequences, heads, rows, columns] = call.shape;
        let span = |axis: usize, index: usize| {
            index * call.block[axis]..call.lengths[axis].min((index + 1) * call.block[axis])
        };
        let scores_each = call.block[0].min(call.lengths[0]).saturating_mul(call.block[1].min(call.lengths[1]));
        run.cpu().for_each_run(sequences * heads * rows * columns, scores_each, |blocks| {
            for block in blocks {
                let row = block / columns;
                let [sequence, head] = [row / rows / heads, row / rows % heads];
                let look = Look { mask, sequence, head, queries: span(0, row % rows), keys: span(1, block % columns) };
                for (view, value) in results.iter().zip(self.0.run(look)) {
                    // SAFETY: the results are contiguous, writable bytes, and no other task has this block.
                    unsafe { view.as_ptr().cast::<u8>().cast_mut().add(block).write(value.into()) };
                }
            }
        });
        Ok(())
    }
}

/// Finds whether the mask shows any score of one block, and all.
struct Look<'a> {
    mask: &'a Evaluator,
    sequence: usize,
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

impl WithSimd for Look<'_> {
    type Output = [bool; 2];

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> [bool; 2] {
        let Self { mask, sequence, head, queries, keys } = self;
        let mut shows_any = false;
        let mut shows_all = true;
        for first_query in queries.clone().step_by(MAX_ROWS) {
            let heads = [f32::from_bits(head as u32); MAX_ROWS];
            let positions = std::array::from_fn(|row| f32::from_bits((first_query + row) as u32));
            let rows = Some(RowRun { first_head: head, heads: 1, first_row: first_query });
            for first_key in keys.clone().step_by(TILE_KEYS) {
                let real_keys = u64::MAX >> (first_key + TILE_KEYS).saturating_sub(keys.end);
                let visible = &mut [real_keys; MAX_ROWS][..MAX_ROWS.min(queries.end - first_query)];
                Places { sequence, heads, queries: positions, rows, first_key }.apply_mask(simd, mask, visible);
                shows_any |= visible.iter().any(|&row| row != 0);
                shows_all &= visible.iter().all(|&row| row == real_keys);
                if shows_any && !shows_all {
                    return [true, false];
                }
            }
        }
        [shows_any, shows_all]
    }
}
