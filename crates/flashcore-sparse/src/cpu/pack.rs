//! Where a job's values lie, and their copies that the tuned kernels read.

use std::ops::Range;

use flashcore_runtime::cpu::{HostArray, Simd, UNROLLED_STEPS, Word, panel_width, transpose};

use super::tiled::Band;
use crate::Operands;
use crate::problem::Product;
use crate::reference::offset;
use crate::schedule::{Job, Step};

/// The most lines of a panel that are filled at once.
const RUN: usize = 64;

/// The rows and columns of a job that lie inside the output.
#[inline]
pub(super) fn job_size(product: &Product, job: &Job) -> [usize; 2] {
    [0, 1].map(|at| {
        product.sides[at].extent.min(product.sides[at].outer - job.place[at] as usize * product.sides[at].extent)
    })
}

/// How many of a step's values of k lie inside the matrix. Between two sparse factors it is the padding that is zero.
#[inline]
pub(super) fn step_depth(product: &Product, step: &Step) -> usize {
    match product.sides.iter().position(|side| !side.blocked) {
        Some(dense) => product.depth.min(product.inner - step[dense] as usize * product.depth),
        None => product.depth,
    }
}

#[inline]
pub(super) fn factor_place(
    product: &Product,
    side: usize,
    batch: usize,
    job: &Job,
    step: &Step,
    [row, k]: [usize; 2],
) -> [usize; 4] {
    match product.sides[side].blocked {
        true => [batch, step[side] as usize, row, k],
        false => [
            batch,
            0,
            job.place[side] as usize * product.sides[side].extent + row,
            step[side] as usize * product.depth + k,
        ],
    }
}

#[inline]
pub(super) fn output_place(product: &Product, batch: usize, job: &Job, within: [usize; 2]) -> [usize; 4] {
    let corner = |side: usize| if product.sampled { 0 } else { job.place[side] as usize * product.sides[side].extent };
    [batch, job.plane as usize, corner(0) + within[0], corner(1) + within[1]]
}

/// The right factor in panels of `width` columns. A panel has a line for each word along k of each strip, and a strip is a
/// stored block or a job's share of a dense factor's columns.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    /// One that suits the operands' type.
    pub word: Word,
    pub width: usize,
    pub strips: usize,
    pub strip_lines: usize,
}

impl Panels {
    pub fn new(operands: &Operands, word: Word, width: usize) -> Self {
        let (side, shape) = (operands.product.sides[1], operands.factors[1].shape());
        Self {
            word,
            width,
            strips: if side.blocked { shape[1] } else { side.outer.div_ceil(side.extent) },
            strip_lines: word.count(shape[3]),
        }
    }

    pub fn lines(&self) -> usize {
        self.strips * self.strip_lines
    }

    /// Fills `into` with these lines of one panel.
    ///
    /// # Safety
    /// The operands are host memory, and `batch`, `panel` and `lines` are within them.
    #[inline(always)]
    pub unsafe fn pack<S: Simd>(
        &self,
        simd: S,
        operands: &Operands,
        batch: usize,
        panel: usize,
        mut lines: Range<usize>,
        mut into: &mut [f32],
    ) {
        let (side, view, word) = (operands.product.sides[1], &operands.factors[1], self.word);
        let (array, [column_stride, k_stride]) = (HostArray::of(view), [view.strides()[2], view.strides()[3]]);
        while !lines.is_empty() {
            let (strip, line) = (lines.start / self.strip_lines, lines.start % self.strip_lines);
            let (k, count) = (line * word.terms(), lines.len().min(self.strip_lines - line).min(RUN));
            let (plane, start) = if side.blocked { (strip, 0) } else { (0, strip * side.extent) };
            let first = start + panel * self.width;
            let columns = (start + side.extent).min(view.shape()[2]).saturating_sub(first).min(self.width);
            let (corner, terms) =
                (offset(view, [batch, plane, first, k]), (count * word.terms()).min(view.shape()[3] - k));
            let part = into.split_off_mut(..count * self.width).expect("there is room for each line");
            lines.start += count;
            // Stale values there could be subnormal, which some CPUs multiply slowly.
            if columns < self.width {
                part.fill(0.0);
            }
            // SAFETY: these columns and values of k are inside the factor.
            unsafe {
                if self.width == 1 {
                    array.read(corner, k_stride, &mut part[..columns * count]);
                } else if side.k_major {
                    let turned = &mut [[0.0; RUN]; 8];
                    for first in (0..columns).step_by(turned.len()) {
                        for (at, column) in (first..columns).zip(&mut *turned) {
                            word.read_along(array, corner + at * column_stride, k_stride, terms, column);
                            array.prefetch(corner + at * column_stride + terms * k_stride, terms);
                        }
                        let size = [turned.len().min(columns - first), count];
                        transpose(simd, size, (turned.as_flattened(), RUN), (&mut part[first..], self.width));
                    }
                } else {
                    for (at, line) in part.chunks_exact_mut(self.width).enumerate() {
                        let term = at * word.terms();
                        let first = array.skip(corner + term * k_stride);
                        let second = (term + 1 < terms).then(|| first.skip(k_stride));
                        // Going down the rows defeats the hardware's prefetching.
                        (terms..terms + word.terms()).for_each(|ahead| first.prefetch(ahead * k_stride, columns));
                        match columns == panel_width(S::F32_LANES) {
                            true => {
                                word.read_across(first, second, column_stride, &mut line[..panel_width(S::F32_LANES)])
                            }
                            false => word.read_across(first, second, column_stride, &mut line[..columns]),
                        }
                    }
                }
            }
        }
    }

