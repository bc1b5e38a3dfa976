//! The product of a matrix of 1×1 blocks. Each value meets a line of its own, so the right factor is copied only where
//! that makes its lines nearer or readable.

use std::ops::Range;

use flashcore_runtime::cpu::{HostArray, Packing, Scratch};
use flashcore_runtime::{Float, Result};

use super::csr_rows::{ROW_VECTORS, Rows};
use super::epilogue::{Buffers, Store, Sums};
use super::method::Settings;
use super::rhs::{Band, Panels};
use super::work::{Threads, Work, runs, share_of};
use crate::definition::offset;
use crate::schedule::Indices;

/// The sums of the rows that are stored at once, and the values that are widened at once. Both stay in L1.
const STACK_FLOATS: usize = 2048;
const CHUNK_VALUES: usize = 2048;
/// Starting and storing a row takes about as long as this many of its values.
const ROW_VALUES: usize = 4;
/// A line must be met this often to be worth copying only for speed.
const LEAST_USES: usize = 16;

/// Some columns of the right factor as f32, in lines `pitch` apart.
#[derive(Clone, Copy)]
struct Lines<'a> {
    address: usize,
    pitch: usize,
    places: Indices<'a>,
    first_column: usize,
    columns: usize,
}

/// Lines that are cut into parts of `width` columns, whose starts are `pitch` apart.
#[derive(Clone, Copy)]
struct Parts<'a> {
    all: Lines<'a>,
    width: usize,
    pitch: usize,
}

impl<'a> Parts<'a> {
    fn get(&self, part: usize) -> Lines<'a> {
        let skipped = part * self.width;
        Lines {
            address: self.all.address + part * self.pitch * size_of::<f32>(),
            first_column: self.all.first_column + skipped,
            columns: self.width.min(self.all.columns - skipped),
            ..self.all
        }
    }
}

/// # Safety
/// The operands are host memory, the schedule is theirs, and its blocks are 1×1.
pub(super) unsafe fn multiply(settings: Settings, work: &Work, threads: Threads) -> Result<()> {
    let product = &work.operands.product;
    let right = &work.operands.factors[1];
    let columns = product.sides[1].outer;
    let lanes = settings.isa.lanes();
    let widest = ROW_VECTORS * lanes;
    let panels = packed_width(settings, work).map(|width| Panels::new(work, Packing::F32, width));
    for batch in 0..product.batches {
        let Some(panels) = panels else {
            let all = Lines {
                address: right.as_ptr().cast::<f32>().wrapping_add(offset(right, [batch, 0, 0, 0])) as usize,
                pitch: right.strides()[3],
                places: work.schedule.steps()[1],
                first_column: 0,
                columns,
            };
            let width = columns.div_ceil(columns.div_ceil(widest)).next_multiple_of(lanes);
            // SAFETY: the caller's promise, and the factor is f32 with adjacent columns.
            unsafe { multiply_parts(settings, work, threads, batch, Parts { all, width, pitch: width }) };
            continue;
        };
        let multiply_band = |band: &Band| {
            let first_column = band.panels.start * band.width;
            let all = Lines {
                address: band.panel(0).as_ptr() as usize,
                pitch: band.width,
                places: panels.places(work),
                first_column,
                columns: columns.min(band.panels.end * band.width) - first_column,
            };
            // SAFETY: the caller's promise, and the band holds these columns.
            unsafe {
                multiply_parts(settings, work, threads, batch, Parts { all, width: band.width, pitch: band.pitch })
            };
        };
        // SAFETY: the caller's promise.
        unsafe { panels.for_each_band((settings.isa, threads), work, batch, 1, multiply_band) }?;
    }
    Ok(())
}

/// # Safety
/// As for [`multiply`], and `parts` are the batch's.
unsafe fn multiply_parts(settings: Settings, work: &Work, threads: Threads, batch: usize, parts: Parts) {
    let rows = work.schedule.job_count();
    let values_before = |row: usize| work.schedule.steps_before(row) + row * ROW_VALUES;
    let count = parts.all.columns.div_ceil(parts.width);
    let tasks = threads.tasks_for(2 * values_before(rows) * parts.all.columns.div_ceil(settings.isa.lanes()));
    let shares = tasks.div_ceil(count).min(rows);
    threads.for_each(count * shares, |task| {
        let rows = share_of(rows, task % shares, shares, values_before);
        // SAFETY: the caller's promise, and no other task has these rows of this part.
        unsafe { multiply_rows(settings, work, batch, parts.get(task / shares), rows) };
    });
}

