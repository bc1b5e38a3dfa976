//! Turns sums into outputs: `activation(alpha · sum + beta · old + bias)`.

use std::f32::consts::LOG2_E;

use flashcore_runtime::View;
use flashcore_runtime::cpu::{HostArray, Simd, exp2};

use crate::reference::offset;
use crate::{Activation, Operands};

/// The most rows or columns that are stored at once. It is a multiple of every vector's lanes.
pub(super) const MAX_LINE: usize = 128;

/// Starts to fetch the output's rows, which are far apart, while their sums are computed.
#[inline(always)]
pub(super) fn prefetch(out: &View, corner: [usize; 4], [rows, columns]: [usize; 2]) {
    for row in (0..rows).filter(|_| out.strides()[3] == 1) {
        HostArray::of(out).prefetch(offset(out, corner) + row * out.strides()[2], columns + 8);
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
    let [line, other] = buffers else { unreachable!("there are two buffers") };
    for at in 0..size[1 - along] {
        let place = |view: &View| (offset(view, corner) + at * view.strides()[3 - along], view.strides()[2 + along]);
        let (start, stride) = place(out);
        if plain && along == 1 {
            // SAFETY: the caller's promise.
            unsafe { HostArray::of(out).write(start, stride, &sums[at * pitch..][..size[1]]) };
            continue;
        }
        let (values, other) = (&mut line[..size[along]], &mut other[..size[along]]);
        match along {
            1 => values.iter_mut().zip(&sums[at * pitch..]).for_each(|(value, sum)| *value = alpha * sum),
            _ => values.iter_mut().enumerate().for_each(|(row, value)| *value = alpha * sums[row * pitch + at]),
        }
        for (addend, factor) in [(product.reads_output.then_some(out), *beta), (bias.as_ref(), 1.0)] {
            let Some(addend) = addend else { continue };
            let (start, stride) = place(addend);
            // SAFETY: the caller's promise; a bias broadcasts to the output.
            unsafe { HostArray::of(addend).read(start, stride, other) };
            values.iter_mut().zip(&*other).for_each(|(value, other)| *value += factor * other);
        }
        if product.activation != Activation::Identity {
            for vector in S::as_mut_simd_f32s(&mut line[..size[along].next_multiple_of(S::F32_LANES)]).0 {
                *vector = activate(simd, product.activation, *vector);
            }
        }
        // SAFETY: the caller's promise.
        unsafe { HostArray::of(out).write(start, stride, &line[..size[along]]) };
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
            let t = simd.div_f32s(one, simd.mul_add_e_f32s(magnitude, simd.splat_f32s(0.231_641_9), one));
            let mut series = zero;
            for coefficient in SERIES {
                series = simd.mul_f32s(simd.add_f32s(series, simd.splat_f32s(coefficient)), t);
            }
            simd.mul_f32s(series, exp2(simd, simd.mul_f32s(simd.mul_f32s(x, x), simd.splat_f32s(-0.5 * LOG2_E))))
        }
    };
    simd.mul_f32s(x, simd.select_f32s(negative, tail, simd.sub_f32s(one, tail)))
}
