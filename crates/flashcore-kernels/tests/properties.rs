//! Random shapes, strides and combinations of features against the f64 reference, on every device.

mod scenario;

use fastrand::Rng;
use flashcore_kernels::Options;
use flashcore_runtime::testing::seeds;
use flashcore_runtime::{DType, Device};
use scenario::{ANY_CALL, Batch, Menu, Side};

fn check(device: &Device, menu: &Menu, seed: u64) {
    let random = &mut Rng::with_seed(seed);
    let batch = menu.draw(random);
    let checked = batch.prepare_forward(random).check_forward(random, device, "", &format!("seed {seed}"));
    assert!(!checked.is_empty());
}

#[test]
fn every_cpu_kernel_at_every_width_matches_the_reference() {
    let devices = [1, 3].map(|threads| Device::cpu_with_threads(threads).unwrap());
    seeds(40).for_each(|seed| check(&devices[seed as usize % 2], &ANY_CALL, seed));
}

/// Now and then the naive dot product of a lone key is almost exact, which no kernel can be held to.
#[test]
fn lse_is_held_to_the_size_of_its_terms() {
    let cpu = Device::cpu_with_threads(1).unwrap();
    let batch = Batch::plain(DType::F32, Side::even(1, 1, 1), Side::even(1, 1, 1), 256, Options::default());
    for seed in seeds(400) {
        let random = &mut Rng::with_seed(seed);
        assert!(!batch.prepare_forward(random).check_forward(random, &cpu, "", &format!("seed {seed}")).is_empty());
    }
}

#[test]
fn cpu_kernels_match_the_reference_in_pairs_of_bf16() {
    let cpu = Device::cpu_with_threads(2).unwrap();
    seeds(20).for_each(|seed| check(&cpu, &Menu { types: &[[DType::BF16; 2]], ..ANY_CALL }, 1000 + seed));
}

#[test]
fn gpu_kernels_match_the_reference() {
    flashcore_emulator::install();
    let gpus = Device::all().split_off(1);
    seeds(16).for_each(|seed| check(&gpus[seed as usize % gpus.len()], &ANY_CALL, seed));
}
