//! The path for a few queries, which would leave most of `prefill`'s lanes idle. The head's columns lie along the
//! lanes, and K and V stream through once, from the cache straight into registers.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use flashcore_runtime::cpu::{Scratch, Simd, Stored, WithSimd};
use flashcore_runtime::{Float, bf16, f16};

use super::cache_rows::{CacheRows, Side};
use super::scores::{biased, finite_or_zero};
use super::tiled::{TILE_KEYS, Task};

/// The most rows that a sequence has in one KV head for this path to take it.
pub(super) const MAX_ROWS: usize = 8;
pub(super) const MAX_HEADS: usize = 8;
/// The query rows that share each load, if there are more than two. With two keys or two vectors of V they have eight
/// sums, which hide an FMA's latency.
const ROW_GROUP: usize = 4;
/// The rows of V that are gone through together: few enough to stay in L1 at any stride.
const VALUE_GROUP: usize = 16;

type Scores = [f32; TILE_KEYS];

/// The task of one KV head, and the same of the next few.
pub(super) struct Decode<'a> {
    pub first: &'a Task<'a>,
    pub heads: usize,
}

impl WithSimd for Decode<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (Self { first: task, heads }, lanes) = (self, S::F32_LANES);
        let storage = &task.host.problem.storage;
        let (head_vectors, value_vectors) = (storage.head_dim.div_ceil(lanes), storage.value_dim.div_ceil(lanes));
        let rows = if task.rows > 2 { task.rows.next_multiple_of(ROW_GROUP) } else { task.rows };
        let in_place = CacheRows::can_be_read_in_place(task, lanes);
        let widened = if in_place { 0 } else { TILE_KEYS * head_vectors.max(value_vectors) };
        let vectors = heads * rows * (head_vectors + value_vectors + TILE_KEYS / lanes) + widened;
        let mut scratch = Scratch::new(vectors * size_of::<S::f32s>());
        let all = scratch.arena().take::<S::f32s>(vectors);
        all.fill(Zeroable::zeroed());
        let (queries, rest) = all.split_at_mut(heads * rows * head_vectors);
        let (outs, rest) = rest.split_at_mut(heads * rows * value_vectors);
        let (widened, scores) = rest.split_at_mut(widened);
        let (widened, scores) = (cast_slice_mut(widened), cast_slice_mut::<_, f32>(scores).as_chunks_mut().0);
        let (mut peaks, mut sums) = ([[f32::NEG_INFINITY; MAX_ROWS]; MAX_HEADS], [[0.0; MAX_ROWS]; MAX_HEADS]);

        for (head, row) in (0..heads).flat_map(|head| (0..task.rows).map(move |row| (head, row))) {
            let query =
                &mut cast_slice_mut::<_, f32>(&mut queries[(head * rows + row) * head_vectors..])[..storage.head_dim];
            task.host.read_query(&task.of_later_head(head).query(row), query);
            query.iter_mut().for_each(|value| *value *= task.rules.query_factor);
        }
        macro_rules! for_stored_type {
            ($function:ident::<$($size:tt),*>$arguments:tt) => {
                // SAFETY: the cache's rows have this type, and as many vectors as a row of the queries or the output.
                unsafe {
                    match if in_place { storage.float } else { Float::F32 } {
                        Float::F16 => $function::<S, f16, $($size),*>$arguments,
                        Float::BF16 => $function::<S, bf16, $($size),*>$arguments,
                        Float::F32 => $function::<S, f32, $($size),*>$arguments,
                    }
                }
            };
        }
        let mut tiles = task.key_tiles().peekable();
        let mut all_keys = CacheRows::locate(task, Side::Keys, tiles.peek().cloned().unwrap_or_default());
        while let Some(tile) = tiles.next() {
            let all_values = CacheRows::locate(task, Side::Values, tile.clone());
            for (head, scores) in scores.chunks_exact_mut(rows).enumerate() {
                let (mut keys, next) = (all_keys.of_later_head(head), &all_values.part(head, heads));
                let (task, queries) =
                    (&task.of_later_head(head), &queries[head * rows * head_vectors..][..rows * head_vectors]);
                if !in_place {
                    keys.widen(widened, head_vectors * lanes);
                }
                match rows > 2 {
                    true => for_stored_type!(score::<ROW_GROUP, 2>(simd, queries, &keys, scores, next)),
                    false => for_stored_type!(score::<1, 8>(simd, queries, &keys, scores, next)),
                }
                for (row, out) in outs.chunks_exact_mut(value_vectors).skip(head * rows).take(task.rows).enumerate() {
                    let scores = cast_slice_mut(&mut scores[row]);
                    modify(simd, task, row, tile.start, tile.len(), scores);
                    let correction = absorb(simd, task, &mut peaks[head][row], &mut sums[head][row], scores);
                    for out in out {
                        *out = simd.mul_f32s(*out, correction);
                    }
                }
            }
            all_keys = CacheRows::locate(task, Side::Keys, tiles.peek().cloned().unwrap_or_default());
            for (head, (outs, weights)) in
                outs.chunks_exact_mut(rows * value_vectors).zip(scores.chunks_exact(rows)).enumerate()
            {
                let (mut values, next) = (all_values.of_later_head(head), &all_keys.part(head, heads));
                if !in_place {
                    values.widen(widened, value_vectors * lanes);
                }
                match rows > 2 {
                    true => for_stored_type!(add_weighted::<ROW_GROUP, 2>(simd, outs, &values, weights, next)),
                    false => for_stored_type!(add_weighted::<1, 8>(simd, outs, &values, weights, next)),
                }
            }
        }
        for (head, row) in (0..heads).flat_map(|head| (0..task.rows).map(move |row| (head, row))) {
            let out = &mut cast_slice_mut(&mut outs[(head * rows + row) * value_vectors..])[..storage.value_dim];
            task.of_later_head(head).finish(row, out, peaks[head][row], sums[head][row]);
        }
    }
}

