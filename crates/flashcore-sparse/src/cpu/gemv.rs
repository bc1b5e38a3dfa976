//! GEMV: the inner loops for a right factor of a few columns. Memory bounds them, so they read the left factor where it
//! lies, a vector of neighbouring values at a time, and widen it in registers unless it is multiplied in pairs.

use flashcore_runtime::cpu::{
    Bf16Dot, Bf16Fma, CACHE_LINE, F32Fma, Microkernel, Packing, Simd, Stored, WithSimd, load_first, mul_add, outlined,
    prefetch_near,
};
use flashcore_runtime::with_stored;

use super::lhs::{LhsPanel, Prefetch, STREAM_LEAD, Storage};
use super::rhs::Band;

/// Rows of this many bytes are read one at a time if they follow one another, since memory arrives fastest in order.
const LEAST_STREAMED_ROW: usize = 1024;
/// The vectors of such a row that are summed apart, to hide the latency of their multiply-adds.
const STREAM_CHAINS: usize = 4;

/// Adds the product of an LHS panel and some panels of one column each to columns of `sums`, which are `pitch` apart.
///
/// The LHS panel is live memory with adjacent terms or adjacent rows, and the panels have its lines. Pairs
/// are packed already, and have adjacent terms.
pub(super) struct Gemv<'a> {
    pub lhs: &'a LhsPanel<'a>,
    pub packing: Packing,
    pub band: &'a Band<'a>,
    pub columns: usize,
    pub sums: &'a mut [f32],
    pub pitch: usize,
    pub prefetch: Prefetch<'a>,
}

impl WithSimd for Gemv<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Storage::Float(float) = self.lhs.storage else { unreachable!("quantized panels have their own GEMV") };
        if const { <Bf16Fma as Microkernel<S>>::IS_COMPILED } && self.packing == Packing::Bf16Pairs {
            // The left factor's magnitudes are not known, so `dots` checks afterwards that it lost nothing.
            self.all::<S, f32, Bf16Dot>(simd);
        } else {
            with_stored!(float, T => self.all::<S, T, F32Fma>(simd));
        }
    }
}

