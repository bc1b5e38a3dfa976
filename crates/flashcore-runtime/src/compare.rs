//! Tells whether two kernels computed the same thing, where the f64 reference would take too long.

use crate::check::{expect_device, expect_dtype, expect_shape};
use crate::compile::{SHARED_FILES, Source};
use crate::{DType, Float, Result, Stream, Tensor, apply, device_struct};

const THREADS: usize = 256;
/// Enough blocks for each SM to draw near the memory's bandwidth.
const BLOCKS_PER_SM: usize = 4;

#[apply(device_struct)]
struct CompareParams {
    got: u64,
    wanted: u64,
    summaries: u64,
    count: u64,
}

/// Whether each value of `got` is within its type's [agreement](Float::agreement) of `wanted`.
pub fn values_agree(got: &[f32], wanted: &[f32], float: Float) -> bool {
    let finite = wanted.iter().filter(|value| value.is_finite());
    let bound = float.agreement() * finite.fold(0.0, |largest, value| value.abs().max(largest));
    let near = |(a, b): (&f32, &f32)| a == b || (a - b).abs() <= bound || (a.is_nan() && b.is_nan());
    got.len() == wanted.len() && got.iter().zip(wanted).all(near)
}

/// As [`values_agree`], on the stream's device and behind its work.
pub fn tensors_agree(stream: &Stream, got: &Tensor, wanted: &Tensor) -> Result<bool> {
    let device = stream.device();
    let float = Float::expect("wanted", wanted.dtype())?;
    expect_device("wanted", &wanted.view(), device)?;
    expect_device("got", &got.view(), device)?;
    expect_dtype("got", &got.view(), wanted.dtype())?;
    expect_shape("got", &got.view(), wanted.shape())?;
    let Some(gpu) = device.gpu() else {
        return Ok(values_agree(&got.to_f32()?, &wanted.to_f32()?, float));
    };
    let blocks = BLOCKS_PER_SM * gpu.specs.multiprocessors;
    let summaries = Tensor::for_output(device, DType::F32, &[blocks * THREADS, 2])?;
    let source = Source::new::<CompareParams>("compare", SHARED_FILES, THREADS, 0).set_type("Element", float.dtype());
    let params = CompareParams {
        got: got.view().as_ptr() as u64,
        wanted: wanted.view().as_ptr() as u64,
        summaries: summaries.view().as_ptr() as u64,
        count: wanted.shape().iter().product::<usize>() as u64,
    };
    // SAFETY: both tensors hold `count` elements of this type on this GPU, and there is a summary for each thread.
    unsafe { gpu.function(&source)?.launch(stream, blocks, &params) }?;
    let summaries = summaries.to_vec::<f32>()?;
    let most = |field: usize| summaries.iter().skip(field).step_by(2).copied().fold(0.0, f32::max);
    Ok(most(1) <= float.agreement() * most(0))
}
