//! The tuned CPU kernel: its configurations, and a run.

use std::ops::Range;

use flashcore_runtime::cpu::{CACHE_LINE, Cpu, Packing, Scratch, Simd, WithSimd, outlined};
use flashcore_runtime::{Candidate, Kernel, Result, Run, Scope};

use super::schedule::{Place, Schedule, is_decoded, only_decodes};
use super::splits::{Split, Splits};
use super::task::{Context, Destination, Task};
use super::{decode, prefill};
use crate::cpu::{
    Biases, Block, Configuration, CpuInputs, MaskSummary, PartialOutput, Rules, Shared, TILE_KEYS, Visibility,
    with_selection,
};
use crate::problem::{Call, MAX_HEAD_DIM, Problem, Results};

/// The rows of a block, whose queries and outputs take at most half of L2: 1 MiB beside AVX-512, and often less
/// otherwise.
const AVX512_HEIGHT: usize = 384;
const OTHER_HEIGHT: usize = 192;
/// The most keys that are summed in f32. The error of that grows with their number, so a longer row goes on in f64.
const SEGMENT_KEYS: usize = 128 * TILE_KEYS;
/// The most rows of splits that are put together sooner than another thread could join in.
const SERIAL_MERGE_ROWS: usize = 256;

pub(super) fn candidates<'a>(problem: &Problem, cpu: &Cpu, scope: Scope) -> Vec<Candidate<'a, Problem>> {
    let all = Configuration::all(cpu, scope, "attention", |isa| {
        // Decode is bound by memory, and always widens.
        let packings = if only_decodes(problem) { &[Packing::F32] } else { isa.packings(problem.storage.float) };
        (packings, if isa.lanes() == 16 { AVX512_HEIGHT } else { OTHER_HEIGHT })
    });
    all.into_iter().map(|(name, rank, kernel)| Candidate::on_cpu(name, rank, move |_| Ok(Tiled(kernel)))).collect()
}

struct Tiled(Configuration);

impl Kernel<Problem> for Tiled {
    unsafe fn run(&self, run: &Run, call: &Call, results: &Results) -> Result<()> {
        // SAFETY: this kernel's device is the host.
        let inputs = &unsafe { CpuInputs::with_unchecked_indices(call) }?;
        with_selection(inputs, run.cpu(), |selecting, biases| {
            // SAFETY: the results are the call's, and no task has started.
            unsafe { inputs.fill_padding(run.cpu(), results) };
            if inputs.problem.output_rows() == 0 || inputs.problem.sizes.sequences == 0 {
                return Ok(());
            }
            self.compute(run, selecting, biases, results)
        })
    }
}

impl Tiled {
    /// `results` is host memory, as the call's tensors are.
    fn compute(&self, run: &Run, inputs: &CpuInputs, biases: Option<Biases>, results: &Results) -> Result<()> {
        let schedule = Schedule::new(inputs, run.cpu().threads(), self.0.isa.lanes(), self.0.height);
        let summary_bytes = MaskSummary::bytes(inputs);
        let mut scratch = Scratch::try_new(summary_bytes.saturating_add(Splits::bytes(&schedule)))?;
        let mut arena = scratch.arena();
        let context = Context {
            inputs,
            rules: Rules::new(inputs),
            visibility: Visibility::new(inputs, arena.take(summary_bytes)),
            biases,
        };
        let splits = Splits::new(&schedule, &context, &mut arena);
        let pass = Pass { kernel: self.0, cpu: run.cpu(), schedule, splits, context, results };
        if pass.splits.slots > 0 {
            return pass.compute_splits();
        }
        pass.for_each(|index| pass.with_task(index, |task, _| pass.compute_whole(task)));
        Ok(())
    }
}

/// One run. Its results are host memory, and no two of its blocks share a row.
struct Pass<'a> {
    kernel: Configuration,
    cpu: &'a Cpu,
    schedule: Schedule<'a>,
    splits: Splits<'a>,
    context: Context<'a>,
    results: &'a Results<'a>,
}

