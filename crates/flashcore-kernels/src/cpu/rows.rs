//! Rows of a tensor, wherever they lie, and their copies in the forms that kernels compute on.

use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use flashcore_runtime::cpu::{
    HostArray, Packing, Simd, Stored, load_first, nonzero_bits, outlined, pair_exact, pair_neighbours,
};
use flashcore_runtime::{DType, Float, Format, View, bf16, with_format, with_stored};

/// The keys that are scored together. Their scores for a panel of queries stay in L1, and a `u64` has a bit for each.
pub(crate) const TILE_KEYS: usize = 64;
/// The most rows that are located at once: a tile's keys, or a block's queries.
pub(crate) const MAX_ROWS: usize = TILE_KEYS;

/// Up to [`MAX_ROWS`] rows of live host memory. The last stands for all later ones, so a kernel may take them in
/// groups.
#[derive(Clone)]
pub(crate) struct Rows {
    starts: [*const u8; MAX_ROWS],
    count: usize,
    columns: usize,
    /// The elements from one column to the next.
    stride: usize,
    dtype: DType,
}

impl Rows {
    /// # Safety
    /// `view` is host memory that outlives the result. Each offset, also past `count`, is that of a row with `columns`.
    #[inline(always)]
    pub unsafe fn new(view: &View, offsets: &[usize; MAX_ROWS], count: usize, columns: Range<usize>) -> Self {
        let dtype = view.dtype();
        let stride = view.strides()[3];
        let size_bits = dtype.size().trailing_zeros();
        let first = view.as_ptr().cast::<u8>().wrapping_add((columns.start * stride) << size_bits);
        let mut starts = [first; MAX_ROWS];
        for (start, offset) in starts.iter_mut().zip(offsets) {
            *start = first.wrapping_add(offset << size_bits);
        }
        Self { starts, count, columns: columns.len(), stride, dtype }
    }

    /// One or more rows that are `pitch` elements apart, from the offset `first` on.
    ///
    /// # Safety
    /// `view` is host memory that outlives the result, and has these rows and columns.
    #[inline(always)]
    pub unsafe fn evenly_spaced(view: &View, first: usize, pitch: usize, count: usize, columns: Range<usize>) -> Self {
        let dtype = view.dtype();
        let stride = view.strides()[3];
        let first = view.as_ptr().cast::<u8>().wrapping_add((first + columns.start * stride) * dtype.size());
        let row_bytes = if count > 1 { pitch * dtype.size() } else { 0 };
        let mut starts = [first; MAX_ROWS];
        for (row, start) in starts.iter_mut().enumerate() {
            *start = first.wrapping_add(row.min(count - 1) * row_bytes);
        }
        Self { starts, count, columns: columns.len(), stride, dtype }
    }

    /// The same rows, cut to their first `columns`.
    #[inline(always)]
    pub fn narrowed(&self, columns: usize) -> Self {
        Self { columns: columns.min(self.columns), ..self.clone() }
    }

    /// Makes the row `first` stand for all earlier ones.
    pub fn repeat_before(&mut self, first: usize) {
        let start = self.starts[first];
        self.starts[..first].fill(start);
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.count
    }

    #[inline(always)]
    pub fn starts(&self) -> &[*const u8; MAX_ROWS] {
        &self.starts
    }

    /// The bytes of a row that are worth fetching ahead.
    #[inline(always)]
    pub fn contiguous_bytes(&self) -> usize {
        if self.stride == 1 { self.columns * self.dtype.size() } else { 0 }
    }

    #[inline(always)]
    pub fn format(&self) -> Format {
        Format::of(self.dtype).expect("only a boolean mask holds no floats, and it is read as bits")
    }

    /// The columns from which whole vectors can be loaded.
    #[inline(always)]
    fn whole_columns(&self, per_vector: usize) -> usize {
        if self.stride == 1 { self.columns / per_vector * per_vector } else { 0 }
    }

    #[inline(always)]
    fn array(&self, row: usize, column: usize) -> HostArray {
        HostArray::new(self.starts[row], self.dtype).skip(column * self.stride)
    }

