//! The path for a few queries, which would leave most of `prefill`'s lanes idle. A head's columns lie along the lanes,
//! and K and V stream through once, from the cache straight into registers.
//!
//! Where a token's heads lie together, a task takes several KV heads, and goes through them in the order of memory.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use flashcore_runtime::cpu::{CACHE_LINE, Packing, Scratch, Simd, Stored, mul_add, outlined, prefetch, sum_each};
use flashcore_runtime::{View, with_format};

use super::softmax::Softmax;
use super::task::{Destination, KeyTile, Sums, Task};
use crate::cpu::{AlongKeys, CpuInputs, MAX_ROWS, Rows, TILE_KEYS, Tile};

/// The most rows that a sequence has in one KV head for this path to take it.
pub(super) const MAX_ROWS_PER_HEAD: usize = 8;
/// The most rows that share each load.
const ROW_GROUP: usize = 4;
/// The sums that [`sum_each`] takes. As many running ones hide an FMA's latency.
const SUMS: usize = 8;
/// The rows of V that are gone through together: few enough to stay in L1 at any stride.
const VALUE_GROUP: usize = 16;
/// How far ahead of its reads a task fetches: more than memory delivers during its latency.
const BYTES_AHEAD: usize = 8192;
/// Scattered pages miss the TLB. Touching the next tile's rows this far apart lets those misses overlap.
const KEYS_PER_TOUCH: usize = 4;

/// Whether the rows of both K and V are whole vectors of neighbouring elements. If not, a task has one KV head.
pub(super) fn reads_in_place(inputs: &CpuInputs, lanes: usize) -> bool {
    let is_whole = |cache: &View| cache.strides()[3] == 1 && cache.shape()[3].is_multiple_of(lanes);
    is_whole(inputs.k()) && is_whole(inputs.v())
}

#[inline(always)]
pub(super) fn attend<S: Simd>(simd: S, task: &Task, destination: &mut Destination) {
    let inputs = task.context.inputs;
    let rows = task.block.len();
    let key_pitch = inputs.problem.storage.head_dim.div_ceil(S::F32_LANES);
    let value_pitch = inputs.problem.storage.value_dim.div_ceil(S::F32_LANES);
    let score_pitch = TILE_KEYS / S::F32_LANES;
    let is_in_place = reads_in_place(inputs, S::F32_LANES);
    assert!(is_in_place || task.block.kv_heads().len() == 1);

    let widened_vectors = if is_in_place { 0 } else { TILE_KEYS * key_pitch.max(value_pitch) };
    let vectors = rows * (key_pitch + 2 * value_pitch + score_pitch + 3) + score_pitch + widened_vectors;
    let mut scratch = Scratch::new(vectors * size_of::<S::f32s>());
    let mut memory = scratch.arena().take::<S::f32s>(vectors);
    memory[..vectors - widened_vectors].fill(Zeroable::zeroed());
    let mut take = |count: usize| memory.split_off_mut(..count).expect("the scratch was sized for its parts");
    let mut decode = Decode {
        simd,
        task,
        key_pitch,
        value_pitch,
        queries: take(rows * key_pitch),
        scores: take(rows * score_pitch),
        tile_out: take(rows * value_pitch),
        out: take(rows * value_pitch),
        row_maxes: take(rows),
        sums: take(rows),
        corrections: take(rows),
        biases: take(score_pitch),
        widened: take(widened_vectors),
        scales: task.context.rules.scales(task.block),
    };

    decode.start();
    let mut current = task.tile_from(simd, task.keys.start);
    while let Some(tile) = &current {
        let next = task.tile_from(simd, tile.keys.end);
        let of_next_task = if next.is_none() { task.tile_of_next(simd) } else { None };
        decode.visit(tile, next.as_ref().or(of_next_task.as_ref()).unwrap_or(tile));
        current = next;
    }
    decode.finish(destination);
}

/// A task's working memory. All but the last three parts have a run of vectors for each row.
struct Decode<'a, S: Simd> {
    simd: S,
    task: &'a Task<'a>,
    /// The vectors of a query or a key, and of a value.
    key_pitch: usize,
    value_pitch: usize,
    queries: &'a mut [S::f32s],
    /// A tile's scores, and then its weights.
    scores: &'a mut [S::f32s],
    /// A tile's weighted values are summed apart, so that a long row's sum is rounded less often.
    tile_out: &'a mut [S::f32s],
    out: &'a mut [S::f32s],
    row_maxes: &'a mut [S::f32s],
    sums: &'a mut [S::f32s],
    corrections: &'a mut [S::f32s],
    biases: &'a mut [S::f32s],
    /// A tile of K or V, if those cannot be read in place.
    widened: &'a mut [S::f32s],
    scales: Option<[f32; MAX_ROWS]>,
}

