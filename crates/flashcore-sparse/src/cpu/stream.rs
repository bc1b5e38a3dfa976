//! The task for a right factor of few columns. The left factor is then used too little to be worth a copy, so it is
//! read once, in the order that it is stored, a slice at a time while a later slice is fetched.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use flashcore_runtime::cpu::{
    HostArray, Lines, PANEL_VECTORS, Panel, Scalars, Scratch, Simd, Stored, WithSimd, Word, mul_add, multiply, prefetch,
};
use flashcore_runtime::{DType, View, bf16, f16};

use super::epilogue::{BUFFERS, MAX_LINE, store};
use super::methods::Method;
use super::pack::{factor_place, job_size, output_place, step_depth};
use super::tiled::Task;
use crate::problem::Product;
use crate::reference::offset;
use crate::schedule::Job;

/// The panels whose sums L1 holds at once.
const PANELS: usize = 3;
const SLICE_VALUES: usize = 1024;
const SLICE_DEPTH: usize = SLICE_VALUES / 8;

/// Whether `method` should stream the left factor, if that is contiguous along k.
pub(super) fn suits(method: Method, product: &Product, lanes: usize) -> bool {
    let [left, right] = product.sides;
    left.k_major
        && match method {
            Method::Tiles(_) => {
                left.extent * product.depth >= 256 && right.extent <= PANELS * method.width(product, lanes)
            }
            Method::Rows => false,
            Method::Dots => product.depth >= 2 * lanes,
        }
}

pub(super) struct Stream<'a>(pub Task<'a>, pub Method);

impl WithSimd for Stream<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (task, band) = (&self.0, self.0.band);
        let (product, width) = (&band.operands.product, band.panels.width);
        let bytes = PANELS * MAX_LINE * size_of::<Panel<S>>() + (SLICE_VALUES + BUFFERS * MAX_LINE) * size_of::<f32>();
        let mut scratch = Scratch::new(bytes);
        let mut arena = scratch.arena();
        let (all, widened, buffers) =
            (arena.take::<Panel<S>>(PANELS * MAX_LINE), arena.take(SLICE_VALUES), arena.take(BUFFERS));
        buffers.fill([0.0; MAX_LINE]);
        for piece in task.pieces {
            let job = &task.schedule.jobs[piece.job as usize];
            let (rows, columns) = (piece.rows_in(product, job), job_size(product, job)[1]);
            let end = task.panels.end.min(columns.div_ceil(width).saturating_sub(band.range.start));
            for first in (task.panels.start..end).step_by(PANELS).filter(|_| !rows.is_empty()) {
                let panels = first..end.min(first + PANELS);
                let sums = &mut all[..panels.len() * rows.len()];
                sums.fill(Zeroable::zeroed());
                // SAFETY: the job has these rows, and the band these panels.
                unsafe { self.add_up(simd, job, rows.clone(), panels.clone(), sums, widened) };
                for (panel, sums) in panels.zip(sums.chunks_exact_mut(rows.len())) {
                    if self.1 == Method::Dots {
                        for row in &mut *sums {
                            row[0] = simd.splat_f32s(simd.reduce_sum_f32s(row[0]));
                        }
                    }
                    let column = (band.range.start + panel) * width;
                    let corner = output_place(product, band.batch, job, [rows.start, column]);
                    let (size, pitch) = ([rows.len(), width.min(columns - column)], PANEL_VECTORS * S::F32_LANES);
                    // SAFETY: no other task has this part of the output.
                    unsafe {
                        store(simd, band.operands, corner, size, cast_slice(sums.as_flattened()), pitch, buffers)
                    };
                }
            }
        }
    }
}

impl Stream<'_> {
    /// Adds the job's terms to `sums`, which has its rows for each panel in turn. Dots leave each sum spread over the
    /// lanes of a row's first vector.
    ///
    /// # Safety
    /// The job has these rows, and the band these panels.
    #[inline(always)]
    unsafe fn add_up<S: Simd>(
        &self,
        simd: S,
        job: &Job,
        rows: Range<usize>,
        panels: Range<usize>,
        sums: &mut [Panel<S>],
        widened: &mut [f32],
    ) {
        let (band, steps) = (self.0.band, &self.0.schedule.steps[job.steps()]);
        let (product, view, width) = (&band.operands.product, &band.operands.factors[0], band.panels.width);
        let (pitch, columns) = (view.strides()[2], job_size(product, job)[1]);
        let places = |step| {
            let corner = factor_place(product, 0, band.batch, job, step, [rows.start, 0]);
            (offset(view, corner), band.panels.first_line(product, job, step))
        };
        // Small steps would leave too little time for what is fetched to arrive.
        let lead = (2 * SLICE_VALUES / (rows.len() * product.depth).max(1)).max(1);
        let (slice_rows, word) = (SLICE_VALUES / product.depth.clamp(1, SLICE_DEPTH) / 8 * 8, self.1.word());
        for (index, step) in steps.iter().enumerate() {
            let ((corner, line), depth) = (places(step), step_depth(product, step));
            let (next_corner, next_line) = places(steps.get(index + lead).unwrap_or(step));
            let next_corner = if product.has_steps() { next_corner } else { corner + SLICE_DEPTH };
            for k in (0..depth).step_by(SLICE_DEPTH) {
                for row in (0..rows.len()).step_by(slice_rows) {
                    let [first, next] = [corner, next_corner].map(|corner| corner + row * pitch + k);
                    let (height, depth) = (slice_rows.min(rows.len() - row), SLICE_DEPTH.min(depth - k));
                    let slice = Slice { view, first, next, pitch, depth };
                    let (words, skipped) = (word.count(depth), word.count(k));
                    if self.1 != Method::Dots {
                        // SAFETY: the slice lies within the step, and the word suits its type.
                        unsafe { slice.pack(word, height, widened) };
                    }
                    let least_product = word.least_term(&widened[..height * words]) * self.0.least_term;
                    for (panel, sums) in panels.clone().zip(sums.chunks_exact_mut(rows.len())) {
                        let lines = &self.0.packed[panel * band.panels.lines() * width..];
                        if row == 0 {
                            prefetch(
                                lines.as_ptr().wrapping_add((next_line + skipped) * width).cast(),
                                4 * words * width,
                            );
                        }
                        let (lines, sums) = (&lines[(line + skipped) * width..], &mut sums[row..][..height]);
                        if self.1 != Method::Dots {
                            let columns = columns - (band.range.start + panel) * width;
                            let left = Scalars { values: widened, pitch: words, word, least_product };
                            // SAFETY: the instruction set has the word.
                            unsafe { Narrow { values: lines, width, steps: words }.add_to(simd, left, columns, sums) };
                        } else {
                            // SAFETY: the slice lies within the step.
                            unsafe { slice.dot(simd, &lines[..depth], sums) };
                        }
                    }
                }
            }
        }
    }
}

