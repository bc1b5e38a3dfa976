//! The two products of `decode`, which read a tile of K or V where it lies.
//!
//! Memory delivers half as much again if its lines are asked for in the order of their addresses. The products take
//! several rows at once, so it is their prefetches that keep to that order, a line for each line that they read.

use std::any::TypeId;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use flashcore_runtime::bf16;
use flashcore_runtime::cpu::{CACHE_LINE, Simd, Stored, mul_add, prefetch_near, sum_each};

use crate::cpu::{Rows, TILE_KEYS, with_usual_count};

/// The keys that each head scores in turn: the sums that [`sum_each`] takes. As many running ones hide an FMA's latency.
pub(super) const KEY_GROUP: usize = 8;

/// A tile of K or V for all of a task's KV heads.
pub(super) struct Cache<'a> {
    /// Those of the first head. Each is `pitch` vectors.
    pub rows: &'a Rows,
    /// The ones that any query sees.
    pub keys: Range<usize>,
    pub pitch: usize,
    pub kv_heads: usize,
    pub head_bytes: usize,
    /// The queries of each head.
    pub rows_per_head: usize,
    /// The keys that each head goes through in turn. It is a power of two.
    pub group: usize,
    /// This tile and the next, where the caller keeps them.
    pub stored: [&'a Rows; 2],
    /// How far a group is from the one that is fetched while it is read: whole groups, and at most a tile.
    pub keys_ahead: usize,
}

impl Cache<'_> {
    #[inline(always)]
    fn row<T>(&self, head: usize, key: usize) -> *const T {
        self.rows.starts()[key % TILE_KEYS].wrapping_add(head * self.head_bytes).cast()
    }

    /// The first key of each group that is seen.
    #[inline(always)]
    fn groups(&self) -> impl Iterator<Item = usize> + use<> {
        let shift = self.group.trailing_zeros();
        (self.keys.start >> shift..(self.keys.end + self.group - 1) >> shift).map(move |group| group << shift)
    }

    /// What is fetched while one head reads the group from `first_key` on: its share of a later group. If that share is
    /// not one run of memory, this fetches it at once.
    #[inline(always)]
    fn stream(&self, first_key: usize, head: usize) -> Stream {
        let ahead = first_key + self.keys_ahead;
        let starts = &self.stored[ahead / TILE_KEYS].starts()[ahead % TILE_KEYS..][..self.group];
        let row_bytes = self.stored[0].contiguous_bytes();
        let is_one_run = std::ptr::eq(self.rows, self.stored[0])
            && (self.kv_heads == 1 || self.head_bytes == row_bytes)
            && starts[self.group - 1] == starts[0].wrapping_add((self.group - 1) * self.kv_heads * row_bytes);
        if is_one_run {
            return Stream { next: starts[0].wrapping_add(head * self.group * row_bytes), advances: usize::MAX };
        }
        self.fetch_share(starts, head);
        Stream { next: self.rows.starts().as_ptr().cast(), advances: 0 }
    }

    #[inline(never)]
    fn fetch_share(&self, starts: &[*const u8], share: usize) {
        let mut key = share * starts.len() / self.kv_heads;
        let mut head = share * starts.len() % self.kv_heads;
        with_usual_count(
            self.stored[0].contiguous_bytes().div_ceil(CACHE_LINE),
            #[inline(always)]
            |lines| {
                for _ in starts {
                    for line in 0..lines {
                        prefetch_near(starts[key].wrapping_add(head * self.head_bytes + line * CACHE_LINE));
                    }
                    head += 1;
                    if head == self.kv_heads {
                        head = 0;
                        key += 1;
                    }
                }
            },
        );
    }
}

/// A run of memory that is being prefetched. One with nothing to fetch stays on a line that is in cache, which spares
/// the products a branch.
struct Stream {
    next: *const u8,
    /// All ones, or zero.
    advances: usize,
}

