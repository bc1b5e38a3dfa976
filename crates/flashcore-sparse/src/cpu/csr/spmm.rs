//! Shares CSR times dense among threads.
//!
//! A row is added up in segments of [`CHUNK`] entries. Tasks are cut evenly by entries, between segments, so a hub of a
//! graph is shared too. A row that was cut has its segments' sums kept, and added in order afterwards.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use flashcore_runtime::cpu::{Arena, Isa, Scratch, Simd, WithSimd};
use flashcore_runtime::{Float, Result};

use super::dense::{Dense, Lines};
use super::rows::{Dots, PLACE_PADDING, PRODUCT_PADDING, ROW_VECTORS, Rows};
use super::sparse::{CHUNK, Csr};
use crate::cpu::epilogue::{Buffers, Store, Sums};
use crate::cpu::method::Settings;
use crate::cpu::work::{Threads, Work, runs, share_of};
use crate::index_list::IndexList;

/// The sums of the rows that are stored at once, which stay in L1.
const STACK_FLOATS: usize = 2048;
/// Starting and storing a row takes about as long as this many of its entries.
const ROW_ENTRIES: usize = 4;
/// A line must be met this often to be worth copying only for speed.
const LEAST_USES: usize = 16;

/// # Safety
/// The operands are host memory, and `csr` has the left factor's rows and an entry for each of its planes.
pub(super) unsafe fn multiply(settings: Settings, work: &Work, threads: Threads, csr: Csr) -> Result<()> {
    let product = &work.operands.product;
    let isa = settings.isa;
    let dense = right_factor(settings, work, csr);
    if dense.picked.is_some() {
        csr.places.expect_below(threads.0, "columns", product.inner)?;
    }
    let width = dense.width.min(dense.columns);
    let line_floats = width * dense.packed.unwrap_or(dense.float).size() / size_of::<f32>();
    let prefetches = dense.picked.is_none() && product.inner * line_floats > settings.cache_floats;
    let has_bad_place = &AtomicBool::new(false);
    let all_panels = product.batches * dense.panels_per_batch();
    for panels in runs(0..all_panels, dense.band_panels().min(all_panels)) {
        // SAFETY: the caller's promise.
        let band = unsafe { dense.band(isa, threads, panels.clone()) }?;
        let steps = 2 * work_before(csr, csr.row_count()) * width.div_ceil(isa.lanes());
        let tasks = threads.tasks_for(steps.saturating_mul(panels.len()));
        let shares = tasks.div_ceil(panels.len());
        let panel_partials = if shares > 1 { (slot_of(csr.places.len(), true) + 1) * width } else { 0 };
        let mut scratch = Scratch::try_new(panels.len() * panel_partials * size_of::<f32>())?;
        let partials = scratch.arena().take::<f32>(panels.len() * panel_partials).as_mut_ptr() as usize;
        let has_cut_row = AtomicBool::new(false);
        let for_each_share = |job: &(dyn Fn(&mut Share, Cut, Cut) + Sync)| {
            let count = panels.len() * shares;
            // Many small panels go several to a task.
            let tasks = if shares == 1 { tasks } else { count };
            threads.for_each(tasks, |task| {
                let mut scratch = Scratch::new(Memory::BYTES);
                let memory = &mut Memory::new(&mut scratch.arena());
                for at in count * task / tasks..count * (task + 1) / tasks {
                    let panel = panels.start + at / shares;
                    let (batch, columns, overlap) = dense.panel(panel);
                    let mut share = Share {
                        isa,
                        work,
                        csr,
                        batch,
                        columns,
                        overlap,
                        lines: band.lines(panel),
                        is_picked: dense.picked.is_some(),
                        prefetches,
                        partials: (partials as *mut f32).wrapping_add(at / shares * panel_partials),
                        has_bad_place,
                        memory,
                    };
                    job(&mut share, Cut::new(csr, at % shares, shares), Cut::new(csr, at % shares + 1, shares));
                }
            });
        };
        for_each_share(&|share, from, to| {
            if from.offset > 0 {
                has_cut_row.store(true, Ordering::Relaxed);
            }
            // SAFETY: the caller's promise, and no other task has these entries of this panel.
            unsafe { share.multiply(from, to) };
        });
        if has_cut_row.into_inner() {
            for_each_share(&|share, from, to| {
                if from.offset > 0 && to.row > from.row {
                    // SAFETY: as above. All segments are done, and the row ends in this task alone.
                    unsafe { share.finish_cut_row(from.row) };
                }
            });
        }
    }
    if has_bad_place.load(Ordering::Relaxed) {
        return Err(csr.places.out_of_range("columns", product.inner));
    }
    Ok(())
}

