//! The tuned CPU kernel: its configurations, and a run.

use std::ops::Range;
use std::sync::OnceLock;

use flashcore_runtime::cpu::{Cpu, Isa, Scratch, Simd, WithSimd, outlined};
use flashcore_runtime::{Candidate, Error, Kernel, Result, Run, Scope};

use super::mask_sums::MaskSums;
use super::panels::Sizes;
use super::partials::Partials;
use super::schedule::{Schedule, Split, Unit, long_work, work_of};
use super::tables::Tables;
use super::task::{Context, Task};
use super::{band, padding, short};
use crate::backward::fixed_point::FixedPoint;
use crate::backward::rows::{HostRows, write_gradient};
use crate::backward::{Backward, BackwardCall, GradientViews};
use crate::cpu::{Configuration, MaskSummary, Rules, Shared, Visibility};

/// The rows of a band. It holds five matrices where the forward pass holds two.
const USUAL_HEIGHT: usize = 192;
/// The entries of copies of a mask's gradient that one task adds up: about what pays for another thread.
const MERGED_ENTRIES: usize = 1 << 15;

pub(super) fn candidates<'a>(problem: &Backward, cpu: &Cpu, scope: Scope) -> Vec<Candidate<'a, Backward>> {
    let float = problem.forward.storage.float;
    let all = Configuration::all(cpu, scope, "backward", |isa| (isa.packings(float), USUAL_HEIGHT));
    all.into_iter().map(|(name, rank, kernel)| Candidate::on_cpu(name, rank, move |_| Ok(Tiled(kernel)))).collect()
}

struct Tiled(Configuration);

impl Kernel<Backward> for Tiled {
    unsafe fn run(&self, run: &Run, call: &BackwardCall, gradients: &GradientViews) -> Result<()> {
        // SAFETY: this kernel's device is the host.
        let rows = &unsafe { HostRows::new(call) }?;
        let inputs = &rows.inputs;
        let cpu = run.cpu();
        let survey_bytes = MaskSummary::bytes(inputs);
        let sink_words = gradients.d_sinks.map_or(0, |_| FixedPoint::words(inputs.problem.query_heads));
        let sum_bytes = Tables::bytes(gradients) + sink_words * size_of::<i64>();
        let mut scratch = Scratch::try_new(survey_bytes.saturating_add(sum_bytes))?;
        let mut arena = scratch.arena();
        let slope = inputs.problem.scoring.rules.and_then(|rules| rules.0.slope.as_ref());
        let context = &Context {
            rows,
            sizes: Sizes::new(inputs, self.0.packing, self.0.isa.lanes()),
            rules: Rules::new(inputs),
            slope: slope.map(|routine| inputs.evaluator(routine)),
            visibility: Visibility::new(inputs, arena.take(survey_bytes)),
            tables: Tables::new(cpu, inputs, gradients, &mut arena),
            d_sinks: gradients.d_sinks.map(|_| FixedPoint::cleared(arena.take(sink_words))),
            gradients,
        };
        let sequences = inputs.problem.sizes.sequences;
        if sequences == 0 {
            // SAFETY: no task is running.
            unsafe { padding::clear_all(context) };
        }

        let long_work = long_work(rows, cpu.threads());
        self.compute(cpu, context, 0..sequences, long_work.unwrap_or(usize::MAX))?;
        if let Some(long_work) = long_work {
            for index in (0..sequences).filter(|&index| work_of(inputs, &inputs.batch.sequence(index)) > long_work) {
                self.compute(cpu, context, index..index + 1, usize::MAX)?;
            }
        }

        // SAFETY: the gradients are this call's, and no task is running.
        unsafe {
            context.tables.store(cpu, gradients);
            if let (Some(d_sinks), Some(sums)) = (&gradients.d_sinks, context.d_sinks) {
                for head in 0..inputs.problem.query_heads {
                    write_gradient(d_sinks, [0, head, 0], &[sums.total(head)]);
                }
            }
        }
        Ok(())
    }
}

