//! The inner loop for a right factor of a few columns. It is bound by memory, so the left factor goes from where it is
//! stored straight into registers.

use std::ops::Range;

use flashcore_runtime::cpu::{Simd, Stored, prefetch};
use flashcore_runtime::{DType, bf16, f16};

use super::epilogue::MAX_LINE;
use super::pack::{factor_place, step_depth};
use crate::Operands;
use crate::reference::offset;
use crate::schedule::{Job, Step};

/// Some rows of one job's left factor.
pub(super) struct Streamed<'a> {
    pub operands: &'a Operands<'a>,
    pub batch: usize,
    pub job: &'a Job,
    pub steps: &'a [Step],
    pub rows: Range<usize>,
}

impl Streamed<'_> {
    /// Whether a row of a step is a few vectors of neighbouring values.
    pub fn serves(operands: &Operands, lanes: usize) -> bool {
        operands.factors[0].strides()[3] == 1 && operands.product.depth >= 2 * lanes
    }

    /// Sets `sums` to each row's dot product with `column`, of which its terms meet `lines`.
    ///
    /// # Safety
    /// It serves its operands, which are host memory, and its batch, job, steps and rows are within them.
    #[inline(always)]
    pub unsafe fn dot<S: Simd>(&self, simd: S, column: &[f32], lines: &[usize], sums: &mut [f32]) {
        // SAFETY: the caller's promise, and the type is the factor's.
        unsafe {
            match self.operands.product.dtype {
                DType::F16 => self.dot_as::<S, f16>(simd, column, lines, sums),
                DType::BF16 => self.dot_as::<S, bf16>(simd, column, lines, sums),
                _ => self.dot_as::<S, f32>(simd, column, lines, sums),
            }
        }
    }

    #[inline(always)]
    unsafe fn dot_as<S: Simd, T: Stored>(&self, simd: S, column: &[f32], lines: &[usize], sums: &mut [f32]) {
        let (product, view) = (&self.operands.product, &self.operands.factors[0]);
        let (pitch, sums, mut term) = (view.strides()[2], &mut sums[..self.rows.len()], 0);
        let corner = |step: &Step| {
            let place = factor_place(product, 0, self.batch, self.job, step, [self.rows.start, 0]);
            view.as_ptr().cast::<T>().wrapping_add(offset(view, place))
        };
        let running = &mut [simd.splat_f32s(0.0); MAX_LINE][..sums.len()];
        sums.fill(0.0);
        for (at, step) in self.steps.iter().enumerate() {
            let (first, next) = (corner(step), corner(self.steps.get(at + 1).unwrap_or(step)));
            let depth = step_depth(product, step);
            let (vectors, rest) = S::as_simd_f32s(&column[lines[term]..][..depth]);
            for (row, (running, sum)) in running.iter_mut().zip(&mut *sums).enumerate() {
                prefetch(next.wrapping_add(row * pitch).cast(), depth * size_of::<T>());
                let (mut left, mut total) = (first.wrapping_add(row * pitch), *running);
                // SAFETY: as for `dot`; the row has `depth` values.
                unsafe {
                    for &right in vectors {
                        total = simd.mul_add_e_f32s(T::load::<S>(left), right, total);
                        left = left.add(S::F32_LANES);
                    }
                    for (at, right) in rest.iter().enumerate() {
                        *sum += left.add(at).read_unaligned().widen() * right;
                    }
                }
                *running = total;
            }
            term += depth;
        }
        for (sum, &running) in sums.iter_mut().zip(&*running) {
            *sum += simd.reduce_sum_f32s(running);
        }
    }
}
