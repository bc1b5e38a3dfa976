//! A dense product at scattered places or small blocks: each output is the dot product of a line of each factor.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use flashcore_runtime::cpu::{
    CACHE_LINE, Scratch, Simd, Stored, WithSimd, load_first, mul_add, prefetch_near, sum_each,
};
use flashcore_runtime::{Result, View, with_stored};

use super::dense::{Dense, Lines};
use super::sparse::CHUNK;
use crate::call::Operands;
use crate::cpu::epilogue::{Buffers, Store, Sums};
use crate::cpu::method::Settings;
use crate::cpu::work::{Threads, Work, runs};
use crate::entries::Entries;

/// The most elements of a block.
pub(in crate::cpu) const MOST_SAMPLED_AREA: usize = 64;
/// The dot products whose lanes are added up together, and those among them that are formed side by side.
const GROUP: usize = 8;
const CHAINS: usize = 4;
/// The cache lines that are prefetched ahead of a group, and the most of one line of a factor.
const PREFETCHED_LINES: usize = 32;
const MOST_PREFETCHED_BYTES: usize = 8 * CACHE_LINE;

/// # Safety
/// The operands are host memory. `blocks` has a checked outline, the output's blocks and the shape of their grid.
pub(super) unsafe fn sample(settings: Settings, work: &Work, threads: Threads, blocks: &Entries) -> Result<()> {
    let Operands { product, factors, out, .. } = &work.operands;
    let isa = settings.isa;
    let dense = [0, 1].map(|side| {
        let dense = Dense::new(&factors[side], product.float, [2, 3], [product.sides[side].outer, product.inner]);
        Dense { packed: (!dense.has_contiguous_lines()).then_some(product.float), ..dense }
    });
    let is_far = |side: usize| {
        dense[side].line_count * product.inner * product.float.size() > settings.cache_floats * size_of::<f32>()
    };
    // The lines of compressed rows come in order.
    let prefetches = [is_far(0) && !blocks.is_compressed, is_far(1)];
    let area = product.sides[0].extent * product.sides[1].extent;
    let flat = flattened(out).map(|out| Work::unscheduled(Operands { out, ..work.operands }));
    let count = blocks.columns.len();
    let has_bad_place = AtomicBool::new(false);
    for batches in runs(0..product.batches, dense[0].band_panels().min(dense[1].band_panels()).min(product.batches)) {
        // SAFETY: the caller's promise.
        let left = unsafe { dense[0].band(isa, threads, batches.clone()) }?;
        // SAFETY: the caller's promise.
        let right = unsafe { dense[1].band(isa, threads, batches.clone()) }?;
        let total = batches.len() * count;
        let steps = (total * area).saturating_mul(2 * product.inner.div_ceil(isa.lanes()) + CHAINS);
        let tasks = threads.tasks_for(steps).min(total);
        threads.for_each(tasks, |task| {
            let own = total * task / tasks..total * (task + 1) / tasks;
            for at in own.start / count..own.end.div_ceil(count) {
                let batch = batches.start + at;
                let numbers = own.start.saturating_sub(at * count)..count.min(own.end - at * count);
                let lines = [left.lines(batch), right.lines(batch)];
                if !isa.run(Samples { work, flat: flat.as_ref(), blocks, batch, numbers, lines, prefetches }) {
                    has_bad_place.store(true, Ordering::Relaxed);
                }
            }
        });
    }
    if !has_bad_place.into_inner() {
        return Ok(());
    }
    if !blocks.is_compressed {
        blocks.rows.expect_below(threads.0, "rows", blocks.shape[0])?;
    }
    Err(blocks.columns.out_of_range("columns", blocks.shape[1]))
}

/// The output with all elements of a batch in one row, if they are evenly spaced.
fn flattened<'a>(out: &View<'a>) -> Option<View<'a>> {
    let mut length = 1;
    let mut step = 1;
    for axis in (1..4).rev().filter(|&axis| out.shape()[axis] > 1) {
        if length == 1 {
            step = out.strides()[axis];
        } else if out.strides()[axis] != length * step {
            return None;
        }
        length *= out.shape()[axis];
    }
    out.with_strides(&[out.shape()[0], 1, 1, length], &[out.strides()[0], 0, 0, step]).ok()
}

/// Computes and stores some blocks of one batch. Returns whether their indices were in range.
///
/// It needs the promise of [`sample`], the batch's lines, and blocks that no other thread has.
struct Samples<'a> {
    work: &'a Work<'a>,
    /// The same with a [`flattened`] output.
    flat: Option<&'a Work<'a>>,
    blocks: &'a Entries<'a>,
    batch: usize,
    numbers: Range<usize>,
    lines: [Lines; 2],
    prefetches: [bool; 2],
}

