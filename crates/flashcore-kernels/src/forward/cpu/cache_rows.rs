//! Where a tile's rows of K or V lie, whatever pages they are in.

use std::ops::Range;

use flashcore_runtime::View;
use flashcore_runtime::cpu::{HostArray, Word, prefetch};

use super::tiled::{TILE_KEYS, Task};

#[derive(Clone, Copy)]
pub(super) enum Side {
    Keys,
    Values,
}

pub(super) struct CacheRows<'a> {
    cache: &'a View<'a>,
    /// The last row's address fills the rest, so that a kernel may take rows in groups.
    starts: [*const u8; TILE_KEYS],
    count: usize,
    row_bytes: usize,
}

impl<'a> CacheRows<'a> {
    /// Whether the rows of both K and V are whole vectors of neighbouring elements.
    pub fn can_be_read_in_place(task: &Task, lanes: usize) -> bool {
        let is_whole = |cache: &View| cache.strides()[3] == 1 && cache.shape()[3].is_multiple_of(lanes);
        task.host.caches().into_iter().all(is_whole)
    }

    #[inline]
    pub fn locate(task: &Task<'a>, side: Side, keys: Range<usize>) -> Self {
        let cache = task.host.caches()[side as usize];
        let (size, page_size) = (cache.dtype().size(), task.host.problem.storage.page_size.unwrap_or(usize::MAX));
        let (mut starts, mut key) = ([std::ptr::null(); TILE_KEYS], keys.start);
        while key < keys.end {
            let run = (keys.end - key).min(page_size - key % page_size);
            let first = task.key_offset(cache, key);
            for (at, start) in starts[key - keys.start..][..run].iter_mut().enumerate() {
                *start = cache.as_ptr().cast::<u8>().wrapping_add((first + at * cache.strides()[2]) * size);
            }
            key += run;
        }
        let last = starts[keys.len().saturating_sub(1)];
        starts[keys.len()..].fill(last);
        Self { cache, starts, count: keys.len(), row_bytes: cache.shape()[3] * size }
    }

    #[inline(always)]
    fn head_bytes(&self) -> usize {
        self.cache.strides()[1] * self.cache.dtype().size()
    }

    /// The same keys of a later KV head.
    #[inline(always)]
    pub fn of_later_head(&self, by: usize) -> Self {
        let bytes = by * self.head_bytes();
        Self { starts: self.starts.map(|start| start.wrapping_add(bytes)), ..*self }
    }

    /// One of `heads` parts of the rows of that many heads, in the order of memory where a token's heads lie together.
    #[inline(always)]
    pub fn part(&self, part: usize, heads: usize) -> Self {
        let (mut starts, bytes) = (self.starts, self.head_bytes());
        let (mut key, mut head) = (part * self.count / heads, part * self.count % heads);
        for start in &mut starts[..self.count] {
            *start = self.starts[key].wrapping_add(head * bytes);
            (key, head) = if head + 1 == heads { (key + 1, 0) } else { (key, head + 1) };
        }
        Self { starts, ..*self }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.count
    }

    #[inline(always)]
    pub fn row<T>(&self, key: usize) -> *const T {
        self.starts[key].cast()
    }

    #[inline(always)]
    pub fn prefetch(&self, keys: Range<usize>) {
        for key in keys.start..keys.end.min(self.count) {
            prefetch(self.starts[key], self.row_bytes);
        }
    }

    /// Copies its rows to `memory` for a product that sums over their columns, and returns their least term.
    ///
    /// # Safety
    /// Pairs come from bf16.
    #[inline(always)]
    pub unsafe fn pack_along(&self, word: Word, memory: &mut [f32]) -> f32 {
        let (columns, stride) = (self.cache.shape()[3], self.cache.strides()[3]);
        for (key, row) in memory.chunks_exact_mut(word.count(columns)).take(self.count).enumerate() {
            // SAFETY: the caller's promise, and `locate` found this row in the cache, which is host memory.
            unsafe { word.read_along(self.array(key), 0, stride, columns, row) };
        }
        word.least_term(&memory[..self.count * word.count(columns)])
    }

    /// Copies its rows to `memory` for a product that sums over its keys, and returns their least term.
    ///
    /// # Safety
    /// Pairs come from bf16.
    #[inline(always)]
    pub unsafe fn pack_across(&self, word: Word, memory: &mut [f32]) -> f32 {
        let keys = (0..self.count).step_by(word.terms());
        for (key, row) in keys.zip(memory.chunks_exact_mut(self.cache.shape()[3])) {
            let second = (key + 1 < self.count).then(|| self.array(key + 1));
            // SAFETY: as in `pack_along`.
            unsafe { word.read_across(self.array(key), second, self.cache.strides()[3], row) };
        }
        word.least_term(&memory[..word.count(self.count) * self.cache.shape()[3]])
    }

    #[inline(always)]
    fn array(&self, key: usize) -> HostArray {
        HostArray::new(self.starts[key], self.cache.dtype())
    }

    /// Copies its rows to `memory` as f32, padded with zeros to `pitch`, and from then on stands for the copies.
    #[inline(always)]
    pub fn widen(&mut self, memory: &mut [f32], pitch: usize) {
        let (cache, memory) = (self.cache, &mut memory[..self.count * pitch]);
        for (start, row) in self.starts.iter().zip(memory.chunks_exact_mut(pitch)) {
            let (row, padding) = row.split_at_mut(cache.shape()[3]);
            // SAFETY: `locate` found this row in the cache, which is host memory.
            unsafe { HostArray::new(*start, cache.dtype()).read(0, cache.strides()[3], row) };
            padding.fill(0.0);
        }
        for (key, start) in self.starts.iter_mut().enumerate() {
            *start = memory.as_ptr().wrapping_add(key.min(self.count.saturating_sub(1)) * pitch).cast();
        }
    }
}