/// Sets each query's scores, and meanwhile fetches `next`.
///
/// # Safety
/// `keys` holds `T`, as many in a row as a row of `queries` has lanes.
#[inline(always)]
unsafe fn score<S: Simd, T: Stored, const ROWS: usize, const KEYS: usize>(
    simd: S,
    queries: &[S::f32s],
    keys: &CacheRows,
    scores: &mut [Scores],
    next: &CacheRows,
) {
    let vectors = queries.len() / scores.len();
    for first in (0..keys.len()).step_by(KEYS) {
        next.prefetch(first..first + KEYS);
        let keys: [*const T; KEYS] = std::array::from_fn(|key| keys.row(first + key));
        for (queries, scores) in queries.chunks_exact(ROWS * vectors).zip(scores.as_chunks_mut::<ROWS>().0) {
            let queries: [_; ROWS] = std::array::from_fn(|row| &queries[row * vectors..][..vectors]);
            let mut sums = [[simd.splat_f32s(0.0); KEYS]; ROWS];
            #[allow(clippy::needless_range_loop, reason = "it indexes each of the queries")]
            for at in 0..vectors {
                for key in 0..KEYS {
                    // SAFETY: the caller's promise.
                    let part = unsafe { T::load::<S>(keys[key].add(at * S::F32_LANES)) };
                    for row in 0..ROWS {
                        sums[row][key] = simd.mul_add_e_f32s(queries[row][at], part, sums[row][key]);
                    }
                }
            }
            for (scores, sums) in scores.iter_mut().zip(sums) {
                for (score, sum) in scores[first..first + KEYS].iter_mut().zip(sums) {
                    *score = simd.reduce_sum_f32s(sum);
                }
            }
        }
    }
}