impl Tiled {
    /// Computes those of `sequences` whose units have at most this much work.
    fn compute(&self, cpu: &Cpu, context: &Context, sequences: Range<usize>, most_work: usize) -> Result<()> {
        let d_mask = context.gradients.d_mask.as_ref().map(MaskSums::of);
        let schedule = Schedule::new(context.rows, d_mask, (sequences, most_work), cpu.threads(), self.0.height);
        let copied_entries = d_mask.map_or(0, |d_mask| (schedule.copies - 1) * d_mask.entries());
        let partial_values = Partials::values(context, &schedule);
        let mut scratch = Scratch::try_new((copied_entries + partial_values) * size_of::<f32>())?;
        let mut arena = scratch.arena();
        let copies = Shared(arena.take(copied_entries).as_mut_ptr());
        let partials = Partials::new(context, &schedule, arena.take(partial_values));
        let pass =
            Pass { isa: self.0.isa, cpu, context, schedule: &schedule, d_mask, copies, failure: OnceLock::new() };
        if schedule.query_splits * schedule.key_splits == 1 {
            pass.compute_chains();
        } else {
            pass.compute_splits(&partials);
        }
        pass.merge_copies();
        pass.failure.into_inner().map_or(Ok(()), Err)
    }
}

/// The tasks of one schedule.
struct Pass<'a> {
    isa: Isa,
    cpu: &'a Cpu,
    context: &'a Context<'a>,
    schedule: &'a Schedule<'a>,
    d_mask: Option<MaskSums>,
    /// The other copies of that, one after another.
    copies: Shared<f32>,
    failure: OnceLock<Error>,
}

impl<'a> Pass<'a> {
    /// Neighbouring tasks go to one thread, as they did in the forward pass, whose rows its cache may still hold.
    fn for_each(&self, tasks: usize, task: impl Fn(usize) + Sync) {
        if self.schedule.is_threaded {
            self.cpu.for_each_in_shares(tasks, task);
        } else {
            (0..tasks).for_each(task);
        }
    }

    /// The sums that a chain adds the mask's gradient to.
    fn mask_sums(&self, chain: usize) -> Option<MaskSums> {
        let d_mask = self.d_mask?;
        let [copy, ..] = self.schedule.place(chain);
        Some(if copy == 0 { d_mask } else { d_mask.copy_at(self.copies.0.wrapping_add((copy - 1) * d_mask.entries())) })
    }

    /// Zeroes a share of the rows of a chain's entries of those.
    fn clear_mask_sums(&self, chain: usize, share: Split) {
        let Some(sums) = self.mask_sums(chain) else { return };
        let [_, sequence, kv_head] = self.schedule.place(chain);
        let group = if sums.shape[1] == 1 { 1 } else { self.context.rows.inputs.problem.group() };
        // SAFETY: no other chain has these entries, and none of this chain's units has started.
        unsafe { sums.clear(sequence, kv_head * group..(kv_head + 1) * group, share.run_of(0..sums.shape[2])) };
    }

