//! The GEMV for quantized weights whose terms are adjacent. Memory bounds it, so codes are widened in registers.
//!
//! Terms lie along the lanes. The codes that share a scale are multiplied as they are, and the scale then multiplies
//! their partial sums: `y[i] = Σ_blocks scale[i, b] · Σₖ code[i, k] · x[k]`. With 4 bits, each lane of a load holds
//! eight codes of one block. They stay in their lane, which so has one scale, and `x` is interleaved to match.

use std::marker::PhantomData;

use flashcore_runtime::cpu::{
    MAX_LANES, Microkernel, Simd, Stored, WithSimd, load_first, mul_add, outlined, prefetch, prefetch_near, shuffle,
};
use flashcore_runtime::with_microkernel;

use super::codes::{Code, chunk_terms, lane_table, padded, with_code};
use super::gemv::Gemv;
use super::lhs::Prefetch;
use super::scales::BlockScales;
use super::work::runs;
use crate::quantization::Codes;

/// The rows that share the loads of the right factor. Each has a partial sum and a total for each column.
const ROWS: usize = 2;

/// As [`Gemv`], for a panel of codes with adjacent terms.
///
/// The scales are the panel's. Codes with an interleave have one step, and blocks whose
/// depth is a power of two and at least the interleave, or all of k. Their band is interleaved too.
pub(super) struct ScaledGemv<'a> {
    pub gemv: Gemv<'a>,
    pub codes: Codes,
    pub scales: &'a BlockScales,
    /// At least [`Self::room_for`] the panel.
    pub room: &'a mut [f32],
}

impl WithSimd for ScaledGemv<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Gemv { packing, band, .. } = self.gemv;
        with_code!(self.codes, C => {
            with_microkernel!(S, packing, C::LEAST * band.least_magnitude, M => self.all::<S, C, M>(simd))
        });
    }
}

