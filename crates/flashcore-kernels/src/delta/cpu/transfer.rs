//! Moves runs of rows between a call's tensors and matrices.

use std::f32::consts::LOG2_E;

use flashcore_runtime::View;
use flashcore_runtime::cpu::{Exponential, HostArray, Simd, outlined};

use super::matrix::{Matrix, dot, scale};
use crate::delta::host::{read_row, row_start, write_row};
use crate::delta::problem::L2_EPSILON;

/// The tokens of a chunk. Work within a chunk grows with its length, and passes over the state shrink with it.
pub(super) const CHUNK: usize = 16;
/// Decays below `2^-DECAY_BITS` count as zero. The product of two others is then never subnormal, which would cost some
/// processors a hundred cycles.
pub(super) const DECAY_BITS: u32 = 50;
pub(super) const LEAST_DECAY: f32 = 1.0 / (1_u64 << DECAY_BITS) as f32;

/// A run of rows of one head: tokens of a sequence, or rows of a state.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub batch: usize,
    pub head: usize,
    pub start: usize,
    pub len: usize,
    pub first_column: usize,
}

impl Span {
    /// The same rows of another head, from their first column.
    #[inline(always)]
    pub fn of_head(self, head: usize) -> Self {
        Self { head, first_column: 0, ..self }
    }

    #[inline(always)]
    pub fn place(self, row: usize) -> [usize; 3] {
        [self.batch, self.head, self.start + row]
    }
}

/// Whether each column is contiguous, as in the output of a convolution over the tokens.
#[inline(always)]
fn is_column_major(view: &View) -> bool {
    view.strides()[2] == 1 && view.strides()[3] > 1
}

/// Fills `into` from one column of the span's first rows.
///
/// # Safety
/// `view` is host memory that has these elements.
#[inline(always)]
pub(super) unsafe fn read_column(view: &View, span: Span, column: usize, into: &mut [f32]) {
    let first = row_start(view, span.place(0)) + column * view.strides()[3];
    // SAFETY: the caller's promise.
    unsafe { HostArray::of(view).read(first, view.strides()[2], into) }
}

impl<S: Simd> Matrix<'_, S> {
    /// Fills its first rows from `span`.
    ///
    /// # Safety
    /// `view` is host memory that has the span's rows, and as many columns from its first as the matrix has.
    #[inline(always)]
    pub unsafe fn read(&mut self, simd: S, view: &View, span: Span) {
        outlined(
            simd,
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe {
                let is_transposed = is_column_major(view) && span.len > 1;
                for row in 0..span.len {
                    let values = self.new_values(simd, row);
                    if !is_transposed {
                        read_row(view, span.place(row), span.first_column, values);
                    }
                }
                if is_transposed {
                    for first in (0..span.len).step_by(CHUNK) {
                        let square = Span { start: span.start + first, len: CHUNK.min(span.len - first), ..span };
                        self.part(first..span.len).read_transposed(simd, view, square);
                    }
                }
            },
        );
    }

    /// # Safety
    /// As for [`Self::read`], of at most [`CHUNK`] rows.
    #[inline(always)]
    unsafe fn read_transposed(&mut self, simd: S, view: &View, span: Span) {
        let mut square = [[0.0; CHUNK]; CHUNK];
        for first in (0..self.columns()).step_by(CHUNK) {
            let count = CHUNK.min(self.columns() - first);
            for (at, column) in square[..count].iter_mut().enumerate() {
                let index = span.first_column + first + at;
                // SAFETY: the caller's promise. A whole column has a constant length, and so takes one load.
                unsafe {
                    if span.len == CHUNK {
                        read_column(view, span, index, column);
                    } else {
                        read_column(view, span, index, &mut column[..span.len]);
                    }
                }
            }
            self.set_transposed(simd, [span.len, count], first, (square.as_flattened(), CHUNK));
        }
    }

    /// Rounds its first rows into `span`.
    ///
    /// # Safety
    /// As for [`Self::read`], and the elements are writable and no other thread's.
    #[inline(always)]
    pub unsafe fn write(&self, simd: S, view: &View, span: Span) {
        outlined(
            simd,
            #[inline(always)]
            || {
                for row in 0..span.len {
                    // SAFETY: the caller's promise.
                    unsafe { write_row(view, span.place(row), span.first_column, self.values(row)) };
                }
            },
        );
    }

    /// Fills it with a state, which is zero if there are no `states`.
    ///
    /// # Safety
    /// As for [`Self::read`].
    #[inline(always)]
    pub unsafe fn read_state(&mut self, simd: S, states: Option<&View>, span: Span) {
        match states {
            // SAFETY: the caller's promise.
            Some(states) => unsafe { self.read(simd, states, span) },
            None => self.clear(0..span.len),
        }
    }

    /// Normalises its first rows, and gives each one's factor.
    #[inline(always)]
    pub fn normalise(&mut self, simd: S, factors: &mut [f32]) {
        // Separate loops let the rows' long chains of latency overlap.
        for (row, factor) in factors.iter_mut().enumerate() {
            *factor = dot(simd, self.row(row), self.row(row));
        }
        for factor in &mut *factors {
            *factor = (*factor + L2_EPSILON).sqrt().recip();
        }
        for (row, &factor) in factors.iter().enumerate() {
            scale(simd, self.row_mut(row), factor);
        }
    }
}

/// The decays whose logarithms are `g`.
#[inline(always)]
pub(super) fn decays_of<S: Simd>(simd: S, g: S::f32s) -> S::f32s {
    // Near this the decay overflows, and far above it the exponential's exponent field would wrap around.
    const LARGEST: f32 = 88.0;
    let is_too_large = simd.greater_than_f32s(g, simd.splat_f32s(LARGEST));
    let [decays] = Exponential::<DECAY_BITS>::new(LOG2_E).of_each(simd, [g]);
    simd.select_f32s(is_too_large, simd.splat_f32s(f32::INFINITY), decays)
}

/// Asks for one of [`CHUNK`] parts of `span` to be brought into cache. Its elements need not exist.
#[inline(always)]
pub(super) fn prefetch_part(view: &View, span: Span, columns: usize, part: usize) {
    let [token_stride, column_stride] = [view.strides()[2], view.strides()[3]];
    let array = HostArray::of(view).skip(row_start(view, span.place(0)) + span.first_column * column_stride);
    if is_column_major(view) {
        for column in part * columns / CHUNK..(part + 1) * columns / CHUNK {
            array.prefetch(column * column_stride + span.len - 1, 1);
        }
    } else if part < span.len && column_stride <= 1 {
        array.prefetch(part * token_stride, columns);
    }
}
