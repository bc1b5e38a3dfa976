//! The three inner loops. Each multiplies a few packed rows of the left factor by the lines of a panel that they meet.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use flashcore_runtime::cpu::{Panel, Scalars, Simd, multiply, panel_width};

use crate::problem::Product;

/// The vectors of sums that one row keeps in registers: enough to hide an FMA's latency.
const ROW_VECTORS: usize = 8;
/// The lines of a panel that stay in L1 while all rows use them, in bytes.
const L1_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// Several rows share each line.
    Tiles,
    /// A row at a time, as for CSR.
    Rows,
    /// The terms lie along the lanes, for a right factor of a few columns.
    Dots,
}

/// Packed rows of the left factor, and the line of a panel that each of their terms meets.
pub(super) struct Terms<'a> {
    pub rows: usize,
    pub values: &'a [f32],
    pub pitch: usize,
    pub lines: &'a [usize],
}

impl Method {
    pub const ALL: [Self; 3] = [Self::Tiles, Self::Rows, Self::Dots];

    pub fn suffix(self) -> &'static str {
        ["", "_csr", "_thin"][self as usize]
    }

    /// The columns of a panel, for a right factor with `columns` in a job.
    pub fn width(self, lanes: usize, columns: usize) -> usize {
        match self {
            Self::Tiles => panel_width(lanes),
            Self::Rows => lanes * columns.div_ceil(lanes).next_power_of_two().min(ROW_VECTORS),
            Self::Dots => 1,
        }
    }

    /// About the cycles that one term of one row takes.
    pub fn cost(self, product: &Product, lanes: usize) -> f64 {
        let [rows, columns] = product.sides.map(|side| side.extent.max(1) as f64);
        let vectors = (columns / lanes as f64).ceil();
        match self {
            Self::Tiles => vectors.max(2.0) * if rows < 4.0 { 2.0 } else { 0.5 + 1.0 / rows },
            Self::Rows => vectors.max(4.0),
            Self::Dots => columns * (1.5 / lanes as f64 + 1.5 / rows),
        }
    }

    /// Sets the first `columns` of a row of `sums`, `width` long, for each row of `terms`. `spare` has room for a value
    /// for each term.
    ///
    /// # Safety
    /// Each of the terms' lines is one of the panel's.
    #[inline(always)]
    pub unsafe fn run<S: Simd>(
        self,
        simd: S,
        terms: &Terms,
        panel: &[f32],
        [width, columns]: [usize; 2],
        sums: &mut [f32],
        spare: &mut [f32],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self, width / S::F32_LANES) {
                (Self::Tiles, _) => {
                    tiles(simd, terms, cast_slice(panel), columns.div_ceil(S::F32_LANES), cast_slice_mut(sums))
                }
                (Self::Rows, 1) => rows::<S, 1>(simd, terms, cast_slice(panel), cast_slice_mut(sums)),
                (Self::Rows, 2) => rows::<S, 2>(simd, terms, cast_slice(panel), cast_slice_mut(sums)),
                (Self::Rows, 4) => rows::<S, 4>(simd, terms, cast_slice(panel), cast_slice_mut(sums)),
                (Self::Rows, _) => rows::<S, ROW_VECTORS>(simd, terms, cast_slice(panel), cast_slice_mut(sums)),
                (Self::Dots, _) => dots(simd, terms, panel, sums, &mut spare[..terms.lines.len()]),
            }
        }
    }
}

#[inline(always)]
unsafe fn tiles<S: Simd>(simd: S, terms: &Terms, panel: &[Panel<S>], vectors: usize, sums: &mut [Panel<S>]) {
    let (sums, chunk) = (&mut sums[..terms.rows], L1_BYTES / size_of::<Panel<S>>() / 16 * 16);
    sums.fill(Zeroable::zeroed());
    for (at, lines) in terms.lines.chunks(chunk).enumerate() {
        let left = Scalars { values: &terms.values[at * chunk..], row_stride: terms.pitch, step_stride: 1 };
        // SAFETY: as for `Method::run`.
        let right = lines.iter().map(|&line| unsafe { panel.get_unchecked(line) });
        multiply(
            simd,
            sums,
            vectors,
            left,
            right,
            #[inline(always)]
            |old, product, _| simd.add_f32s(old, product),
        );
    }
}

#[inline(always)]
unsafe fn rows<S: Simd, const VECTORS: usize>(
    simd: S,
    terms: &Terms,
    panel: &[[S::f32s; VECTORS]],
    sums: &mut [[S::f32s; VECTORS]],
) {
    for (row, sums) in sums[..terms.rows].iter_mut().enumerate() {
        let mut running = [simd.splat_f32s(0.0); VECTORS];
        for (&value, &line) in terms.values[row * terms.pitch..].iter().zip(terms.lines) {
            // SAFETY: as for `Method::run`.
            let (value, line) = (simd.splat_f32s(value), unsafe { panel.get_unchecked(line) });
            for vector in 0..VECTORS {
                running[vector] = simd.mul_add_e_f32s(value, line[vector], running[vector]);
            }
        }
        *sums = running;
    }
}

#[inline(always)]
fn dots<S: Simd>(simd: S, terms: &Terms, column: &[f32], sums: &mut [f32], met: &mut [f32]) {
    met.iter_mut().zip(terms.lines).for_each(|(value, &line)| *value = column[line]);
    let (right, right_rest) = S::as_simd_f32s(met);
    for (row, sum) in sums[..terms.rows].iter_mut().enumerate() {
        let (left, left_rest) = S::as_simd_f32s(&terms.values[row * terms.pitch..][..met.len()]);
        let ((left_fours, left), (right_fours, right)) = (left.as_chunks::<4>(), right.as_chunks::<4>());
        let mut running = [simd.splat_f32s(0.0); 4];
        for (left, right) in left_fours.iter().zip(right_fours) {
            for at in 0..4 {
                running[at] = simd.mul_add_e_f32s(left[at], right[at], running[at]);
            }
        }
        let mut total = simd.add_f32s(simd.add_f32s(running[0], running[1]), simd.add_f32s(running[2], running[3]));
        for (&left, &right) in left.iter().zip(right) {
            total = simd.mul_add_e_f32s(left, right, total);
        }
        *sum =
            left_rest.iter().zip(right_rest).fold(simd.reduce_sum_f32s(total), |sum, (left, right)| sum + left * right);
    }
}
