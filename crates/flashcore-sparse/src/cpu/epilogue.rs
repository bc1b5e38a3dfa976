//! Turns sums into outputs: `activation(alpha · sum + beta · old + bias)`.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use flashcore_runtime::View;
use flashcore_runtime::cpu::{HostArray, Simd, exp2, mul_add, panel_width, prefetch, transpose};

use crate::reference::offset;
use crate::{Activation, Operands};

/// The most rows or columns that are stored at once. It is a multiple of every vector's lanes.
pub(super) const MAX_LINE: usize = 128;
/// The columns that are transposed at once, for an output whose columns are contiguous.
const TURNED: usize = 8;
/// The lines of working memory that `store` needs.
pub(super) const BUFFERS: usize = 2 + TURNED;

/// Where some sums will be stored. Its lines are far apart, so they are fetched while the sums are computed.
#[derive(Clone, Copy)]
pub(super) struct Destination {
    first: *const u8,
    first_row: usize,
    row_bytes: usize,
    /// The bytes between rows, or between columns if the output is transposed.
    pitch: usize,
    /// The columns, if it is transposed.
    transposed: usize,
    size: usize,
}

impl Destination {
    pub const NONE: Self =
        Self { first: std::ptr::null(), first_row: 0, row_bytes: 0, pitch: 0, transposed: 0, size: 0 };

    #[inline(always)]
    pub fn new(out: &View, corner: [usize; 4], columns: usize) -> Self {
        let size = out.dtype().size();
        let found =
            Self { first: out.as_ptr().cast::<u8>().wrapping_add(offset(out, corner) * size), size, ..Self::NONE };
        match out.strides()[2..] {
            [rows, 1] => Self { row_bytes: columns * size, pitch: rows * size, ..found },
            [1, apart] => Self { transposed: columns, pitch: apart * size, ..found },
            _ => found,
        }
    }

    /// The same columns, from `row` on.
    #[inline(always)]
    pub fn below(self, row: usize) -> Self {
        Self { first_row: row, ..self }
    }

    #[inline(always)]
    pub fn prefetch(self, rows: Range<usize>) {
        let rows = self.first_row + rows.start..self.first_row + rows.end;
        if self.row_bytes > 0 {
            // The first line is usually there from the last panel.
            let end = self.first.wrapping_add((self.row_bytes - 1) % 64);
            rows.for_each(|row| prefetch(end.wrapping_add(row * self.pitch), self.row_bytes));
        } else if (rows.start * self.size).is_multiple_of(64) {
            let first = self.first.wrapping_add(rows.start * self.size);
            (0..self.transposed).for_each(|column| prefetch(first.wrapping_add(column * self.pitch), 1));
        }
    }
}

/// Finishes and stores `size` rows and columns of sums, whose rows are `pitch` apart, at `corner` of the output.
///
/// # Safety
/// The operands are host memory, and that part of the output is inside it and this thread's alone.
#[inline(always)]
pub(super) unsafe fn store<S: Simd>(
    simd: S,
    operands: &Operands,
    corner: [usize; 4],
    size: [usize; 2],
    sums: &[f32],
    pitch: usize,
    buffers: &mut [[f32; MAX_LINE]],
) {
    let Operands { product, out, bias, alpha, beta, .. } = operands;
    let plain =
        !product.scaled && !product.reads_output && bias.is_none() && product.activation == Activation::Identity;
    // Lines run along whichever axis of the output is nearer to contiguous.
    let along = usize::from(size[0] == 1 || (size[1] > 1 && out.strides()[3] <= out.strides()[2]));
    let [line, other, turned @ ..] = buffers else { unreachable!("there are `BUFFERS`") };
    let lines_of =
        |view: &View| (HostArray::of(view), offset(view, corner), view.strides()[3 - along], view.strides()[2 + along]);
    let addends = [(product.reads_output.then(|| lines_of(out)), *beta), (bias.as_ref().map(lines_of), 1.0)];
    let (out, first, apart, stride) = lines_of(out);
    for at in 0..size[1 - along] {
        let start = first + at * apart;
        if along == 0 && at % TURNED == 0 {
            let part = [size[0], TURNED.min(size[1] - at)];
            transpose(simd, part, (&sums[at..], pitch), (turned.as_flattened_mut(), MAX_LINE));
        }
        let sums = if along == 0 { &turned[at % TURNED][..size[0]] } else { &sums[at * pitch..][..size[1]] };
        if plain {
            // SAFETY: the caller's promise. The usual length is apart, so that its copy is unrolled.
            unsafe {
                match sums.len() == panel_width(S::F32_LANES) {
                    true => out.write(start, stride, &sums[..panel_width(S::F32_LANES)]),
                    false => out.write(start, stride, sums),
                }
            }
            continue;
        }
        let (values, other) = (&mut line[..size[along]], &mut other[..size[along]]);
        values.iter_mut().zip(sums).for_each(|(value, sum)| *value = alpha * sum);
        for (addend, factor) in addends {
            let Some((addend, first, apart, stride)) = addend else { continue };
            // SAFETY: the caller's promise; a bias broadcasts to the output.
            unsafe { addend.read(first + at * apart, stride, other) };
            values.iter_mut().zip(&*other).for_each(|(value, other)| *value += factor * other);
        }
        if product.activation != Activation::Identity {
            for vector in S::as_mut_simd_f32s(&mut line[..size[along].next_multiple_of(S::F32_LANES)]).0 {
                *vector = activate(simd, product.activation, *vector);
            }
        }
        // SAFETY: the caller's promise.
        unsafe { out.write(start, stride, &line[..size[along]]) };
    }
}

#[inline(always)]
fn activate<S: Simd>(simd: S, activation: Activation, x: S::f32s) -> S::f32s {
    // The normal distribution's tail, by Abramowitz and Stegun's 26.2.17: within 7.5e-8.
    const SERIES: [f32; 5] = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_36, 0.127_414_8];
    let (zero, one, magnitude) = (simd.splat_f32s(0.0), simd.splat_f32s(1.0), simd.abs_f32s(x));
    let negative = simd.less_than_f32s(x, zero);
    // The share of -|x| that passes.
    let tail = match activation {
        Activation::Identity => return x,
        Activation::Relu => return simd.select_f32s(negative, zero, x),
        Activation::Silu => {
            let decay = exp2(simd, simd.mul_f32s(magnitude, simd.splat_f32s(-LOG2_E)));
            simd.div_f32s(decay, simd.add_f32s(one, decay))
        }
        Activation::Gelu => {
            let t = simd.div_f32s(one, mul_add(simd, magnitude, simd.splat_f32s(0.231_641_9), one));
            let mut series = zero;
            for coefficient in SERIES {
                series = simd.mul_f32s(simd.add_f32s(series, simd.splat_f32s(coefficient)), t);
            }
            simd.mul_f32s(series, exp2(simd, simd.mul_f32s(simd.mul_f32s(x, x), simd.splat_f32s(-0.5 * LOG2_E))))
        }
    };
    simd.mul_f32s(x, simd.select_f32s(negative, tail, simd.sub_f32s(one, tail)))
}
