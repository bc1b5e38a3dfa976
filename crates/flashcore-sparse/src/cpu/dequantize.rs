//! Packs an LHS panel of quantized weights. The panel stays in L1, and the unquantized kernels multiply it.

use flashcore_runtime::cpu::{
    CACHE_LINE, MAX_LANES, Packing, Simd, Stored, WithSimd, pair_exact, pair_neighbours, prefetch, prefetch_near,
};

use super::codes::{Code, E4M3, padded, with_code};
use super::lhs::LhsPanel;
use super::scales::{BlockScales, ONE_SCALE};
use crate::quantization::Codes;

/// How many lines of the panel ahead their codes and scales are brought from L2 into L1.
const PREFETCH_LINES: usize = 4;

/// When a block's scale is applied.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scaling {
    /// To each weight, as it is packed.
    Weights,
    /// To the block's partial sums, since bf16 would not hold the scaled weights.
    Sums,
}

/// Fills a buffer in the layout of [`LhsPanel::packed`], and overwrites up to a vector beyond it.
///
/// The panel and its scales are live host memory. The packing holds each weight that is put in it.
pub(super) struct Dequantize<'a> {
    pub lhs: &'a LhsPanel<'a>,
    pub codes: Codes,
    pub scales: &'a BlockScales,
    pub scaling: Scaling,
    pub packing: Packing,
    pub buffer: &'a mut [f32],
}

/// Where a line's values go.
#[derive(Clone, Copy)]
enum Sink {
    F32,
    /// Neighbours in the line share a lane.
    Bf16,
    /// Each value shares a lane with one of the next line, or of the line before.
    LowHalves,
    HighHalves,
}

/// A row of the panel, or the values of one term if the rows are adjacent.
#[derive(Clone, Copy)]
struct Line {
    codes: *const u8,
    /// Its scale at the start of the whole matrix.
    scales: *const u8,
    into: *mut f32,
}

/// What all lines share.
#[derive(Clone, Copy)]
struct Lines {
    axis: usize,
    /// Where they start in the whole matrix, and their length.
    origin: usize,
    length: usize,
    /// The distance between bytes of codes.
    stride: usize,
    /// If codes are adjacent and each vector of them has one scale: how far to shift a place to get that of its scale.
    scale_shift: Option<u32>,
    scales: BlockScales,
    scaling: Scaling,
}

impl WithSimd for Dequantize<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { lhs, scales, .. } = self;
        let has_one_scale = lhs.origin[0] + lhs.rows <= scales.block[0] && lhs.origin[1] + lhs.terms <= scales.block[1];
        let is_plain = self.codes == Codes::E4M3 && self.packing == Packing::F32 && self.scaling == Scaling::Weights;
        if is_plain && has_one_scale && lhs.has_steps_in_packed_order() {
            return self.whole_steps(simd);
        }
        with_code!(self.codes, C => self.all::<S, C>(simd));
    }
}

impl Dequantize<'_> {
    /// Widens each step as one line, so that small blocks fill vectors. Each is E4M3 in packed order, with one scale.
    #[inline(always)]
    fn whole_steps<S: Simd>(self, simd: S) {
        let Self { lhs, scales, buffer, .. } = self;
        let values = lhs.rows * lhs.terms;
        let whole = values / S::F32_LANES * S::F32_LANES;
        assert!(lhs.steps * values + MAX_LANES <= buffer.len());
        for step in 0..lhs.steps {
            lhs.prefetch_listed(step);
            let codes = lhs.corner(step);
            // SAFETY: the type's invariant, and the assertion.
            unsafe {
                let scale = simd.splat_f32s(scales.read(scales.address(lhs.blocks.get(step), [0, 0])));
                let into = buffer.as_mut_ptr().add(step * values);
                for at in (0..values / S::F32_LANES).map(|vector| vector * S::F32_LANES) {
                    f32::store(simd, into.add(at), simd.mul_f32s(E4M3::load(simd, codes.add(at)), scale));
                }
                if whole < values {
                    let rest = padded::<S>(codes.add(whole), values - whole);
                    let rest = E4M3::load(simd, std::ptr::from_ref(&rest).cast());
                    f32::store(simd, into.add(whole), simd.mul_f32s(rest, scale));
                }
            }
        }
    }

    #[inline(always)]
    fn all<S: Simd, C: Code>(self, simd: S) {
        let Self { lhs, scales, scaling, packing, buffer, .. } = self;
        let axis = usize::from(!lhs.is_column_major());
        let across = 1 - axis;
        let size = [lhs.rows, lhs.terms];
        let strides = [lhs.row_bytes, lhs.term_bytes];
        let [origin, length] = [lhs.origin[axis], size[axis]];
        let mut scale_shift = None;
        if strides[axis] == 1 && (origin * C::BITS).is_multiple_of(8) {
            let has_scales = scaling == Scaling::Weights;
            scale_shift =
                if has_scales { scales.vector_shift(axis, origin, length, S::F32_LANES) } else { Some(ONE_SCALE) };
        }
        let lines = Lines { axis, origin, length, stride: strides[axis], scale_shift, scales: *scales, scaling };

        let line_bytes = (length * C::BITS).div_ceil(8);
        let first_scale = scales.index_of(axis, origin) * scales.strides[axis];
        let has_scales_by_line = scales.block[across] == 1;
        let row_len = packing.packed_len(lhs.terms);
        assert!(lhs.steps * lhs.rows * row_len + MAX_LANES <= buffer.len());
        for step in 0..lhs.steps {
            let into = buffer[step * lhs.rows * row_len..].as_mut_ptr();
            let corner = lhs.corner(step);
            let first_scales = scales.address(lhs.blocks.get(step), [0, 0]);
            for at in 0..size[across] {
                let skipped = if axis == 1 { at * row_len } else { (packing.packed_len(at + 1) - 1) * lhs.rows };
                let line = Line {
                    codes: corner.wrapping_add(at * strides[across]),
                    scales: first_scales
                        .wrapping_add(scales.index_of(across, lhs.origin[across] + at) * scales.strides[across]),
                    into: into.wrapping_add(skipped),
                };
                let later = line.codes.wrapping_add(PREFETCH_LINES * strides[across]);
                for cache_line in 0..=line_bytes.div_ceil(CACHE_LINE) {
                    prefetch_near(later.wrapping_add((cache_line * CACHE_LINE).min(line_bytes - 1)));
                }
                if has_scales_by_line {
                    let own = line.scales.wrapping_add(first_scale);
                    prefetch_near(own.wrapping_add(PREFETCH_LINES * scales.strides[across]));
                    // The scales of the panels beside and below this one come from memory.
                    prefetch(own.wrapping_add(CACHE_LINE), 1);
                    prefetch(own.wrapping_add(size[across] * scales.strides[across]), 1);
                }
                // SAFETY: the type's invariant, and the assertion.
                unsafe {
                    match packing {
                        Packing::F32 => lines.pack::<S, C>(simd, line, Sink::F32),
                        Packing::Bf16Pairs if axis == 1 => lines.pack::<S, C>(simd, line, Sink::Bf16),
                        Packing::Bf16Pairs if at % 2 == 0 => lines.pack::<S, C>(simd, line, Sink::LowHalves),
                        Packing::Bf16Pairs => lines.pack::<S, C>(simd, line, Sink::HighHalves),
                    }
                }
            }
        }
    }
}

