//! What a thread is given, and where its rows go.

use std::ops::Range;

use flashcore_runtime::cpu::{HostArray, Simd, outlined};

use crate::cpu::{
    Biases, Block, Class, CpuInputs, MAX_ROWS, PartialOutput, Rows, Rules, SoftmaxStats, Tile, Visibility,
};
use crate::problem::Results;

/// What all tasks of a run share.
pub(super) struct Context<'a> {
    pub inputs: &'a CpuInputs<'a>,
    pub rules: Rules<'a>,
    pub visibility: Visibility<'a>,
    /// In place of a mask, where keys are selected.
    pub biases: Option<Biases<'a>>,
}

impl Context<'_> {
    /// Calls `visit`, which must be inlined, with what a block's scores at `keys` need beside their dot products.
    #[inline(always)]
    pub fn with_tile<S: Simd>(
        &self,
        simd: S,
        block: &Block,
        (keys, class): (&Range<usize>, Class),
        keys_at_once: usize,
        visit: impl FnOnce(&Tile),
    ) {
        let mask = self.visibility.mask(block, keys, class);
        let visible = self.visibility.visible(simd, block, keys, class, mask.as_ref(), keys_at_once);
        let mut memory = Vec::new();
        // SAFETY: the memory stays as it is to the end of this call.
        let gathered = self.biases.map(|biases| unsafe { biases.of(self.inputs, block, keys, &mut memory) });
        let alibi = self.rules.alibi(block, keys.start);
        let scales = self.rules.scales(block);
        let places = self.rules.places(block, keys.start);
        visit(&Tile {
            visible: visible.as_ref(),
            bias: gathered.as_ref().or(mask.as_ref().filter(|_| class.has_bias())),
            alibi: alibi.as_ref(),
            scales: scales.as_ref(),
            places: places.as_ref(),
        });
    }

    /// Whether each value is the start of its key, as in a latent cache.
    #[inline(always)]
    pub fn values_lie_in_keys(&self) -> bool {
        let [k, v] = [self.inputs.k(), self.inputs.v()];
        k.as_ptr() == v.as_ptr() && k.dtype() == v.dtype() && k.strides() == v.strides() && v.shape()[3] <= k.shape()[3]
    }
}

/// A block of queries against some keys, which start with a tile.
pub(super) struct Task<'a> {
    pub context: &'a Context<'a>,
    pub block: &'a Block<'a>,
    pub keys: Range<usize>,
    /// The one that its thread is likely to get next, whose first rows it fetches.
    pub next: Option<&'a Task<'a>>,
}

/// A tile of keys that a task must visit, and their rows in its first KV head.
pub(super) struct KeyTile {
    pub keys: Range<usize>,
    pub class: Class,
    pub k: Rows,
    pub v: Rows,
}

impl Task<'_> {
    /// The first tile from `first_key` on.
    #[inline(always)]
    pub fn tile_from<S: Simd>(&self, simd: S, first_key: usize) -> Option<KeyTile> {
        outlined(
            simd,
            #[inline(always)]
            || {
                let inputs = self.context.inputs;
                let (keys, class) = self.context.visibility.first_tile(simd, self.block, first_key..self.keys.end)?;
                // SAFETY: it is the host's K.
                let mut k = unsafe { self.block.keys_of(inputs, inputs.k(), &keys) };
                let mut v = if self.context.values_lie_in_keys() {
                    k.narrowed(inputs.problem.storage.value_dim)
                } else {
                    // SAFETY: it is the host's V.
                    unsafe { self.block.keys_of(inputs, inputs.v(), &keys) }
                };
                // A tile may start before the window, and a weight of zero does not stop a NaN.
                let first_seen = inputs.window(self.block.sequence, 0, &keys).start;
                if first_seen > keys.start {
                    k.repeat_before(first_seen - keys.start);
                    v.repeat_before(first_seen - keys.start);
                }
                Some(KeyTile { keys, class, k, v })
            },
        )
    }

    /// The first tile of the next task.
    #[inline(always)]
    pub fn tile_of_next<S: Simd>(&self, simd: S) -> Option<KeyTile> {
        let next = self.next?;
        next.tile_from(simd, next.keys.start)
    }

    /// Those of these rows that the next task has.
    #[inline(always)]
    pub fn part_of_next(&self, rows: Range<usize>) -> Option<Block<'_>> {
        let next = self.next?.block;
        let rows = rows.start..rows.end.min(next.rows_per_kv_head());
        if rows.is_empty() || next.kv_heads().len() > 1 {
            return None;
        }
        Some(next.part(rows))
    }

    /// A block's rows of `q`.
    #[inline(always)]
    pub fn queries(&self, block: &Block) -> Rows {
        // SAFETY: it is the call's `q`, in host memory.
        unsafe { block.rows_of(&self.context.inputs.call.q) }
    }
}

