//! A task, one band of queries at a time against all its keys. As in the forward pass, queries lie along the vector lanes.
//!
//! Each panel takes five products with each tile: `Sᵀ = K·Qᵀ`, `dPᵀ = V·dOᵀ`, `dV += Pᵀ·dO`, `dK += dSᵀ·Q` and
//! `dQᵀ += Kᵀ·dSᵀ`. The scale and dropout's gain are left for when the sums are stored.

use std::ops::Range;

use bytemuck::Zeroable;
use flashcore_runtime::cpu::{PANEL_VECTORS, Packing, Panel, Scratch, Simd, mul_add, outlined, panel_width};
use flashcore_runtime::{Float, Result};

use super::facts::BlockFacts;
use super::panels::{Facts, QueryPanel, Sizes};
use super::passes::{Pass, add_up, update_row_max};
use super::schedule::Split;
use super::scores::{add_to_mask, along_queries, chain, differentiate, weigh};
use super::tables::TableSums;
use super::task::{Context, Task};
use crate::cpu::{
    Block, Dropper, Fragment, KeyRanges, MAX_ROWS, Packed, Prefetcher, Rows, TILE_KEYS, Tile, VECTORS_AT_ONCE,
};

/// A line for each key: the weights, two forms of their gradients, two kinds of derivative, and a spare.
const SCORE_MATRICES: usize = 6;

/// # Safety
/// `S` comes from an instruction set that has the packing of the task's sizes.
#[inline(always)]
pub(super) unsafe fn compute<S: Simd>(simd: S, task: &Task) -> Result<()> {
    let sizes = task.context.sizes;
    let lines = task.most_tiles() * sizes.tile_lines();
    let row_vectors = TILE_KEYS * sizes.key.strips.pitch.max(sizes.value.strips.pitch);
    let rows: usize = task.bands().map(|rows| rows.len()).sum();
    let table_words = task.context.tables.own_words(rows * task.unit.sequence.keys.len() / task.tiles.count);
    let bytes = lines * size_of::<Panel<S>>() + row_vectors * size_of::<S::f32s>() + table_words * size_of::<i64>();
    let mut scratch = Scratch::try_new(bytes)?;
    let mut arena = scratch.arena();
    let sums = arena.take::<S::f32s>(lines * PANEL_VECTORS).as_chunks_mut().0;
    sums.fill(Panel::<S>::zeroed());
    let table_sums = task.context.tables.sums_in(arena.take(table_words));
    for rows in task.bands() {
        // SAFETY: the caller's promise.
        unsafe { add_band(simd, task, &task.block(rows), sums, &table_sums) };
    }
    if table_words > 0 {
        task.context.tables.add_own(table_sums);
    }

    let rows = arena.take::<S::f32s>(row_vectors);
    for (keys, sums) in task.tiles().zip(sums.chunks_exact(sizes.tile_lines())) {
        let (d_k, d_v) = sums.split_at(sizes.key.strips.lines());
        for (output, strips, sums) in
            [(&task.d_k::<S>(&keys), sizes.key.strips, d_k), (&task.d_v::<S>(&keys), sizes.value.strips, d_v)]
        {
            let rows = &mut rows[..keys.len() * strips.pitch];
            strips.copy_to_rows::<S>(sums, rows);
            // SAFETY: these are the task's keys.
            unsafe { output.store(simd, rows, strips.pitch) };
        }
    }
    Ok(())
}