/// How to cut the right factor into panels, and whether to pack them.
fn right_factor<'a>(settings: Settings, work: &'a Work, csr: Csr<'a>) -> Dense<'a> {
    let product = &work.operands.product;
    let right = &work.operands.factors[1];
    let columns = product.sides[1].outer;
    let lanes = settings.isa.lanes();
    let mut dense = Dense::new(right, product.float, [3, 2], [product.inner, columns]);
    dense.least_width = lanes;
    dense.width = columns.div_ceil(columns.div_ceil(ROW_VECTORS * lanes)).next_multiple_of(lanes);
    let is_widened = columns == 1 || (columns < lanes && product.float == Float::F16);
    let float = if is_widened { Float::F32 } else { product.float };
    let is_readable =
        float == product.float && if columns == 1 { right.strides()[3] == 1 } else { dense.has_contiguous_lines() };

    let is_reused = csr.places.len() >= LEAST_USES * product.inner;
    let cached_values = settings.cache_floats * size_of::<f32>() / float.size();
    let fitting = 1 << (cached_values / product.inner.max(1)).max(1).ilog2();
    let narrows = is_reused && fitting >= lanes && fitting < dense.width;
    if narrows {
        dense.width = fitting;
    }
    let straddles = columns >= lanes && fitting >= dense.width && !dense.is_aligned_to(lanes);
    if !is_readable || narrows || (is_reused && straddles) {
        dense.packed = Some(float);
        // Time then follows a wide matrix's entries, not its width.
        dense.picked = (csr.places.len() < product.inner).then_some(csr.places);
    }
    dense
}

fn work_before(csr: Csr, row: usize) -> usize {
    csr.starts.get(row) + row * ROW_ENTRIES
}

/// Where the sums are kept of a cut row's segment that starts at this entry. Only a row's first segment can start
/// within [`CHUNK`] entries of the segment before it.
fn slot_of(entry: usize, is_first: bool) -> usize {
    2 * (entry / CHUNK) + usize::from(is_first)
}

/// Where a task starts: in a row, after some whole segments of it but not all.
#[derive(Clone, Copy)]
struct Cut {
    row: usize,
    offset: usize,
}

impl Cut {
    fn new(csr: Csr, share: usize, shares: usize) -> Self {
        let rows = csr.row_count();
        if share == 0 || share == shares {
            return Self { row: if share == 0 { 0 } else { rows }, offset: 0 };
        }
        let next = share_of(rows, share, shares, |row| work_before(csr, row)).start;
        let row = next.saturating_sub(1);
        let wanted = work_before(csr, rows) * share / shares;
        let offset = wanted.saturating_sub(work_before(csr, row)).next_multiple_of(CHUNK);
        if offset < csr.row(row).len() { Self { row, offset } } else { Self { row: next, offset: 0 } }
    }
}

/// A thread's working memory.
struct Memory<'a> {
    sums: &'a mut [f32],
    ends: &'a mut [u32],
    chunk: Chunk<'a>,
    buffers: Buffers<'a>,
}

/// Room for the entries that are read at once.
struct Chunk<'a> {
    places: &'a mut [u32],
    values: &'a mut [f32],
    products: &'a mut [f32],
}

impl<'a> Memory<'a> {
    const BYTES: usize =
        size_of::<f32>() * (2 * STACK_FLOATS + 3 * CHUNK + PLACE_PADDING + PRODUCT_PADDING) + Buffers::BYTES;

    fn new(arena: &mut Arena<'a>) -> Self {
        let places = arena.take(CHUNK + PLACE_PADDING);
        let chunk = Chunk { places, values: arena.take(CHUNK), products: arena.take(CHUNK + PRODUCT_PADDING) };
        Self { sums: arena.take(STACK_FLOATS), ends: arena.take(STACK_FLOATS), chunk, buffers: Buffers::new(arena) }
    }
}

/// A task's part of one panel. Its methods need the promise of [`multiply`], and rows that no other task has.
struct Share<'a, 'memory> {
    isa: Isa,
    work: &'a Work<'a>,
    csr: Csr<'a>,
    batch: usize,
    /// The first `overlap` of these are stored by the panel before it.
    columns: Range<usize>,
    overlap: usize,
    lines: Lines,
    /// Whether each entry has a line of its own.
    is_picked: bool,
    prefetches: bool,
    /// The panel's slots for the segments of cut rows.
    partials: *mut f32,
    has_bad_place: &'a AtomicBool,
    memory: &'a mut Memory<'memory>,
}

impl Share<'_, '_> {
    unsafe fn multiply(&mut self, from: Cut, to: Cut) {
        let mut rows = from.row..to.row;
        // SAFETY: the caller's promise.
        unsafe {
            if from.offset > 0 && from.row < to.row {
                self.keep_segments(from.row, from.offset..self.csr.row(from.row).len());
                rows.start += 1;
            }
            for stack in runs(rows, STACK_FLOATS / self.columns.len()) {
                self.multiply_stack(stack);
            }
            if to.offset > 0 {
                self.keep_segments(to.row, if from.row == to.row { from.offset } else { 0 }..to.offset);
            }
        }
    }

