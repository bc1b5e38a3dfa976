//! The one axis order that kernels see: `[batch, head, row, column]`.

use flashcore_runtime::check::{expect_device, expect_dtype, expect_rank, expect_shape};
use flashcore_runtime::{DType, Device, Result, View};

use super::options::Layout;

/// `view` in that order. A packed one has a single batch.
pub(crate) fn canonical<'a>(name: &'static str, view: View<'a>, layout: Layout, packed: bool) -> Result<View<'a>> {
    if packed {
        let [tokens, heads, columns] = expect_rank(name, &view, "[tokens, heads, head size] in a packed batch")?;
        let strides = view.strides();
        return view.with_strides(&[1, heads, tokens, columns], &[0, strides[1], strides[0], strides[2]]);
    }
    match layout {
        Layout::Bhsd => {
            expect_rank::<4>(name, &view, "[batch, heads, sequence, head size]")?;
            Ok(view)
        }
        Layout::Bshd => {
            expect_rank::<4>(name, &view, "[batch, sequence, heads, head size]")?;
            view.transpose(1, 2)
        }
    }
}

/// The extents of a canonical view.
pub(crate) fn extents(view: &View) -> [usize; 4] {
    std::array::from_fn(|axis| view.shape()[axis])
}

/// Where a row of a canonical view starts.
#[inline]
pub(crate) fn offset(view: &View, batch: usize, head: usize, row: usize) -> usize {
    let strides = view.strides();
    batch * strides[0] + head * strides[1] + row * strides[2]
}

/// Checks a log-sum-exp of up to three axes, and gives it a last axis of one.
pub(crate) fn with_column<'a>(name: &'static str, lse: View<'a>, shape: &[usize], device: &Device) -> Result<View<'a>> {
    expect_device(name, &lse, device)?;
    expect_dtype(name, &lse, DType::F32)?;
    expect_shape(name, &lse, shape)?;
    let rank = shape.len();
    let mut extents = [1; 4];
    let mut strides = [0; 4];
    extents[..rank].copy_from_slice(shape);
    strides[..rank].copy_from_slice(lse.strides());
    lse.with_strides(&extents[..=rank], &strides[..=rank])
}
