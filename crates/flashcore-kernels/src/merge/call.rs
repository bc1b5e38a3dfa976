//! Validates a merge.

use flashcore_runtime::check::{expect_device, expect_dtype, expect_shape, invalid, padded};
use flashcore_runtime::{DType, Device, Float, Mistake, Result, View, ViewMut};

use crate::problem::{Results, extents, with_column};

/// The problem of a merge: the type of its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Merge {
    pub(super) float: Float,
}

/// Validated parts, all `[batch, head, row, column]`.
pub struct MergeCall<'a> {
    pub(super) problem: Merge,
    pub(super) first: Results<'a>,
    /// The other parts, one after another along the batch axis.
    pub(super) rest: Results<'a>,
    pub(super) parts: usize,
    /// `cu_seqlens_q`, if only the rows that it covers hold parts.
    pub(super) row_starts: Option<View<'a>>,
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
            rest: expect_like(&like, ["second out", "second lse"], second, device)?,
            parts: 2,
            row_starts: None,
        };
        Ok((call, expect_like(&like, ["out", "lse"], (out.into_view(), lse.into_view()), device)?))
    }

    /// The bytes of the f32 parts that `splits` splits of `rows` rows of `columns` need.
    pub(crate) fn split_bytes(splits: usize, rows: usize, columns: usize) -> usize {
        splits * rows * (columns + 1) * size_of::<f32>()
    }

    /// Lays out `splits` parts of `merged` in scratch memory. Returns all of them as one batch, and their merge.
    ///
    /// # Safety
    /// `scratch` is [`Self::split_bytes`] of the device's memory, aligned to 8 and free for `'a`.
    pub(crate) unsafe fn of_splits(
        device: &Device,
        scratch: usize,
        splits: usize,
        merged: &Results,
        row_starts: Option<View<'a>>,
    ) -> Result<(Results<'a>, Self)> {
        let [batches, heads, rows, columns] = extents(&merged.out);
        let part = |skipped: usize, columns: usize| {
            let pointer = (scratch as *const f32).wrapping_add(skipped).cast();
            let shape = [splits * batches, heads, rows, columns];
            let strides = [heads * rows * columns, rows * columns, columns, 1];
            // SAFETY: the outputs and then the log-sum-exps fill the scratch memory exactly.
            unsafe { View::from_raw_parts(device, pointer, DType::F32, &shape, &strides) }
        };
        let out = part(0, columns)?;
        let lse = part(splits * batches * heads * rows * columns, 1)?;
        let all = Results { out, lse: Some(lse) };
        let later = batches..splits * batches;
        let rest = Results { out: out.narrow(0, later.clone())?, lse: Some(lse.narrow(0, later)?) };
        Ok((all, Self { problem: Merge { float: Float::F32 }, first: all, rest, parts: splits, row_starts }))
    }
}
