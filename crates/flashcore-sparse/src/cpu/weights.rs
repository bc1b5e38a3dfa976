//! A quantized left factor in host memory.

use flashcore_runtime::View;

use crate::call::Operands;
use crate::definition::{code_at, get, scale_at};
use crate::quantization::{Axis, Codes, Quantization, Scales};

/// The rows of a quantized factor from `first_row` on. A view cannot say that, since such a row may lie inside a block
/// of scales, or inside a byte.
#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    pub format: Quantization,
    pub codes: View<'a>,
    pub scales: Scales<'a>,
    pub first_row: usize,
}

impl<'a> Weights<'a> {
    /// The left factor, if it is quantized.
    pub fn of(operands: &Operands<'a>) -> Option<Self> {
        let format = operands.product.sides[0].quantization?;
        Some(Self { format, codes: operands.factors[0], scales: operands.scales?, first_row: 0 })
    }

    pub fn has_adjacent_terms(&self) -> bool {
        self.format.codes != Codes::E2M1(Axis::Outer) && (self.codes.strides()[3] == 1 || self.codes.shape()[3] == 1)
    }

    /// The scale of a whole matrix, if it has one.
    ///
    /// # Safety
    /// The scales are host memory.
    pub unsafe fn global_scale(&self, batch: usize) -> Option<f32> {
        // SAFETY: the caller's promise.
        self.scales.global.map(|scales| unsafe { get(&scales, [batch, 0, 0, 0]) } as f32)
    }

    /// The exact weight at `[batch, plane, row, k]`.
    ///
    /// # Safety
    /// The codes and the scales are host memory.
    pub unsafe fn get(&self, mut place: [usize; 4]) -> f64 {
        place[2] += self.first_row;
        // SAFETY: the caller's promise.
        unsafe { code_at(&self.codes, self.format.codes, place) * scale_at(&self.scales, self.format, place) }
    }
}