/// Adds the weighted values to each row of `outs`, and meanwhile fetches `next`.
///
/// # Safety
/// `values` holds `T`, as many in a row as a row of `outs` has lanes.
#[inline(always)]
unsafe fn add_weighted<S: Simd, T: Stored, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    outs: &mut [S::f32s],
    values: &CacheRows,
    weights: &[Scores],
    next: &CacheRows,
) {
    let vectors = outs.len() / weights.len();
    let (whole, share) = (vectors - vectors % VECTORS, VALUE_GROUP.div_ceil((vectors / VECTORS).max(1)));
    for first in (0..values.len()).step_by(VALUE_GROUP) {
        let (keys, mut fetched) = (first..values.len().min(first + VALUE_GROUP), first);
        for (outs, weights) in outs.chunks_exact_mut(ROWS * vectors).zip(weights.as_chunks::<ROWS>().0) {
            // SAFETY: the caller's promise, and these vectors are within a row.
            unsafe {
                for at in (0..whole).step_by(VECTORS) {
                    next.prefetch(fetched..keys.end.min(fetched + share));
                    fetched += share;
                    add_columns::<S, T, ROWS, VECTORS>(simd, outs, at, values, keys.clone(), weights);
                }
                for at in whole..vectors {
                    add_columns::<S, T, ROWS, 1>(simd, outs, at, values, keys.clone(), weights);
                }
            }
        }
    }
}

/// # Safety
/// `values` holds `T`, and its rows have `VECTORS` vectors from vector `at` on.
#[inline(always)]
unsafe fn add_columns<S: Simd, T: Stored, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    outs: &mut [S::f32s],
    at: usize,
    values: &CacheRows,
    keys: Range<usize>,
    weights: &[Scores; ROWS],
) {
    let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
    for key in keys.start..keys.end.min(TILE_KEYS) {
        for vector in 0..VECTORS {
            // SAFETY: the caller's promise.
            let part = unsafe { T::load::<S>(values.row::<T>(key).add((at + vector) * S::F32_LANES)) };
            for (sums, weights) in sums.iter_mut().zip(weights) {
                sums[vector] = simd.mul_add_e_f32s(simd.splat_f32s(weights[key]), part, sums[vector]);
            }
        }
    }
    let vectors = outs.len() / ROWS;
    for (row, sums) in sums.into_iter().enumerate() {
        for (out, sum) in outs[row * vectors + at..][..VECTORS].iter_mut().zip(sums) {
            *out = simd.add_f32s(*out, sum);
        }
    }
}

#[inline(always)]
fn modify<S: Simd>(simd: S, task: &Task, row: usize, first_key: usize, keys: usize, scores: &mut [S::f32s]) {
    let query = task.query(row);
    task.rules.scale_and_cap(simd, scores);
    let (scores, unused) = cast_slice_mut::<_, f32>(scores).split_at_mut(keys);
    unused.fill(f32::NEG_INFINITY);
    if task.rules.has_masks {
        let bias = &mut [0.0; TILE_KEYS][..keys];
        task.host.read_bias(&query, first_key, bias);
        scores.iter_mut().zip(bias).for_each(|(score, bias)| *score = biased(*score, *bias));
    }
    let window = task.host.window(&query);
    if !task.rules.alibi && window.start <= first_key && first_key + keys <= window.end {
        return;
    }
    let (slope, distance) = (task.host.slope(&query), first_key as i32 - task.host.diagonal(&query));
    task.rules.position(scores, (distance..distance + keys as i32).map(|distance| (slope, distance)));
}

/// Turns a row's scores into weights, and returns what its earlier output must be multiplied by.
#[inline(always)]
fn absorb<S: Simd>(simd: S, task: &Task, peak: &mut f32, sum: &mut f32, scores: &mut [S::f32s]) -> S::f32s {
    let (old_peak, mut tile_sum) = (simd.splat_f32s(*peak), simd.splat_f32s(0.0));
    let mut peaks = old_peak;
    for &score in &*scores {
        peaks = simd.max_f32s(score, peaks);
    }
    *peak = simd.reduce_max_f32s(peaks);
    let base = simd.splat_f32s(finite_or_zero(*peak));
    for score in scores {
        [*score] = task.rules.weights(simd, [*score], base);
        tile_sum = simd.add_f32s(tile_sum, *score);
    }
    let [correction] = task.rules.weights(simd, [old_peak], base);
    *sum = *sum * cast_slice::<_, f32>(&[correction])[0] + simd.reduce_sum_f32s(tile_sum);
    correction
}
