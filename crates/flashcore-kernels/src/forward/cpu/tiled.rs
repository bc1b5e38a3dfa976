//! The tuned CPU kernel: its configurations, and a run.

use flashcore_runtime::cpu::{CACHE_LINE, Cpu, Packing, Scratch, Simd, WithSimd, outlined};
use flashcore_runtime::{Candidate, Kernel, Result, Run, Scope};

use super::schedule::{Schedule, is_decoded, only_decodes};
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
        let inputs = &unsafe { CpuInputs::new(call) }?;
        // SAFETY: the results are the call's, and no task has started.
        unsafe { inputs.fill_padding(results) };
        if inputs.problem.output_rows() == 0 || inputs.problem.sizes.sequences == 0 {
            return Ok(());
        }
        if inputs.problem.selected_keys.is_some() {
            return with_selection(inputs, |inputs, biases| self.compute(run, inputs, biases, results));
        }
        self.compute(run, inputs, None, results)
    }
}

impl Tiled {
    /// `results` is host memory, as the call's tensors are.
    fn compute(&self, run: &Run, inputs: &CpuInputs, biases: Option<Biases>, results: &Results) -> Result<()> {
        let schedule = Schedule::new(inputs, run.cpu().threads(), self.0.isa.lanes(), self.0.height);
        let tasks = schedule.blocks * schedule.splits;
        let task_len = schedule.block_rows() * PartialOutput::len(inputs.problem.storage.value_dim);
        let task_len = task_len.next_multiple_of(CACHE_LINE / size_of::<f64>());
        let split_len = if schedule.splits == 1 { 0 } else { tasks * task_len };
        let summary_bytes = MaskSummary::bytes(inputs);
        let mut scratch = Scratch::try_new(summary_bytes.saturating_add(split_len * size_of::<f64>()))?;
        let mut arena = scratch.arena();
        let context = Context {
            inputs,
            rules: Rules::new(inputs),
            visibility: Visibility::new(inputs, arena.take(summary_bytes)),
            biases,
        };
        let pass = Pass { kernel: self.0, cpu: run.cpu(), schedule, context, results };
        if split_len == 0 {
            pass.for_each(tasks, |index| pass.with_task(index, |task| pass.compute_whole(task)));
        } else {
            pass.compute_splits(arena.take(split_len), task_len);
        }
        Ok(())
    }
}

/// One run. Its results are host memory, and no two of its blocks share a row.
struct Pass<'a> {
    kernel: Configuration,
    cpu: &'a Cpu,
    schedule: Schedule<'a>,
    context: Context<'a>,
    results: &'a Results<'a>,
}

impl Pass<'_> {
    fn for_each(&self, tasks: usize, task: impl Fn(usize) + Sync) {
        if self.schedule.threads == 1 {
            (0..tasks).for_each(task);
        } else if self.schedule.has_shares() {
            self.cpu.for_each_in_shares(tasks, task);
        } else {
            self.cpu.for_each(tasks, task);
        }
    }

    /// Calls `visit` with a task, unless its block is empty.
    fn with_task(&self, index: usize, visit: impl FnOnce(&Task)) {
        let inputs = self.context.inputs;
        let splits = self.schedule.splits;
        let Some(place) = self.schedule.place(index / splits) else { return };
        let goes_in_order = self.schedule.threads == 1 || self.schedule.has_shares();
        let next_place = if goes_in_order { self.schedule.place((index + 1) / splits) } else { None };
        let next_block = next_place.as_ref().map(|place| place.block(inputs));
        let next = next_block.as_ref().map(|block| self.task(block, (index + 1) % splits, None));
        visit(&self.task(&place.block(inputs), index % splits, next.as_ref()));
    }

    fn task<'t>(&'t self, block: &'t Block, split: usize, next: Option<&'t Task>) -> Task<'t> {
        let window = self.context.visibility.window(block, &(0..block.sequence.keys.len()));
        Task { context: &self.context, block, keys: self.schedule.split(window, split), next }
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
        self.finish(block, partials, &mut []);
    }

    /// `partials` has `task_len` for each task.
    fn compute_splits(&self, partials: &mut [f64], task_len: usize) {
        let splits = self.schedule.splits;
        let shared = Shared(partials.as_mut_ptr());
        self.for_each(self.schedule.blocks * splits, |index| {
            // SAFETY: no other task has this memory.
            let own = unsafe { shared.part(index * task_len, task_len) };
            self.with_task(index, |task| self.sum_segments(task, own));
        });
        let merge = |index: usize| {
            let Some(place) = self.schedule.place(index) else { return };
            // SAFETY: no other block has this memory, and its tasks have ended.
            let own = unsafe { shared.part(index * splits * task_len, splits * task_len) };
            let (first, others) = own.split_at_mut(task_len);
            self.finish(&place.block(self.context.inputs), first, others);
        };
        if self.context.inputs.problem.output_rows() * splits <= SERIAL_MERGE_ROWS {
            (0..self.schedule.blocks).for_each(merge);
        } else {
            self.for_each(self.schedule.blocks, merge);
        }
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

    /// Stores the block's rows from their `partials`, and from the `others` of its later splits, each as long.
    fn finish(&self, block: &Block, partials: &mut [f64], others: &mut [f64]) {
        let len = self.row_len();
        let split_len = partials.len();
        let mut scratch = Scratch::new(MAX_HEAD_DIM * size_of::<f32>());
        let spare = scratch.arena().take(MAX_HEAD_DIM);
        block.for_each(|row, query| {
            let mut partial = PartialOutput(&mut partials[row * len..][..len]);
            for other in others.chunks_exact_mut(split_len) {
                let other = PartialOutput(&mut other[row * len..][..len]);
                partial.add(other.stats(), other.values());
            }
            // SAFETY: the row is this block's, in host memory.
            unsafe { partial.finish(self.context.inputs.sink(&query), self.results, query.place(), spare) };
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
