//! The path for a few queries, which would leave most of `prefill`'s lanes idle. A head's columns lie along the lanes,
//! and K and V stream through once, from the cache straight into registers.
//!
//! Where a token's heads lie together, a task takes several KV heads, and goes through them in the order of memory.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use flashcore_runtime::cpu::{Packing, Scratch, Simd, Stored, mul_add, outlined, prefetch};
use flashcore_runtime::{DType, View, with_format};

use super::gemv::{self, Cache, KEY_GROUP};
use super::softmax::Softmax;
use super::task::{Destination, KeyTile, Sums, Task};
use crate::cpu::{AlongKeys, CpuInputs, MAX_ROWS, Rows, TILE_KEYS, Tile};

/// The most rows that a sequence has in one KV head for this path to take it.
pub(super) const MAX_ROWS_PER_HEAD: usize = 8;
/// The most rows that share each load.
const ROW_GROUP: usize = 4;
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

/// A task's working memory. All but the last two parts have a run of vectors for each row.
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
        if self.loads_pairs(task.context.inputs.k()) {
            gemv::deinterleave::<S>(self.queries, self.key_pitch);
        }
        self.row_maxes.fill(self.simd.splat_f32s(f32::NEG_INFINITY));
    }

    /// Whether the products with `cache` have their columns in the order of [`gemv::deinterleave`].
    #[inline(always)]
    fn loads_pairs(&self, cache: &View) -> bool {
        self.widened.is_empty() && cache.dtype() == DType::BF16
    }

    #[inline(always)]
    fn visit(&mut self, current: &KeyTile, next: &KeyTile) {
        let Task { context, block, .. } = *self.task;
        context.with_tile(
            self.simd,
            block,
            (&current.keys, current.class),
            TILE_KEYS,
            #[inline(always)]
            |tile| self.add_tile(tile, current, next),
        );
    }

    #[inline(always)]
    fn add_tile(&mut self, tile: &Tile, current: &KeyTile, next: &KeyTile) {
        let simd = self.simd;
        let Task { context, block, .. } = *self.task;
        let keys = tile.keys_seen(0..block.len(), TILE_KEYS);
        if keys.is_empty() {
            return;
        }

        self.multiply(Product::Scores, context.inputs.k(), [&current.k, &next.k], keys.clone());
        for (row, scores) in self.scores.chunks_exact_mut(TILE_KEYS / S::F32_LANES).enumerate() {
            let mut scores = AlongKeys { scores, row };
            context.rules.apply(simd, tile, &mut scores, self.biases);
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
        let kv_heads = block.kv_heads().len();
        let keys_ahead = (BYTES_AHEAD / (kv_heads * current.contiguous_bytes()).max(1)).clamp(1, TILE_KEYS);
        let (pitch, group) = match product {
            Product::Scores => (self.key_pitch, KEY_GROUP),
            Product::Values => (self.value_pitch, VALUE_GROUP),
        };
        let widened;
        let mut rows = current;
        if !self.widened.is_empty() {
            // SAFETY: the copies are used only in this call, which does not write them again.
            widened = unsafe { current.widened(simd, self.widened, pitch) };
            rows = &widened;
        }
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
            group,
            stored: [current, next],
            // Each head goes through a group of keys in turn, so a row of the same group would be fetched too late.
            keys_ahead: (keys_ahead + group - 1) & !(group - 1),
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
    unsafe fn multiply_rows<T: Stored + 'static, const ROWS: usize, const KEYS: usize>(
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
                    || gemv::score::<S, T, ROWS, KEYS>(simd, cache, &self.queries[first..], scores),
                ),
                Product::Values => outlined(
                    simd,
                    #[inline(always)]
                    || gemv::add_values::<S, T, ROWS>(simd, cache, scores, &mut self.tile_out[first..]),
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
        if self.loads_pairs(self.task.context.inputs.v()) {
            gemv::interleave::<S>(self.out, self.value_pitch);
        }
        let sums = Sums { values: self.out, pitch: self.value_pitch, row_maxes: &row_maxes, sums: &sums };
        destination.take(self.simd, self.task.context, self.task.block, 0, sums);
    }
}