impl Lines {
    /// # Safety
    /// The line is one of a live panel's, and has room for a vector more than it fills.
    #[inline(always)]
    unsafe fn pack<S: Simd, C: Code>(&self, simd: S, line: Line, sink: Sink) {
        let lanes = S::F32_LANES;
        // SAFETY: the caller's promise, and no load passes the end of the line.
        unsafe {
            let Some(shift) = self.scale_shift else {
                for vector in 0..self.length.div_ceil(lanes) {
                    let values = self.gather::<C>(line, vector * lanes, lanes);
                    sink.put(simd, line.into, vector * lanes, f32::load::<S>(values.as_ptr()));
                }
                return;
            };
            macro_rules! put {
                ($at:expr, $codes:expr) => {
                    let mut values = C::load(simd, $codes);
                    if self.scaling == Scaling::Weights {
                        let scale = line.scales.add(((self.origin + $at) >> shift) * self.scales.strides[self.axis]);
                        values = simd.mul_f32s(values, simd.splat_f32s(self.scales.read(scale)));
                    }
                    sink.put(simd, line.into, $at, values);
                };
            }
            let vector_bytes = lanes * C::BITS / 8;
            let whole = self.length / lanes;
            for vector in 0..whole {
                put!(vector * lanes, line.codes.add(vector * vector_bytes));
            }
            if whole * lanes < self.length {
                let rest =
                    padded::<S>(line.codes.add(whole * vector_bytes), (self.length % lanes * C::BITS).div_ceil(8));
                put!(whole * lanes, std::ptr::from_ref(&rest).cast());
            }
        }
    }

    /// Up to `count` of a line's values from `first` on, one at a time, and then zeros. It serves any layout and block.
    ///
    /// # Safety
    /// The line is one of a live panel's.
    #[inline(never)]
    unsafe fn gather<C: Code>(&self, line: Line, first: usize, count: usize) -> [f32; MAX_LANES] {
        let per_byte = 8 / C::BITS;
        let mut values = [0.0; MAX_LANES];
        for (at, value) in (first..self.length.min(first + count)).zip(&mut values) {
            let index = self.origin % per_byte + at;
            let scale = self.scales.index_of(self.axis, self.origin + at) * self.scales.strides[self.axis];
            // SAFETY: the caller's promise.
            unsafe {
                *value = C::value(line.codes.add(index / per_byte * self.stride).read(), index % per_byte);
                if self.scaling == Scaling::Weights {
                    *value *= self.scales.read(line.scales.add(scale));
                }
            }
        }
        values
    }
}

impl Sink {
    /// Stores a line's values from `at` on.
    ///
    /// # Safety
    /// `line` has room for all the lanes there.
    #[inline(always)]
    unsafe fn put<S: Simd>(self, simd: S, line: *mut f32, at: usize, values: S::f32s) {
        let zero = simd.splat_f32s(0.0);
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F32 => f32::store(simd, line.add(at), values),
                Self::Bf16 => {
                    let twice = pair_neighbours(simd, values, values);
                    line.add(at / 2).copy_from_nonoverlapping(std::ptr::from_ref(&twice).cast(), S::F32_LANES / 2);
                }
                Self::LowHalves => f32::store(simd, line.add(at), pair_exact(simd, values, zero)),
                Self::HighHalves => {
                    let low = f32::load::<S>(line.add(at));
                    f32::store(simd, line.add(at), simd.or_f32s(low, pair_exact(simd, zero, values)));
                }
            }
        }
    }
}
