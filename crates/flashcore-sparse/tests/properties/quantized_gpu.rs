//! The GPU kernels for quantized weights.

use fastrand::Rng;
use flashcore_runtime::testing::seeds;
use flashcore_runtime::{DType, Device};

use crate::check::{Kernels, Scenario, check};
use crate::codes::check_every_code;
use crate::formats::Format;
use crate::gpus;
use crate::quantized::{Experts, Layer};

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
