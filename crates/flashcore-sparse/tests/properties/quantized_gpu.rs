//! The GPU kernels for quantized weights.

use fastrand::Rng;
use flashcore_runtime::testing::{run, seeds};
use flashcore_runtime::{DType, Device, Hardware, Operation, Scope, Tensor};
use flashcore_sparse::reference::Accuracy;
use flashcore_sparse::{Call, GroupedInputs, Options, QuantizedView};

use crate::check::{Kernels, Scenario, check};
use crate::codes::check_every_code;
use crate::formats::Format;
use crate::quantized::{Experts, Layer};
use crate::{check_kernel, gpus, is_hopper};

fn check_seeds<S: Scenario>(count: u64, draw: impl Fn(&mut Rng) -> S) {
    let devices: Vec<Device> = gpus();
    for seed in seeds(count) {
        let device = &devices[seed as usize % devices.len()];
        assert!(check(device, seed, &draw(&mut Rng::with_seed(seed)), Kernels::Sampled));
    }
}

#[test]
fn experts_match_the_reference() {
    check_seeds(12, |random| Experts::draw(random, Format::USUAL));
}

#[test]
fn experts_in_unusual_formats_match_the_reference() {
    check_seeds(4, |random| Experts::draw(random, Format::UNUSUAL));
}

#[test]
fn sparse_layers_match_the_reference() {
    check_seeds(8, Layer::sparse);
}

#[test]
fn dense_layers_match_the_reference() {
    check_seeds(3, |random| Layer::dense(random, Format::USUAL));
}

#[test]
fn every_code_decodes_exactly() {
    for device in gpus() {
        for format in [Format::FP8, Format::MXFP4, Format::NVFP4] {
            for dtype in [DType::F16, DType::BF16, DType::F32] {
                for tokens in [1, 40] {
                    check_every_code(&device, format, dtype, tokens);
                }
            }
        }
    }
}

fn check_experts_kernel(device: &Device, name: &'static str, count: u64) {
    let formats = [Format::USUAL, Format::USUAL, Format::UNUSUAL].concat();
    check_kernel(device, name, count, |seed| Box::new(Experts::draw(&mut Rng::with_seed(seed), &formats)));
}

fn check_sparse_kernel(device: &Device, name: &'static str, count: u64) {
    check_kernel(device, name, count, |seed| Box::new(Layer::sparse(&mut Rng::with_seed(seed))));
}

#[test]
fn the_gemv_and_mma_sync_kernels_match_the_reference() {
    let gpu = gpus().into_iter().find(|gpu| !is_hopper(gpu)).unwrap_or_else(|| gpus().remove(0));
    check_experts_kernel(&gpu, "_grouped_gemv", 4);
    check_sparse_kernel(&gpu, "_matmul_gemv", 2);
    check_experts_kernel(&gpu, "sm80_grouped_1", 4);
    check_sparse_kernel(&gpu, "sm80_matmul_32", 2);
}

#[test]
fn the_wgmma_kernel_matches_the_reference() {
    let Some(hopper) = gpus().into_iter().rfind(is_hopper) else {
        return eprintln!("skipped: the real GPU is not a Hopper");
    };
    check_experts_kernel(&hopper, "sm90_grouped_256", 4);
    check_experts_kernel(&hopper, "sm90_grouped_128", 3);
    check_experts_kernel(&hopper, "_multicast", 2);
    check_sparse_kernel(&hopper, "_persistent", 3);
}

/// The inputs of the tokens' gradient, where each run of 32 columns has one scale byte and all 4-bit codes. A column has
/// one code among zeros. The tokens are 1/8, so that a result is finite where a weight is beyond f32.
fn every_scale_across_k(device: &Device, format: Format, dtype: DType) -> [Tensor; 4] {
    const DEPTH: usize = 80;
    const COLUMNS: usize = 32 * 256;
    let per_byte = if format.codes == DType::E4M3 { 1 } else { 2 };
    let mut codes = vec![0_u8; DEPTH * COLUMNS / per_byte];
    for column in 0..COLUMNS {
        let at = column * 7 % DEPTH * COLUMNS + column;
        codes[at / per_byte] |= ((column % (256 >> (4 * (per_byte - 1)))) << (4 * (at % per_byte))) as u8;
    }
    let grid = [1, DEPTH.div_ceil(format.block[0]), COLUMNS / format.block[1]];
    let places = 0..grid[1] * grid[2];
    let scales = if format.scales == DType::F32 {
        Tensor::from_f32(device, DType::F32, &Vec::from_iter(places.map(|at| 0.3 + at as f32)), &grid)
    } else {
        let bytes = Vec::from_iter(places.map(|at| (at % grid[2] * format.block[1] / 32) as u8));
        Tensor::from_bytes(device, format.scales, &bytes, &grid)
    };
    [
        Tensor::from_f32(device, dtype, &[0.125; DEPTH], &[1, DEPTH]),
        Tensor::from_bytes(device, format.codes, &codes, &[1, DEPTH, COLUMNS / per_byte]),
        scales,
        Tensor::from_slice(device, &[1], &[1]),
    ]
    .map(Result::unwrap)
}

#[test]
fn every_code_and_scale_decodes_in_the_gradient_of_the_tokens() {
    fn call<'a>(device: &Device, [tokens, codes, scales, ends]: &'a [Tensor; 4], format: Format) -> Call<'a> {
        let weights = QuantizedView::new(codes, scales, format.block);
        Call::grouped(device, &Options::default(), &GroupedInputs::new(tokens, weights, ends)).unwrap()
    }
    let cpu = Device::cpu();
    for (format, dtype) in [(Format::FP8, DType::BF16), (Format::MXFP4, DType::BF16), (Format::NVFP4, DType::F16)] {
        let host_inputs = every_scale_across_k(&cpu, format, dtype);
        for device in gpus() {
            let inputs = every_scale_across_k(&device, format, dtype);
            let on_device = call(&device, &inputs, format);
            let candidate = on_device.problem.ranked(Hardware::of(&device), Scope::Defaults).unwrap().remove(0);
            let context = format!("{} on {device}, {format:?}", candidate.name);
            let mut out = Tensor::zeros(&device, DType::F32, &on_device.output_shape()).unwrap();
            let operands = on_device.with_output(&device, out.view_mut()).unwrap();
            // SAFETY: the candidate and the operands are this call's, on this device.
            unsafe { run(candidate, &device, &on_device, &operands) }.expect(&context);
            let accuracy = Accuracy::of(&call(&cpu, &host_inputs, format), &out.to_f32().unwrap(), None, 1).unwrap();
            assert!(accuracy.is_within_bounds(), "{context}: {accuracy:?}");
        }
    }
}
