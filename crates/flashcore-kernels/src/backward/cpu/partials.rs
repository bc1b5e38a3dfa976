//! The partial sums that the splits of a unit leave, in f32, and their merge into the gradients.

use std::marker::PhantomData;

use flashcore_runtime::cpu::{Isa, Scratch, Simd, Stored, WithSimd};

use super::product::Matrix;
use super::schedule::{Schedule, Split};
use super::task::{Context, Task};
use crate::cpu::Shared;

/// The rows of one merge. They are few, so that a short unit has merges for many threads.
const MERGED_ROWS: usize = 16;

/// The partial sums of one gradient of one unit.
#[derive(Clone, Copy)]
struct Form {
    splits: usize,
    /// 0 if there is only one split.
    rows: usize,
    /// The values of a row, which fill whole vectors.
    pitch: usize,
}

impl Form {
    /// Those of `d_q`, `d_k` and `d_v`.
    fn all(context: &Context, schedule: &Schedule) -> [Self; 3] {
        let sizes = context.sizes;
        let query_rows = schedule.most_queries * context.rows.inputs.problem.group();
        [
            (schedule.key_splits, query_rows, sizes.key),
            (schedule.query_splits, schedule.most_keys, sizes.key),
            (schedule.query_splits, schedule.most_keys, sizes.value),
        ]
        .map(|(splits, rows, width)| Self {
            splits,
            rows: if splits > 1 { rows } else { 0 },
            pitch: width.strips.pitch * sizes.lanes,
        })
    }

    fn values(&self) -> usize {
        self.splits * self.rows * self.pitch
    }
}

/// Room for one unit of each chain.
pub(super) struct Partials<'a> {
    schedule: &'a Schedule<'a>,
    forms: [Form; 3],
    memory: Shared<f32>,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a> Partials<'a> {
    pub fn values(context: &Context, schedule: &Schedule) -> usize {
        schedule.chains() * Form::all(context, schedule).iter().map(Form::values).sum::<usize>()
    }

    /// `memory` has [`Self::values`].
    pub fn new(context: &Context, schedule: &'a Schedule<'a>, memory: &'a mut [f32]) -> Self {
        Self { schedule, forms: Form::all(context, schedule), memory: Shared(memory.as_mut_ptr()), borrow: PhantomData }
    }

    fn matrix(&self, chain: usize, gradient: usize, split: usize) -> Matrix {
        let values = |forms: &[Form]| forms.iter().map(Form::values).sum::<usize>();
        let Form { rows, pitch, .. } = self.forms[gradient];
        let first = chain * values(&self.forms) + values(&self.forms[..gradient]) + split * rows * pitch;
        Matrix { first: self.memory.0.wrapping_add(first), pitch }
    }

    /// The value of [`Task::partials`].
    pub fn of(&self, chain: usize, bands: Split, tiles: Split) -> [Option<Matrix>; 3] {
        let splits = [tiles, bands, bands];
        std::array::from_fn(|at| (splits[at].count > 1).then(|| self.matrix(chain, at, splits[at].index)))
    }

    /// The merges of each chain. One takes a run of rows of each gradient.
    pub fn merges(&self) -> usize {
        self.forms[0].rows.max(self.forms[1].rows).div_ceil(MERGED_ROWS)
    }

    /// Adds up the splits of some rows in order, and stores them. `whole` is the task of the chain's whole unit.
    ///
    /// # Safety
    /// The unit's splits have ended, and no other thread has this merge.
    pub unsafe fn merge(&self, isa: Isa, whole: &Task, chain: usize, index: usize) {
        isa.run(Merge { partials: self, whole, chain, first_row: index * MERGED_ROWS });
    }
}

struct Merge<'a> {
    partials: &'a Partials<'a>,
    whole: &'a Task<'a>,
    chain: usize,
    first_row: usize,
}

impl WithSimd for Merge<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { partials, whole, chain, first_row } = self;
        let sequence = &whole.unit.sequence;
        let [query_splits, key_splits] = partials.schedule.splits_of(whole.unit);
        let query_rows = sequence.queries.len() * whole.context.rows.inputs.problem.group();
        let keys = sequence.keys.len();
        let all = [(key_splits, query_rows), (query_splits, keys), (query_splits, keys)];
        for (gradient, (splits, all_rows)) in all.into_iter().enumerate() {
            let rows = first_row..all_rows.min(first_row + MERGED_ROWS);
            if splits == 1 || rows.is_empty() {
                continue;
            }
            let pitch = partials.forms[gradient].pitch / S::F32_LANES;
            let mut scratch = Scratch::new(MERGED_ROWS * pitch * size_of::<S::f32s>());
            let totals = scratch.arena().take::<S::f32s>(rows.len() * pitch);
            totals.fill(simd.splat_f32s(0.0));
            for split in 0..splits {
                let sums = partials.matrix(chain, gradient, split).skip_rows(first_row);
                for (at, total) in totals.iter_mut().enumerate() {
                    // SAFETY: each split has ended, and has room for the unit's rows, which follow one another.
                    *total = simd.add_f32s(*total, unsafe { f32::load::<S>(sums.vector::<S>(0, at)) });
                }
            }
            let output = match gradient {
                0 => whole.d_q::<S>(&whole.block(rows)),
                1 => whole.d_k::<S>(&rows),
                _ => whole.d_v::<S>(&rows),
            };
            // SAFETY: no other merge has these rows.
            unsafe { output.store(simd, totals, pitch) };
        }
    }
}
