//! Checks a quantized factor's codes and scales. Errors give shapes as the product sees them, after any transposition.

use flashcore_runtime::check::{expect_device, expect_dtype, expect_shape, invalid, padded};
use flashcore_runtime::{DType, Device, Mistake, Result, View};

use crate::operand::{BsrView, Kind, QuantizedView};
use crate::pattern::MAX_EXTENT;
use crate::problem::{FACTOR_NAMES, SCALE_NAMES};
use crate::quantization::{Axis, Codes, Quantization, ScaleType, Scales};

/// The format and the scales of the factor on `side`, if it is quantized. Its values have at most a batch axis more
/// than a matrix of its kind.
#[inline]
pub(super) fn checked<'a>(
    device: &Device,
    side: usize,
    factor: &Kind<'a>,
) -> Result<Option<(Quantization, Scales<'a>)>> {
    match factor {
        Kind::Dense(_) | Kind::Sparse(BsrView { scales: None, .. }) => Ok(None),
        Kind::Sparse(sparse @ BsrView { scales: Some(scales), .. }) => {
            of_blocks(device, side, sparse, scales).map(Some)
        }
        Kind::Quantized(dense) => of_dense(device, side, dense).map(Some),
    }
}

fn of_blocks<'a>(
    device: &Device,
    side: usize,
    sparse: &BsrView,
    scales: &View<'a>,
) -> Result<(Quantization, Scales<'a>)> {
    let name = SCALE_NAMES[side];
    if sparse.values.dtype() != DType::E4M3 {
        let expected = format!("values of type e4m3, to go with {name}");
        return Err(invalid(Mistake::DType, FACTOR_NAMES[side], expected, sparse.values.dtype()));
    }
    let scale = scale_type(device, name, scales)?;
    let values = sparse.values.shape();
    expect_shape(name, scales, &values[..values.len() - 2])?;

    let [.., batches, planes] = padded(scales.shape(), 1);
    let [.., batch_stride, plane_stride] = padded(scales.strides(), 0);
    let blocks = with_four_axes(*scales, [batches, planes, 1, 1], [batch_stride, plane_stride, 0, 0])?;
    let mut block = sparse.pattern.block();
    block.rotate_left(side ^ usize::from(sparse.transposed));
    let format = Quantization { codes: Codes::E4M3, scale, block, contiguous_scales: None, has_global_scale: false };
    Ok((format, Scales { blocks, global: None }))
}

fn of_dense<'a>(device: &Device, side: usize, dense: &QuantizedView<'a>) -> Result<(Quantization, Scales<'a>)> {
    let name = SCALE_NAMES[side];
    let codes = codes_of(side, dense)?;
    let scale = scale_type(device, name, &dense.scales)?;
    let rank = dense.values.shape().len();
    let [_, batches, rows, stored_columns] = padded(dense.values.shape(), 1);
    let mut lengths = [rows, stored_columns * 8 / codes.bits()];
    let mut block = dense.block;
    let mut scales = dense.scales;
    if dense.transposed {
        lengths.reverse();
        block.reverse();
        if let Some(first) = scales.shape().len().checked_sub(2) {
            scales = scales.transpose(first, first + 1)?;
        }
    }
    if block.iter().any(|length| !(1..=MAX_EXTENT).contains(length)) {
        return Err(invalid(Mistake::Value, "scale_block", "two lengths from 1 to 2^27", format!("{block:?}")));
    }
    let shape = [batches, lengths[0].div_ceil(block[0]), lengths[1].div_ceil(block[1])];
    if scales.shape() != &shape[3 - rank..] {
        let expected =
            format!("shape {:?}, for matrices of {lengths:?} and a scale_block of {block:?}", &shape[3 - rank..]);
        return Err(invalid(Mistake::Shape, name, expected, format!("{:?}", scales.shape())));
    }

    let [_, batch_stride, row_stride, column_stride] = padded(scales.strides(), 0);
    let mut blocks =
        with_four_axes(scales, [batches, 1, shape[1], shape[2]], [batch_stride, 0, row_stride, column_stride])?;
    if side == 1 {
        blocks = blocks.transpose(2, 3)?;
        block.reverse();
    }
    // Scales that are stored as the values are count as contiguous along the values' lines, however short those are.
    let is_contiguous = |axis: &Axis| blocks.shape()[axis.index()] <= 1 || blocks.strides()[axis.index()] == 1;
    let axes = if stored_rows_axis(side, dense) == Axis::K { [Axis::K, Axis::Outer] } else { [Axis::Outer, Axis::K] };
    let contiguous_scales = axes.into_iter().find(is_contiguous);
    let global = dense.global_scale.map(|global| global_scale(device, name, global, batches)).transpose()?;
    let format = Quantization { codes, scale, block, contiguous_scales, has_global_scale: global.is_some() };
    Ok((format, Scales { blocks, global }))
}

/// The axis of the product that the last axis of the values runs along.
fn stored_rows_axis(side: usize, dense: &QuantizedView) -> Axis {
    if (side == 1) == dense.transposed { Axis::K } else { Axis::Outer }
}

fn codes_of(side: usize, dense: &QuantizedView) -> Result<Codes> {
    let name = FACTOR_NAMES[side];
    let values = &dense.values;
    let (&[.., _, pairs], &[.., stride]) = (values.shape(), values.strides()) else {
        let expected = format!("a matrix or a batch of matrices, to go with {}", SCALE_NAMES[side]);
        return Err(invalid(Mistake::Shape, name, expected, format!("shape {:?}", values.shape())));
    };
    match values.dtype() {
        DType::E4M3 => Ok(Codes::E4M3),
        DType::E2M1x2 if stride == 1 || pairs <= 1 || values.is_empty() => {
            Ok(Codes::E2M1(stored_rows_axis(side, dense)))
        }
        DType::E2M1x2 => {
            let expected = "4-bit values that are contiguous along the axis that they are packed along";
            Err(invalid(Mistake::Stride, name, expected, format!("a stride of {stride} there")))
        }
        other => {
            let expected = format!("values of type e4m3 or e2m1x2, to go with {}", SCALE_NAMES[side]);
            Err(invalid(Mistake::DType, name, expected, other))
        }
    }
}

fn scale_type(device: &Device, name: &'static str, scales: &View) -> Result<ScaleType> {
    expect_device(name, scales, device)?;
    let found = ScaleType::ALL.into_iter().find(|scale| scale.dtype() == scales.dtype());
    found.ok_or_else(|| invalid(Mistake::DType, name, "block scales of type f32, e8m0 or e4m3", scales.dtype()))
}

fn global_scale<'a>(device: &Device, name: &'static str, global: View<'a>, batches: usize) -> Result<View<'a>> {
    expect_device(name, &global, device)?;
    expect_dtype(name, &global, DType::F32)?;
    match (global.shape(), global.strides()) {
        ([] | [1], _) => with_four_axes(global, [1; 4], [0; 4]),
        (&[count], &[stride]) if count == batches => with_four_axes(global, [count, 1, 1, 1], [stride, 0, 0, 0]),
        (other, _) => {
            let expected = format!("a global scale of shape [] or [{batches}]");
            Err(invalid(Mistake::Shape, name, expected, format!("{other:?}")))
        }
    }
}

/// A batch of one serves every batch of the other factor.
fn with_four_axes(view: View, shape: [usize; 4], mut strides: [usize; 4]) -> Result<View> {
    if shape[0] == 1 {
        strides[0] = 0;
    }
    view.with_strides(&shape, &strides)
}