    /// Copies `rows` to `into`, `pitch` vectors apart, for a product that sums over their columns. Each row's last
    /// vector is filled up with zeros.
    #[inline(always)]
    pub fn pack_along<S: Simd>(
        &self,
        simd: S,
        packing: Packing,
        rows: Range<usize>,
        into: &mut [S::f32s],
        pitch: usize,
    ) {
        if packing == Packing::Bf16Pairs && self.format().is_8_bit() {
            return self.pair_bytes_along(simd, rows, into, pitch);
        }
        outlined(
            simd,
            #[inline(always)]
            || {
                let per_vector = packing.k_per_lane() * S::F32_LANES;
                let whole = self.whole_columns(per_vector);
                let into = &mut into[..rows.len() * pitch];
                let starts = &self.starts[rows.clone()];
                // SAFETY: each row has these vectors, and one of pairs is the same bits as one of f32.
                unsafe {
                    match packing {
                        Packing::F32 => {
                            with_format!(self.format(), T => load_rows::<S, T>(starts, whole / S::F32_LANES, into, pitch))
                        }
                        Packing::Bf16Pairs => {
                            assert_eq!(self.dtype, DType::BF16);
                            load_rows::<S, f32>(starts, whole / (2 * S::F32_LANES), into, pitch);
                        }
                    }
                }
                if whole < self.columns && packing == Packing::F32 && self.stride == 1 {
                    with_format!(self.format(), T => for (row, into) in rows.zip(into.chunks_exact_mut(pitch)) {
                        // SAFETY: the rows hold `T`.
                        into[whole / per_vector] = unsafe { self.vector::<S, T>(simd, row, whole) };
                    });
                } else if whole < self.columns {
                    for (row, into) in rows.zip(into.chunks_exact_mut(pitch)) {
                        let rest = &mut into[whole / per_vector..self.columns.div_ceil(per_vector)];
                        rest[rest.len() - 1] = simd.splat_f32s(0.0);
                        let rest = bytemuck::cast_slice_mut(rest);
                        // SAFETY: these are the rest of the row's columns, and pairs come from bf16.
                        unsafe {
                            packing.read_along(self.array(row, whole), 0, self.stride, self.columns - whole, rest)
                        };
                    }
                }
            },
        );
    }

    /// Copies all rows to `into`, `pitch` vectors apart, for a product that sums over the rows. A pair takes two rows.
    #[inline(always)]
    pub fn pack_across<S: Simd>(&self, simd: S, packing: Packing, into: &mut [S::f32s], pitch: usize) {
        match packing {
            Packing::F32 => self.pack_along(simd, packing, 0..self.count, into, pitch),
            Packing::Bf16Pairs if self.format().is_8_bit() => self.pair_bytes_across(simd, into, pitch),
            Packing::Bf16Pairs => self.pack_pairs_of_rows(simd, into, pitch),
        }
    }

    #[inline(always)]
    fn pack_pairs_of_rows<S: Simd>(&self, simd: S, into: &mut [S::f32s], pitch: usize) {
        assert_eq!(self.dtype, DType::BF16);
        let vectors = self.whole_columns(S::F32_LANES) / S::F32_LANES;
        for (pair, into) in into[..self.count.div_ceil(2) * pitch].chunks_exact_mut(pitch).enumerate() {
            let [first, second] = [2 * pair, 2 * pair + 1];
            let has_second = second < self.count;
            let vectors = if has_second { vectors } else { 0 };
            let rows = [self.starts[first].cast::<bf16>(), self.starts[second].cast::<bf16>()];
            with_usual_count(
                vectors,
                #[inline(always)]
                |vectors| {
                    for (at, into) in into[..vectors].iter_mut().enumerate() {
                        let [first, second] = rows.map(|row| row.wrapping_add(at * S::F32_LANES));
                        // SAFETY: both rows have this vector.
                        *into = unsafe { pair_exact(simd, bf16::load::<S>(first), bf16::load::<S>(second)) };
                    }
                },
            );
            let done = vectors * S::F32_LANES;
            if done < self.columns {
                into[(self.columns - 1) / S::F32_LANES..].fill(simd.splat_f32s(0.0));
                let rest = &mut bytemuck::cast_slice_mut(into)[done..self.columns];
                let second = has_second.then(|| self.array(second, done));
                // SAFETY: these are the rest of both rows' columns, which are bf16.
                unsafe { Packing::Bf16Pairs.read_across(self.array(first, done), second, self.stride, rest) };
            }
        }
    }