/// A few rows of part of one step.
struct Slice<'a> {
    view: &'a View<'a>,
    /// Where it starts in the left factor, and where the one to fetch does.
    first: usize,
    next: usize,
    pitch: usize,
    depth: usize,
}

impl Slice<'_> {
    /// # Safety
    /// It has this many rows, and the word suits its type.
    #[inline(always)]
    unsafe fn pack(&self, word: Word, rows: usize, into: &mut [f32]) {
        // Neighbouring rows go together, but in runs short enough that the fetches are not dropped.
        let together = self.pitch == self.depth && self.depth.is_multiple_of(word.terms());
        let (run, pitch) = if together { (256, 256) } else { (self.depth, self.pitch) };
        let left = HostArray::of(self.view);
        for (at, words) in into[..rows * word.count(self.depth)].chunks_mut(word.count(run)).enumerate() {
            let terms = run.min(words.len() * word.terms());
            left.prefetch(self.next + at * pitch, terms);
            // SAFETY: the caller's promise.
            unsafe { word.read_along(left, self.first + at * pitch, 1, terms, words) };
        }
    }

    /// Widens its rows in registers, with their terms along the lanes.
    ///
    /// # Safety
    /// It has as many rows as `sums`, and `column` has its depth.
    #[inline(always)]
    unsafe fn dot<S: Simd>(&self, simd: S, column: &[f32], sums: &mut [Panel<S>]) {
        // SAFETY: the caller's promise, and the type is the factor's.
        unsafe {
            match self.view.dtype() {
                DType::F16 => self.dot_as::<S, f16>(simd, column, sums),
                DType::BF16 => self.dot_as::<S, bf16>(simd, column, sums),
                _ => self.dot_as::<S, f32>(simd, column, sums),
            }
        }
    }

    #[inline(always)]
    unsafe fn dot_as<S: Simd, T: Stored>(&self, simd: S, column: &[f32], sums: &mut [Panel<S>]) {
        let ((vectors, rest), values) = (S::as_simd_f32s(column), self.view.as_ptr().cast::<T>());
        for (row, sums) in sums.iter_mut().enumerate() {
            prefetch(values.wrapping_add(self.next + row * self.pitch).cast(), self.depth * size_of::<T>());
            let (mut left, mut total) = (values.wrapping_add(self.first + row * self.pitch), sums[0]);
            // SAFETY: as for `dot`.
            unsafe {
                for &right in vectors {
                    total = mul_add(simd, T::load::<S>(left), right, total);
                    left = left.add(S::F32_LANES);
                }
                sums[0] = total;
                for (at, (sum, right)) in cast_slice_mut::<_, f32>(sums).iter_mut().zip(rest).enumerate() {
                    *sum += left.add(at).read_unaligned().widen() * right;
                }
            }
        }
    }
}

/// Lines of a panel that may have fewer vectors than a whole one, and so takes less of the cache.
#[derive(Clone, Copy)]
struct Narrow<'a> {
    values: &'a [f32],
    width: usize,
    steps: usize,
}

impl Narrow<'_> {
    /// Adds the product of `left`'s rows and up to `columns` of these lines to `sums`.
    ///
    /// # Safety
    /// As for [`multiply`].
    #[inline(always)]
    unsafe fn add_to<S: Simd>(self, simd: S, left: Scalars<false>, columns: usize, sums: &mut [Panel<S>]) {
        assert!(self.values.len() >= (self.steps - 1) * self.width + PANEL_VECTORS * S::F32_LANES);
        // SAFETY: the caller's promise.
        unsafe {
            multiply(
                simd,
                sums,
                columns.min(self.width).div_ceil(S::F32_LANES),
                left,
                self,
                #[inline(always)]
                move |old, product, _| simd.add_f32s(old, product),
            )
        };
    }
}

impl<S: Simd> Lines<S> for Narrow<'_> {
    #[inline(always)]
    fn steps(self) -> usize {
        self.steps
    }

    #[inline(always)]
    unsafe fn line(self, step: usize) -> *const Panel<S> {
        // SAFETY: the caller's promise, and the assertion in `add_to`.
        unsafe { self.values.as_ptr().add(step * self.width).cast() }
    }
}
