//! One element at a time, in f64: what the reference and the CPU's plain kernel share.

use flashcore_runtime::View;
use flashcore_runtime::cpu::HostArray;
use flashcore_runtime::mx::widen_e2m1x2;

use crate::options::Activation;
use crate::quantization::{Codes, Quantization, Scales};

pub(crate) fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Identity => x,
        Activation::Relu if x < 0.0 => 0.0,
        Activation::Relu => x,
        Activation::Gelu => 0.5 * x * libm::erfc(-x / std::f64::consts::SQRT_2),
        Activation::Silu => x / (1.0 + (-x).exp()),
    }
}

/// The distance of an element from the first, in a view of four axes.
#[inline]
pub(crate) fn offset(view: &View, place: [usize; 4]) -> usize {
    let strides = view.strides();
    place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2] + place[3] * strides[3]
}

/// # Safety
/// `view` is host memory.
pub(crate) unsafe fn get(view: &View, place: [usize; 4]) -> f64 {
    assert!((0..4).all(|axis| place[axis] < view.shape()[axis] || view.strides()[axis] == 0) && !view.is_empty());
    // SAFETY: the caller's promise, and the place is inside the view.
    unsafe { HostArray::of(view).get(offset(view, place)) }.into()
}

/// The value of a quantized factor's code, before it is scaled. `place` counts weights.
///
/// # Safety
/// `view` is host memory.
pub(crate) unsafe fn code_at(view: &View, codes: Codes, mut place: [usize; 4]) -> f64 {
    match codes {
        // SAFETY: the caller's promise.
        Codes::E4M3 => unsafe { get(view, place) },
        Codes::E2M1(packed) => {
            let half = place[packed.index()] % 2;
            place[packed.index()] /= 2;
            // SAFETY: the caller's promise.
            let pair = unsafe { get(view, place) } as u8;
            widen_e2m1x2(pair)[half].into()
        }
    }
}

/// What the code at `place` is multiplied by: its block's scale and the global one.
///
/// # Safety
/// The scales are host memory.
pub(crate) unsafe fn scale_at(scales: &Scales, quantization: Quantization, place: [usize; 4]) -> f64 {
    let [batch, plane, outer, k] = place;
    let block = [batch, plane, outer / quantization.block[0], k / quantization.block[1]];
    // SAFETY: the caller's promise.
    unsafe { get(&scales.blocks, block) * scales.global.map_or(1.0, |global| get(&global, [batch, 0, 0, 0])) }
}

/// # Safety
/// `view` is contiguous i32 in host memory.
pub(crate) unsafe fn indices<'a>(view: &View<'a>) -> &'a [i32] {
    if view.is_empty() {
        return &[];
    }
    // SAFETY: the caller's promise, and a view's elements are aligned and outlive it.
    unsafe { std::slice::from_raw_parts(view.as_ptr().cast(), view.shape()[0]) }
}