/// The width of the panels to copy the right factor into, unless it is best read where it lies.
fn packed_width(settings: Settings, work: &Work) -> Option<usize> {
    let product = &work.operands.product;
    let right = &work.operands.factors[1];
    let columns = product.sides[1].outer;
    let lanes = settings.isa.lanes();
    let is_readable = match product.float {
        Float::F32 => right.strides()[2] == 1 || columns == 1,
        Float::F16 | Float::BF16 => false,
    };
    let widest = columns.next_power_of_two().min(ROW_VECTORS * lanes);
    let fitting = 1 << (settings.cache_floats / product.inner.max(1)).max(1).ilog2();
    let is_reused = work.schedule.step_count() >= LEAST_USES * product.inner;
    if is_reused && fitting >= lanes && fitting < widest {
        return Some(fitting);
    }
    let is_aligned = ((right.as_ptr().addr() / size_of::<f32>()) | right.strides()[3]).is_multiple_of(lanes);
    let straddles = columns >= lanes && !is_aligned && fitting >= widest;
    (!is_readable || (is_reused && straddles)).then_some(widest)
}

/// # Safety
/// As for [`multiply`]. `lines` are the batch's, and no other thread has their columns of these rows.
unsafe fn multiply_rows(settings: Settings, work: &Work, batch: usize, lines: Lines, rows: Range<usize>) {
    let starts = work.schedule.starts().expect("a sparse factor has steps");
    let mut scratch = Scratch::new(size_of::<f32>() * (STACK_FLOATS + 2 * CHUNK_VALUES) + Buffers::BYTES);
    let mut arena = scratch.arena();
    let sums = arena.take::<f32>(STACK_FLOATS);
    let widened = arena.take::<f32>(CHUNK_VALUES);
    let counted = arena.take::<u32>(CHUNK_VALUES);
    let mut buffers = Buffers::new(&mut arena);
    let columns = lines.columns;
    for stack in runs(rows, STACK_FLOATS / columns) {
        let sums = &mut sums[..stack.len() * columns];
        sums.fill(0.0);
        let ends = &starts[stack.start + 1..=stack.end];
        for steps in runs(starts[stack.start] as usize..starts[stack.end] as usize, CHUNK_VALUES) {
            let first_row = ends.partition_point(|&end| end as usize <= steps.start);
            let last_row = ends.partition_point(|&end| (end as usize) < steps.end);
            let places = match lines.places.listed {
                Some(places) => &places[steps.clone()],
                None => {
                    counted.iter_mut().zip(steps.clone()).for_each(|(place, step)| *place = step as u32);
                    &counted[..steps.len()]
                }
            };
            settings.isa.run(Rows {
                ends: &ends[first_row..=last_row],
                first: steps.start,
                // SAFETY: the caller's promise.
                values: unsafe { values_of(work, batch, steps, widened) },
                places,
                right: lines.address as *const f32,
                pitch: lines.pitch,
                columns,
                sums: &mut sums[first_row * columns..],
            });
        }
        let sums = Sums { values: [sums, &[]], strides: [columns, 1], size: [stack.len(), columns] };
        settings.isa.run(Store {
            work,
            corner: [batch, 0, stack.start, lines.first_column],
            sums,
            buffers: &mut buffers,
        });
    }
}

/// The left factor's values for some steps, where they lie or else in `buffer`.
///
/// # Safety
/// As for [`multiply`], and the schedule has these steps.
unsafe fn values_of<'a>(work: &Work, batch: usize, steps: Range<usize>, buffer: &'a mut [f32]) -> &'a [f32] {
    let left = &work.operands.factors[0];
    let stride = left.strides()[1];
    let first = offset(left, [batch, 0, 0, 0]);
    let array = HostArray::of(left).skip(first);
    let buffer = &mut buffer[..steps.len()];
    let singles = left.as_ptr().cast::<f32>().wrapping_add(first);
    // SAFETY: the caller's promise.
    unsafe {
        match (work.schedule.steps()[0].listed, work.operands.product.float) {
            (None, Float::F32) if stride == 1 => {
                return std::slice::from_raw_parts(singles.add(steps.start), steps.len());
            }
            (None, _) => array.read(steps.start * stride, stride, buffer),
            (Some(numbers), Float::F32) => {
                for (value, &number) in buffer.iter_mut().zip(&numbers[steps]) {
                    *value = *singles.add(number as usize * stride);
                }
            }
            (Some(numbers), Float::F16 | Float::BF16) => {
                for (value, &number) in buffer.iter_mut().zip(&numbers[steps]) {
                    *value = array.get(number as usize * stride);
                }
            }
        }
    }
    buffer
}
