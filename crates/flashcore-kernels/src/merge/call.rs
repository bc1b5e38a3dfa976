//! Validates a merge.

use flashcore_runtime::check::{expect_device, expect_dtype, expect_shape, invalid, padded};
use flashcore_runtime::{Device, Float, Mistake, Result, View, ViewMut};

use crate::problem::{Results, with_column};

/// The names of each `out` and `lse`.
pub(super) const FIRST: [&str; 2] = ["first out", "first lse"];
pub(super) const SECOND: [&str; 2] = ["second out", "second lse"];
pub(super) const MERGED: [&str; 2] = ["out", "lse"];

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

/// Checks an `out` of this shape, and its `lse`.
pub(super) fn expect_like<'a>(
    shape: &[usize],
    [out_name, lse_name]: [&'static str; 2],
    (out, lse): (View<'a>, View<'a>),
    device: &Device,
) -> Result<Results<'a>> {
    let Some((_, rows)) = shape.split_last() else {
        return Err(invalid(Mistake::Shape, out_name, "at least one axis", "none"));
    };
    expect_device(out_name, &out, device)?;
    Float::expect(out_name, out.dtype())?;
    expect_shape(out_name, &out, shape)?;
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
        let problem = Merge { float: Float::expect(FIRST[0], like.dtype())? };
        let checked = |names: [&'static str; 2], pair: (View<'a>, View<'a>)| {
            expect_dtype(names[0], &pair.0, like.dtype())?;
            expect_like(like.shape(), names, pair, device)
        };
        let call = Self { problem, first: checked(FIRST, first)?, second: checked(SECOND, second)? };
        Ok((call, checked(MERGED, (out.into_view(), lse.into_view()))?))
    }
}
