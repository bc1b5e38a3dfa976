//! The path for many queries. Queries lie along the vector lanes, so the softmax needs no sum across lanes, and K and
//! V are broadcast from the rows that they are stored in.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use flashcore_runtime::cpu::{
    PANEL_VECTORS, Panel, Scalars, Scratch, Simd, WithSimd, Word, multiply, pair_up, panel_width, transpose,
};

use super::cache_rows::{CacheRows, Side};
use super::scores::biased;
use super::tiled::{TILE_KEYS, Task};

/// The word is one that the instruction set has for the task's type.
pub(super) struct Prefill<'a>(pub &'a Task<'a>, pub Word);

/// The rows of a panel's state.
const PEAK: usize = 0;
const SUM: usize = 1;
const SLOPE: usize = 2;
const DIAGONAL: usize = 3;
const STATE_ROWS: usize = 4;

const QUERIES_AHEAD: usize = 16;

#[inline(always)]
fn lanes<S: Simd, T: bytemuck::Pod>(row: &mut Panel<S>) -> &mut [T] {
    cast_slice_mut(row.as_mut_slice())
}

impl WithSimd for Prefill<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (Self(task, word), width) = (self, panel_width(S::F32_LANES));
        let storage = &task.host.problem.storage;
        let (head_dim, value_dim) = (word.count(storage.head_dim), storage.value_dim);
        // Each panel of queries has its state, its Qᵀ and its Oᵀ.
        let (panels, panel_rows) = (task.rows.div_ceil(width), STATE_ROWS + head_dim + value_dim);
        let floats = (panels * panel_rows + TILE_KEYS) * width + TILE_KEYS * (head_dim + value_dim);
        let mut scratch = Scratch::new(floats * size_of::<f32>());
        let mut arena = scratch.arena();
        let (all, scores) = (arena.take::<Panel<S>>(panels * panel_rows), arena.take::<Panel<S>>(TILE_KEYS));
        let (k, v) = (arena.take::<f32>(TILE_KEYS * head_dim), arena.take::<f32>(TILE_KEYS * value_dim));
        let rows_of = |panel: usize| panel * width..task.rows.min((panel + 1) * width);

        let locate =
            |tile: Range<usize>| [Side::Keys, Side::Values].map(|side| CacheRows::locate(task, side, tile.clone()));
        let mut tiles = task.key_tiles().peekable();
        let mut next = locate(tiles.peek().cloned().unwrap_or_default());

        let mut least_query = f32::MAX;
        all.fill(Zeroable::zeroed());
        scores.fill(Zeroable::zeroed());
        for (panel, memory) in all.chunks_exact_mut(panel_rows).enumerate() {
            lanes::<S, f32>(&mut memory[PEAK]).fill(f32::NEG_INFINITY);
            for (lane, row) in rows_of(panel).enumerate() {
                let query = task.query(row);
                task.host.prefetch_query(&task.query((row + QUERIES_AHEAD).min(task.rows - 1)));
                next.iter().for_each(|rows| rows.prefetch(row..row + 1));
                lanes::<S, f32>(&mut memory[SLOPE])[lane] = task.host.slope(&query);
                lanes::<S, i32>(&mut memory[DIAGONAL])[lane] = task.host.diagonal(&query);
                let values = &mut k[lane * head_dim..][..head_dim];
                // SAFETY: the word suits the type.
                unsafe { task.host.read_query_as(word, &query, values) };
                word.apply_sign(task.rules.query_factor, values);
            }
            least_query = least_query.min(word.least_term(&k[..rows_of(panel).len() * head_dim]));
            let queries = cast_slice_mut(memory[STATE_ROWS..].as_flattened_mut());
            transpose(simd, [rows_of(panel).len(), head_dim], (k, head_dim), (queries, width));
        }

        while let Some(tile) = tiles.next() {
            // SAFETY: the word suits the type.
            let (least_key, least_value) = unsafe { (next[0].pack_along(word, k), next[1].pack_across(word, v)) };
            next = locate(tiles.peek().cloned().unwrap_or_default());
            for (panel, memory) in all.chunks_exact_mut(panel_rows).enumerate() {
                let share = TILE_KEYS.div_ceil(panels);
                next.iter().for_each(|rows| rows.prefetch(panel * share..(panel + 1) * share));
                let [seen, clear] = task.windows(rows_of(panel));
                let keys = tile.start.max(seen.start)..tile.end.min(seen.end);
                if keys.is_empty() || !task.is_open(rows_of(panel), &keys) {
                    continue;
                }
                let keys = keys.start & !(word.terms() - 1)..keys.end;
                let (state, rest) = memory.split_at_mut(STATE_ROWS);
                let (queries, out) = rest.split_at_mut(head_dim);
                let (scores, skipped) = (&mut scores[..keys.len()], keys.start - tile.start);
                let vectors = rows_of(panel).len().div_ceil(S::F32_LANES);

                let k = Scalars::<false> {
                    values: &k[skipped * head_dim..],
                    pitch: head_dim,
                    word,
                    least_product: least_query * least_key,
                };
                // SAFETY: the instruction set has the word.
                unsafe {
                    multiply(
                        simd,
                        scores,
                        vectors,
                        k,
                        &*queries,
                        #[inline(always)]
                        |_, product, _| product,
                    )
                };
                let crosses_an_edge = keys.start < clear.start || keys.end > clear.end;
                modify(simd, task, rows_of(panel), keys, crosses_an_edge, state, scores);
                let corrections = absorb(simd, task, vectors, state, scores);
                let weights = if word == Word::Pair { pair_weights(simd, scores) } else { scores };
                // The largest weight is 1, and one that is too small to count beside it may be lost.
                let values = &v[word.count(skipped) * value_dim..];
                let v = Scalars::<true> { values, pitch: value_dim, word, least_product: least_value };
                // SAFETY: the instruction set has the word.
                unsafe {
                    multiply(
                        simd,
                        out,
                        vectors,
                        v,
                        weights,
                        #[inline(always)]
                        |old, product, vector| simd.mul_add_e_f32s(old, corrections[vector], product),
                    )
                };
            }
        }

        for (panel, memory) in all.chunks_exact(panel_rows).enumerate() {
            let at = |row: &Panel<S>, lane: usize| cast_slice::<_, f32>(row.as_slice())[lane];
            let out = cast_slice(memory[STATE_ROWS + head_dim..].as_flattened());
            transpose(simd, [value_dim, rows_of(panel).len()], (out, width), (v, value_dim));
            for ((lane, row), values) in rows_of(panel).enumerate().zip(v.chunks_exact_mut(value_dim)) {
                task.finish(row, values, at(&memory[PEAK], lane), at(&memory[SUM], lane));
            }
        }
    }
}