    /// The vector of a row from `column` on, filled up with zeros.
    ///
    /// # Safety
    /// The rows hold `T`.
    #[inline(always)]
    pub(super) unsafe fn vector<S: Simd, T: Stored>(&self, simd: S, row: usize, column: usize) -> S::f32s {
        let mut vector = [simd.splat_f32s(0.0)];
        let count = self.columns.saturating_sub(column).min(S::F32_LANES);
        // SAFETY: the caller's promise, and the row has these columns.
        unsafe {
            if self.stride == 1 {
                let first = self.starts[row].cast::<T>().wrapping_add(column);
                return if count == S::F32_LANES { T::load::<S>(first) } else { load_first::<S, T>(first, count) };
            }
            self.array(row, column).read(0, self.stride, &mut bytemuck::cast_slice_mut(&mut vector)[..count]);
        }
        vector[0]
    }

    /// [`Self::pack_along`] in pairs, for 8-bit values, all of which bf16 holds.
    #[inline(always)]
    fn pair_bytes_along<S: Simd>(&self, simd: S, rows: Range<usize>, into: &mut [S::f32s], pitch: usize) {
        outlined(
            simd,
            #[inline(always)]
            || {
                with_format!(self.format(), T => for (row, into) in rows.zip(into.chunks_exact_mut(pitch)) {
                    for (at, pairs) in into[..self.columns.div_ceil(2 * S::F32_LANES)].iter_mut().enumerate() {
                        let column = 2 * at * S::F32_LANES;
                        // SAFETY: the rows hold `T`.
                        let (first, second) = unsafe {
                            (self.vector::<S, T>(simd, row, column), self.vector::<S, T>(simd, row, column + S::F32_LANES))
                        };
                        *pairs = pair_neighbours(simd, first, second);
                    }
                })
            },
        );
    }

    /// As that, for [`Self::pack_across`].
    #[inline(always)]
    fn pair_bytes_across<S: Simd>(&self, simd: S, into: &mut [S::f32s], pitch: usize) {
        outlined(
            simd,
            #[inline(always)]
            || {
                with_format!(self.format(), T => for (first, into) in (0..self.count).step_by(2).zip(into.chunks_exact_mut(pitch)) {
                    for (at, pairs) in into.iter_mut().enumerate() {
                        let column = at * S::F32_LANES;
                        // SAFETY: the rows hold `T`.
                        *pairs = unsafe {
                            let second = if first + 1 < self.count { self.vector::<S, T>(simd, first + 1, column) } else { simd.splat_f32s(0.0) };
                            pair_exact(simd, self.vector::<S, T>(simd, first, column), second)
                        };
                    }
                })
            },
        );
    }

    /// Copies all rows to `into` as f32, `pitch` vectors apart, and returns the copies.
    ///
    /// # Safety
    /// The result is not used once `into` has changed.
    #[inline(always)]
    pub unsafe fn widened<S: Simd>(&self, simd: S, into: &mut [S::f32s], pitch: usize) -> Self {
        self.pack_along(simd, Packing::F32, 0..self.count, into, pitch);
        let mut starts = self.starts;
        for (row, start) in starts.iter_mut().enumerate() {
            *start = into[row.min(self.count - 1) * pitch..].as_ptr().cast();
        }
        Self { starts, count: self.count, columns: pitch * S::F32_LANES, stride: 1, dtype: DType::F32 }
    }

