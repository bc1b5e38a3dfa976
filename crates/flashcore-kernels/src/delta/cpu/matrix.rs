//! Row-major matrices of f32 in a task's scratch memory, and the vector loops over their rows.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use flashcore_runtime::cpu::{
    Arena, Layout, Lhs, RowMajor, Simd, accum, columns_of_square, gemm_f32, mul_add, sum_each, transpose,
};

/// The rows that [`dot_products`] takes at a time.
pub(super) const DOT_ROWS: usize = 4;

/// Calls the generic function `$job::<S, N>($first, ..)` on blocks of `N` vectors that cover `$vectors`. A block's sums
/// stay in registers, and are enough to hide the latency of an FMA.
macro_rules! for_each_block {
    ($vectors:expr, $job:ident($($argument:expr),*)) => {{
        let mut first = 0;
        while const { S::REGISTER_COUNT >= 32 } && first + 8 <= $vectors {
            $job::<S, 8>(first, $($argument),*);
            first += 8;
        }
        while first + 4 <= $vectors {
            $job::<S, 4>(first, $($argument),*);
            first += 4;
        }
        while first < $vectors {
            $job::<S, 1>(first, $($argument),*);
            first += 1;
        }
    }};
}
pub(super) use for_each_block;

/// Rows of vectors, and the distance from one to the next.
pub(super) type Rows<'a, S> = (&'a [<S as Simd>::f32s], usize);

/// Its rows are filled up to whole vectors with zeros.
pub(super) struct Matrix<'a, S: Simd> {
    data: &'a mut [S::f32s],
    /// It is odd, so that a panel of a tall matrix spreads over all of a cache's sets.
    pitch: usize,
    vectors: usize,
    columns: usize,
}

impl<'a, S: Simd> Matrix<'a, S> {
    /// The scratch memory for so many rows, in one matrix or several.
    pub fn bytes(rows: usize, columns: usize) -> usize {
        rows * Self::pitch_of(columns) * size_of::<S::f32s>()
    }

    fn pitch_of(columns: usize) -> usize {
        columns.div_ceil(S::F32_LANES) | 1
    }

    /// One whose contents are arbitrary.
    pub fn new(arena: &mut Arena<'a>, rows: usize, columns: usize) -> Self {
        let pitch = Self::pitch_of(columns);
        Self { data: arena.take(rows * pitch), pitch, vectors: columns.div_ceil(S::F32_LANES), columns }
    }

    /// Some of its rows, as a matrix.
    #[inline(always)]
    pub fn part(&mut self, rows: Range<usize>) -> Matrix<'_, S> {
        Matrix { data: &mut self.data[rows.start * self.pitch..rows.end * self.pitch], ..*self }
    }

    /// Takes its first rows away, as a matrix.
    pub fn split_off(&mut self, rows: usize) -> Self {
        Self { data: self.data.split_off_mut(..rows * self.pitch).expect("it has these rows"), ..*self }
    }

    #[inline(always)]
    pub fn vectors(&self) -> usize {
        self.vectors
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.columns
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[S::f32s] {
        &self.data[row * self.pitch..][..self.vectors]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [S::f32s] {
        &mut self.data[row * self.pitch..][..self.vectors]
    }

    #[inline(always)]
    pub fn at(&self, row: usize, vector: usize) -> S::f32s {
        self.data[row * self.pitch + vector]
    }

    #[inline(always)]
    pub fn at_mut(&mut self, row: usize, vector: usize) -> &mut S::f32s {
        &mut self.data[row * self.pitch + vector]
    }

    /// A row without its padding.
    #[inline(always)]
    pub fn values(&self, row: usize) -> &[f32] {
        &cast_slice(self.row(row))[..self.columns]
    }

    /// A row for the caller to fill. Its padding is zeroed.
    #[inline(always)]
    pub fn new_values(&mut self, simd: S, row: usize) -> &mut [f32] {
        let columns = self.columns;
        let row = self.row_mut(row);
        if !columns.is_multiple_of(S::F32_LANES) {
            row[row.len() - 1] = simd.splat_f32s(0.0);
        }
        &mut cast_slice_mut(row)[..columns]
    }

    /// The rows from `first` on.
    #[inline(always)]
    pub fn rows_from(&self, first: usize) -> Rows<'_, S> {
        (&self.data[first * self.pitch..], self.pitch)
    }

    /// As [`Self::rows_from`], to write.
    #[inline(always)]
    pub fn rows_from_mut(&mut self, first: usize) -> (&mut [S::f32s], usize) {
        (&mut self.data[first * self.pitch..], self.pitch)
    }

    #[inline(always)]
    pub fn clear(&mut self, rows: Range<usize>) {
        bytemuck::fill_zeroes(self.part(rows).data);
    }

    #[inline(always)]
    pub fn copy_from(&mut self, other: &Matrix<S>, rows: usize) {
        self.part(0..rows).data.copy_from_slice(&other.data[..rows * other.pitch]);
    }

    /// The left operand of a product, from `first_column` on. As `ColumnMajor`, that is its transpose.
    #[inline(always)]
    pub fn lhs<L: Layout>(&self, first_column: usize) -> Lhs<'_, L> {
        Lhs::new(&cast_slice(self.data)[first_column..], self.pitch * S::F32_LANES)
    }

    /// Adds the first `rows` rows of `a · b` to its own.
    #[inline(always)]
    pub fn add_product(&mut self, simd: S, rows: usize, a: &Matrix<S>, b: &Matrix<S>) {
        let size = [rows, self.vectors, a.columns];
        gemm_f32(simd, size, self.rows_from_mut(0), a.lhs::<RowMajor>(0), b.rows_from(0), accum::Add);
    }

    /// Sets its first `rows` rows, from `first_column` on, to the transpose of `height` rows of `from`.
    #[inline(always)]
    pub fn set_transposed(&mut self, simd: S, [rows, height]: [usize; 2], first_column: usize, from: (&[f32], usize)) {
        let to = &mut cast_slice_mut(self.data)[first_column..];
        transpose(simd, [height, rows], from, (to, self.pitch * S::F32_LANES));
    }

    /// Makes it the transpose of `other`, which has a row for each of its columns.
    #[inline(always)]
    pub fn transpose_from(&mut self, simd: S, other: &Matrix<S>) {
        let lanes = S::F32_LANES;
        let (from, pitch) = (cast_slice(other.data), other.pitch * lanes);
        if !self.columns.is_multiple_of(lanes) || !other.columns.is_multiple_of(lanes) {
            for row in 0..other.columns {
                self.new_values(simd, row);
            }
            return self.set_transposed(simd, [other.columns, self.columns], 0, (from, pitch));
        }
        for (band, rows) in self.data[..other.columns * self.pitch].chunks_exact_mut(lanes * self.pitch).enumerate() {
            for vector in 0..self.vectors {
                let square = columns_of_square(simd, &from[(vector * pitch + band) * lanes..], pitch);
                for row in 0..lanes {
                    rows[row * self.pitch + vector] = square[row];
                }
            }
        }
    }
}