impl ScaledGemv<'_> {
    /// The floats that hold the widened scales of a panel of this size.
    pub fn room_for(rows: usize, terms: usize) -> usize {
        rows * (terms + MAX_LANES)
    }

    #[inline(always)]
    fn all<S: Simd, C: Code, M: Microkernel<S>>(mut self, simd: S) {
        let lhs = self.gemv.lhs;
        // AVX2 has half the registers of AVX-512 and NEON.
        let most_columns = if S::F32_LANES == 8 { 2 } else { 4 };
        let passes = self.gemv.columns.div_ceil(most_columns);
        let chunks = lhs.steps * lhs.terms.div_ceil(chunk_terms::<C>(M::PACKING, S::F32_LANES));
        let lines = self.gemv.prefetch.lines_for_each_of(passes * lhs.rows.div_ceil(ROWS) * chunks);
        // SAFETY: the type's invariant, and these columns exist.
        unsafe {
            let scale_pitch = if C::INTERLEAVE > 1 { self.widen_scales(simd) } else { 0 };
            for columns in runs(0..self.gemv.columns, self.gemv.columns.div_ceil(passes)) {
                let pass = Pass { first_column: columns.start, lines, scale_pitch };
                match columns.len() {
                    1 => self.pass::<S, C, M, 1>(simd, pass),
                    2 => self.pass::<S, C, M, 2>(simd, pass),
                    3 if const { S::F32_LANES != 8 } => self.pass::<S, C, M, 3>(simd, pass),
                    4 if const { S::F32_LANES != 8 } => self.pass::<S, C, M, 4>(simd, pass),
                    _ => unreachable!("a pass has no more columns"),
                }
            }
        }
    }

    /// Puts each row's scales in the room, and returns the distance between rows. Zeros follow each, for the lanes of a
    /// last chunk that lie past the row.
    ///
    /// # Safety
    /// The type's invariant holds.
    #[inline(always)]
    unsafe fn widen_scales<S: Simd>(&mut self, simd: S) -> usize {
        let lhs = self.gemv.lhs;
        let first_column = self.scales.index_of(1, lhs.origin[1]);
        let count = self.scales.index_of(1, lhs.origin[1] + lhs.terms - 1) + 1 - first_column;
        let pitch = count + S::F32_LANES;
        for (row, into) in self.room[..lhs.rows * pitch].chunks_exact_mut(pitch).enumerate() {
            let address =
                |row: usize| self.scales.address(0, [self.scales.index_of(0, lhs.origin[0] + row), first_column]);
            // The panel below this one is wanted soon.
            prefetch(address(row + lhs.rows), count);
            // SAFETY: the caller's promise.
            unsafe { self.scales.read_row(simd, address(row), &mut into[..count]) };
            into[count..][..S::F32_LANES].fill(0.0);
        }
        pitch
    }

    /// Multiplies all rows by some columns, in a function of its own.
    ///
    /// # Safety
    /// The type's invariant holds, and there are `COLUMNS` columns from the first on.
    #[inline(always)]
    unsafe fn pass<S: Simd, C: Code, M: Microkernel<S>, const COLUMNS: usize>(&mut self, simd: S, pass: Pass) {
        outlined(
            simd,
            #[inline(always)]
            || {
                let lhs = *self.gemv.lhs;
                let mut columns = [std::ptr::null(); COLUMNS];
                for (at, column) in columns.iter_mut().enumerate() {
                    *column = self.gemv.band.panel(pass.first_column + at).as_ptr();
                }
                let mut prefetch = self.gemv.prefetch;
                for first_row in (0..lhs.rows).step_by(ROWS) {
                    // An odd last row is taken twice.
                    let rows = [first_row, (first_row + 1).min(lhs.rows - 1)];
                    let mut totals = Sums::<S, C, M, COLUMNS>::zero(simd);
                    // SAFETY: the caller's promise.
                    unsafe {
                        if const { C::INTERLEAVE > 1 } {
                            self.add_by_lane(&mut totals, rows, columns, pass, &mut prefetch);
                        } else {
                            self.add_by_block(&mut totals, rows, columns, pass, &mut prefetch);
                        }
                    }
                    for (row, totals) in (first_row..lhs.rows).zip(totals.vectors) {
                        for (column, total) in (pass.first_column..).zip(totals) {
                            self.gemv.sums[column * self.gemv.pitch + row] += simd.reduce_sum_f32s(total);
                        }
                    }
                }
                self.gemv.prefetch = prefetch;
            },
        );
    }

    /// For interleaved codes: each lane of a chunk has a scale of its own.
    ///
    /// # Safety
    /// As for [`Self::pass`], and the room holds the scales.
    #[inline(always)]
    unsafe fn add_by_lane<S: Simd, C: Code, M: Microkernel<S>, const COLUMNS: usize>(
        &self,
        totals: &mut Sums<S, C, M, COLUMNS>,
        rows: [usize; ROWS],
        columns: [*const f32; COLUMNS],
        pass: Pass,
        prefetch: &mut Prefetch,
    ) {
        let simd = totals.simd;
        let lhs = self.gemv.lhs;
        let chunk = chunk_terms::<C>(M::PACKING, S::F32_LANES);
        let shift = self.scales.block[1].next_power_of_two().trailing_zeros().min(u32::BITS - 1);
        let lane_blocks =
            simd.wrapping_dyn_shr_u32s(lane_table::<S>(|lane| lane * C::INTERLEAVE), simd.splat_u32s(shift));
        let phase = lhs.origin[1] & ((1 << shift) - 1);
        let [terms, first_line, row_bytes] = [lhs.terms, lhs.line(0), lhs.row_bytes];
        let codes = [0, 1].map(|at| lhs.corner(0).wrapping_add(rows[at] * lhs.row_bytes));
        let scales = [0, 1].map(|at| self.room[rows[at] * pass.scale_pitch..].as_ptr());
        // SAFETY: the caller's promise. No load passes the end of a row, and the band is padded to whole chunks.
        unsafe {
            macro_rules! add {
                ($term:expr, $codes:expr) => {
                    prefetch.take(pass.lines);
                    let mut partial = Sums::<S, C, M, COLUMNS>::zero(simd);
                    partial.add_chunk($codes, columns, first_line + M::PACKING.packed_len($term), S::F32_LANES);
                    let block = (phase + $term) >> shift;
                    for row in 0..ROWS {
                        totals.add_scaled(
                            row,
                            &partial,
                            shuffle(simd, f32::load::<S>(scales[row].add(block)), lane_blocks),
                        );
                    }
                };
            }
            let whole = terms / chunk * chunk;
            let chunk_at = |term: usize| [codes[0].add(term * C::BITS / 8), codes[1].add(term * C::BITS / 8)];
            for index in 0..terms / chunk {
                prefetch_below(chunk_at(index * chunk), row_bytes);
                add!(index * chunk, chunk_at(index * chunk));
            }
            if whole < terms {
                let rest = padded_rows::<S>(chunk_at(whole), (terms - whole) * C::BITS / 8);
                add!(whole, addresses_of(&rest));
            }
        }
    }

    /// For codes in order: the chunks of a block share a scale.
    ///
    /// # Safety
    /// As for [`Self::pass`].
    #[inline(always)]
    unsafe fn add_by_block<S: Simd, C: Code, M: Microkernel<S>, const COLUMNS: usize>(
        &self,
        totals: &mut Sums<S, C, M, COLUMNS>,
        rows: [usize; ROWS],
        columns: [*const f32; COLUMNS],
        pass: Pass,
        prefetch: &mut Prefetch,
    ) {
        let simd = totals.simd;
        let lhs = self.gemv.lhs;
        let scales = *self.scales;
        let chunk = chunk_terms::<C>(M::PACKING, S::F32_LANES);
        let first_block = scales.index_of(1, lhs.origin[1]);
        let first_end = (first_block + 1) * scales.block[1] - lhs.origin[1];
        let scale_rows = [scales.index_of(0, lhs.origin[0] + rows[0]), scales.index_of(0, lhs.origin[0] + rows[1])];
        let terms = lhs.terms;
        for step in 0..lhs.steps {
            let corner = lhs.corner(step);
            let codes = [corner.wrapping_add(rows[0] * lhs.row_bytes), corner.wrapping_add(rows[1] * lhs.row_bytes)];
            let first_line = lhs.line(step);
            let mut scale = scales.address(lhs.blocks.get(step), [0, first_block]);
            let mut term = 0;
            let mut end = first_end.min(terms);
            // SAFETY: the caller's promise, and no load passes the end of a block.
            unsafe {
                let chunk_at = |term: usize| [codes[0].add(term * C::BITS / 8), codes[1].add(term * C::BITS / 8)];
                while term < terms {
                    let mut partial = Sums::<S, C, M, COLUMNS>::zero(simd);
                    while term + chunk <= end {
                        prefetch.take(pass.lines);
                        partial.add_chunk(
                            chunk_at(term),
                            columns,
                            first_line + M::PACKING.packed_len(term),
                            S::F32_LANES,
                        );
                        term += chunk;
                    }
                    if term < end {
                        prefetch.take(pass.lines);
                        let rest = padded_rows::<S>(chunk_at(term), (end - term) * C::BITS / 8);
                        let line = first_line + M::PACKING.packed_len(term);
                        partial.add_chunk(addresses_of(&rest), columns, line, M::PACKING.packed_len(end - term));
                    }
                    for (row, scale_row) in scale_rows.into_iter().enumerate() {
                        totals.add_scaled(
                            row,
                            &partial,
                            simd.splat_f32s(scales.read(scale.add(scale_row * scales.strides[0]))),
                        );
                    }
                    scale = scale.wrapping_add(scales.strides[1]);
                    term = end;
                    end = (end + scales.block[1]).min(terms);
                }
            }
        }
    }
}

