//! The path for a few queries, which would leave most of `prefill`'s lanes idle. The head's columns lie along the
//! lanes, and K and V stream through once.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use flashcore_runtime::cpu::{Scratch, Simd, WithSimd};

use super::scores::{biased, finite_or_zero};
use super::tiled::{TILE_KEYS, Task};

/// The most rows that a sequence has in one KV head for this path to take it.
pub(super) const MAX_ROWS: usize = 8;
/// The keys that are widened at a time: few enough to stay in L1, and as many sums as hide an FMA's latency.
const KEY_GROUP: usize = 8;

pub(super) struct Decode<'a>(pub &'a Task<'a>);

impl WithSimd for Decode<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (task, lanes) = (self.0, S::F32_LANES);
        let (head_dim, value_dim) = (task.host.problem.storage.head_dim, task.host.problem.storage.value_dim);
        let (head_vectors, value_vectors, score_vectors) =
            (head_dim.div_ceil(lanes), value_dim.div_ceil(lanes), TILE_KEYS / lanes);
        let vectors = (task.rows + KEY_GROUP) * (head_vectors + value_vectors) + task.rows * score_vectors;
        let mut scratch = Scratch::new(vectors * size_of::<S::f32s>());
        let all = scratch.arena().take::<S::f32s>(vectors);
        // The padding of each row stays zero from here on.
        all.fill(Zeroable::zeroed());
        let (queries, rest) = all.split_at_mut(task.rows * head_vectors);
        let (outs, rest) = rest.split_at_mut(task.rows * value_vectors);
        let (scores, rest) = rest.split_at_mut(task.rows * score_vectors);
        let (k, v) = rest.split_at_mut(KEY_GROUP * head_vectors);
        let (mut peaks, mut sums) = ([f32::NEG_INFINITY; MAX_ROWS], [0.0; MAX_ROWS]);

        for (row, query) in queries.chunks_exact_mut(head_vectors).enumerate() {
            let query = &mut cast_slice_mut::<_, f32>(query)[..head_dim];
            task.host.read_query(&task.query(row), query);
            query.iter_mut().for_each(|value| *value *= task.rules.query_factor);
        }
        for tile in task.key_tiles() {
            for first in tile.clone().step_by(KEY_GROUP) {
                for (key, k) in (first..tile.end).zip(k.chunks_exact_mut(head_vectors)) {
                    task.read_key(key, &mut cast_slice_mut(k)[..head_dim]);
                }
                for (query, scores) in queries.chunks_exact(head_vectors).zip(scores.chunks_exact_mut(score_vectors)) {
                    cast_slice_mut(scores)[first - tile.start..][..KEY_GROUP].copy_from_slice(&dots(simd, query, k));
                }
            }
            for (row, (scores, out)) in
                scores.chunks_exact_mut(score_vectors).zip(outs.chunks_exact_mut(value_vectors)).enumerate()
            {
                modify(simd, task, row, tile.start, tile.len(), scores);
                let correction = absorb(simd, task, &mut peaks[row], &mut sums[row], scores);
                out.iter_mut().for_each(
                    #[inline(always)]
                    |out| *out = simd.mul_f32s(*out, correction),
                );
            }
            for first in tile.clone().step_by(KEY_GROUP) {
                for (key, v) in (first..).zip(v.chunks_exact_mut(value_vectors)) {
                    if key < tile.end {
                        task.read_value(key, &mut cast_slice_mut(v)[..value_dim])
                    } else {
                        v.fill(Zeroable::zeroed())
                    }
                }
                for (weights, out) in scores.chunks_exact(score_vectors).zip(outs.chunks_exact_mut(value_vectors)) {
                    add_weighted(simd, out, &cast_slice(weights)[first - tile.start..][..KEY_GROUP], v);
                }
            }
        }
        for (row, out) in outs.chunks_exact_mut(value_vectors).enumerate() {
            task.finish(row, &mut cast_slice_mut(out)[..value_dim], peaks[row], sums[row]);
        }
    }
}

/// The rows of a group of keys or values.
#[inline(always)]
fn group_rows<V>(group: &[V], length: usize) -> [&[V]; KEY_GROUP] {
    std::array::from_fn(|key| &group[key * length..][..length])
}

#[inline(always)]
fn dots<S: Simd>(simd: S, query: &[S::f32s], keys: &[S::f32s]) -> [f32; KEY_GROUP] {
    let (keys, mut sums) = (group_rows(keys, query.len()), [simd.splat_f32s(0.0); KEY_GROUP]);
    for (at, &query) in query.iter().enumerate() {
        for key in 0..KEY_GROUP {
            sums[key] = simd.mul_add_e_f32s(query, keys[key][at], sums[key]);
        }
    }
    let mut dots = [0.0; KEY_GROUP];
    for key in 0..KEY_GROUP {
        dots[key] = simd.reduce_sum_f32s(sums[key]);
    }
    dots
}

#[inline(always)]
fn add_weighted<S: Simd>(simd: S, out: &mut [S::f32s], weights: &[f32], values: &[S::f32s]) {
    let (values, mut splats) = (group_rows(values, out.len()), [simd.splat_f32s(0.0); KEY_GROUP]);
    for key in 0..KEY_GROUP {
        splats[key] = simd.splat_f32s(weights[key]);
    }
    for (at, out) in out.iter_mut().enumerate() {
        let mut sum = simd.mul_f32s(splats[0], values[0][at]);
        for key in 1..KEY_GROUP {
            sum = simd.mul_add_e_f32s(splats[key], values[key][at], sum);
        }
        *out = simd.add_f32s(*out, sum);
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
        [*score] = task.rules.weights(simd, [*score], [base]);
        tile_sum = simd.add_f32s(tile_sum, *score);
    }
    let [correction] = task.rules.weights(simd, [old_peak], [base]);
    *sum = *sum * cast_slice::<_, f32>(&[correction])[0] + simd.reduce_sum_f32s(tile_sum);
    correction
}
