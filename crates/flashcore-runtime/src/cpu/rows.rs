//! Weighted sums and dot products of rows, in f32, straight from and to the types that they are stored in.

use pulp::Simd;

use super::{HostArray, MAX_LANES, Stored, load_first, mul_add};
use crate::{DType, Float, View, with_stored};

/// The vectors of a sum that stay in registers while its terms go by.
const VECTORS: usize = 4;

/// Elements of f16, bf16 or f32 in host memory, at a stride.
#[derive(Clone, Copy)]
pub struct HostRow {
    array: HostArray,
    stride: usize,
    float: Float,
}

impl HostRow {
    /// The first row of `view`, along its last axis.
    ///
    /// # Panics
    /// If it has another type.
    #[inline]
    pub fn of(view: &View) -> Self {
        let float = match view.dtype() {
            DType::F16 => Float::F16,
            DType::BF16 => Float::BF16,
            DType::F32 => Float::F32,
            other => unreachable!("a call was not checked for a row of {other}"),
        };
        let is_single = view.shape().last().is_none_or(|&columns| columns <= 1);
        let stride = if is_single { 1 } else { view.strides()[view.shape().len() - 1] };
        Self { array: HostArray::of(view), stride, float }
    }

    /// The row that starts this many elements further on.
    #[inline(always)]
    pub fn skip(self, offset: usize) -> Self {
        Self { array: self.array.skip(offset), ..self }
    }

    /// Its first element.
    ///
    /// # Safety
    /// That is live, and no thread is writing it.
    #[inline(always)]
    pub unsafe fn get(self) -> f32 {
        // SAFETY: the caller's promise.
        with_stored!(self.float, T => unsafe { self.array.at::<T>(0).read_unaligned() }.widen())
    }

    /// Rounds `value` into its first element.
    ///
    /// # Safety
    /// That is live and writable, and no other thread is using it.
    #[inline(always)]
    pub unsafe fn set(self, value: f32) {
        // SAFETY: the caller's promise.
        with_stored!(self.float, T => unsafe { self.array.at::<T>(0).write_unaligned(T::narrow(value)) });
    }

    #[inline(always)]
    fn column(self, column: usize) -> Self {
        self.skip(column * self.stride)
    }

    #[inline(always)]
    fn is_contiguous(self, float: Float) -> bool {
        self.stride == 1 && self.float == float
    }
}

/// Fills `columns` elements of `out` with the sum of each row times its weight, or with zeros if there is none.
///
/// # Safety
/// Each row has that many live elements. Those of `out` are writable, and no other thread is using them. `S` comes from
/// [`Isa::run`](super::Isa::run).
#[inline(always)]
pub unsafe fn sum_rows<S: Simd>(simd: S, terms: impl Terms, out: HostRow, columns: usize) {
    let mut float = None;
    let mut is_contiguous = out.stride == 1;
    for (_, row) in terms.clone() {
        is_contiguous &= row.is_contiguous(*float.get_or_insert(row.float));
    }
    // SAFETY: the caller's promise.
    unsafe {
        if is_contiguous {
            let sum = Sum { terms, out, columns };
            return with_stored!(float.unwrap_or(out.float), T => with_stored!(out.float, U => sum.all::<S, T, U>(simd)));
        }
        for column in 0..columns {
            let sum = terms.clone().fold(0.0, |sum, (weight, row)| sum + weight * row.column(column).get());
            out.column(column).set(sum);
        }
    }
}

/// The dot product of the first `columns` elements of two rows.
///
/// # Safety
/// Those are live, and no thread is writing them. `S` comes from [`Isa::run`](super::Isa::run).
#[inline(always)]
pub unsafe fn dot_rows<S: Simd>(simd: S, a: HostRow, b: HostRow, columns: usize) -> f32 {
    // SAFETY: the caller's promise.
    unsafe {
        if a.stride == 1 && b.stride == 1 {
            let dot = Dot { a, b, columns };
            return with_stored!(a.float, T => with_stored!(b.float, U => dot.all::<S, T, U>(simd)));
        }
        (0..columns).map(|column| a.column(column).get() * b.column(column).get()).sum()
    }
}

/// Rows, each after its weight. They are gone through once for every few vectors.
pub trait Terms: Iterator<Item = (f32, HostRow)> + Clone {}

impl<I: Iterator<Item = (f32, HostRow)> + Clone> Terms for I {}

/// Only [`sum_rows`] makes one, of contiguous rows and of terms of one type.
struct Sum<I> {
    terms: I,
    out: HostRow,
    columns: usize,
}

