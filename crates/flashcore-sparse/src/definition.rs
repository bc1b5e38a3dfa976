//! One element at a time, in f64: what the reference and the CPU's plain kernel share.

use flashcore_runtime::View;
use flashcore_runtime::cpu::HostArray;

use crate::options::Activation;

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

/// # Safety
/// `view` is contiguous i32 in host memory.
pub(crate) unsafe fn indices<'a>(view: &View<'a>) -> &'a [i32] {
    if view.is_empty() {
        return &[];
    }
    // SAFETY: the caller's promise, and a view's elements are aligned and outlive it.
    unsafe { std::slice::from_raw_parts(view.as_ptr().cast(), view.shape()[0]) }
}