impl Gemv<'_> {
    #[inline(always)]
    fn all<S: Simd, T: Stored, M: Microkernel<S>>(mut self, simd: S) {
        let along_k = self.lhs.has_adjacent_terms() && (self.lhs.terms > 1 || !self.lhs.has_adjacent_rows());
        let mut row = 0;
        while row < self.lhs.rows {
            let mut column = 0;
            let mut rows = 0;
            // Later columns find the rows in L1.
            while column < self.columns {
                let columns = if self.columns - column >= 4 { 4 } else { (self.columns - column).min(2) };
                // SAFETY: the type's invariant, and these rows and columns exist.
                rows = unsafe {
                    match columns {
                        4 => self.tile::<S, T, M, 4>(simd, along_k, row, column),
                        2 => self.tile::<S, T, M, 2>(simd, along_k, row, column),
                        _ => self.tile::<S, T, M, 1>(simd, along_k, row, column),
                    }
                };
                column += columns;
            }
            row += rows;
        }
    }

    /// Returns how many rows it took, which does not depend on `COLUMNS`.
    ///
    /// # Safety
    /// The row and `COLUMNS` columns exist, and the LHS panel's values are adjacent along the axis that is named.
    #[inline(always)]
    unsafe fn tile<S: Simd, T: Stored, M: Microkernel<S>, const COLUMNS: usize>(
        &mut self,
        simd: S,
        along_k: bool,
        row: usize,
        column: usize,
    ) -> usize {
        // AVX2 has half the registers of AVX-512 and NEON.
        let has_room = S::F32_LANES != 8;
        let left = self.lhs.rows - row;
        let LhsPanel { steps, terms, row_bytes, .. } = *self.lhs;
        let is_stream = along_k && steps == 1 && row_bytes >= LEAST_STREAMED_ROW && row_bytes == terms * size_of::<T>();
        // SAFETY: the caller's promise, and each loop gets no more rows than are left.
        unsafe {
            match (along_k || M::PACKING != Packing::F32, has_room) {
                (true, _) if is_stream => self.dots::<S, T, M, 1, COLUMNS, true>(simd, row, column),
                (true, true) if left >= 4 => self.dots::<S, T, M, 4, COLUMNS, false>(simd, row, column),
                (true, _) if left >= 2 => self.dots::<S, T, M, 2, COLUMNS, false>(simd, row, column),
                (true, _) => self.dots::<S, T, M, 1, COLUMNS, false>(simd, row, column),
                (false, true) if left >= 4 * S::F32_LANES => self.axpy::<S, T, 4, COLUMNS>(simd, row, column),
                (false, _) if left >= 2 * S::F32_LANES => self.axpy::<S, T, 2, COLUMNS>(simd, row, column),
                (false, _) => self.axpy::<S, T, 1, COLUMNS>(simd, row, column),
            }
        }
    }

    /// The lines to prefetch for each turn that reads this many values. Each pass of columns takes its share.
    #[inline(always)]
    fn lines_for<T>(&self, values: usize) -> usize {
        let passes = self.columns / 4 + (self.columns % 4).count_ones() as usize;
        (values * size_of::<T>()).div_ceil(CACHE_LINE << passes.ilog2())
    }

    /// Terms lie along the lanes.
    ///
    /// # Safety
    /// As for [`Self::tile`], of `ROWS` rows with adjacent terms. A stream has one step.
    #[inline(always)]
    unsafe fn dots<
        S: Simd,
        T: Stored,
        M: Microkernel<S>,
        const ROWS: usize,
        const COLUMNS: usize,
        const STREAMS: bool,
    >(
        &mut self,
        simd: S,
        first_row: usize,
        first_column: usize,
    ) -> usize {
        // SAFETY: the caller's promise.
        let mut sums = unsafe {
            if STREAMS {
                [self.stream_row::<S, T, M, COLUMNS>(simd, first_row, first_column); ROWS]
            } else {
                self.dot_products::<S, T, M, ROWS, COLUMNS>(simd, first_row, first_column)
            }
        };
        if const { matches!(M::PACKING, Packing::Bf16Pairs) } {
            // A flushed weight or sum is below 2⁻¹²⁶, and so below the rounding of a sum that is not itself tiny.
            let least_sum = sums.as_flattened().iter().fold(f32::MAX, |least, sum| sum.abs().min(least));
            if self.band.least_magnitude == 0.0 || !Bf16Dot::suits(least_sum / self.band.largest_magnitude.max(1.0)) {
                sums = outlined(
                    simd,
                    #[inline(always)]
                    // SAFETY: the caller's promise.
                    || unsafe { self.dot_products::<S, T, Bf16Fma, ROWS, COLUMNS>(simd, first_row, first_column) },
                );
            }
        }
        for (row, sums) in sums.into_iter().enumerate() {
            for (column, sum) in sums.into_iter().enumerate() {
                self.sums[(first_column + column) * self.pitch + first_row + row] += sum;
            }
        }
        ROWS
    }

    /// # Safety
    /// As for [`Self::dots`].
    #[inline(always)]
    unsafe fn dot_products<S: Simd, T: Stored, M: Microkernel<S>, const ROWS: usize, const COLUMNS: usize>(
        &mut self,
        simd: S,
        first_row: usize,
        first_column: usize,
    ) -> [[f32; COLUMNS]; ROWS] {
        let LhsPanel { row_bytes, terms, steps, .. } = *self.lhs;
        let panels: [_; COLUMNS] = std::array::from_fn(|column| self.band.panel(first_column + column).as_ptr());
        let whole = terms / S::F32_LANES * S::F32_LANES;
        let lines = self.lines_for::<T>(ROWS * S::F32_LANES.min(terms));
        let mut sums = [[simd.splat_f32s(0.0); COLUMNS]; ROWS];
        // SAFETY: the caller's promise, and no load passes the end of a step.
        unsafe {
            for step in 0..steps {
                let corner = self.lhs.corner(step).add(first_row * row_bytes);
                let line = self.lhs.line(step);
                macro_rules! add {
                    ($term:expr, $load:ident($($count:expr)?)) => {
                        self.prefetch.take(lines);
                        let mut right = [simd.splat_f32s(0.0); COLUMNS];
                        for column in 0..COLUMNS {
                            right[column] = $load::<S, f32>(panels[column].add(line + $term), $($count)?);
                        }
                        for row in 0..ROWS {
                            let left = $load::<S, T>(corner.add(row * row_bytes).cast::<T>().add($term), $($count)?);
                            for column in 0..COLUMNS {
                                sums[row][column] = M::mul_add(simd, left, right[column], sums[row][column]);
                            }
                        }
                    };
                }
                for vector in 0..terms / S::F32_LANES {
                    add!(vector * S::F32_LANES, load_all());
                }
                if whole < terms {
                    add!(whole, load_first(terms - whole));
                }
            }
        }
        let mut products = [[0.0; COLUMNS]; ROWS];
        for (product, &sum) in products.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
            *product = simd.reduce_sum_f32s(sum);
        }
        products
    }

    /// The dot products of one long row. It prefetches along memory, and so into the rows that follow.
    ///
    /// # Safety
    /// As for [`Self::dots`].
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "indices keep the sums in registers")]
    unsafe fn stream_row<S: Simd, T: Stored, M: Microkernel<S>, const COLUMNS: usize>(
        &self,
        simd: S,
        row: usize,
        first_column: usize,
    ) -> [f32; COLUMNS] {
        // Each column has chains of its own.
        let chains = if COLUMNS > 2 { STREAM_CHAINS / 2 } else { STREAM_CHAINS };
        let turn_terms = STREAM_CHAINS * S::F32_LANES;
        let terms = self.lhs.terms;
        let first = self.lhs.corner(0).wrapping_add(row * self.lhs.row_bytes).cast::<T>();
        let panels: [_; COLUMNS] =
            std::array::from_fn(|column| self.band.panel(first_column + column)[self.lhs.line(0)..].as_ptr());
        let mut sums = [[simd.splat_f32s(0.0); STREAM_CHAINS]; COLUMNS];
        // SAFETY: the caller's promise, and no load passes the end of the row.
        unsafe {
            for turn in 0..terms / turn_terms {
                let ahead = first.add(turn * turn_terms).cast::<u8>().wrapping_add(STREAM_LEAD);
                for line in 0..(turn_terms * size_of::<T>()).div_ceil(CACHE_LINE) {
                    prefetch_near(ahead.wrapping_add(line * CACHE_LINE));
                }
                for vector in 0..STREAM_CHAINS {
                    let term = turn * turn_terms + vector * S::F32_LANES;
                    let left = T::load::<S>(first.add(term));
                    for column in 0..COLUMNS {
                        let sum = &mut sums[column][vector % chains];
                        *sum = M::mul_add(simd, left, f32::load::<S>(panels[column].add(term)), *sum);
                    }
                }
            }
            let mut term = terms / turn_terms * turn_terms;
            while term < terms {
                let count = S::F32_LANES.min(terms - term);
                prefetch_near(first.add(term).cast::<u8>().wrapping_add(STREAM_LEAD));
                let left = load_first::<S, T>(first.add(term), count);
                for column in 0..COLUMNS {
                    let right = load_first::<S, f32>(panels[column].add(term), count);
                    sums[column][0] = M::mul_add(simd, left, right, sums[column][0]);
                }
                term += count;
            }
        }
        let mut products = [0.0; COLUMNS];
        for column in 0..COLUMNS {
            let mut total = sums[column][0];
            for chain in 1..chains {
                total = simd.add_f32s(total, sums[column][chain]);
            }
            products[column] = simd.reduce_sum_f32s(total);
        }
        products
    }

    /// Rows lie along the lanes, and each term scales a line of them.
    ///
    /// # Safety
    /// As for [`Self::tile`], of adjacent rows. Only a tile of one vector may have fewer rows than lanes.
    #[inline(always)]
    unsafe fn axpy<S: Simd, T: Stored, const VECTORS: usize, const COLUMNS: usize>(
        &mut self,
        simd: S,
        first_row: usize,
        first_column: usize,
    ) -> usize {
        let LhsPanel { term_bytes, terms, steps, .. } = *self.lhs;
        let panels: [_; COLUMNS] = std::array::from_fn(|column| self.band.panel(first_column + column).as_ptr());
        let rows = if VECTORS > 1 { VECTORS * S::F32_LANES } else { S::F32_LANES.min(self.lhs.rows - first_row) };
        let lines = self.lines_for::<T>(rows);
        // Most panels of a dense matrix are followed by its next terms, whose addresses need no list.
        let lead = Some(terms * term_bytes)
            .filter(|&lead| steps == 1 && self.prefetch.starts_at(self.lhs.corner(0).wrapping_add(lead)));
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; COLUMNS];
        // SAFETY: the caller's promise, and no load passes the last row.
        unsafe {
            for step in 0..steps {
                let corner = self.lhs.corner(step).cast::<T>().add(first_row);
                let line = self.lhs.line(step);
                for term in 0..terms {
                    if let Some(lead) = lead {
                        let ahead = corner.cast::<u8>().wrapping_add(term * term_bytes + lead);
                        for line in 0..(VECTORS * S::F32_LANES * size_of::<T>()).div_ceil(CACHE_LINE) {
                            prefetch_near(ahead.wrapping_add(line * CACHE_LINE));
                        }
                    } else {
                        self.prefetch.take(lines);
                    }
                    for vector in 0..VECTORS {
                        let first = corner.byte_add(term * term_bytes).add(vector * S::F32_LANES);
                        let left = if VECTORS == 1 { load_first::<S, T>(first, rows) } else { T::load::<S>(first) };
                        for (panel, sums) in panels.iter().zip(&mut sums) {
                            let right = simd.splat_f32s(*panel.add(line + term));
                            sums[vector] = mul_add(simd, left, right, sums[vector]);
                        }
                    }
                }
            }
        }
        for (column, sums) in sums.into_iter().enumerate() {
            let totals = &mut self.sums[(first_column + column) * self.pitch + first_row..][..rows];
            for (total, sum) in totals.iter_mut().zip(bytemuck::cast_slice::<_, f32>(&sums)) {
                *total += sum;
            }
        }
        rows
    }
}

/// # Safety
/// As for [`Stored::load`].
#[inline(always)]
unsafe fn load_all<S: Simd, T: Stored>(first: *const T) -> S::f32s {
    // SAFETY: the caller's promise.
    unsafe { T::load::<S>(first) }
}
