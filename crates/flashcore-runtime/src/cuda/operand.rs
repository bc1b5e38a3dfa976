//! The host's side of `operand.cuh`.

use crate::{View, apply, device_struct};

/// A view of four axes, as a kernel takes it.
#[derive(Clone, Copy, Default)]
#[apply(device_struct)]
pub struct Operand {
    data: u64,
    batch_stride: u64,
    plane_stride: u64,
    row_stride: u64,
    column_stride: u64,
}

impl Operand {
    /// A missing view is a null pointer.
    pub fn of<'a>(view: impl Into<Option<View<'a>>>) -> Self {
        let of = |view: View| {
            let [batch_stride, plane_stride, row_stride, column_stride] =
                std::array::from_fn(|axis| view.strides()[axis] as u64);
            Self { data: view.as_ptr() as u64, batch_stride, plane_stride, row_stride, column_stride }
        };
        view.into().map(of).unwrap_or_default()
    }
}

/// Whether the rows of `view` are contiguous and start at multiples of 16 bytes.
pub fn rows_are_aligned(view: &View) -> bool {
    let mut axes = view.shape().iter().zip(view.strides()).rev();
    axes.next().is_some_and(|(&extent, &stride)| extent == 1 || stride == 1)
        && view.as_ptr().addr().is_multiple_of(16)
        && axes.all(|(&extent, &stride)| extent <= 1 || stride.wrapping_mul(view.dtype().size()).is_multiple_of(16))
}
