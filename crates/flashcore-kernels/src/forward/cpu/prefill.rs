//! The path for many queries. They lie along the vector lanes, in panels of a few vectors. So the softmax needs no sum
//! across lanes, and K and V are broadcast from the rows that they are stored in.
//!
//! Each tile of K and V is packed once, and each panel then takes three steps: `Sᵀ = K·Qᵀ`, the softmax of `Sᵀ`, and
//! `Oᵀ += Vᵀ·Pᵀ`. Meanwhile the rows that are wanted next are fetched.

use bytemuck::{Zeroable, cast_slice};
use flashcore_runtime::cpu::{PANEL_VECTORS, Packing, Panel, Scratch, Simd, outlined};

use super::panels::{Panels, QueryPanel, Sizes};
use super::softmax::Softmax;
use super::task::{Destination, KeyTile, Sums, Task};
use crate::cpu::{Class, Dropper, KeyRanges, Packed, Prefetcher, Rows, TILE_KEYS, Tile, VECTORS_AT_ONCE};
use crate::problem::MaskType;

/// The fewest rows of the next tile that one panel fetches. A mask may leave only a few panels to fetch them all.
const LEAST_FETCHED_KEYS: usize = 16;

/// # Safety
/// `S` comes from an instruction set that has `packing` for the task's type.
#[inline(always)]
pub(super) unsafe fn attend<S: Simd>(simd: S, packing: Packing, task: &Task, destination: &mut Destination) {
    let sizes = Sizes::new(task.context.inputs, packing, task.block.len(), S::F32_LANES);
    let lines = sizes.panels * sizes.lines + TILE_KEYS;
    let vectors = TILE_KEYS * (sizes.key_pitch + sizes.value_pitch + 1);
    let mut scratch = Scratch::new(lines * size_of::<Panel<S>>() + vectors * size_of::<S::f32s>());
    let mut arena = scratch.arena();
    let mut panels = Panels::new(task.block, sizes, &mut arena);
    let mut prefill = Prefill {
        simd,
        task,
        sizes,
        scores: arena.take(TILE_KEYS),
        k: Packed::new(simd, packing, sizes.key_pitch, &mut arena),
        v: Packed::new(simd, packing, sizes.value_pitch, &mut arena),
        biases: arena.take(TILE_KEYS),
        least_query: f32::MAX,
        largest_query: 0.0,
    };

    for index in 0..sizes.panels {
        prefill.start(&mut panels.get(index));
    }
    let mut current = task.tile_from(simd, task.keys.start);
    while let Some(tile) = &current {
        let next = task.tile_from(simd, tile.keys.end);
        let of_next_task = if next.is_none() { task.tile_of_next(simd) } else { None };
        let mut step = Step {
            tile,
            has_packed_keys: false,
            has_packed_values: false,
            next: next.as_ref().or(of_next_task.as_ref()),
            fetched_keys: 0,
            ending: if next.is_none() { Some(destination) } else { None },
        };
        for index in 0..sizes.panels {
            // SAFETY: the caller's promise.
            unsafe { prefill.visit(&mut panels.get(index), &mut step) };
        }
        current = next;
    }
    for index in 0..sizes.panels {
        prefill.finish(&panels.get(index), destination);
    }
}

/// A task's working memory.
struct Prefill<'a, S: Simd> {
    simd: S,
    task: &'a Task<'a>,
    sizes: Sizes,
    /// A line for each key of a tile: its scores, and then its weights.
    scores: &'a mut [Panel<S>],
    /// The tile. Before the first and after the last, these hold a panel's queries and its output.
    k: Packed<'a, S>,
    v: Packed<'a, S>,
    /// A vector's rows of the mask.
    biases: &'a mut [S::f32s],
    /// The least and the largest magnitude of all its queries.
    least_query: f32,
    largest_query: f32,
}

/// One tile on its way through the panels.
struct Step<'a> {
    tile: &'a KeyTile,
    /// Each is packed for the first panel that needs it.
    has_packed_keys: bool,
    has_packed_values: bool,
    /// The tile after it, of this task or the next, and how many of its keys have been fetched.
    next: Option<&'a KeyTile>,
    fetched_keys: usize,
    /// If it is the task's last, where the rows then go.
    ending: Option<&'a Destination<'a>>,
}