    unsafe fn multiply_stack(&mut self, rows: Range<usize>) {
        self.memory.sums[..rows.len() * self.columns.len()].fill(0.0);
        let ends = &mut self.memory.ends[..rows.len()];
        self.isa.run(ReadIndices { list: self.csr.starts, first: rows.start + 1, end: 0, into: ends });
        let mut first = self.csr.starts.get(rows.start);
        let mut row = 0;
        while row < rows.len() {
            let ends = &self.memory.ends[row..rows.len()];
            // A row is never cut but at its own segments, so a longer one goes alone.
            let count = ends.partition_point(|&end| end as usize <= first + CHUNK).max(1);
            let end = ends[count - 1] as usize;
            for entries in runs(first..end, CHUNK) {
                // SAFETY: the caller's promise.
                unsafe { self.add(entries, row..row + count) };
            }
            first = end;
            row += count;
        }
        self.store(rows);
    }

    /// `part` counts from the row's first entry.
    unsafe fn keep_segments(&mut self, row: usize, part: Range<usize>) {
        let columns = self.columns.len();
        let first = self.csr.starts.get(row);
        for entries in runs(first + part.start..first + part.end, CHUNK) {
            let slot = slot_of(entries.start, entries.start == first);
            self.memory.sums[..columns].fill(0.0);
            self.memory.ends[0] = entries.end as u32;
            // SAFETY: the caller's promise, and each segment has a slot of its own.
            unsafe {
                self.add(entries, 0..1);
                self.partials.add(slot * columns).copy_from_nonoverlapping(self.memory.sums.as_ptr(), columns);
            }
        }
    }

    unsafe fn finish_cut_row(&mut self, row: usize) {
        let columns = self.columns.len();
        let entries = self.csr.row(row);
        let sums = &mut self.memory.sums[..columns];
        sums.fill(0.0);
        for start in entries.clone().step_by(CHUNK) {
            let slot = slot_of(start, start == entries.start);
            // SAFETY: the segment's sums were written there.
            let partials = unsafe { std::slice::from_raw_parts(self.partials.add(slot * columns), columns) };
            sums.iter_mut().zip(partials).for_each(|(sum, partial)| *sum += partial);
        }
        self.store(row..row + 1);
    }

    /// Adds at most a chunk of entries to these rows of the stack.
    unsafe fn add(&mut self, entries: Range<usize>, rows: Range<usize>) {
        let Memory { sums, ends, chunk, .. } = &mut *self.memory;
        let operands = &self.work.operands;
        if self.is_picked {
            chunk.places.iter_mut().zip(entries.clone()).for_each(|(place, entry)| *place = entry as u32);
        } else {
            let ahead = if self.prefetches { PLACE_PADDING.min(self.csr.places.len() - entries.end) } else { 0 };
            let into = &mut chunk.places[..entries.len() + ahead];
            let (list, end) = (self.csr.places, operands.product.inner);
            if !self.isa.run(ReadIndices { list, first: entries.start, end, into }) {
                return self.has_bad_place.store(true, Ordering::Relaxed);
            }
        }
        let left = (&operands.factors[0], operands.product.float);
        let columns = self.columns.len();
        let upcoming = self.csr.places.memory_at(entries.end);
        let rows = Rows {
            first: entries.start,
            // SAFETY: the caller's promise.
            values: unsafe { self.csr.values(left, self.batch, entries, chunk.values) },
            places: chunk.places,
            lines: self.lines,
            prefetches: self.prefetches,
            columns,
            sums: &mut sums[rows.start * columns..rows.end * columns],
            ends: &ends[rows],
        };
        if columns == 1 {
            self.isa.run(Dots { rows, products: chunk.products, upcoming });
        } else {
            self.isa.run(rows);
        }
    }

    fn store(&mut self, rows: Range<usize>) {
        let columns = self.columns.len();
        let values = [&self.memory.sums[self.overlap..], &[]];
        self.isa.run(Store {
            work: self.work,
            corner: [self.batch, 0, rows.start, self.columns.start + self.overlap],
            sums: Sums { values, strides: [columns, 1], size: [rows.len(), columns - self.overlap] },
            buffers: &mut self.memory.buffers,
        });
    }
}

/// [`IndexList::read`] in whole vectors.
struct ReadIndices<'a> {
    list: IndexList<'a>,
    first: usize,
    end: usize,
    into: &'a mut [u32],
}

impl WithSimd for ReadIndices<'_> {
    type Output = bool;

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> bool {
        self.list.read(self.first, self.end, self.into)
    }
}
