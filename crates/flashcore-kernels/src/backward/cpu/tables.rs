//! The gradients of the tables that a score rule looks up.

use bytemuck::cast_slice;
use flashcore_runtime::cpu::{Arena, Panel, Simd};

use crate::backward::GradientViews;
use crate::backward::fixed_point::FixedPoint;
use crate::cpu::{AcrossQueries, CpuInputs, Fragment, Places};
use crate::expression::{Evaluator, MAX_TABLES};

struct Lookup {
    table: usize,
    slope: Evaluator,
    place: Evaluator,
}

pub(super) struct Tables<'a> {
    sums: [Option<FixedPoint<'a>>; MAX_TABLES],
    lookups: Vec<Lookup>,
}

fn elements(view: &flashcore_runtime::View) -> usize {
    view.shape().iter().product()
}

impl<'a> Tables<'a> {
    pub fn bytes(gradients: &GradientViews) -> usize {
        gradients.d_tables.iter().flatten().map(|view| FixedPoint::words(elements(view)) * size_of::<i64>()).sum()
    }

    pub fn new(inputs: &CpuInputs, gradients: &GradientViews, arena: &mut Arena<'a>) -> Self {
        let sums =
            gradients.d_tables.map(|view| Some(FixedPoint::cleared(arena.take(FixedPoint::words(elements(&view?))))));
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

    /// Adds what one vector of rows gives. `given` has the scores that the rule was given, and `spare` room for as many
    /// twice over. `rows` of its lanes are real.
    #[inline(always)]
    pub fn add<S: Simd>(
        &self,
        simd: S,
        (places, rows): (&Places, usize),
        given: &mut AcrossQueries<S>,
        gradients: &[Panel<S>],
        spare: &mut [Panel<S>],
    ) {
        const SLOPES: usize = 0;
        const PLACES: usize = 1;
        let spare = &mut spare[..given.len()];
        for lookup in &self.lookups {
            let Some(sums) = self.sums[lookup.table] else { continue };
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
    pub unsafe fn store(&self, gradients: &GradientViews) {
        for (view, sums) in gradients.d_tables.iter().zip(self.sums) {
            let (Some(view), Some(sums)) = (view, sums) else { continue };
            for place in 0..elements(view) {
                // SAFETY: the caller's promise, and a table's gradient is writable, contiguous f32.
                unsafe { view.as_ptr().cast::<f32>().cast_mut().add(place).write(sums.total(place)) };
            }
        }
    }
}
