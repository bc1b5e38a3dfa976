//! Merges partial attention results by their log-sum-exp.

use flashcore_runtime::check::{expect_device, expect_dtype, expect_float, expect_shape, invalid, padded};
use flashcore_runtime::{Backend, Mistake, Result, Stream, View, ViewMut};

use crate::call::with_column;
use crate::{Results, cpu, gpu};

/// Parts and their merged result, all `[batch, head, row, column]`.
pub struct Merge<'a> {
    pub(crate) first: Results<'a>,
    /// The other parts, one after another along the batch axis.
    pub(crate) rest: Results<'a>,
    pub(crate) parts: usize,
    pub(crate) merged: Results<'a>,
    /// `cu_seqlens_q`, if only the rows that it covers hold parts.
    pub(crate) row_starts: Option<View<'a>>,
}

fn four_axes(view: View) -> Result<View> {
    view.with_strides(&padded(view.shape(), 1), &padded(view.strides(), 0))
}

impl<'a> Merge<'a> {
    /// Merges two `(out, lse)` pairs into a third.
    pub fn run(stream: &Stream, first: (View, View), second: (View, View), merged: (ViewMut, ViewMut)) -> Result<()> {
        let (device, shape, dtype) = (stream.device(), first.0.shape(), first.0.dtype());
        expect_float("first out", dtype)?;
        let Some((_, rows)) = shape.split_last() else {
            return Err(invalid(Mistake::Shape, "first out", "at least one axis", "none"));
        };
        let checked = |[out_name, lse_name]: [&'static str; 2], (out, lse)| {
            expect_device(out_name, &out, device)?;
            expect_dtype(out_name, &out, dtype)?;
            expect_shape(out_name, &out, shape)?;
            Ok(Results { out: four_axes(out)?, lse: Some(four_axes(with_column(lse_name, lse, rows, device)?)?) })
        };
        let merge = Merge {
            first: checked(["first out", "first lse"], first)?,
            rest: checked(["second out", "second lse"], second)?,
            parts: 2,
            merged: checked(["out", "lse"], (merged.0.as_view(), merged.1.as_view()))?,
            row_starts: None,
        };
        // SAFETY: every view was checked to have the same shape and to be on the stream's device.
        unsafe {
            match Backend::of(device) {
                Backend::Cpu(cpu) => cpu::merge(cpu, &merge),
                Backend::Cuda(gpu) => {
                    gpu::launch_merge(&gpu.function(&gpu::merge_source(dtype, dtype))?, stream, &merge)?
                }
            }
        }
        Ok(())
    }

    /// The bytes of the f32 parts that `splits` splits of `rows` rows of `columns` need.
    pub(crate) fn split_bytes(splits: usize, rows: usize, columns: usize) -> usize {
        splits * rows * (columns + 1) * size_of::<f32>()
    }

    /// Lays out `splits` parts of `merged` in scratch memory. Returns all of them as one batch, and their merge.
    ///
    /// # Safety
    /// `scratch` is [`Self::split_bytes`] of the stream's device, aligned to 8 and free for `'a`.
    pub(crate) unsafe fn of_splits(
        stream: &Stream,
        scratch: usize,
        splits: usize,
        merged: Results<'a>,
        row_starts: Option<View<'a>>,
    ) -> Result<(Results<'a>, Self)> {
        let [batches, heads, rows, columns] = crate::sequence::extents(&merged.out);
        let part = |skipped: usize, columns: usize| {
            let (pointer, shape) =
                ((scratch as *const f32).wrapping_add(skipped), [splits * batches, heads, rows, columns]);
            let strides = [heads * rows * columns, rows * columns, columns, 1];
            // SAFETY: the outputs and then the log-sum-exps fill the scratch memory exactly.
            unsafe {
                View::from_raw_parts(stream.device(), pointer.cast(), flashcore_runtime::DType::F32, &shape, &strides)
            }
        };
        let (out, lse) = (part(0, columns)?, part(splits * batches * heads * rows * columns, 1)?);
        let later = batches..splits * batches;
        let (all, rest) = (
            Results { out, lse: Some(lse) },
            Results { out: out.narrow(0, later.clone())?, lse: Some(lse.narrow(0, later)?) },
        );
        Ok((all, Self { first: all, rest, parts: splits, merged, row_starts }))
    }
}
