//! GEMV: the inner loops for a right factor of a few columns. Memory bounds them, so they widen the left factor in registers,
//! a vector of neighbouring values at a time.

use flashcore_runtime::cpu::{CACHE_LINE, Simd, Stored, WithSimd, load_first, mul_add};
use flashcore_runtime::with_stored;

use super::lhs::{LhsPanel, Prefetch};
use super::rhs::Band;

/// Adds the product of an LHS panel and some panels of one column each to columns of `sums`, which are `pitch` apart.
///
/// The LHS panel is live memory with adjacent terms or adjacent rows, and the panels have its lines.
pub(super) struct Gemv<'a> {
    pub lhs: &'a LhsPanel<'a>,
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
        with_stored!(self.lhs.float, T => self.all::<S, T>(simd));
    }
}

impl Gemv<'_> {
    #[inline(always)]
    fn all<S: Simd, T: Stored>(mut self, simd: S) {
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
                        4 => self.tile::<S, T, 4>(simd, along_k, row, column),
                        2 => self.tile::<S, T, 2>(simd, along_k, row, column),
                        _ => self.tile::<S, T, 1>(simd, along_k, row, column),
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
    unsafe fn tile<S: Simd, T: Stored, const COLUMNS: usize>(
        &mut self,
        simd: S,
        along_k: bool,
        row: usize,
        column: usize,
    ) -> usize {
        // AVX2 has half the registers of AVX-512 and NEON.
        let has_room = S::F32_LANES != 8;
        let left = self.lhs.rows - row;
        // SAFETY: the caller's promise, and each loop gets no more rows than are left.
        unsafe {
            match (along_k, has_room) {
                (true, true) if left >= 4 => self.dots::<S, T, 4, COLUMNS>(simd, row, column),
                (true, _) if left >= 2 => self.dots::<S, T, 2, COLUMNS>(simd, row, column),
                (true, _) => self.dots::<S, T, 1, COLUMNS>(simd, row, column),
                (false, true) if left >= 4 * S::F32_LANES => self.scaled::<S, T, 4, COLUMNS>(simd, row, column),
                (false, _) if left >= 2 * S::F32_LANES => self.scaled::<S, T, 2, COLUMNS>(simd, row, column),
                (false, _) => self.scaled::<S, T, 1, COLUMNS>(simd, row, column),
            }
        }
    }

    /// The lines to fetch for each turn that reads this many values, the first time that they are read.
    #[inline(always)]
    fn lines_for<T>(values: usize, column: usize) -> usize {
        if column == 0 { (values * size_of::<T>()).div_ceil(CACHE_LINE) } else { 0 }
    }

    /// Terms lie along the lanes.
    ///
    /// # Safety
    /// As for [`Self::tile`], of `ROWS` rows with adjacent terms.
    #[inline(always)]
    unsafe fn dots<S: Simd, T: Stored, const ROWS: usize, const COLUMNS: usize>(
        &mut self,
        simd: S,
        first_row: usize,
        first_column: usize,
    ) -> usize {
        let LhsPanel { row_bytes, terms, steps, .. } = *self.lhs;
        let panels: [_; COLUMNS] = std::array::from_fn(|column| self.band.panel(first_column + column).as_ptr());
        let whole = terms / S::F32_LANES * S::F32_LANES;
        let lines = Self::lines_for::<T>(ROWS * S::F32_LANES.min(terms), first_column);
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
                                sums[row][column] = mul_add(simd, left, right[column], sums[row][column]);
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
        for (row, sums) in sums.into_iter().enumerate() {
            for (column, sum) in sums.into_iter().enumerate() {
                self.sums[(first_column + column) * self.pitch + first_row + row] += simd.reduce_sum_f32s(sum);
            }
        }
        ROWS
    }

    /// Rows lie along the lanes, and each term scales a line of them.
    ///
    /// # Safety
    /// As for [`Self::tile`], of adjacent rows. Only a tile of one vector may have fewer rows than lanes.
    #[inline(always)]
    unsafe fn scaled<S: Simd, T: Stored, const VECTORS: usize, const COLUMNS: usize>(
        &mut self,
        simd: S,
        first_row: usize,
        first_column: usize,
    ) -> usize {
        let LhsPanel { term_bytes, terms, steps, .. } = *self.lhs;
        let panels: [_; COLUMNS] = std::array::from_fn(|column| self.band.panel(first_column + column).as_ptr());
        let rows = (VECTORS * S::F32_LANES).min(self.lhs.rows - first_row);
        let lines = Self::lines_for::<T>(rows, first_column);
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; COLUMNS];
        // SAFETY: the caller's promise, and no load passes the last row.
        unsafe {
            for step in 0..steps {
                let corner = self.lhs.corner(step).cast::<T>().add(first_row);
                let line = self.lhs.line(step);
                for term in 0..terms {
                    self.prefetch.take(lines);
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