impl Stream {
    /// Fetches as much as this many vectors of `T` take.
    #[inline(always)]
    fn fetch<S: Simd, T>(&mut self, vectors: usize) {
        let bytes = vectors * S::F32_LANES * size_of::<T>();
        for line in 0..bytes.div_ceil(CACHE_LINE) {
            prefetch_near(self.next.wrapping_add(line * CACHE_LINE));
        }
        self.next = self.next.wrapping_add(bytes & self.advances);
    }
}

/// Loads one vector, or an even number. Two of bf16 are one load, whose even and odd columns take one operation each to widen.
///
/// # Safety
/// The memory has these vectors.
#[inline(always)]
unsafe fn load<S: Simd, T: Stored + 'static, const VECTORS: usize>(simd: S, first: *const T) -> [S::f32s; VECTORS] {
    const HIGH_HALF: u32 = 0xffff_0000;
    let mut vectors = [simd.splat_f32s(0.0); VECTORS];
    for (at, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *vector = unsafe {
            if VECTORS > 1 && TypeId::of::<T>() == TypeId::of::<bf16>() {
                let pairs = first.cast::<S::u32s>().add(at / 2).read_unaligned();
                simd.transmute_f32s_u32s(match at % 2 {
                    0 => simd.wrapping_dyn_shl_u32s(pairs, simd.splat_u32s(u16::BITS)),
                    _ => simd.and_u32s(pairs, simd.splat_u32s(HIGH_HALF)),
                })
            } else {
                T::load::<S>(first.add(at * S::F32_LANES))
            }
        };
    }
    vectors
}

/// Puts the columns of rows of `pitch` vectors into the order in which the products load bf16: of each two vectors, the
/// first gets the even columns and the second the odd ones.
#[inline(always)]
pub(super) fn deinterleave<S: Simd>(rows: &mut [S::f32s], pitch: usize) {
    permute_pairs::<S>(rows, pitch, |column| column % S::F32_LANES * 2 + column / S::F32_LANES);
}

/// Undoes [`deinterleave`].
#[inline(always)]
pub(super) fn interleave<S: Simd>(rows: &mut [S::f32s], pitch: usize) {
    permute_pairs::<S>(rows, pitch, |column| column % 2 * S::F32_LANES + column / 2);
}

#[inline(always)]
fn permute_pairs<S: Simd>(rows: &mut [S::f32s], pitch: usize, source_of: impl Fn(usize) -> usize) {
    for row in rows.chunks_exact_mut(pitch) {
        for pair in row.as_chunks_mut::<2>().0 {
            let sources = *pair;
            for (column, value) in cast_slice_mut::<_, f32>(pair).iter_mut().enumerate() {
                *value = cast_slice(&sources)[source_of(column)];
            }
        }
    }
}

