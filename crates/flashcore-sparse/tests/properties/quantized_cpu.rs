//! The CPU kernels for quantized weights.

use fastrand::Rng;
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::{Strided, seeds};
use flashcore_runtime::{DType, Device, Tensor};
use flashcore_sparse::{Call, GroupedInputs, Options};

use crate::check::{Kernels, Scenario, check, one_of};
use crate::codes::check_every_code;
use crate::formats::{Format, Weights};
use crate::quantized::{Experts, Layer};

fn check_seeds<S: Scenario>(count: u64, draw: impl Fn(&mut Rng) -> S) {
    let devices: Vec<Device> = [1, 3].map(|threads| Device::cpu_with_threads(threads).unwrap()).into();
    for seed in seeds(count) {
        let device = &devices[seed as usize % devices.len()];
        assert!(check(device, seed, &draw(&mut Rng::with_seed(seed)), Kernels::Sampled));
    }
}

#[test]
fn experts_match_the_reference() {
    check_seeds(40, |random| Experts::draw(random, Format::USUAL));
}

#[test]
fn experts_in_unusual_formats_match_the_reference() {
    check_seeds(20, |random| Experts::draw(random, Format::UNUSUAL));
}

#[test]
fn sparse_layers_match_the_reference() {
    check_seeds(30, Layer::sparse);
}

#[test]
fn dense_layers_match_the_reference() {
    check_seeds(12, |random| Layer::dense(random, Format::USUAL));
}

/// One expert that is large along one axis, so that the kernels cut it inside and between blocks of scales.
struct LongExpert {
    options: Options,
    tokens: Strided,
    token_count: usize,
    weights: Weights,
    is_transposed: bool,
}

impl LongExpert {
    fn draw(random: &mut Rng) -> Self {
        let formats = if random.u32(..3) == 0 { Format::UNUSUAL } else { Format::USUAL };
        let format = one_of(random, formats);
        // Half of 70 or of 1090 is odd, so a gate's partner may start inside a byte.
        let [columns, inner] = one_of(random, &[[6, 4416], [70, 2082], [4, 2880], [1090, 96], [1152, 34]]);
        let token_count = one_of(random, &[1, 2, 3, 5, 11, 19]);
        let dtype = one_of(random, &[DType::BF16, DType::BF16, DType::F32]);
        let values = normal(random.u64(..), token_count * inner, dtype);
        let is_transposed = random.u32(..3) > 0;
        Self {
            options: Options { gated: random.bool(), ..Options::default() },
            tokens: Strided::plain(dtype, &[token_count, inner], &values),
            token_count,
            weights: Weights::draw(
                random,
                format,
                &if is_transposed { [1, columns, inner] } else { [1, inner, columns] },
            ),
            is_transposed,
        }
    }
}

impl Scenario for LongExpert {
    fn options(&self) -> Options {
        self.options
    }

    fn upload(&self, device: &Device) -> Vec<Tensor> {
        let ends = Tensor::from_slice(device, &[self.token_count as i32], &[1]).unwrap();
        [self.tokens.upload(device), ends].into_iter().chain(self.weights.upload(device)).collect()
    }

    fn call<'a>(&'a self, device: &Device, memory: &'a [Tensor]) -> Call<'a> {
        let stored = self.weights.view(&memory[2..]);
        let weights = if self.is_transposed { stored.transpose() } else { stored };
        let inputs = GroupedInputs::new(self.tokens.view(&memory[0]), weights, &memory[1]);
        Call::grouped(device, &self.options, &inputs).unwrap()
    }
}

#[test]
fn long_experts_match_the_reference() {
    check_seeds(40, LongExpert::draw);
}

#[test]
fn every_code_decodes_exactly() {
    let device = Device::cpu();
    for format in [Format::FP8, Format::MXFP4, Format::NVFP4] {
        for dtype in [DType::F16, DType::BF16, DType::F32] {
            for tokens in [1, 40] {
                check_every_code(&device, format, dtype, tokens);
            }
        }
    }
}