/// Writes the block's rows of `d_q`, and adds to `sums`, which has [`Sizes::tile_lines`] for each of the task's tiles.
///
/// # Safety
/// As for [`compute`].
#[inline(always)]
unsafe fn add_band<S: Simd>(simd: S, task: &Task, block: &Block, sums: &mut [Panel<S>], table_sums: &TableSums) {
    let context = task.context;
    let sizes = context.sizes;
    let Sizes { packing, key, value, .. } = sizes;
    let panels = block.len().div_ceil(panel_width(S::F32_LANES));
    let lines = panels * sizes.panel_lines() + SCORE_MATRICES * TILE_KEYS;
    let vectors = MAX_ROWS * (key.packed_pitch + key.strips.pitch + 2 * value.packed_pitch) + TILE_KEYS;
    let mut scratch = Scratch::new(lines * size_of::<Panel<S>>() + vectors * size_of::<S::f32s>());
    let mut arena = scratch.arena();
    let memory = arena.take(panels * sizes.panel_lines());
    let mut band = Band {
        simd,
        task,
        table_sums,
        context,
        sizes,
        weights: arena.take(TILE_KEYS),
        gradients: arena.take(TILE_KEYS),
        cap_slopes: arena.take(TILE_KEYS),
        rule_scores: arena.take(TILE_KEYS),
        spare_lines: arena.take(TILE_KEYS),
        spare_vectors: arena.take(TILE_KEYS),
        k: Packed::new(simd, packing, key.packed_pitch, &mut arena),
        k_across: Packed::new(simd, packing, key.strips.pitch, &mut arena),
        v: Packed::new(simd, packing, value.packed_pitch, &mut arena),
        logit_gradients: arena.take(TILE_KEYS),
        out: Packed::new(simd, packing, value.packed_pitch, &mut arena),
    };

    let mut has_coarse_lse = false;
    for index in 0..panels {
        has_coarse_lse |= band.start(&mut QueryPanel::of(block, index, sizes, memory));
    }
    let window = context.visibility.window(block, &(0..block.sequence.keys.len()));
    for pass in Pass::needed(has_coarse_lse, context.rows.call.problem.refines_deltas()) {
        for index in 0..panels {
            pass.start(simd, &mut QueryPanel::of(block, index, sizes, memory).facts);
        }
        // The other passes sum over all of a row's keys.
        let split = if pass == Pass::Gradients { task.tiles } else { Split::WHOLE };
        let mut pieces = split.pieces(window.end, TILE_KEYS).enumerate();
        let mut next_tile = || {
            let (slot, keys) = pieces.find(|(_, keys)| {
                keys.end > window.start && context.visibility.classify(simd, block, keys).is_some()
            })?;
            let [k, v] = task.keys_of(block, &keys, window.start);
            Some(KeyTile { slot, keys, k, v })
        };
        let mut current = next_tile();
        while let Some(tile) = current {
            let next = next_tile();
            band.pack(&tile);
            let lines = if pass == Pass::Gradients { sizes.tile_lines() } else { 0 };
            let sums = &mut sums[tile.slot * lines..][..lines];
            let share = TILE_KEYS.div_ceil(panels);
            for index in 0..panels {
                let mut prefetcher = Prefetcher::default();
                for rows in next.iter().flat_map(|next| [&next.k, &next.v]) {
                    prefetcher.add(rows, index * share..(index + 1) * share);
                }
                // SAFETY: the caller's promise.
                unsafe {
                    band.visit(pass, &mut QueryPanel::of(block, index, sizes, memory), &tile.keys, sums, prefetcher)
                };
            }
            current = next;
        }
        for index in 0..panels {
            let mut panel = QueryPanel::<S>::of(block, index, sizes, memory);
            pass.finish(context.rows, &panel.block, &mut panel.facts, context.rules.late_scale);
        }
    }
    for index in 0..panels {
        band.finish(&QueryPanel::of(block, index, sizes, memory));
    }
}

struct KeyTile {
    /// Its place among the task's tiles.
    slot: usize,
    keys: Range<usize>,
    k: Rows,
    v: Rows,
}