    /// The line that a step's first term meets.
    #[inline(always)]
    pub fn first_line(&self, product: &Product, job: &Job, step: &Step) -> usize {
        match product.sides[1].blocked {
            true => step[1] as usize * self.strip_lines,
            false => job.place[1] as usize * self.strip_lines + step[1] as usize * self.word.count(product.depth),
        }
    }

    /// Whether each [`UNROLLED_STEPS`] terms of a job meet neighbouring lines. Only its last step can be short.
    pub fn lines_come_in_runs(&self, product: &Product) -> bool {
        self.word.count(product.depth).is_multiple_of(UNROLLED_STEPS) || !product.has_steps()
    }

    /// Lists the line that each of a job's terms meets, and returns how many there are.
    #[inline(always)]
    pub fn list_lines(&self, product: &Product, job: &Job, steps: &[Step], into: &mut [usize]) -> usize {
        if product.depth == 1 {
            into.iter_mut().zip(steps).for_each(|(line, step)| *line = self.first_line(product, job, step));
            return steps.len();
        }
        steps.iter().fold(0, |terms, step| {
            let (first, depth) = (self.first_line(product, job, step), self.word.count(step_depth(product, step)));
            into[terms..terms + depth].iter_mut().zip(first..).for_each(|(to, line)| *to = line);
            terms + depth
        })
    }
}

/// Fills a row of `into`, `pitch` apart, with the terms of each of these rows of a job's left factor.
///
/// # Safety
/// The operands are host memory, and `job`, `steps` and `rows` are within them.
#[inline(always)]
pub(super) unsafe fn pack_left(
    &Band { operands, batch, panels: Panels { word, .. }, .. }: &Band,
    job: &Job,
    steps: &[Step],
    rows: Range<usize>,
    into: &mut [f32],
    pitch: usize,
) {
    let (product, view) = (&operands.product, &operands.factors[0]);
    let (array, strides) = (HostArray::of(view), view.strides());
    let corner = |step: &Step| offset(view, factor_place(product, 0, batch, job, step, [rows.start, 0]));
    let mut read = |corner: usize, stride: usize, terms: Range<usize>| {
        for row in 0..rows.len() {
            let into = &mut into[row * pitch + word.count(terms.start)..];
            // SAFETY: the caller's promise, and the terms are those of the steps.
            unsafe { word.read_along(array, corner + row * strides[2], stride, terms.len(), into) };
        }
    };
    match steps {
        // Block numbers rise, so these are consecutive: a row of CSR is one run.
        [first, .., last] if product.depth == 1 && (last[0] - first[0]) as usize == steps.len() - 1 => {
            read(corner(first), strides[1], 0..steps.len());
        }
        _ => {
            for (at, step) in steps.iter().enumerate() {
                read(corner(step), strides[3], at * product.depth..at * product.depth + step_depth(product, step));
            }
        }
    }
}