impl Pass<'_> {
    /// Calls `task` with the index of each.
    fn for_each(&self, task: impl Fn(usize) + Sync) {
        let tasks = self.splits.tasks;
        let threads = self.schedule.threads;
        if threads == 1 {
            (0..tasks).for_each(task);
        } else if threads < self.cpu.threads() {
            self.cpu.for_each(threads, |thread| (thread..tasks).step_by(threads).for_each(&task));
        } else if self.schedule.has_shares() {
            self.cpu.for_each_in_shares(tasks, task);
        } else {
            self.cpu.for_each(tasks, task);
        }
    }

    fn place(&self, task: usize) -> Option<(Place, Split)> {
        let split = self.splits.of_task(task)?;
        Some((self.schedule.place(split.block)?, split))
    }

    /// Calls `visit` with a task, unless its block is empty.
    fn with_task(&self, index: usize, visit: impl FnOnce(&Task, Split)) {
        let inputs = self.context.inputs;
        let Some((place, split)) = self.place(index) else { return };
        let threads = self.schedule.threads;
        let goes_in_order = threads == 1 || (threads == self.cpu.threads() && self.schedule.has_shares());
        let next_place = if goes_in_order { self.place(index + 1) } else { None };
        let next_block = next_place.as_ref().map(|(place, split)| (place.block(inputs), *split));
        let next = next_block.as_ref().map(|(block, split)| self.task(block, *split, None));
        visit(&self.task(&place.block(inputs), split, next.as_ref()), split);
    }

    fn task<'t>(&'t self, block: &'t Block, split: Split, next: Option<&'t Task>) -> Task<'t> {
        let window = self.context.visibility.window(block, &(0..block.sequence.keys.len()));
        Task { context: &self.context, block, keys: split.share_of(window), next }
    }

    fn row_len(&self) -> usize {
        PartialOutput::len(self.context.inputs.problem.storage.value_dim)
    }

    fn compute_whole(&self, task: &Task) {
        let block = task.block;
        // This asks about the sequence and not the block, so a row's bits do not depend on the rows beside it.
        if block.sequence.keys.len() <= SEGMENT_KEYS {
            return self.attend(task, &mut Destination::Results(self.results));
        }
        let len = block.len() * self.row_len();
        let mut scratch = Scratch::new(len * size_of::<f64>());
        let partials = scratch.arena().take(len);
        self.sum_segments(task, partials);
        // SAFETY: the memory is this task's, and has its rows.
        unsafe { self.finish(block, 0..block.len(), &Shared(partials.as_mut_ptr()), [0].into_iter()) };
    }

    fn compute_splits(&self) -> Result<()> {
        let slot_len = (self.schedule.block_rows() * self.row_len()).next_multiple_of(CACHE_LINE / size_of::<f64>());
        let mut scratch = Scratch::try_new(self.splits.slots * slot_len * size_of::<f64>())?;
        let slots = Shared(scratch.arena().take::<f64>(self.splits.slots * slot_len).as_mut_ptr());
        self.for_each(|index| {
            self.with_task(index, |task, split| {
                if split.count == 1 {
                    return self.compute_whole(task);
                }
                // SAFETY: no other task has this slot.
                self.sum_segments(task, unsafe { slots.part((split.first_slot + split.index) * slot_len, slot_len) });
            });
        });
        // Each split's task puts a share of its block's rows together.
        let merge = |index: usize| {
            let Some(split) = self.splits.of_task(index).filter(|split| split.count > 1) else { return };
            let Some(place) = self.schedule.place(split.block) else { return };
            let block = &place.block(self.context.inputs);
            assert!(block.len() * self.row_len() <= slot_len);
            let first_row = |split_index: usize| self.schedule.block_rows() * split_index / split.count;
            let starts = (split.first_slot..split.first_slot + split.count).map(|slot| slot * slot_len);
            // SAFETY: the slots have the block's rows, their tasks have ended, and no other merge has these rows.
            unsafe { self.finish(block, first_row(split.index)..first_row(split.index + 1), &slots, starts) };
        };
        if self.splits.slots * self.schedule.block_rows() <= SERIAL_MERGE_ROWS {
            (0..self.splits.tasks).for_each(merge);
        } else {
            self.for_each(merge);
        }
        Ok(())
    }

    /// Sets a [`PartialOutput`] for each of the task's rows.
    fn sum_segments(&self, task: &Task, partials: &mut [f64]) {
        partials[..task.block.len() * self.row_len()].fill(0.0);
        let mut start = task.keys.start;
        while start < task.keys.end {
            let end = task.keys.end.min((start + 1).next_multiple_of(SEGMENT_KEYS));
            let next = if end == task.keys.end { task.next } else { None };
            self.attend(&Task { keys: start..end, next, ..*task }, &mut Destination::Partials(partials));
            start = end;
        }
    }

    /// Stores those of `rows` that the block has, from their partial outputs in `memory`.
    ///
    /// # Safety
    /// From each of `starts` on, the memory has one for each of the block's rows. No other thread uses those of `rows`.
    unsafe fn finish(
        &self,
        block: &Block,
        rows: Range<usize>,
        memory: &Shared<f64>,
        starts: impl Iterator<Item = usize> + Clone,
    ) {
        let len = self.row_len();
        let mut scratch = Scratch::new(MAX_HEAD_DIM * size_of::<f32>());
        let spare = scratch.arena().take(MAX_HEAD_DIM);
        block.for_each(|row, query| {
            if !rows.contains(&row) {
                return;
            }
            // SAFETY: the caller's promise.
            let mut parts = starts.clone().map(|start| PartialOutput(unsafe { memory.part(start + row * len, len) }));
            let Some(mut total) = parts.next() else { return };
            for part in parts {
                total.add(part.stats(), part.values());
            }
            // SAFETY: the row is this block's, in host memory.
            unsafe { total.finish(self.context.inputs.sink(&query), self.results, query.place(), spare) };
        });
    }

    fn attend(&self, task: &Task, destination: &mut Destination) {
        self.kernel.isa.run(Attend { task, packing: self.kernel.packing, destination });
    }
}

struct Attend<'a, 'b> {
    task: &'a Task<'a>,
    /// One that the instruction set which runs this has for the task's type.
    packing: Packing,
    destination: &'a mut Destination<'b>,
}

impl WithSimd for Attend<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { task, packing, destination } = self;
        if is_decoded(task.context.inputs.problem, task.block.sequence) {
            outlined(
                simd,
                #[inline(always)]
                || decode::attend(simd, task, destination),
            );
        } else {
            // SAFETY: the instruction set has the packing.
            unsafe { prefill::attend(simd, packing, task, destination) };
        }
    }
}