impl<S: Simd> Prefill<'_, S> {
    /// Loads a panel's queries, and empties the rest of it.
    #[inline(always)]
    fn start(&mut self, panel: &mut QueryPanel<S>) {
        outlined(
            self.simd,
            #[inline(always)]
            || {
                let context = self.task.context;
                let packed = &mut self.k;
                packed.pack_along(&self.task.queries(&panel.block), panel.vectors * S::F32_LANES);
                packed.apply_sign(context.rules.query_sign);
                packed.transpose_into(panel.queries);
                self.least_query = self.least_query.min(packed.least_magnitude);
                // Only a bias can outweigh a tile. This order keeps a NaN.
                if matches!(context.inputs.problem.scoring.mask, Some(MaskType::Additive(_))) {
                    self.largest_query =
                        std::cmp::max_by(self.largest_query, packed.largest_magnitude(), f32::total_cmp);
                }
                *panel.row_maxes = [self.simd.splat_f32s(f32::NEG_INFINITY); PANEL_VECTORS];
                *panel.sums = Zeroable::zeroed();
                *panel.dropout_words = context.inputs.query_words::<S>(&panel.block);
                panel.out.fill(Zeroable::zeroed());
            },
        );
    }

    /// Adds a tile to a panel.
    ///
    /// # Safety
    /// As for [`attend`].
    #[inline(always)]
    unsafe fn visit(&mut self, panel: &mut QueryPanel<S>, step: &mut Step) {
        let simd = self.simd;
        let context = self.task.context;
        let keys = &step.tile.keys;
        let Some(class) = context.visibility.classify(simd, &panel.block, keys) else { return };
        if self.is_outweighed(panel, step, class) {
            return;
        }
        context.with_tile(
            simd,
            &panel.block.clone(),
            (keys, class),
            VECTORS_AT_ONCE,
            #[inline(always)]
            // SAFETY: the caller's promise.
            |tile| unsafe { self.add_tile(panel, step, tile, class) },
        );
    }

    #[inline(always)]
    fn pack_keys(&mut self, step: &mut Step) {
        if !step.has_packed_keys {
            self.k.pack_along(&step.tile.k, step.tile.keys.len().next_multiple_of(VECTORS_AT_ONCE));
            step.has_packed_keys = true;
        }
    }

    /// # Safety
    /// As for [`attend`].
    #[inline(always)]
    unsafe fn add_tile(&mut self, panel: &mut QueryPanel<S>, step: &mut Step, tile: &Tile, class: Class) {
        let simd = self.simd;
        let context = self.task.context;
        let keys = &step.tile.keys;
        let Some(ranges) = KeyRanges::new::<S>(tile, panel.block.len(), keys.len()) else { return };
        self.pack_keys(step);
        if !step.has_packed_values {
            self.v.pack_across(&step.tile.v);
            step.has_packed_values = true;
        }

        let value_dim = context.inputs.problem.storage.value_dim;
        let next_mask = if class.reads_mask() { self.mask_after(panel.index, step, class) } else { None };
        let mut out = None;
        let mut next_queries = None;
        if let Some(destination) = step.ending {
            out = destination.rows(&panel.block);
            if let Some(block) = self.task.part_of_next(self.sizes.rows_of(panel.index)) {
                next_queries = Some(self.task.queries(&block));
            }
        }
        let mut prefetcher = self.prefetcher(step, [&next_mask, &out, &next_queries]);
        prefetcher.spread_over(ranges.prefetch_steps::<S>(value_dim));

        // SAFETY: the caller's promise.
        unsafe {
            ranges.score(
                simd,
                self.scores,
                &self.k,
                (&panel.queries[..self.sizes.depth], self.least_query),
                &prefetcher,
            );
            let corrections = self.weigh(panel, tile, keys.start, ranges);
            ranges.add_weighted(simd, (&mut panel.out[..value_dim], corrections), &self.v, self.scores, &prefetcher);
        }
    }

    /// Whether the mask puts all of a tile's logits so far below the panel's row maxima that each weight would be 0.
    #[inline(always)]
    fn is_outweighed(&mut self, panel: &QueryPanel<S>, step: &mut Step, class: Class) -> bool {
        let Some(bias) = class.faint_bias() else { return false };
        self.pack_keys(step);
        let context = self.task.context;
        let dot_product =
            self.largest_query * self.k.largest_magnitude() * context.inputs.problem.storage.head_dim as f32;
        let row_maxes = &cast_slice::<_, f32>(panel.row_maxes.as_slice())[..panel.block.len()];
        row_maxes.iter().fold(true, |all, &row_max| all & context.rules.is_weightless(dot_product, bias, row_max))
    }

    /// The entries of the mask that the visit after this panel's reads, if its tile is of the same class. Rows that
    /// are fetched any sooner push each other out of L2, when they lie a power of two apart.
    #[inline(always)]
    fn mask_after(&self, panel: usize, step: &Step, class: Class) -> Option<Rows> {
        let (block, keys) = if panel + 1 < self.sizes.panels {
            (self.task.block.part(self.sizes.rows_of(panel + 1)), &step.tile.keys)
        } else if step.ending.is_none() {
            (self.task.block.part(self.sizes.rows_of(0)), &step.next?.keys)
        } else {
            (self.task.part_of_next(self.sizes.rows_of(0))?, &step.next?.keys)
        };
        self.task.context.visibility.mask(&block, keys, class)
    }

    /// Fetches all of `others`, and a panel's share of the next tile.
    #[inline(always)]
    fn prefetcher<'f, 's: 'f>(&self, step: &mut Step<'s>, others: [&'f Option<Rows>; 3]) -> Prefetcher<'f> {
        let mut prefetcher = Prefetcher::default();
        for rows in others.into_iter().flatten() {
            prefetcher.add(rows, 0..rows.len());
        }
        if let Some(next) = step.next {
            let first = step.fetched_keys;
            step.fetched_keys += TILE_KEYS.div_ceil(self.sizes.panels).max(LEAST_FETCHED_KEYS);
            prefetcher.add(&next.k, first..step.fetched_keys);
            if !self.task.context.values_lie_in_keys() {
                prefetcher.add(&next.v, first..step.fetched_keys);
            }
        }
        prefetcher
    }

    /// Turns the scores into weights, and returns what the panel's earlier output must be multiplied by.
    #[inline(always)]
    fn weigh(&mut self, panel: &mut QueryPanel<S>, tile: &Tile, first_key: usize, ranges: KeyRanges) -> Panel<S> {
        let simd = self.simd;
        let rules = &self.task.context.rules;
        outlined(
            simd,
            #[inline(always)]
            || {
                let dropper = Dropper::new(self.task.context.inputs, &panel.block, first_key);
                // Weights are dropped after they are summed, and before they are paired.
                let packing = if dropper.is_some() { Packing::F32 } else { self.v.packing() };
                let mut corrections = Panel::<S>::zeroed();
                for (vector, correction) in corrections.iter_mut().enumerate().take(panel.vectors) {
                    let mut scores = ranges.fragment(self.scores, vector);
                    rules.apply(simd, tile, &mut scores, self.biases);
                    let softmax = Softmax { row_max: &mut panel.row_maxes[vector], sum: &mut panel.sums[vector] };
                    *correction = softmax.update(simd, rules.weigher, packing, &mut scores);
                    let Some(dropper) = &dropper else { continue };
                    for (key, line) in (scores.first_key..).zip(scores.lines.iter_mut()) {
                        line[vector] = dropper.kept(simd, panel.dropout_words[vector], key, line[vector]);
                    }
                    if self.v.packing() == Packing::Bf16Pairs {
                        scores.pair_up(simd);
                    }
                }
                corrections
            },
        )
    }

    #[inline(always)]
    fn finish(&mut self, panel: &QueryPanel<S>, destination: &mut Destination) {
        outlined(
            self.simd,
            #[inline(always)]
            || {
                let sums = Sums {
                    values: self.v.transpose_from(panel.out, panel.vectors),
                    pitch: self.sizes.value_pitch,
                    row_maxes: cast_slice(panel.row_maxes.as_slice()),
                    sums: cast_slice(panel.sums.as_slice()),
                };
                let first_row = self.sizes.rows_of(panel.index).start;
                destination.take(self.simd, self.task.context, &panel.block, first_row, sums);
            },
        );
    }
}