/// What a kernel has summed for some rows: their weighted values, `pitch` vectors apart, and their softmaxes.
pub(super) struct Sums<'a, S: Simd> {
    pub values: &'a mut [S::f32s],
    pub pitch: usize,
    pub row_maxes: &'a [f32],
    pub sums: &'a [f32],
}

/// Where a task's rows go.
pub(super) enum Destination<'a> {
    /// The task has all of their keys. No other thread writes its rows of these, which are host memory.
    Results(&'a Results<'a>),
    /// A [`PartialOutput`] for each row.
    Partials(&'a mut [f64]),
}

impl Destination<'_> {
    /// The rows of `out` that it will write for part of the task's block.
    #[inline(always)]
    pub fn rows(&self, block: &Block) -> Option<Rows> {
        match self {
            // SAFETY: `out` has the rows of `q`, in host memory.
            Self::Results(results) => Some(unsafe { block.rows_of(&results.out) }),
            Self::Partials(_) => None,
        }
    }

    /// Takes the rows of `block`, which is the part of the task's from `first_row` on.
    #[inline(always)]
    pub fn take<S: Simd>(&mut self, simd: S, context: &Context, block: &Block, first_row: usize, mut sums: Sums<S>) {
        let scoring = &context.inputs.problem.scoring;
        if scoring.has_scales || scoring.dropout.is_some() {
            sums.scale_values(simd, context, block);
        }
        outlined(
            simd,
            #[inline(always)]
            || match self {
                Self::Results(results) => sums.store(simd, context, block, results),
                Self::Partials(partials) => {
                    let len = PartialOutput::len(context.inputs.problem.storage.value_dim);
                    let partials = partials[first_row * len..][..block.len() * len].chunks_exact_mut(len);
                    for (row, (partial, values)) in partials.zip(sums.values.chunks_exact(sums.pitch)).enumerate() {
                        PartialOutput(partial).add::<f32>(sums.stats(context, row), bytemuck::cast_slice(values));
                    }
                }
            },
        );
    }
}

impl<S: Simd> Sums<'_, S> {
    #[inline(always)]
    fn stats(&self, context: &Context, row: usize) -> SoftmaxStats {
        SoftmaxStats {
            row_max: f64::from(self.row_maxes[row]) * f64::from(context.rules.late_scale),
            sum: self.sums[row].into(),
        }
    }

    #[inline(always)]
    fn scale_values(&mut self, simd: S, context: &Context, block: &Block) {
        let gain = context.inputs.dropout_gain();
        block.for_each(
            #[inline(always)]
            |row, query| {
                let [_, _, scale] = context.inputs.scales(&query);
                for vector in &mut self.values[row * self.pitch..][..self.pitch] {
                    *vector = simd.mul_f32s(*vector, simd.splat_f32s(scale * gain));
                }
            },
        );
    }

    /// Normalises whole rows into [`Destination::Results`].
    #[inline(always)]
    fn store(self, simd: S, context: &Context, block: &Block, results: &Results) {
        let factors = &mut [0.0; MAX_ROWS][..block.len()];
        if results.lse.is_none() && !context.inputs.problem.scoring.sinks {
            // With nothing else in it, the compiler vectorises this loop.
            for (row, factor) in factors.iter_mut().enumerate() {
                *factor = self.stats(context, row).finish(None).1 as f32;
            }
        } else {
            block.for_each(
                #[inline(always)]
                |row, query| {
                    let (all, factor) = self.stats(context, row).finish(context.inputs.sink(&query));
                    factors[row] = factor as f32;
                    if let Some(lse) = &results.lse {
                        // SAFETY: the row is this task's, in host memory.
                        unsafe { HostArray::of(lse).write(query.offset(lse), 1, &[all.log_sum_exp()]) };
                    }
                },
            );
        }
        // SAFETY: `out` has the rows of `q`, and these are this task's, in host memory.
        unsafe { block.rows_of(&results.out).store(simd, self.values, self.pitch, factors) };
    }
}
