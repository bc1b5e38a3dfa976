//! The tuned CPU kernel: its configurations, and a run.
//!
//! A unit is one KV head of one sequence. Its queries are cut into bands, and a task adds up the keys' gradients over
//! all of those, or with few units over a split of them. Splits are added in order, so the bits do not depend on
//! timing.

use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use flashcore_runtime::cpu::{Cpu, HostArray, Panel, Scratch, Simd, WithSimd, panel_width};
use flashcore_runtime::{Candidate, Kernel, Result, Run, Scope, View};

use super::band::{self, Context};
use super::panels::Sizes;
use super::tables::Tables;
use crate::backward::reference::Reference;
use crate::backward::rows::{HostRows, write_gradient};
use crate::backward::{Backward, BackwardCall, GradientViews};
use crate::cpu::{Block, Configuration, MAX_ROWS, MaskSummary, Rows, Rules, Sequence, Shared, TILE_KEYS, Visibility};
use crate::forward::reference::Precision;
use crate::problem::{extents, offset};

/// The rows of a band. It holds five matrices where the forward pass holds two.
const USUAL_HEIGHT: usize = 192;
/// Enough tasks for each thread that uneven ones even out.
const TASKS_PER_THREAD: usize = 4;
/// The zeros that are written at once.
const ZEROS: [f32; 256] = [0.0; 256];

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
        let padded = if call.problem.is_ragged() { &[gradients.d_q, gradients.d_k, gradients.d_v][..] } else { &[] };
        for gradient in padded.iter().chain(&gradients.d_mask) {
            // SAFETY: it is one of this call's.
            unsafe { clear(cpu, gradient) };
        }
        if let Some(d_sinks) = &gradients.d_sinks {
            let reference = Reference { rows, precision: Precision::Exact };
            cpu.for_each(inputs.problem.query_heads, |head| {
                // SAFETY: it is this call's, and each task has its own head.
                unsafe { write_gradient(d_sinks, [0, head, 0], &[reference.d_sink(head).value as f32]) };
            });
        }

        let survey_bytes = MaskSummary::bytes(inputs);
        let mut scratch = Scratch::try_new(survey_bytes.saturating_add(Tables::bytes(gradients)))?;
        let mut arena = scratch.arena();
        let visibility = Visibility::new(inputs, arena.take(survey_bytes));
        let tables = Tables::new(inputs, gradients, &mut arena);
        let slope = inputs
            .problem
            .scoring
            .rules
            .and_then(|rules| rules.0.slope.as_ref())
            .map(|routine| inputs.evaluator(routine));
        let pass = Pass {
            kernel: self.0,
            cpu,
            context: Context { rows, rules: Rules::new(inputs), slope, visibility, tables, gradients },
            sizes: Sizes::new(inputs, self.0.packing, self.0.isa.lanes()),
            band_positions: (self.0.height / inputs.problem.group()).max(1),
        };
        // Units that add to the same entries of the mask's gradient run one after another.
        let is_shared = |axis: usize| gradients.d_mask.is_some_and(|d_mask| d_mask.shape()[axis] == 1);
        let rounds = |count: usize, axis: usize| {
            let step = if is_shared(axis) { 1 } else { count.max(1) };
            (0..count).step_by(step).map(move |first| first..first + step)
        };
        for sequences in rounds(inputs.problem.sizes.sequences, 0) {
            for kv_heads in rounds(inputs.problem.storage.kv_heads, 1) {
                pass.compute(sequences.clone(), kv_heads, !is_shared(2) && !inputs.problem.batch_invariant)?;
            }
        }
        // SAFETY: they are this call's.
        unsafe { pass.context.tables.store(gradients) };
        Ok(())
    }
}

/// # Safety
/// `gradient` is writable host memory.
unsafe fn clear(cpu: &Cpu, gradient: &View) {
    let [batches, heads, rows, columns] = extents(gradient);
    let stride = gradient.strides()[3];
    cpu.for_each(batches * heads, |task| {
        let array = HostArray::of(gradient);
        for row in 0..rows {
            let start = offset(gradient, task / heads, task % heads, row);
            for first in (0..columns).step_by(ZEROS.len()) {
                // SAFETY: the caller's promise, and each task has its own rows.
                unsafe { array.write(start + first * stride, stride, &ZEROS[..ZEROS.len().min(columns - first)]) };
            }
        }
    });
}

struct Pass<'a> {
    kernel: Configuration,
    cpu: &'a Cpu,
    context: Context<'a>,
    sizes: Sizes,
    /// A band has whole positions, so no two share a row of a mask.
    band_positions: usize,
}

struct Unit {
    sequence: Sequence,
    kv_head: usize,
}

