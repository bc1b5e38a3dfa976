//! The block scales of a quantized left factor, as the inner loops read them.

use std::ops::Range;
use std::sync::LazyLock;

use bytemuck::{Zeroable, cast_slice_mut};
use flashcore_runtime::Float8;
use flashcore_runtime::cpu::{E4M3, Simd, Stored};
use flashcore_runtime::mx::widen_e8m0;

use super::weights::Weights;
use crate::definition::offset;
use crate::pattern::MAX_EXTENT;
use crate::quantization::ScaleType;

/// No code times a scale below this leaves the range of f32, since E4M3's largest is below 2⁹.
const OVERFLOWING_EXPONENT: u8 = 127 + 119;

/// The [shift](BlockScales::vector_shift) of a line that has only its first scale.
pub(super) const ONE_SCALE: u32 = usize::BITS - 1;

/// The value of each byte, as an E8M0 scale and as an E4M3 one.
static BYTE_SCALES: LazyLock<[[f32; 256]; 2]> = LazyLock::new(|| {
    [std::array::from_fn(|byte| widen_e8m0(byte as u8)), std::array::from_fn(|byte| Float8::E4M3.widen(byte as u8))]
});

/// One matrix's scales, in host memory that outlives it.
#[derive(Clone, Copy)]
pub(super) struct BlockScales {
    first: *const u8,
    pub kind: ScaleType,
    of_byte: &'static [f32; 256],
    /// The bytes between the scales of neighbouring stored blocks.
    plane_bytes: usize,
    /// The bytes between neighbouring scales, and the weights that share one, along `[rows, k]`.
    pub strides: [usize; 2],
    pub block: [usize; 2],
}

impl BlockScales {
    pub fn new(weights: &Weights, batch: usize) -> Self {
        let view = &weights.scales.blocks;
        let kind = weights.format.scale;
        let size = kind.dtype().size();
        Self {
            first: view.as_ptr().cast::<u8>().wrapping_add(offset(view, [batch, 0, 0, 0]) * size),
            kind,
            of_byte: &BYTE_SCALES[usize::from(kind == ScaleType::E4M3)],
            plane_bytes: view.strides()[1] * size,
            strides: [2, 3].map(|axis| view.strides()[axis] * size),
            block: weights.format.block.map(|length| length.min(2 * MAX_EXTENT)),
        }
    }

    /// The address of the scale at `[row, column]` of a plane's grid of scales.
    #[inline(always)]
    pub fn address(&self, plane: usize, [row, column]: [usize; 2]) -> *const u8 {
        self.first.wrapping_add(plane * self.plane_bytes + row * self.strides[0] + column * self.strides[1])
    }

    /// The place in the grid of a weight's scale, along one axis. A division would take as long as 100 weights.
    #[inline(always)]
    pub fn index_of(&self, axis: usize, weight: usize) -> usize {
        let block = self.block[axis];
        if block.is_power_of_two() {
            weight >> block.trailing_zeros()
        } else if weight < block {
            0
        } else {
            weight / block
        }
    }

    /// The same scales, with their rows along k.
    #[inline(always)]
    pub fn transposed(mut self) -> Self {
        self.strides.reverse();
        self.block.reverse();
        self
    }

    /// If each vector of a line has one scale: how far to shift a weight's place to get that of its scale. The line has
    /// `length` weights along `axis`, from `origin` on.
    #[inline(always)]
    pub fn vector_shift(&self, axis: usize, origin: usize, length: usize, lanes: usize) -> Option<u32> {
        let block = self.block[axis];
        if origin + length <= block {
            return Some(ONE_SCALE);
        }
        (block.is_power_of_two() && (block | origin).is_multiple_of(lanes)).then(|| block.trailing_zeros())
    }

    /// # Safety
    /// It is the address of one of its scales.
    #[inline(always)]
    pub unsafe fn read(&self, address: *const u8) -> f32 {
        // SAFETY: the caller's promise.
        unsafe {
            match self.kind {
                ScaleType::F32 => address.cast::<f32>().read(),
                ScaleType::E8M0 | ScaleType::E4M3 => self.of_byte[usize::from(address.read())],
            }
        }
    }

    /// Fills `into` with the scales along k from `first` on.
    ///
    /// # Safety
    /// It has those scales, and `S` comes from `Isa::run`.
    #[inline(always)]
    pub unsafe fn read_row<S: Simd>(&self, simd: S, first: *const u8, into: &mut [f32]) {
        // SAFETY: the caller's promise, and each vector ends within `into`.
        unsafe {
            if self.kind == ScaleType::F32 || self.strides[1] != 1 || into.len() < S::F32_LANES {
                for (at, scale) in into.iter_mut().enumerate() {
                    *scale = self.read(first.add(at * self.strides[1]));
                }
                return;
            }
            for vector in 0..into.len().div_ceil(S::F32_LANES) {
                // The last one moves back to end with the row.
                let at = (vector * S::F32_LANES).min(into.len() - S::F32_LANES);
                let scales = match self.kind {
                    ScaleType::E4M3 => E4M3::load::<S>(first.add(at).cast()),
                    _ => load_e8m0(simd, first.add(at)),
                };
                f32::store(simd, into.as_mut_ptr().add(at), scales);
            }
        }
    }

    /// Whether a code times any of these scales could be too large for f32. The ranges are places in the grid.
    ///
    /// # Safety
    /// It has those scales.
    pub unsafe fn may_overflow(&self, plane: usize, rows: Range<usize>, columns: usize) -> bool {
        // The NaN is no larger than it was.
        let is_large = |exponent: u8| exponent.wrapping_sub(OVERFLOWING_EXPONENT) < u8::MAX - OVERFLOWING_EXPONENT;
        // Lines go along the axis whose scales are nearer in memory.
        let along = usize::from(self.strides[1] <= self.strides[0]);
        let size = [rows.len(), columns];
        let mut found = false;
        for line in 0..size[1 - along] {
            let first = self.address(plane, [rows.start, 0]).wrapping_add(line * self.strides[1 - along]);
            // SAFETY: the caller's promise.
            unsafe {
                found |= match self.kind {
                    ScaleType::E4M3 => return false,
                    ScaleType::E8M0 if self.strides[along] == 1 => std::slice::from_raw_parts(first, size[along])
                        .iter()
                        .fold(false, |any, &byte| any | is_large(byte)),
                    ScaleType::E8M0 | ScaleType::F32 => (0..size[along]).any(|at| {
                        self.read(first.add(at * self.strides[along])).abs() >= widen_e8m0(OVERFLOWING_EXPONENT)
                    }),
                };
            }
        }
        found
    }
}

/// # Safety
/// There is a live byte for each lane.
#[inline(always)]
unsafe fn load_e8m0<S: Simd>(simd: S, first: *const u8) -> S::f32s {
    let mut bytes = [S::u32s::zeroed()];
    for (lane, byte) in cast_slice_mut::<_, u32>(&mut bytes).iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *byte = unsafe { first.add(lane).read() }.into();
    }
    // A byte is the exponent field. The top bit of the fraction turns the least into 2⁻¹²⁷, and the largest into a NaN.
    let exponents = simd.wrapping_dyn_shl_u32s(bytes[0], simd.splat_u32s(23));
    let is_end = simd.equal_u32s(
        simd.and_u32s(simd.add_u32s(bytes[0], simd.splat_u32s(1)), simd.splat_u32s(0xfe)),
        simd.splat_u32s(0),
    );
    simd.transmute_f32s_u32s(simd.select_u32s(is_end, simd.or_u32s(exponents, simd.splat_u32s(1 << 22)), exponents))
}