/// One turn of some columns through all the rows.
#[derive(Clone, Copy)]
struct Pass {
    first_column: usize,
    /// The cache lines to prefetch for each chunk.
    lines: usize,
    /// The distance between the rows of widened scales.
    scale_pitch: usize,
}

/// A vector of sums for each row and column.
struct Sums<S: Simd, C, M, const COLUMNS: usize> {
    simd: S,
    vectors: [[S::f32s; COLUMNS]; ROWS],
    kernel: PhantomData<(C, M)>,
}

impl<S: Simd, C: Code, M: Microkernel<S>, const COLUMNS: usize> Sums<S, C, M, COLUMNS> {
    #[inline(always)]
    fn zero(simd: S) -> Self {
        Self { simd, vectors: [[simd.splat_f32s(0.0); COLUMNS]; ROWS], kernel: PhantomData }
    }

    /// Adds the products of a chunk of each row with the columns from `line` on. Only `lanes` of each vector of a
    /// column are read.
    ///
    /// # Safety
    /// All of that is live memory, and `S` offers the packing.
    #[inline(always)]
    unsafe fn add_chunk(
        &mut self,
        codes: [*const u8; ROWS],
        columns: [*const f32; COLUMNS],
        line: usize,
        lanes: usize,
    ) {
        let simd = self.simd;
        // SAFETY: the caller's promise.
        unsafe {
            for part in 0..M::PACKING.packed_len(C::INTERLEAVE) {
                let left =
                    [C::load_part(simd, M::PACKING, codes[0], part), C::load_part(simd, M::PACKING, codes[1], part)];
                for (column, first) in columns.into_iter().enumerate() {
                    let first = first.add(line + part * S::F32_LANES);
                    let right =
                        if lanes == S::F32_LANES { f32::load::<S>(first) } else { load_first::<S, f32>(first, lanes) };
                    for (sums, left) in self.vectors.iter_mut().zip(left) {
                        sums[column] = M::mul_add(simd, left, right, sums[column]);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn add_scaled(&mut self, row: usize, partial: &Self, scales: S::f32s) {
        for (total, sum) in self.vectors[row].iter_mut().zip(partial.vectors[row]) {
            *total = mul_add(self.simd, sum, scales, *total);
        }
    }
}

/// # Safety
/// As for [`padded`], of each row.
#[inline(always)]
unsafe fn padded_rows<S: Simd>(codes: [*const u8; ROWS], bytes: usize) -> [S::f32s; ROWS] {
    // SAFETY: the caller's promise.
    unsafe { [padded::<S>(codes[0], bytes), padded::<S>(codes[1], bytes)] }
}

#[inline(always)]
fn addresses_of<T>(rows: &[T; ROWS]) -> [*const u8; ROWS] {
    [std::ptr::from_ref(&rows[0]).cast(), std::ptr::from_ref(&rows[1]).cast()]
}

/// Brings the same codes of the next rows from L2 into L1. Rows are too short for the hardware to do that in time.
#[inline(always)]
fn prefetch_below(codes: [*const u8; ROWS], row_bytes: usize) {
    for first in codes {
        prefetch_near(first.wrapping_add(ROWS * row_bytes));
    }
}