    /// A bit for each column of a row of at most [`TILE_KEYS`] booleans.
    #[inline(always)]
    pub fn true_columns<S: Simd>(&self, simd: S, row: usize) -> u64 {
        let start = self.starts[row];
        if self.stride == 1 {
            // SAFETY: the row has a byte for each column, at the least.
            return nonzero_bits(simd, unsafe { std::slice::from_raw_parts(start, self.columns) });
        }
        let mut bits = 0;
        for column in 0..self.columns {
            // SAFETY: as above.
            bits |= u64::from(unsafe { *start.add(column * self.stride) } != 0) << column;
        }
        bits
    }

    /// Rounds each row of `from`, `pitch` vectors apart, times its factor. A factor of 0 gives zeros, even from NaN.
    ///
    /// # Safety
    /// The rows are writable, and no other thread is using them.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(&self, simd: S, from: &mut [S::f32s], pitch: usize, factors: &[f32]) {
        let whole = self.whole_columns(S::F32_LANES);
        let vectors = whole / S::F32_LANES;
        let from = &mut from[..self.count * pitch];
        let factors = &factors[..self.count];
        if factors.iter().fold(false, |any, &factor| any | (factor == 0.0)) {
            for (from, _) in from.chunks_exact_mut(pitch).zip(factors).filter(|(_, factor)| **factor == 0.0) {
                from.fill(simd.splat_f32s(0.0));
            }
        }
        let float = Float::of(self.dtype).expect("no result has 8 bits");
        // SAFETY: the caller's promise, and each row has these vectors.
        unsafe { with_stored!(float, T => store_rows::<S, T>(simd, &self.starts, vectors, from, pitch, factors)) };
        if whole < self.columns {
            for ((row, from), factor) in from.chunks_exact_mut(pitch).enumerate().zip(factors) {
                let rest = &mut bytemuck::cast_slice_mut::<_, f32>(from)[whole..self.columns];
                for value in &mut *rest {
                    *value *= factor;
                }
                // SAFETY: the caller's promise, and these are the rest of the row's columns.
                unsafe { self.array(row, whole).write(0, self.stride, rest) };
            }
        }
    }
}

/// Calls `job`, which must be inlined, with `count`. For the usual head sizes that is a constant, so that its loop over
/// a row's few vectors or lines is unrolled.
#[inline(always)]
pub(crate) fn with_usual_count(count: usize, job: impl FnOnce(usize)) {
    // The copies would only slow a debug build's compilation.
    if cfg!(debug_assertions) {
        return job(count);
    }
    match count {
        1 => job(1),
        2 => job(2),
        4 => job(4),
        8 => job(8),
        _ => job(count),
    }
}

/// # Safety
/// Each of `starts` has `vectors` vectors of `T`.
#[inline(always)]
unsafe fn load_rows<S: Simd, T: Stored>(starts: &[*const u8], vectors: usize, into: &mut [S::f32s], pitch: usize) {
    with_usual_count(
        vectors,
        #[inline(always)]
        |vectors| {
            for (row, start) in starts.iter().enumerate() {
                for (at, into) in into[row * pitch..row * pitch + vectors].iter_mut().enumerate() {
                    // SAFETY: the caller's promise.
                    *into = unsafe { T::load::<S>(start.cast::<T>().add(at * S::F32_LANES)) };
                    // Keeps the loop from becoming a call to `memcpy`, which costs more than a short row.
                    compiler_fence(Ordering::SeqCst);
                }
            }
        },
    );
}

/// # Safety
/// Each of `starts` that has a factor has `vectors` writable vectors of `T`, which no other thread is using.
#[inline(always)]
unsafe fn store_rows<S: Simd, T: Stored>(
    simd: S,
    starts: &[*const u8],
    vectors: usize,
    from: &[S::f32s],
    pitch: usize,
    factors: &[f32],
) {
    with_usual_count(
        vectors,
        #[inline(always)]
        |vectors| {
            for (row, (start, &factor)) in starts.iter().zip(factors).enumerate() {
                for (at, &vector) in from[row * pitch..row * pitch + vectors].iter().enumerate() {
                    let first = start.cast::<T>().cast_mut().wrapping_add(at * S::F32_LANES);
                    // SAFETY: the caller's promise.
                    unsafe { T::store(simd, first, simd.mul_f32s(vector, simd.splat_f32s(factor))) };
                }
            }
        },
    );
}
