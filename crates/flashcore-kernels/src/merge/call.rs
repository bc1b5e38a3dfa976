//! Validates a merge.

use flashcore_runtime::check::{expect_device, expect_dtype, expect_shape, invalid, padded};
use flashcore_runtime::{Device, Float, Mistake, Result, View, ViewMut};

use crate::problem::{Results, with_column};

/// The problem of a merge: the type of its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Merge {
    pub(super) float: Float,
}

/// Validated parts, all `[batch, head, row, column]`.
pub struct MergeCall<'a> {
    pub(super) problem: Merge,
    pub(super) first: Results<'a>,
    pub(super) second: Results<'a>,
}

fn four_axes(view: View) -> Result<View> {
    view.with_strides(&padded(view.shape(), 1), &padded(view.strides(), 0))
}

/// Checks that a pair is shaped as the result `like`.
fn expect_like<'a>(
    like: &View,
    [out_name, lse_name]: [&'static str; 2],
    (out, lse): (View<'a>, View<'a>),
    device: &Device,
) -> Result<Results<'a>> {
    let Some((_, rows)) = like.shape().split_last() else {
        return Err(invalid(Mistake::Shape, out_name, "at least one axis", "none"));
    };
    expect_device(out_name, &out, device)?;
    expect_dtype(out_name, &out, like.dtype())?;
    expect_shape(out_name, &out, like.shape())?;
    Ok(Results { out: four_axes(out)?, lse: Some(four_axes(with_column(lse_name, lse, rows, device)?)?) })
}

impl<'a> MergeCall<'a> {
    /// Checks two `(out, lse)` pairs and the one that they merge into.
    pub fn new(
        device: &Device,
        first: (View<'a>, View<'a>),
        second: (View<'a>, View<'a>),
        (out, lse): (ViewMut<'a>, ViewMut<'a>),
    ) -> Result<(Self, Results<'a>)> {
        let like = first.0;
        let call = Self {
            problem: Merge { float: Float::expect("first out", like.dtype())? },
            first: expect_like(&like, ["first out", "first lse"], first, device)?,
            second: expect_like(&like, ["second out", "second lse"], second, device)?,
        };
        Ok((call, expect_like(&like, ["out", "lse"], (out.into_view(), lse.into_view()), device)?))
    }
}