/// A block's working memory.
struct Band<'a, S: Simd> {
    simd: S,
    task: &'a Task<'a>,
    table_sums: &'a TableSums<'a>,
    context: &'a Context<'a>,
    sizes: Sizes,
    /// `Sᵀ`, and then `Pᵀ`.
    weights: &'a mut [Panel<S>],
    /// `dPᵀ`, and then `dSᵀ`.
    gradients: &'a mut [Panel<S>],
    /// `Pᵀ` before dropout, and then `dSᵀ` with the exact delta, for a mask or tables.
    logit_gradients: &'a mut [Panel<S>],
    cap_slopes: &'a mut [Panel<S>],
    /// What the score rule was given, and then its derivatives.
    rule_scores: &'a mut [Panel<S>],
    spare_lines: &'a mut [Panel<S>],
    spare_vectors: &'a mut [S::f32s],
    /// The tile. Before the first and after the last, these hold a panel's rows on their way.
    k: Packed<'a, S>,
    k_across: Packed<'a, S>,
    v: Packed<'a, S>,
    /// A panel's rows of `out`.
    out: Packed<'a, S>,
}

impl<S: Simd> Band<'_, S> {
    /// Returns whether any row's `lse` is coarse.
    #[inline(always)]
    fn start(&mut self, panel: &mut QueryPanel<S>) -> bool {
        let Self { simd, context, sizes, .. } = *self;
        let call = context.rows.call;
        outlined(
            simd,
            #[inline(always)]
            || {
                // SAFETY: both have the rows of `q`, in host memory.
                unsafe {
                    panel.q.load(
                        simd,
                        &panel.block,
                        (&call.forward.q, context.rules.query_sign),
                        sizes.key,
                        &mut self.k,
                    );
                    panel.d_out.load(simd, &panel.block, (&call.d_out, 1.0), sizes.value, &mut self.v);
                }
                panel.d_q.fill(Zeroable::zeroed());
                let form = [sizes.value.packed_pitch; 2];
                let mut facts = BlockFacts::EMPTY;
                facts.load(simd, context.rows, &panel.block, form, &self.v, &mut self.out);
                panel.facts.set(context.rows, &panel.block, &facts)
            },
        )
    }

    #[inline(always)]
    fn pack(&mut self, tile: &KeyTile) {
        let scored_keys = tile.keys.len().next_multiple_of(VECTORS_AT_ONCE);
        self.k.pack_along(&tile.k, scored_keys);
        self.v.pack_along(&tile.v, scored_keys);
        self.k_across.pack_across(&tile.k);
        // Keys behind a mask may hold anything. A query that does see a NaN gets it from its score.
        if self.context.rows.inputs.problem.scoring.has_masks() && !self.k_across.largest_magnitude().is_finite() {
            self.k_across.clear_non_finite();
        }
    }

    /// Adds what a panel and a tile give to the sums of a pass. Those of the last are the gradients of both.
    ///
    /// # Safety
    /// As for [`compute`].
    #[inline(always)]
    unsafe fn visit(
        &mut self,
        pass: Pass,
        panel: &mut QueryPanel<S>,
        keys: &Range<usize>,
        sums: &mut [Panel<S>],
        mut prefetcher: Prefetcher,
    ) {
        let Self { simd, context, sizes, .. } = *self;
        let Some(class) = context.visibility.classify(simd, &panel.block, keys) else { return };
        let mask = context.visibility.mask(&panel.block, keys, class);
        let mut visible = context.visibility.visible(simd, &panel.block, keys, class, mask.as_ref(), VECTORS_AT_ONCE);
        // The masks pass over lanes with no row, but a product in pairs takes the one after an odd last row.
        if let Some(spare_lane) = visible.as_mut().and_then(|visible| visible.get_mut(panel.block.len())) {
            *spare_lane = 0;
        }
        let alibi = context.rules.alibi(&panel.block, keys.start);
        let bias = mask.as_ref().filter(|_| class.has_bias());
        let places = context.rules.places(&panel.block, keys.start);
        let tile =
            Tile { visible: visible.as_ref(), bias, alibi: alibi.as_ref(), scales: None, places: places.as_ref() };
        let Some(ranges) = KeyRanges::new::<S>(&tile, panel.block.len(), keys.len()) else { return };
        prefetcher.spread_over(ranges.prefetch_steps::<S>(sizes.key.columns));

        let queries = (&panel.q.transposed[..sizes.key.depth], *panel.q.least_magnitude);
        let d_out = (&panel.d_out.transposed[..sizes.value.depth], *panel.d_out.least_magnitude);
        // SAFETY: the caller's promise.
        unsafe {
            ranges.score(simd, self.weights, &self.k, queries, &prefetcher);
            if !self.weigh(pass, (&mut panel.facts, panel.vectors), &tile, ranges) || pass == Pass::LogSums {
                return;
            }
            ranges.score(simd, self.gradients, &self.v, d_out, &prefetcher);
            self.differentiate(pass, panel, &tile, keys.start, ranges);
            if pass == Pass::Deltas {
                return;
            }
            self.add_to_keys(panel, ranges, sums);
            let d_q = (&mut panel.d_q[..sizes.key.columns], [simd.splat_f32s(1.0); PANEL_VECTORS]);
            ranges.add_weighted(simd, d_q, &self.k_across, self.gradients, &prefetcher);
        }
    }

    /// Turns the dot products into weights, unless the pass is for their row maxima. Returns whether any weight is not
    /// zero.
    #[inline(always)]
    fn weigh(&mut self, pass: Pass, (facts, vectors): (&mut Facts<S>, usize), tile: &Tile, ranges: KeyRanges) -> bool {
        let simd = self.simd;
        let Context { rows, rules, slope, tables, .. } = self.context;
        // A rule's logits may be nearly exact in f32, and then the weights' own rounding is all the error there is.
        let problem = rows.inputs.problem;
        let compensates = problem.storage.float == Float::F32 && problem.scoring.score_rule().is_some();
        outlined(
            simd,
            #[inline(always)]
            || {
                let mut has_weight = false;
                for vector in 0..vectors {
                    let mut scores = ranges.fragment(self.weights, vector);
                    rules.differentiate_cap(simd, &scores, &mut ranges.fragment(self.cap_slopes, vector));
                    let scale = rules.apply_before_rule(simd, tile, &mut scores);
                    if slope.is_some() || tables.are_wanted() {
                        for (kept, line) in self.rule_scores[scores.first_key..].iter_mut().zip(scores.lines.iter()) {
                            kept[vector] = line[vector];
                        }
                    }
                    rules.apply_from_rule(simd, tile, &mut scores, scale, self.spare_vectors);
                    if pass == Pass::RowMaxes {
                        update_row_max(simd, facts.row_max, &scores);
                        continue;
                    }
                    has_weight |= weigh(simd, &mut scores, facts, rules.late_scale, compensates);
                    if pass != Pass::Gradients {
                        add_up(simd, facts.weight_sum, &scores);
                    }
                }
                has_weight
            },
        )
    }

    /// Leaves the kept weights and the scaled dot products' gradients, with zeros outside each vector's range of keys.
    ///
    /// # Safety
    /// As for [`compute`].
    #[inline(always)]
    unsafe fn differentiate(
        &mut self,
        pass: Pass,
        panel: &mut QueryPanel<S>,
        tile: &Tile,
        first_key: usize,
        ranges: KeyRanges,
    ) {
        let Self { simd, context, .. } = *self;
        let inputs = &context.rows.inputs;
        let keys = ranges.keys();
        outlined(
            simd,
            #[inline(always)]
            || {
                let dropper = Dropper::new(inputs, &panel.block, first_key);
                let dropout = dropper.as_ref().map(|dropper| (dropper, inputs.dropout_gain()));
                let sums_logit_gradients = pass == Pass::Gradients && context.rows.call.problem.sums_logit_gradients();
                let scored_keys = keys.start..keys.end.next_multiple_of(VECTORS_AT_ONCE);
                if sums_logit_gradients {
                    self.logit_gradients[scored_keys.clone()].copy_from_slice(&self.weights[scored_keys.clone()]);
                }
                for vector in 0..panel.vectors {
                    let mut weights = ranges.fragment(self.weights, vector);
                    differentiate(
                        simd,
                        &mut weights,
                        &mut ranges.fragment(self.gradients, vector),
                        &panel.facts,
                        dropout,
                    );
                    for key in keys.start + weights.len()..keys.end {
                        self.weights[key][vector] = simd.splat_f32s(0.0);
                        self.gradients[key][vector] = simd.splat_f32s(0.0);
                        self.logit_gradients[key][vector] = simd.splat_f32s(0.0);
                    }
                    if pass == Pass::Deltas {
                        add_up(simd, panel.facts.gradient_sum, &ranges.fragment(self.gradients, vector));
                    } else if sums_logit_gradients {
                        let error = panel.facts.delta_error[vector];
                        let exact = ranges.fragment::<S>(self.logit_gradients, vector).lines;
                        for (exact, rough) in exact.iter_mut().zip(&self.gradients[keys.start..]) {
                            exact[vector] = mul_add(simd, exact[vector], error, rough[vector]);
                        }
                    }
                }
                if pass == Pass::Deltas {
                    return;
                }
                if let Some(d_mask) = self.task.d_mask {
                    let gradients = &self.logit_gradients[keys.clone()];
                    // SAFETY: the ranges end within the sequence, and no other task that is running has these entries.
                    unsafe {
                        add_to_mask(simd, d_mask, (&panel.block, first_key + keys.start), gradients, self.spare_lines)
                    };
                }
                for vector in 0..panel.vectors {
                    let mut gradients = ranges.fragment(self.gradients, vector);
                    let mut given = ranges.fragment(self.rule_scores, vector);
                    if let Some(places) = tile.places.filter(|_| context.tables.are_wanted()) {
                        let rows = S::F32_LANES.min(panel.block.len() - vector * S::F32_LANES);
                        let exact = ranges.fragment::<S>(self.logit_gradients, vector).lines;
                        context.tables.add(simd, self.table_sums, (places, rows), &mut given, exact, self.spare_lines);
                    }
                    if let (Some(places), Some(slope)) = (tile.places, &context.slope) {
                        places.evaluate(simd, slope, &mut given, None);
                        chain(simd, &mut gradients, &given);
                    }
                    if inputs.problem.scoring.softcap().is_some() {
                        chain(simd, &mut gradients, &ranges.fragment(self.cap_slopes, vector));
                    }
                }
            },
        );
    }

    /// The two products over queries. The gradients are then put in the form for the one over keys.
    ///
    /// # Safety
    /// As for [`compute`].
    #[inline(always)]
    unsafe fn add_to_keys(&mut self, panel: &QueryPanel<S>, ranges: KeyRanges, sums: &mut [Panel<S>]) {
        let Self { simd, sizes, .. } = *self;
        let keys = ranges.keys();
        outlined(
            simd,
            #[inline(always)]
            || {
                let (d_k, d_v) = sums.split_at_mut(sizes.key.strips.lines());
                let products =
                    [(d_v, sizes.value, &self.weights, &panel.d_out), (d_k, sizes.key, &self.gradients, &panel.q)];
                for (sums, width, lines, operand) in products {
                    let factors = along_queries(
                        simd,
                        &lines[keys.clone()],
                        sizes.packing,
                        *operand.least_magnitude,
                        self.spare_lines,
                    );
                    // SAFETY: the caller's promise.
                    unsafe { width.strips.add_product(simd, (sums, keys.clone()), factors, operand.rows) };
                }
                if sizes.packing == Packing::Bf16Pairs {
                    for vector in 0..panel.vectors {
                        ranges.fragment(self.gradients, vector).pair_up(simd);
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn finish(&mut self, panel: &QueryPanel<S>) {
        let Self { simd, task, context, sizes, .. } = *self;
        outlined(
            simd,
            #[inline(always)]
            || {
                task.add_to_sinks(&panel.block, |row| panel.facts.of_row(row, context.rules.late_scale));
                let pitch = sizes.key.strips.pitch;
                let rows = &mut self.k_across.transpose_from(panel.d_q, panel.vectors)[..panel.block.len() * pitch];
                // SAFETY: these are the task's rows.
                unsafe { task.d_q::<S>(&panel.block).store(simd, rows, pitch) };
            },
        );
    }
}