/// Sets the scores of `ROWS` queries of each head, `KEYS` keys at once.
///
/// # Safety
/// The cache's rows are `T`, and its group is [`KEY_GROUP`].
#[inline(always)]
pub(super) unsafe fn score<S: Simd, T: Stored + 'static, const ROWS: usize, const KEYS: usize>(
    simd: S,
    cache: &Cache,
    queries: &[S::f32s],
    scores: &mut [[f32; TILE_KEYS]],
) {
    for group in cache.groups() {
        for head in 0..cache.kv_heads {
            let first_row = head * cache.rows_per_head;
            let queries: [_; ROWS] =
                std::array::from_fn(|row| &queries[(first_row + row) * cache.pitch..][..cache.pitch]);
            let scores = &mut scores[first_row..][..ROWS];
            let mut stream = cache.stream(group, head);
            for part in 0..KEY_GROUP / KEYS {
                let first_key = group % TILE_KEYS / KEY_GROUP * KEY_GROUP + part * KEYS;
                let keys: [*const T; KEYS] = std::array::from_fn(|key| cache.row(head, first_key + key));
                let mut sums = [simd.splat_f32s(0.0); KEY_GROUP];
                // SAFETY: the caller's promise, and a key and a query have `pitch` vectors.
                unsafe {
                    for pair in 0..cache.pitch / 2 {
                        add_products::<S, T, ROWS, KEYS, 2>(simd, &mut sums, queries, keys, 2 * pair, &mut stream);
                    }
                    if cache.pitch % 2 == 1 {
                        add_products::<S, T, ROWS, KEYS, 1>(
                            simd,
                            &mut sums,
                            queries,
                            keys,
                            cache.pitch - 1,
                            &mut stream,
                        );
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
/// Each query and each key has `VECTORS` vectors from `first` on.
#[inline(always)]
unsafe fn add_products<S: Simd, T: Stored + 'static, const ROWS: usize, const KEYS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [S::f32s; KEY_GROUP],
    queries: [&[S::f32s]; ROWS],
    keys: [*const T; KEYS],
    first: usize,
    stream: &mut Stream,
) {
    stream.fetch::<S, T>(KEYS * VECTORS);
    for key in 0..KEYS {
        // SAFETY: the caller's promise.
        let parts = unsafe { load::<S, T, VECTORS>(simd, keys[key].add(first * S::F32_LANES)) };
        for (at, part) in parts.into_iter().enumerate() {
            for row in 0..ROWS {
                // SAFETY: the caller's promise.
                let query = unsafe { *queries[row].get_unchecked(first + at) };
                sums[row * KEYS + key] = mul_add(simd, query, part, sums[row * KEYS + key]);
            }
        }
    }
}

/// Adds the weighted values of `ROWS` queries of each head to `out`. It adds one key after another, so the size of a
/// group changes no bit.
///
/// # Safety
/// The cache's rows are `T`.
#[inline(always)]
pub(super) unsafe fn add_values<S: Simd, T: Stored + 'static, const ROWS: usize>(
    simd: S,
    cache: &Cache,
    weights: &[[f32; TILE_KEYS]],
    out: &mut [S::f32s],
) {
    for group in cache.groups() {
        let keys = cache.keys.start.max(group)..cache.keys.end.min(group + cache.group);
        for head in 0..cache.kv_heads {
            let first_row = head * cache.rows_per_head;
            let weights = weights[first_row..].first_chunk::<ROWS>().expect("each head has these rows");
            let out = &mut out[first_row * cache.pitch..][..ROWS * cache.pitch];
            let mut part = Values { cache, head, keys: keys.clone(), weights, stream: cache.stream(group, head) };
            let mut at = 0;
            // SAFETY: the caller's promise, and each call keeps within a row's vectors.
            unsafe {
                // The sums must leave registers for the values and a weight.
                while const { 8 * ROWS <= S::REGISTER_COUNT / 4 } && at + 8 <= cache.pitch {
                    at = part.add_to::<S, T, 8>(simd, out, at);
                }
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
    stream: Stream,
}

impl<const ROWS: usize> Values<'_, ROWS> {
    /// Adds to `VECTORS` vectors of each row of `out` from `first` on, and returns the vector after those.
    ///
    /// # Safety
    /// The cache's rows are `T`, and have these vectors.
    #[inline(always)]
    unsafe fn add_to<S: Simd, T: Stored + 'static, const VECTORS: usize>(
        &mut self,
        simd: S,
        out: &mut [S::f32s],
        first: usize,
    ) -> usize {
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        for (row, sums) in sums.iter_mut().enumerate() {
            sums.copy_from_slice(&out[row * self.cache.pitch + first..][..VECTORS]);
        }
        for key in self.keys.clone() {
            self.stream.fetch::<S, T>(VECTORS);
            // SAFETY: the caller's promise.
            let parts =
                unsafe { load::<S, T, VECTORS>(simd, self.cache.row::<T>(self.head, key).add(first * S::F32_LANES)) };
            for (vector, part) in parts.into_iter().enumerate() {
                for (sums, weights) in sums.iter_mut().zip(self.weights) {
                    sums[vector] = mul_add(simd, simd.splat_f32s(weights[key % TILE_KEYS]), part, sums[vector]);
                }
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            out[row * self.cache.pitch + first..][..VECTORS].copy_from_slice(sums);
        }
        first + VECTORS
    }
}