impl WithSimd for Samples<'_> {
    type Output = bool;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> bool {
        let Self { work, blocks, batch, .. } = self;
        let product = &work.operands.product;
        let extents = product.sides.map(|side| side.extent);
        let area = extents[0] * extents[1];
        let mut scratch = Scratch::new(5 * CHUNK * size_of::<f32>() + Buffers::BYTES);
        let mut arena = scratch.arena();
        let mut places = [arena.take::<u32>(CHUNK), arena.take::<u32>(CHUNK)];
        let mut elements = [arena.take::<u32>(CHUNK), arena.take::<u32>(CHUNK)];
        let sums = arena.take::<f32>(CHUNK);
        let mut buffers = Buffers::new(&mut arena);
        for numbers in runs(self.numbers.clone(), CHUNK / area) {
            let [rows, columns] = places.each_mut().map(|places| &mut places[..numbers.len()]);
            if blocks.is_compressed {
                blocks.rows.expand(numbers.start, rows);
            } else if !blocks.rows.read(numbers.start, blocks.shape[0], rows) {
                return false;
            }
            if !blocks.columns.read(numbers.start, blocks.shape[1], columns) {
                return false;
            }
            let mut is_inside = true;
            let lists = if area == 1 {
                &mut places
            } else {
                for side in 0..2 {
                    let places = &places[side][..numbers.len()];
                    is_inside &= list_elements(places, side, extents, product.sides[side].outer, elements[side]);
                }
                &mut elements
            };
            let count = numbers.len() * area;
            let padded = count.next_multiple_of(GROUP);
            for list in lists.iter_mut() {
                list[count..padded].fill(0);
            }
            let lists = [&lists[0][..padded], &lists[1][..padded]];
            // SAFETY: the type's invariant, and each line in the lists is one of the factor's.
            with_stored!(product.float, T => unsafe { self.dots::<S, T>(simd, lists, &mut sums[..padded]) });

            let flat = self.flat.filter(|_| is_inside);
            for at in 0..if flat.is_some() { 1 } else { numbers.len() } {
                let (work, corner, size) = if let Some(flat) = flat {
                    (flat, [batch, 0, 0, numbers.start * area], [1, count])
                } else {
                    let inside = |side: usize| product.sides[side].outer - places[side][at] as usize * extents[side];
                    (work, [batch, numbers.start + at, 0, 0], [0, 1].map(|side| extents[side].min(inside(side))))
                };
                let sums = Sums { values: [&sums[at * area..], &[]], strides: [extents[1], 1], size };
                Store { work, corner, sums, buffers: &mut buffers }.with_simd(simd);
            }
        }
        true
    }
}

/// Lists one side's line for each element of the blocks at `places`. Returns whether all of them are inside the matrix.
/// Those that are not get its last line.
#[inline(always)]
fn list_elements(places: &[u32], side: usize, extents: [usize; 2], outer: usize, into: &mut [u32]) -> bool {
    let area = extents[0] * extents[1];
    let mut within = [0; MOST_SAMPLED_AREA];
    for (at, within) in within[..area].iter_mut().enumerate() {
        *within = [at / extents[1], at % extents[1]][side] as u32;
    }
    let mut last_place = 0;
    for (at, &place) in places.iter().enumerate() {
        last_place = last_place.max(place);
        let line = |within: u32| (place * extents[side] as u32 + within).min(outer as u32 - 1);
        for (lines, within) in into[at * area..][..area].iter_mut().zip(within) {
            *lines = line(within);
        }
    }
    (last_place as usize + 1) * extents[side] <= outer
}

impl Samples<'_> {
    /// # Safety
    /// The lines are of type `T`, and the lists name only lines that exist, in whole groups.
    #[inline(always)]
    unsafe fn dots<S: Simd, T: Stored>(&self, simd: S, lists: [&[u32]; 2], sums: &mut [f32]) {
        let depth = self.work.operands.product.inner;
        let whole = depth / S::F32_LANES * S::F32_LANES;
        let cache_lines = (depth * size_of::<T>()).min(MOST_PREFETCHED_BYTES).div_ceil(CACHE_LINE);
        let lookahead = (PREFETCHED_LINES / GROUP).div_ceil(cache_lines.max(1));
        let [left, right] = self.lines;
        let line = |lines: Lines, number: u32| (lines.address + number as usize * lines.pitch) as *const T;
        let groups = [lists[0].as_chunks::<GROUP>().0, lists[1].as_chunks::<GROUP>().0];
        let zero = simd.splat_f32s(0.0);
        for (group, sums) in sums.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
            for (side, groups) in groups.iter().enumerate() {
                if self.prefetches[side]
                    && let Some(later) = groups.get(group + lookahead)
                {
                    for at in 0..cache_lines {
                        for &number in later {
                            prefetch_near(line(self.lines[side], number).cast::<u8>().wrapping_add(at * CACHE_LINE));
                        }
                    }
                }
            }
            let [rows, columns] = [&groups[0][group], &groups[1][group]];
            let mut vectors = [zero; GROUP];
            for first in [0, CHAINS] {
                let mut pairs = [[std::ptr::null(); 2]; CHAINS];
                for (chain, pair) in pairs.iter_mut().enumerate() {
                    *pair = [line(left, rows[first + chain]), line(right, columns[first + chain])];
                }
                let mut chains = [zero; CHAINS];
                let mut k = 0;
                // SAFETY: the caller's promise, and each line has `depth` values.
                unsafe {
                    while k < whole {
                        for (sum, [a, b]) in chains.iter_mut().zip(pairs) {
                            *sum = mul_add(simd, T::load::<S>(a.add(k)), T::load::<S>(b.add(k)), *sum);
                        }
                        k += S::F32_LANES;
                    }
                    if k < depth {
                        for (sum, [a, b]) in chains.iter_mut().zip(pairs) {
                            let a = load_first::<S, T>(a.add(k), depth - k);
                            *sum = mul_add(simd, a, load_first::<S, T>(b.add(k), depth - k), *sum);
                        }
                    }
                }
                vectors[first..first + CHAINS].copy_from_slice(&chains);
            }
            *sums = sum_each(simd, vectors);
        }
    }
}