/// `to = factor · from`.
#[inline(always)]
pub(super) fn scale_into<S: Simd>(simd: S, to: &mut [S::f32s], factor: f32, from: &[S::f32s]) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = simd.mul_f32s(simd.splat_f32s(factor), from);
    }
}

#[inline(always)]
pub(super) fn scale<S: Simd>(simd: S, row: &mut [S::f32s], factor: f32) {
    for vector in row {
        *vector = simd.mul_f32s(simd.splat_f32s(factor), *vector);
    }
}

/// `sum += factor · row`.
#[inline(always)]
pub(super) fn add_scaled<S: Simd>(simd: S, sum: &mut [S::f32s], factor: f32, row: &[S::f32s]) {
    for (sum, &vector) in sum.iter_mut().zip(row) {
        *sum = mul_add(simd, simd.splat_f32s(factor), vector, *sum);
    }
}

/// `to = a ∘ b`.
#[inline(always)]
pub(super) fn multiply_into<S: Simd>(simd: S, to: &mut [S::f32s], a: &[S::f32s], b: &[S::f32s]) {
    for ((to, &a), &b) in to.iter_mut().zip(a).zip(b) {
        *to = simd.mul_f32s(a, b);
    }
}

#[inline(always)]
pub(super) fn dot<S: Simd>(simd: S, a: &[S::f32s], b: &[S::f32s]) -> f32 {
    let mut sum = simd.splat_f32s(0.0);
    for (&a, &b) in a.iter().zip(b) {
        sum = mul_add(simd, a, b, sum);
    }
    simd.reduce_sum_f32s(sum)
}

/// The dot products of each of two rows with the first [`DOT_ROWS`] of `rows`.
#[inline(always)]
pub(super) fn dot_products<S: Simd>(simd: S, [a, b]: [&[S::f32s]; 2], (rows, pitch): Rows<S>) -> [[f32; DOT_ROWS]; 2] {
    let vectors = a.len();
    let b = &b[..vectors];
    let row = |at: usize| &rows[at * pitch..][..vectors];
    let rows = [row(0), row(1), row(2), row(3)];
    let mut sums = [simd.splat_f32s(0.0); 2 * DOT_ROWS];
    for vector in 0..vectors {
        for at in 0..DOT_ROWS {
            sums[at] = mul_add(simd, a[vector], rows[at][vector], sums[at]);
            sums[DOT_ROWS + at] = mul_add(simd, b[vector], rows[at][vector], sums[DOT_ROWS + at]);
        }
    }
    bytemuck::cast(sum_each(simd, sums))
}

/// `sum += Σⱼ factors[j] · rows[j]`. Unlike a product with a triangle of zeros, it never touches the other rows.
#[inline(always)]
pub(super) fn add_combination<S: Simd>(simd: S, sum: &mut [S::f32s], factors: &[f32], rows: Rows<S>) {
    for_each_block!(sum.len(), add_combination_to_block(simd, sum, factors, rows));
}

#[inline(always)]
fn add_combination_to_block<S: Simd, const N: usize>(
    first: usize,
    simd: S,
    sum: &mut [S::f32s],
    factors: &[f32],
    (rows, pitch): Rows<S>,
) {
    let mut sums = block::<S, N>(sum, first);
    for (row, &factor) in factors.iter().enumerate() {
        let row = block::<S, N>(rows, row * pitch + first);
        for at in 0..N {
            sums[at] = mul_add(simd, simd.splat_f32s(factor), row[at], sums[at]);
        }
    }
    sum[first..first + N].copy_from_slice(&sums);
}

#[inline(always)]
pub(super) fn block<S: Simd, const N: usize>(vectors: &[S::f32s], first: usize) -> [S::f32s; N] {
    *vectors[first..].first_chunk().expect("the block lies in its row")
}