    /// All of a unit.
    fn task(&self, chain: usize, unit: &'a Unit) -> Task<'a> {
        Task {
            context: self.context,
            unit,
            bands: Split::WHOLE,
            band_positions: self.schedule.band_positions,
            tiles: Split::WHOLE,
            d_mask: self.mask_sums(chain),
            partials: [None; 3],
            next: None,
        }
    }

    fn run(&self, task: &Task) {
        if let Err(error) = self.isa.run(task) {
            drop(self.failure.set(error));
        }
    }

    fn compute_chains(&self) {
        let schedule = self.schedule;
        let steps = schedule.steps();
        let rows = schedule.most_queries * self.context.rows.inputs.problem.group();
        let looks_ahead = short::prefetches(rows, schedule.most_keys);
        let compute_chain = |chain: usize| {
            self.clear_mask_sums(chain, Split::WHOLE);
            for step in 0..steps {
                let Some(unit) = &schedule.unit(chain, step) else { continue };
                let [next_chain, next_step] = if step + 1 < steps { [chain, step + 1] } else { [chain + 1, 0] };
                let next = if looks_ahead { schedule.unit(next_chain, next_step) } else { None };
                // SAFETY: no other task has this unit.
                unsafe { padding::clear_around(self.context, unit, Split::WHOLE) };
                self.run(&Task { next: next.as_ref(), ..self.task(chain, unit) });
            }
        };
        let size = schedule.chains_per_task;
        self.for_each(schedule.chains().div_ceil(size), |task| {
            (task * size..schedule.chains().min((task + 1) * size)).for_each(compute_chain);
        });
    }

    /// One unit of each chain at a time.
    fn compute_splits(&self, partials: &Partials) {
        let schedule = self.schedule;
        let splits = schedule.query_splits * schedule.key_splits;
        let share = |index: usize| Split { index: index % splits, count: splits };
        if self.d_mask.is_some() {
            self.for_each(schedule.chains() * splits, |index| self.clear_mask_sums(index / splits, share(index)));
        }
        for step in 0..schedule.steps() {
            self.cpu.for_each(schedule.chains() * splits, |index| {
                let chain = index / splits;
                let Some(unit) = &schedule.unit(chain, step) else { return };
                // SAFETY: no other task has this share.
                unsafe { padding::clear_around(self.context, unit, share(index)) };
                let [query_splits, key_splits] = schedule.splits_of(unit);
                let bands = Split { index: index % splits / schedule.key_splits, count: query_splits };
                let tiles = Split { index: index % schedule.key_splits, count: key_splits };
                if bands.index < bands.count && tiles.index < tiles.count {
                    self.run(&Task {
                        bands,
                        tiles,
                        partials: partials.of(chain, bands, tiles),
                        ..self.task(chain, unit)
                    });
                }
            });
            let merges = partials.merges();
            self.for_each(schedule.chains() * merges, |index| {
                let chain = index / merges;
                let Some(unit) = &schedule.unit(chain, step) else { return };
                // SAFETY: the unit's splits have ended, and no other task has this merge.
                unsafe { partials.merge(self.isa, &self.task(chain, unit), chain, index % merges) };
            });
        }
    }

    /// Adds the other copies of the mask's gradient to the first, in order.
    fn merge_copies(&self) {
        let copies = self.schedule.copies - 1;
        let Some(d_mask) = self.d_mask.filter(|_| copies > 0) else { return };
        let [sequences, heads, rows, columns] = d_mask.shape;
        let all_rows = sequences * heads * rows;
        let runs = columns.div_ceil(MERGED_ENTRIES.div_ceil(copies)).max(1);
        let count = (copies * d_mask.entries()).div_ceil(MERGED_ENTRIES * runs).min(all_rows);
        self.cpu.for_each(count * runs, |index| {
            let own_columns = Split { index: index % runs, count: runs }.run_of(0..columns);
            for row in (Split { index: index / runs, count }).run_of(0..all_rows) {
                let place = [row / rows / heads, row / rows % heads, row % rows];
                for copy in 0..copies {
                    // SAFETY: the chains have ended, and no other task has these entries.
                    unsafe {
                        let first = (copy * all_rows + row) * columns + own_columns.start;
                        d_mask.add_to_row(place, own_columns.start, self.copies.part(first, own_columns.len()));
                    }
                }
            }
        });
    }
}

impl WithSimd for &Task<'_> {
    type Output = Result<()>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        // SAFETY: a task runs on the instruction set that its sizes were made for.
        unsafe {
            if short::takes(self) {
                short::compute(simd, self)
            } else {
                outlined(
                    simd,
                    #[inline(always)]
                    || band::compute(simd, self),
                )
            }
        }
    }
}