impl<I: Terms> Sum<I> {
    #[inline(always)]
    unsafe fn all<S: Simd, T: Stored, U: Stored>(&self, simd: S) {
        let lanes = S::F32_LANES;
        let mut first = 0;
        // SAFETY: as for `sum_rows`, and each step stays within the columns.
        unsafe {
            while first + VECTORS * lanes <= self.columns {
                self.vectors::<S, T, U, VECTORS>(simd, first);
                first += VECTORS * lanes;
            }
            while first + lanes <= self.columns {
                self.vectors::<S, T, U, 1>(simd, first);
                first += lanes;
            }
            if first == self.columns {
                return;
            }
            if self.columns >= lanes {
                // Some columns get the same values again.
                return self.vectors::<S, T, U, 1>(simd, self.columns - lanes);
            }
            let mut sum = simd.splat_f32s(0.0);
            for (weight, row) in self.terms.clone() {
                sum = mul_add(simd, simd.splat_f32s(weight), load_first::<S, T>(row.array.at(0), self.columns), sum);
            }
            let mut room = [0.0_f32; MAX_LANES];
            U::store(simd, room.as_mut_ptr().cast(), sum);
            self.out.array.at::<u8>(0).copy_from_nonoverlapping(room.as_ptr().cast(), self.columns * size_of::<U>());
        }
    }

    #[inline(always)]
    unsafe fn vectors<S: Simd, T: Stored, U: Stored, const N: usize>(&self, simd: S, first: usize) {
        let mut sums = [simd.splat_f32s(0.0); N];
        // SAFETY: as for `sum_rows`, and the rows have `N` vectors from `first` on.
        unsafe {
            for (weight, row) in self.terms.clone() {
                for (at, sum) in sums.iter_mut().enumerate() {
                    let values = T::load::<S>(row.array.at(first + at * S::F32_LANES));
                    *sum = mul_add(simd, simd.splat_f32s(weight), values, *sum);
                }
            }
            for (at, sum) in sums.into_iter().enumerate() {
                U::store(simd, self.out.array.at(first + at * S::F32_LANES), sum);
            }
        }
    }
}

/// Only [`dot_rows`] makes one, of contiguous rows.
struct Dot {
    a: HostRow,
    b: HostRow,
    columns: usize,
}

impl Dot {
    #[inline(always)]
    unsafe fn all<S: Simd, T: Stored, U: Stored>(&self, simd: S) -> f32 {
        let [a, b] = [self.a.array, self.b.array];
        let lanes = S::F32_LANES;
        let mut sums = [simd.splat_f32s(0.0); VECTORS];
        let mut first = 0;
        // SAFETY: as for `dot_rows`, and each step stays within the columns.
        unsafe {
            while first + VECTORS * lanes <= self.columns {
                for sum in &mut sums {
                    *sum = mul_add(simd, T::load::<S>(a.at(first)), U::load::<S>(b.at(first)), *sum);
                    first += lanes;
                }
            }
            let mut sum = simd.add_f32s(simd.add_f32s(sums[0], sums[1]), simd.add_f32s(sums[2], sums[3]));
            while first < self.columns {
                let count = lanes.min(self.columns - first);
                sum =
                    mul_add(simd, load_first::<S, T>(a.at(first), count), load_first::<S, U>(b.at(first), count), sum);
                first += lanes;
            }
            simd.reduce_sum_f32s(sum)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::{Isa, WithSimd, from_bytes, to_bytes};

    struct SumAndDot {
        terms: [(f32, HostRow); 2],
        sum: HostRow,
        columns: usize,
    }

    impl WithSimd for SumAndDot {
        type Output = f32;

        fn with_simd<S: Simd>(self, simd: S) -> f32 {
            // SAFETY: each row has this many elements.
            unsafe {
                sum_rows(simd, self.terms.into_iter(), self.sum, self.columns);
                dot_rows(simd, self.terms[0].1, self.sum, self.columns)
            }
        }
    }

    const FLOATS: [Float; 3] = [Float::F16, Float::BF16, Float::F32];

    fn row(bytes: &mut [u8], float: Float, stride: usize) -> HostRow {
        HostRow { array: HostArray::new(bytes.as_mut_ptr(), float.dtype()), stride, float }
    }

    /// Small integers are exact in every type.
    #[test]
    fn sums_and_dots_are_exact_for_every_length_type_and_stride() {
        for (isa, first, second) in
            Isa::available().into_iter().flat_map(|isa| (0..9).map(move |at| (isa, at / 3, at % 3)))
        {
            let [first, second] = [FLOATS[first], FLOATS[second]];
            for (columns, stride) in [(0, 1), (3, 1), (16, 1), (21, 1), (150, 1), (5, 2)] {
                let values = |period: usize| Vec::from_iter((0..columns * stride).map(|at| (at % period) as f32));
                let [x, y] = [values(7), values(5)];
                let [mut x_bytes, mut y_bytes] = [&x, &y].map(|values| to_bytes(first.dtype(), values).unwrap());
                let mut out = to_bytes(second.dtype(), &vec![-1.0; columns + 1]).unwrap();
                let terms = [(2.0, row(&mut x_bytes, first, stride)), (-3.0, row(&mut y_bytes, first, stride))];
                let sum = row(&mut out, second, 1);
                let dot = isa.run(SumAndDot { terms, sum, columns });
                let mut wanted = Vec::from_iter(x.iter().zip(&y).step_by(stride).map(|(x, y)| 2.0 * x - 3.0 * y));
                assert_eq!(dot, x.iter().step_by(stride).zip(&wanted).map(|(x, sum)| x * sum).sum::<f32>());
                wanted.push(-1.0);
                assert_eq!(from_bytes(second.dtype(), &out).unwrap(), wanted, "{}", isa.name());
            }
        }
    }
}
