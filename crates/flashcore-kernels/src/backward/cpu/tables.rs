//! The gradients of the tables that a score rule looks up.

use std::ops::Range;

use bytemuck::cast_slice;
use flashcore_runtime::cpu::{Arena, Cpu, Panel, Simd};

use crate::backward::GradientViews;
use crate::backward::fixed_point::FixedPoint;
use crate::cpu::{AcrossQueries, CpuInputs, Fragment, Places};
use crate::expression::{Evaluator, MAX_TABLES};

/// The entries that one task clears or stores: about what pays for another thread.
const ENTRIES_AT_ONCE: usize = 1 << 11;
/// The scores for each entry with which a task's own sums cost it little to clear and to hand over.
const SCORES_PER_OWN_ENTRY: usize = 4;

/// The sums of each table whose gradient is wanted.
pub(super) type TableSums<'a> = [Option<FixedPoint<'a>>; MAX_TABLES];

struct Lookup {
    table: usize,
    slope: Evaluator,
    place: Evaluator,
}

pub(super) struct Tables<'a> {
    sums: TableSums<'a>,
    lookups: Vec<Lookup>,
}

fn elements(view: &flashcore_runtime::View) -> usize {
    view.shape().iter().product()
}

fn for_each_run(cpu: &Cpu, sums: FixedPoint, task: impl Fn(Range<usize>) + Sync) {
    let runs = sums.len().div_ceil(ENTRIES_AT_ONCE);
    cpu.for_each(runs, |run| task(run * ENTRIES_AT_ONCE..sums.len().min((run + 1) * ENTRIES_AT_ONCE)));
}

impl<'a> Tables<'a> {
    pub fn bytes(gradients: &GradientViews) -> usize {
        gradients.d_tables.iter().flatten().map(|view| FixedPoint::words(elements(view)) * size_of::<i64>()).sum()
    }

    pub fn new(cpu: &Cpu, inputs: &CpuInputs, gradients: &GradientViews, arena: &mut Arena<'a>) -> Self {
        let sums =
            gradients.d_tables.map(|view| Some(FixedPoint::uncleared(arena.take(FixedPoint::words(elements(&view?))))));
        for &sums in sums.iter().flatten() {
            for_each_run(cpu, sums, |places| sums.clear(places));
        }
        let mut lookups = Vec::new();
        if let Some(bound) = &inputs.call.rules {
            for lookup in bound.rules.0.lookups.iter().filter(|lookup| sums[lookup.table].is_some()) {
                let [slope, place] = [&lookup.slope, &lookup.place].map(|routine| inputs.evaluator(routine));
                lookups.push(Lookup { table: lookup.table, slope, place });
            }
        }
        Self { sums, lookups }
    }

    #[inline(always)]
    pub fn are_wanted(&self) -> bool {
        !self.lookups.is_empty()
    }

    /// The words of the sums that a task with this many scores keeps for itself. All threads would otherwise fight over the
    /// few cache lines of a small table.
    pub fn own_words(&self, scores: usize) -> usize {
        let entries = self.sums.iter().flatten().map(|sums| sums.len()).sum();
        if entries <= scores / SCORES_PER_OWN_ENTRY { FixedPoint::words(entries) } else { 0 }
    }

    /// What a task adds to: the [`Self::own_words`] that it has, or without any the shared sums.
    pub fn sums_in<'own>(&self, mut words: &'own mut [i64]) -> TableSums<'own>
    where
        'a: 'own,
    {
        if words.is_empty() {
            return self.sums;
        }
        self.sums.map(|shared| words.split_off_mut(..FixedPoint::words(shared?.len())).map(FixedPoint::cleared))
    }

    /// Adds a task's own sums to the shared ones. Those are exact, so the order of the tasks changes nothing.
    pub fn add_own(&self, own: TableSums) {
        for (shared, own) in self.sums.iter().flatten().zip(own.into_iter().flatten()) {
            shared.add_all(own);
        }
    }

    /// Adds what one vector of rows gives. `given` has the scores that the rule was given, and `spare` room for as many
    /// twice over. `rows` of its lanes are real.
    #[inline(always)]
    pub fn add<S: Simd>(
        &self,
        simd: S,
        sums: &TableSums,
        (places, rows): (&Places, usize),
        given: &mut AcrossQueries<S>,
        gradients: &[Panel<S>],
        spare: &mut [Panel<S>],
    ) {
        const SLOPES: usize = 0;
        const PLACES: usize = 1;
        let spare = &mut spare[..given.len()];
        for lookup in &self.lookups {
            let Some(sums) = sums[lookup.table] else { continue };
            for (evaluator, vector) in [(&lookup.slope, SLOPES), (&lookup.place, PLACES)] {
                places.evaluate(simd, evaluator, given, Some(AcrossQueries { lines: spare, vector, first_key: 0 }));
            }
            for lane in 0..rows {
                let of_lane = |vector: &S::f32s| cast_slice::<_, f32>(std::slice::from_ref(vector))[lane];
                // Neighbouring scores often read the same entry, so a run of those is added at once.
                let mut place = 0;
                let mut sum = 0.0;
                for (found, gradient) in spare.iter().zip(gradients) {
                    let gradient = of_lane(&gradient[given.vector]);
                    // A hidden score's derivative may be anything.
                    if gradient == 0.0 {
                        continue;
                    }
                    let own_place = of_lane(&found[PLACES]).to_bits() as usize;
                    if own_place != place {
                        sums.add(place, sum as f32);
                        place = own_place;
                        sum = 0.0;
                    }
                    sum += f64::from(gradient * of_lane(&found[SLOPES]));
                }
                sums.add(place, sum as f32);
            }
        }
    }

    /// # Safety
    /// `gradients` is what it was made from, in host memory.
    pub unsafe fn store(&self, cpu: &Cpu, gradients: &GradientViews) {
        for (view, sums) in gradients.d_tables.iter().zip(self.sums) {
            let (Some(view), Some(sums)) = (view, sums) else { continue };
            for_each_run(cpu, sums, |places| {
                for place in places {
                    // SAFETY: the caller's promise, and a table's gradient is writable, contiguous f32.
                    unsafe { view.as_ptr().cast::<f32>().cast_mut().add(place).write(sums.total(place)) };
                }
            });
        }
    }
}