#[inline(always)]
fn modify<S: Simd>(
    simd: S,
    task: &Task,
    rows: Range<usize>,
    keys: Range<usize>,
    crosses_an_edge: bool,
    state: &[Panel<S>],
    scores: &mut [Panel<S>],
) {
    task.rules.scale_and_cap(simd, scores.as_flattened_mut());
    if task.host.problem.scoring.mask.is_some() {
        let bias = &mut [0.0; TILE_KEYS][..keys.len()];
        for (lane, row) in rows.enumerate() {
            task.host.read_bias(&task.query(row), keys.start, bias);
            for (scores, &bias) in scores.iter_mut().zip(&*bias) {
                let score = &mut lanes::<S, f32>(scores)[lane];
                *score = biased(*score, bias);
            }
        }
    } else if task.rules.has_masks {
        for run in task.runs(rows.clone()) {
            for (closed, _) in task.host.blocks(&task.query(run.start), keys.clone()).filter(|&(_, open)| !open) {
                for scores in &mut scores[closed.start - keys.start..closed.end - keys.start] {
                    lanes::<S, f32>(scores)[run.start - rows.start..run.end - rows.start].fill(f32::NEG_INFINITY);
                }
            }
        }
    }
    if crosses_an_edge || task.rules.alibi {
        let (slopes, diagonals) =
            (cast_slice::<_, f32>(state[SLOPE].as_slice()), cast_slice::<_, i32>(state[DIAGONAL].as_slice()));
        for (key, scores) in keys.zip(scores) {
            let places = slopes.iter().zip(diagonals).map(|(&slope, diagonal)| (slope, key as i32 - diagonal));
            task.rules.position(lanes::<S, f32>(scores), places);
        }
    }
}

#[inline(always)]
fn pair_weights<S: Simd>(simd: S, weights: &mut [Panel<S>]) -> &[Panel<S>] {
    let pairs = weights.len().div_ceil(2);
    for at in 0..pairs {
        let (first, second) = (weights[2 * at], weights.get(2 * at + 1).copied().unwrap_or(Zeroable::zeroed()));
        for vector in 0..PANEL_VECTORS {
            weights[at][vector] = pair_up(simd, first[vector], second[vector]);
        }
    }
    &weights[..pairs]
}

/// Turns scores into weights, and returns what the earlier output must be multiplied by.
#[inline(always)]
fn absorb<S: Simd>(simd: S, task: &Task, vectors: usize, state: &mut [Panel<S>], scores: &mut [Panel<S>]) -> Panel<S> {
    // As many keys at a time as overlap the latencies and leave the constants in registers.
    const KEYS: usize = 4;
    let (zero, nothing, rules) = (simd.splat_f32s(0.0), simd.splat_f32s(f32::NEG_INFINITY), task.rules);
    let (mut peaks, mut corrections) = (state[PEAK], [zero; PANEL_VECTORS]);
    for row in &*scores {
        for vector in 0..PANEL_VECTORS {
            peaks[vector] = simd.max_f32s(row[vector], peaks[vector]);
        }
    }
    let (groups, rest) = scores.as_chunks_mut::<KEYS>();
    for vector in 0..vectors.min(PANEL_VECTORS) {
        let (base, mut sum) = (simd.select_f32s(simd.equal_f32s(peaks[vector], nothing), zero, peaks[vector]), zero);
        for rows in &mut *groups {
            let weights = rules.weights(simd, std::array::from_fn::<_, KEYS, _>(|key| rows[key][vector]), base);
            for (row, weight) in rows.iter_mut().zip(weights) {
                (row[vector], sum) = (weight, simd.add_f32s(sum, weight));
            }
        }
        for row in &mut *rest {
            [row[vector]] = rules.weights(simd, [row[vector]], base);
            sum = simd.add_f32s(sum, row[vector]);
        }
        [corrections[vector]] = rules.weights(simd, [state[PEAK][vector]], base);
        state[SUM][vector] = simd.mul_add_e_f32s(state[SUM][vector], corrections[vector], sum);
    }
    state[PEAK] = peaks;
    corrections
}