#[derive(Clone, Copy)]
enum Product {
    Scores,
    Values,
}

impl<S: Simd> Decode<'_, S> {
    #[inline(always)]
    fn start(&mut self) {
        let task = self.task;
        task.queries(task.block).pack_along(self.simd, Packing::F32, 0..task.block.len(), self.queries, self.key_pitch);
        Packing::F32.apply_sign(task.context.rules.query_sign, cast_slice_mut(self.queries));
        self.row_maxes.fill(self.simd.splat_f32s(f32::NEG_INFINITY));
    }

    #[inline(always)]
    fn visit(&mut self, current: &KeyTile, next: &KeyTile) {
        let simd = self.simd;
        let Task { context, block, .. } = *self.task;
        let mask = context.visibility.mask(block, &current.keys, current.class);
        let visible = context.visibility.visible(simd, block, &current.keys, current.class, mask.as_ref(), TILE_KEYS);
        let mut memory = Vec::new();
        // SAFETY: the memory stays as it is to the end of this call.
        let gathered =
            context.biases.map(|biases| unsafe { biases.of(context.inputs, block, &current.keys, &mut memory) });
        let bias = gathered.as_ref().or(mask.as_ref().filter(|_| current.class.has_bias()));
        let scales = self.scales;
        let alibi = context.rules.alibi(block, current.keys.start);
        let places = context.rules.places(block, current.keys.start);
        let tile = Tile {
            visible: visible.as_ref(),
            bias,
            alibi: alibi.as_ref(),
            scales: scales.as_ref(),
            places: places.as_ref(),
        };
        let seen = tile.visible.map_or(u64::MAX, |visible| visible[..block.len()].iter().fold(0, |any, row| any | row));
        if seen == 0 {
            return;
        }
        let keys = seen.trailing_zeros() as usize..TILE_KEYS - seen.leading_zeros() as usize;

        self.multiply(Product::Scores, context.inputs.k(), [&current.k, &next.k], keys.clone());
        for (row, scores) in self.scores.chunks_exact_mut(TILE_KEYS / S::F32_LANES).enumerate() {
            let mut scores = AlongKeys { scores, row };
            context.rules.apply(simd, &tile, &mut scores, self.biases);
            let softmax = Softmax { row_max: &mut self.row_maxes[row], sum: &mut self.sums[row] };
            self.corrections[row] = softmax.update(simd, context.rules.weigher, Packing::F32, &mut scores);
        }
        self.multiply(Product::Values, context.inputs.v(), [&current.v, &next.v], keys);
        for (row, &correction) in self.corrections.iter().enumerate() {
            let columns = row * self.value_pitch..(row + 1) * self.value_pitch;
            for (out, part) in self.out[columns.clone()].iter_mut().zip(&mut self.tile_out[columns]) {
                *out = mul_add(simd, *out, correction, std::mem::replace(part, Zeroable::zeroed()));
            }
        }
    }

    /// Sets the scores at `keys` of a tile, or adds their weighted values to `tile_out`.
    #[inline(always)]
    fn multiply(&mut self, product: Product, view: &View, [current, next]: [&Rows; 2], keys: Range<usize>) {
        let simd = self.simd;
        let block = self.task.block;
        // Each head goes through a group of keys in turn, so a row of the same group would be fetched too late.
        let (pitch, group) = match product {
            Product::Scores => (self.key_pitch, SUMS),
            Product::Values => (self.value_pitch, VALUE_GROUP),
        };
        let widened;
        let mut rows = current;
        if !self.widened.is_empty() {
            // SAFETY: the copies are used only in this call, which does not write them again.
            widened = unsafe { current.widened(simd, self.widened, pitch) };
            rows = &widened;
        }
        let kv_heads = block.kv_heads().len();
        let keys_ahead = (BYTES_AHEAD / (kv_heads * current.contiguous_bytes()).max(1)).clamp(group, TILE_KEYS);
        let both = [*current.starts(), *next.starts()];
        let inputs = self.task.context.inputs;
        if inputs.problem.storage.page_size.is_some() || inputs.batch.is_selecting() {
            for &start in next.starts().iter().step_by(KEYS_PER_TOUCH) {
                prefetch(start, 1);
            }
        }
        let cache = Cache {
            rows,
            keys,
            pitch,
            kv_heads,
            head_bytes: view.strides()[1] * view.dtype().size(),
            rows_per_head: block.rows_per_kv_head(),
            ahead: both.as_flattened()[keys_ahead..].first_chunk().expect("it is at most a tile ahead"),
        };
        let mut first_row = 0;
        while first_row < cache.rows_per_head {
            let count = ROW_GROUP.min(cache.rows_per_head - first_row);
            // SAFETY: the rows of each KV head were checked, or made, to be `pitch` whole vectors of their type.
            unsafe {
                with_format!(rows.format(), T => match count {
                    1 => self.multiply_rows::<T, 1, 8>(product, &cache, first_row),
                    2 => self.multiply_rows::<T, 2, 4>(product, &cache, first_row),
                    3 => self.multiply_rows::<T, 3, 2>(product, &cache, first_row),
                    _ => self.multiply_rows::<T, ROW_GROUP, 2>(product, &cache, first_row),
                });
            }
            first_row += count;
        }
    }

    /// Multiplies `ROWS` rows of each KV head from `first_row` on. They score `KEYS` keys at once.
    ///
    /// # Safety
    /// The cache's rows are `T`.
    #[inline(always)]
    unsafe fn multiply_rows<T: Stored, const ROWS: usize, const KEYS: usize>(
        &mut self,
        product: Product,
        cache: &Cache,
        first_row: usize,
    ) {
        let simd = self.simd;
        let scores = &mut cast_slice_mut::<_, f32>(self.scores).as_chunks_mut::<TILE_KEYS>().0[first_row..];
        let first = first_row * cache.pitch;
        // SAFETY: the caller's promise.
        unsafe {
            match product {
                Product::Scores => outlined(
                    simd,
                    #[inline(always)]
                    || score::<S, T, ROWS, KEYS>(simd, cache, &self.queries[first..], scores),
                ),
                Product::Values => outlined(
                    simd,
                    #[inline(always)]
                    || add_values::<S, T, ROWS>(simd, cache, scores, &mut self.tile_out[first..]),
                ),
            }
        }
    }

    #[inline(always)]
    fn finish(&mut self, destination: &mut Destination) {
        let mut row_maxes = [0.0; MAX_ROWS];
        let mut sums = [0.0; MAX_ROWS];
        for row in 0..self.task.block.len() {
            row_maxes[row] = cast_slice(&self.row_maxes[row..])[0];
            sums[row] = cast_slice(&self.sums[row..])[0];
        }
        let sums = Sums { values: self.out, pitch: self.value_pitch, row_maxes: &row_maxes, sums: &sums };
        destination.take(self.simd, self.task.context, self.task.block, 0, sums);
    }
}

