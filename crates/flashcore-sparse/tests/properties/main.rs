//! Every product, with random blocks, groups, strides and epilogues, against the f64 reference on every device.

mod check;
mod codes;
mod formats;
mod grouped;
mod plain;
mod quantized;
mod quantized_cpu;
mod quantized_gpu;

use fastrand::Rng;
use flashcore_runtime::compile::Target;
use flashcore_runtime::testing::seeds;
use flashcore_runtime::{DType, Device, Hardware};

use self::check::{Kernels, check};
use self::plain::Choices;

fn is_hopper(device: &Device) -> bool {
    matches!(Hardware::of(device), Hardware::Gpu(specs) if specs.target == Target::HOPPER)
}

fn gpus() -> Vec<Device> {
    flashcore_emulator::install();
    Device::all().split_off(1)
}

fn check_plain(device: &Device, seed: u64, choices: &Choices, kernels: Kernels) -> bool {
    check(device, seed, &plain::Scenario::draw(&mut Rng::with_seed(seed), choices), kernels)
}

/// Checks `count` scenarios that a kernel with this in its name serves.
fn check_kernel(device: &Device, name: &'static str, count: u64, draw: impl Fn(u64) -> Box<dyn check::Scenario>) {
    for first in seeds(count) {
        let mut tries = (0..200).map(|attempt| 1000 * first + attempt);
        assert!(tries.any(|seed| check(device, seed, &*draw(seed), Kernels::Named(name))), "nothing reaches {name}");
    }
}

fn check_plain_kernel(device: &Device, name: &'static str, count: u64, choices: &Choices) {
    check_kernel(device, name, count, |seed| Box::new(plain::Scenario::draw(&mut Rng::with_seed(seed), choices)));
}

#[test]
fn every_cpu_kernel_at_every_width_matches_the_reference() {
    let devices = [1, 3].map(|threads| Device::cpu_with_threads(threads).unwrap());
    for seed in seeds(40) {
        check_plain(&devices[seed as usize % 2], seed, &Choices::ALL, Kernels::Sampled);
    }
}

#[test]
fn cpu_kernels_match_the_reference_with_few_columns() {
    let cpu = Device::cpu_with_threads(2).unwrap();
    for seed in seeds(20) {
        check_plain(&cpu, seed, &Choices { sizes: &[2, 3, 8, 9, 17, 25, 49], ..Choices::ALL }, Kernels::Sampled);
    }
}

#[test]
fn cpu_kernels_match_the_reference_in_pairs_of_bf16() {
    let cpu = Device::cpu_with_threads(2).unwrap();
    let choices = Choices { sizes: &[3, 17, 49, 200], dtypes: &[DType::BF16], ..Choices::ALL };
    for seed in seeds(20) {
        check_plain(&cpu, 1000 + seed, &choices, Kernels::Sampled);
    }
}

#[test]
fn cpu_kernels_match_the_reference_for_csr() {
    let sizes = &[1, 2, 3, 4, 6, 8, 13, 16, 20, 40, 64, 70, 100, 130, 300];
    let choices = Choices { sizes, blocks: &[[1, 1]], dtypes: &[DType::F32, DType::F32, DType::F16, DType::BF16] };
    check_plain_kernel(&Device::cpu_with_threads(2).unwrap(), "_csr", 60, &choices);
}

#[test]
fn cpu_kernels_match_the_reference_for_small_blocks() {
    let blocks = &[[2, 2], [3, 3], [1, 4], [4, 1], [4, 4], [6, 6], [5, 7], [8, 8], [1, 16], [16, 1], [2, 32], [40, 4]];
    let choices = Choices { sizes: &[1, 2, 3, 4, 7, 9, 33], blocks, dtypes: &[DType::F32, DType::F16, DType::BF16] };
    check_plain_kernel(&Device::cpu_with_threads(2).unwrap(), "_flat", 60, &choices);
}

#[test]
fn cpu_kernels_match_the_reference_along_block_rows() {
    let blocks =
        &[[1, 2], [2, 2], [3, 3], [2, 1], [4, 4], [5, 6], [7, 2], [1, 16], [16, 1], [12, 10], [16, 16], [136, 40]];
    let choices = Choices { sizes: &[1, 9, 17, 33, 64, 100], blocks, dtypes: &[DType::F32, DType::F16, DType::BF16] };
    check_plain_kernel(&Device::cpu_with_threads(3).unwrap(), "_bsr", 30, &choices);
}

#[test]
fn cpu_kernels_match_the_reference_for_wide_blocks_and_few_columns() {
    let blocks = &[[4, 16], [5, 9], [8, 24], [16, 16], [19, 33], [32, 32], [128, 128]];
    let choices = Choices { sizes: &[1, 2, 3, 4, 7, 11], blocks, dtypes: &[DType::F32, DType::F16, DType::BF16] };
    check_plain_kernel(&Device::cpu_with_threads(5).unwrap(), "_thin", 30, &choices);
}

#[test]
fn cpu_kernels_match_the_reference_with_k_in_chunks() {
    check_plain_kernel(&Device::cpu_with_threads(2).unwrap(), "_cache128k", 30, &Choices::ALL);
}

#[test]
fn cpu_kernels_match_the_reference_in_groups() {
    let devices = [1, 3].map(|threads| Device::cpu_with_threads(threads).unwrap());
    for seed in seeds(40) {
        let scenario = grouped::Scenario::draw(&mut Rng::with_seed(seed));
        check(&devices[seed as usize % 2], seed, &scenario, Kernels::Sampled);
    }
}

#[test]
fn gpu_kernels_match_the_reference() {
    let gpus = gpus();
    for seed in seeds(16) {
        check_plain(&gpus[seed as usize % gpus.len()], seed, &Choices::ALL, Kernels::Sampled);
    }
}

#[test]
fn gpu_kernels_match_the_reference_in_groups() {
    let gpus = gpus();
    for seed in seeds(12) {
        let scenario = grouped::Scenario::draw(&mut Rng::with_seed(seed));
        check(&gpus[seed as usize % gpus.len()], seed, &scenario, Kernels::Sampled);
    }
}

#[test]
fn the_gemv_kernel_matches_the_reference() {
    let gpu = gpus().pop().unwrap();
    check_plain_kernel(&gpu, "_gemv", 4, &Choices { sizes: &[1, 2, 5, 8], ..Choices::ALL });
    check_kernel(&gpu, "_gemv", 2, |seed| Box::new(grouped::Scenario::draw(&mut Rng::with_seed(seed))));
}

#[test]
fn hoppers_own_kernels_match_the_reference() {
    let Some(hopper) = gpus().into_iter().rfind(is_hopper) else {
        return eprintln!("skipped: the real GPU is not a Hopper");
    };
    let short_blocks =
        Choices { sizes: &[40, 136, 264], blocks: &[[16, 16], [32, 32], [16, 32], [32, 16]], ..Choices::ALL };
    check_plain_kernel(&hopper, "_row_window", 4, &short_blocks);
    check_plain_kernel(&hopper, "_pingpong", 3, &Choices { sizes: &[137, 264, 520], ..Choices::ALL });
    check_kernel(&hopper, "_multicast_2x1", 3, |seed| Box::new(grouped::Scenario::draw(&mut Rng::with_seed(seed))));
    check_kernel(&hopper, "sm90_grouped_1", 4, |seed| Box::new(grouped::Scenario::draw(&mut Rng::with_seed(seed))));
}