impl Pass<'_> {
    /// The f32 values of the sums of this many keys.
    fn sum_values(&self, keys: usize) -> usize {
        keys.div_ceil(TILE_KEYS) * self.sizes.tile_lines() * panel_width(self.kernel.isa.lanes())
    }

    /// Computes these units, which share no entry of any gradient.
    fn compute(&self, sequences: Range<usize>, kv_heads: Range<usize>, may_split: bool) -> Result<()> {
        let inputs = &self.context.rows.inputs;
        let units = sequences.len() * kv_heads.len();
        let unit = |index: usize| Unit {
            sequence: inputs.batch.sequence(sequences.start + index / kv_heads.len()),
            kv_head: kv_heads.start + index % kv_heads.len(),
        };
        let threads = self.cpu.threads();
        let are_even = !inputs.problem.is_ragged() && units.is_multiple_of(threads);
        let mut splits = 1;
        if may_split && threads > 1 && !are_even {
            let most_bands = inputs.problem.sizes.max_queries.div_ceil(self.band_positions);
            splits = (TASKS_PER_THREAD * threads).div_ceil(units).min(most_bands).max(1);
        }

        if splits == 1 {
            let failure = OnceLock::new();
            self.cpu.for_each(units, |index| {
                let unit = unit(index);
                let values = self.sum_values(unit.sequence.keys.len());
                match Scratch::try_new(values * size_of::<f32>()) {
                    Ok(mut scratch) => {
                        let sums = scratch.arena().take(values);
                        self.kernel.isa.run(Sum { pass: self, unit: &unit, split: 0, splits, sums });
                        self.kernel.isa.run(Store { pass: self, unit: &unit, keys: 0..usize::MAX, splits, sums });
                    }
                    Err(error) => drop(failure.set(error)),
                }
            });
            return failure.into_inner().map_or(Ok(()), Err);
        }

        let values = self.sum_values(inputs.batch.most_keys);
        let mut scratch = Scratch::try_new((units * splits * size_of::<f32>()).saturating_mul(values))?;
        let all_sums = scratch.arena().take::<f32>(units * splits * values);
        let shared = Shared(all_sums.as_mut_ptr());
        self.cpu.for_each(units * splits, |task| {
            // SAFETY: no other task has these values.
            let sums = unsafe { shared.part(task * values, values) };
            self.kernel.isa.run(Sum { pass: self, unit: &unit(task / splits), split: task % splits, splits, sums });
        });
        let stretch = inputs.batch.most_keys.div_ceil(splits).next_multiple_of(TILE_KEYS);
        self.cpu.for_each(units * splits, |task| {
            let sums = &all_sums[task / splits * splits * values..][..splits * values];
            let keys = task % splits * stretch..(task % splits + 1) * stretch;
            self.kernel.isa.run(Store { pass: self, unit: &unit(task / splits), keys, splits, sums });
        });
        Ok(())
    }
}

/// Sets `sums` from every `splits`th band of a unit, so that causal splits have equal work, and writes those rows of
/// `d_q`.
struct Sum<'a> {
    pass: &'a Pass<'a>,
    unit: &'a Unit,
    split: usize,
    splits: usize,
    sums: &'a mut [f32],
}

impl WithSimd for Sum<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { pass, unit, split, splits, sums } = self;
        let inputs = &pass.context.rows.inputs;
        let group = inputs.problem.group();
        let queries = unit.sequence.queries.len();
        let sums = cast_slice_mut::<_, S::f32s>(sums).as_chunks_mut().0;
        sums.fill(Panel::<S>::zeroed());
        for first in (split * pass.band_positions..queries).step_by(splits * pass.band_positions) {
            let rows = first * group..queries.min(first + pass.band_positions) * group;
            let block = Block::new(inputs, &unit.sequence, unit.kv_head..unit.kv_head + 1, rows);
            // SAFETY: the instruction set has the packing, and no other task that is running has these rows.
            unsafe { band::compute(simd, &pass.context, pass.sizes, &block, sums) };
        }
    }
}

/// Adds up a unit's splits, and writes those of `keys` that it has to `d_k` and `d_v`. They start with a tile.
struct Store<'a> {
    pass: &'a Pass<'a>,
    unit: &'a Unit,
    keys: Range<usize>,
    splits: usize,
    sums: &'a [f32],
}

impl WithSimd for Store<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { pass: Pass { context, sizes, .. }, unit, keys, splits, sums } = self;
        let inputs = &context.rows.inputs;
        let most_vectors = MAX_ROWS * sizes.key.strips.pitch.max(sizes.value.strips.pitch);
        let mut scratch = Scratch::new(most_vectors * size_of::<S::f32s>());
        let totals = scratch.arena().take::<S::f32s>(most_vectors);
        let outputs = [
            (&context.gradients.d_k, sizes.key, 0, inputs.problem.scoring.scale()),
            (&context.gradients.d_v, sizes.value, sizes.key.strips.lines(), inputs.dropout_gain()),
        ];
        let end = keys.end.min(unit.sequence.keys.len());
        for first in (keys.start..end).step_by(TILE_KEYS) {
            let count = TILE_KEYS.min(end - first);
            let [batch, head, row] = context.rows.key_place(&unit.sequence, unit.kv_head, first);
            for (gradient, width, first_line, factor) in outputs {
                let totals = &mut totals[..count * width.strips.pitch];
                totals.fill(simd.splat_f32s(0.0));
                for sums in sums.chunks_exact(sums.len() / splits) {
                    let lines = cast_slice::<_, S::f32s>(sums).as_chunks().0;
                    width.strips.add_to_rows(
                        simd,
                        &lines[first / TILE_KEYS * sizes.tile_lines() + first_line..],
                        totals,
                    );
                }
                // SAFETY: the gradient is host memory with the rows of `k`, and no other task has these.
                unsafe {
                    let start = offset(gradient, batch, head, row);
                    let rows = Rows::evenly_spaced(gradient, start, gradient.strides()[2], count, 0..width.columns);
                    rows.store(simd, totals, width.strips.pitch, &[factor; MAX_ROWS]);
                }
            }
        }
    }
}