/// A tile of K or V for all of a task's KV heads.
struct Cache<'a> {
    /// Those of the first head. Each is `pitch` vectors.
    rows: &'a Rows,
    /// The ones that any query sees.
    keys: Range<usize>,
    pitch: usize,
    kv_heads: usize,
    head_bytes: usize,
    /// The queries of each head.
    rows_per_head: usize,
    /// For each key, the row of the first head that is fetched while it is read.
    ahead: &'a [*const u8; TILE_KEYS],
}

impl Cache<'_> {
    #[inline(always)]
    fn row<T>(&self, head: usize, key: usize) -> *const T {
        self.rows.starts()[key % TILE_KEYS].wrapping_add(head * self.head_bytes).cast()
    }

    #[inline(always)]
    fn row_ahead<T>(&self, head: usize, key: usize) -> *const T {
        self.ahead[key % TILE_KEYS].wrapping_add(head * self.head_bytes).cast()
    }
}

/// # Safety
/// The cache's rows are `T`.
#[inline(always)]
unsafe fn score<S: Simd, T: Stored, const ROWS: usize, const KEYS: usize>(
    simd: S,
    cache: &Cache,
    queries: &[S::f32s],
    scores: &mut [[f32; TILE_KEYS]],
) {
    for group in cache.keys.start / SUMS..cache.keys.end.div_ceil(SUMS) {
        for head in 0..cache.kv_heads {
            let first_row = head * cache.rows_per_head;
            let queries: [_; ROWS] =
                std::array::from_fn(|row| &queries[(first_row + row) * cache.pitch..][..cache.pitch]);
            let scores = &mut scores[first_row..][..ROWS];
            for first_key in (0..SUMS / KEYS).map(|part| group % (TILE_KEYS / SUMS) * SUMS + part * KEYS) {
                let keys: [*const T; KEYS] = std::array::from_fn(|key| cache.row(head, first_key + key));
                let ahead: [*const T; KEYS] = std::array::from_fn(|key| cache.row_ahead(head, first_key + key));
                let mut sums = [simd.splat_f32s(0.0); SUMS];
                #[allow(clippy::needless_range_loop, reason = "it indexes each of the queries")]
                for at in 0..cache.pitch {
                    if (at * S::F32_LANES * size_of::<T>()).is_multiple_of(CACHE_LINE) {
                        for row in ahead {
                            prefetch(row.wrapping_add(at * S::F32_LANES).cast(), 1);
                        }
                    }
                    for key in 0..KEYS {
                        // SAFETY: the caller's promise, and a row has `pitch` vectors.
                        let part = unsafe { T::load::<S>(keys[key].add(at * S::F32_LANES)) };
                        for row in 0..ROWS {
                            sums[row * KEYS + key] = mul_add(simd, queries[row][at], part, sums[row * KEYS + key]);
                        }
                    }
                }
                let sums = sum_each(simd, sums);
                for row in 0..ROWS {
                    scores[row][first_key..first_key + KEYS].copy_from_slice(&sums[row * KEYS..(row + 1) * KEYS]);
                }
            }
        }
    }
}

/// # Safety
/// The cache's rows are `T`.
#[inline(always)]
unsafe fn add_values<S: Simd, T: Stored, const ROWS: usize>(
    simd: S,
    cache: &Cache,
    weights: &[[f32; TILE_KEYS]],
    out: &mut [S::f32s],
) {
    for group in cache.keys.start / VALUE_GROUP..cache.keys.end.div_ceil(VALUE_GROUP) {
        let keys = cache.keys.start.max(group * VALUE_GROUP)..cache.keys.end.min((group + 1) * VALUE_GROUP);
        for head in 0..cache.kv_heads {
            let first_row = head * cache.rows_per_head;
            let weights = weights[first_row..].first_chunk::<ROWS>().expect("each head has these rows");
            let out = &mut out[first_row * cache.pitch..][..ROWS * cache.pitch];
            let part = Values { cache, head, keys: keys.clone(), weights };
            let mut at = 0;
            // SAFETY: the caller's promise, and each call keeps within a row's vectors.
            unsafe {
                // Four vectors of each row's sums must leave registers for the values and a weight.
                while const { 4 * ROWS <= S::REGISTER_COUNT / 2 } && at + 4 <= cache.pitch {
                    at = part.add_to::<S, T, 4>(simd, out, at);
                }
                while at + 2 <= cache.pitch {
                    at = part.add_to::<S, T, 2>(simd, out, at);
                }
                if at < cache.pitch {
                    part.add_to::<S, T, 1>(simd, out, at);
                }
            }
        }
    }
}

/// Some rows of V of one KV head, and their weights for `ROWS` queries.
struct Values<'a, const ROWS: usize> {
    cache: &'a Cache<'a>,
    head: usize,
    keys: Range<usize>,
    weights: &'a [[f32; TILE_KEYS]; ROWS],
}

impl<const ROWS: usize> Values<'_, ROWS> {
    /// Adds to `VECTORS` vectors of each row of `out` from `first` on, and returns the vector after those.
    ///
    /// # Safety
    /// The cache's rows are `T`, and have these vectors.
    #[inline(always)]
    unsafe fn add_to<S: Simd, T: Stored, const VECTORS: usize>(
        &self,
        simd: S,
        out: &mut [S::f32s],
        first: usize,
    ) -> usize {
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        for key in self.keys.clone() {
            let ahead = self.cache.row_ahead::<T>(self.head, key).wrapping_add(first * S::F32_LANES);
            prefetch(ahead.cast(), VECTORS * S::F32_LANES * size_of::<T>());
            let row = self.cache.row::<T>(self.head, key);
            for vector in 0..VECTORS {
                // SAFETY: the caller's promise.
                let part = unsafe { T::load::<S>(row.add((first + vector) * S::F32_LANES)) };
                for (sums, weights) in sums.iter_mut().zip(self.weights) {
                    sums[vector] = mul_add(simd, simd.splat_f32s(weights[key % TILE_KEYS]), part, sums[vector]);
                }
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            for (out, &sum) in out[row * self.cache.pitch + first..][..VECTORS].iter_mut().zip(sums) {
                *out = simd.add_f32s(*out, sum);
            }
        }
        first + VECTORS
    }
}
