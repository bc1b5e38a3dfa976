//! The operand paths and the wide tiles of the `mma.sync` kernels, which random calls of all kinds seldom reach.

mod scenario;

use fastrand::Rng;
use flashcore_kernels::reference::Accuracy;
use flashcore_kernels::{AttentionInputs, Call, Options};
use flashcore_runtime::DType::{BF16, E4M3, F16, F32};
use flashcore_runtime::compile::TensorCores;
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::{Strided, run, seeds};
use flashcore_runtime::{Device, Hardware, Operation, Scope, Tensor};
use scenario::{ANY_CALL, Batch, Menu, Side};

const SMALL: Menu = Menu { groups: &[1, 2], most_queries: &[1, 40, 70], most_keys: &[1, 17, 70, 300], ..ANY_CALL };
const IN_F32: Menu = Menu { types: &[[F32; 2]], ..SMALL };
const WIDE: Menu = Menu { sizes: &[[512, 512], [320, 288], [512, 24], [64, 448]], ..SMALL };
const SERVING: Menu = Menu { is_cache: true, page_sizes: &[0, 1, 16], ..SMALL };

fn gpus() -> Vec<Device> {
    flashcore_emulator::install();
    Device::all().split_off(1)
}

/// Checks the first call from `seed` on that a kernel with `wanted` in its name serves, and then its faults.
fn check_forward(device: &Device, menu: &Menu, wanted: &str, seed: u64) {
    const ATTEMPTS: usize = 50;
    let random = &mut Rng::with_seed(seed);
    let label = format!("seed {seed}");
    for _ in 0..ATTEMPTS {
        let batch = menu.draw(random);
        let prepared = batch.prepare_forward(random);
        let Some(kernel) = prepared.check_forward(random, device, wanted, &label).pop() else { continue };
        if menu.is_cache {
            prepared.check_faults(random, device, &kernel, &label);
        }
        return;
    }
    panic!("{label}: no kernel named {wanted} on {device}");
}

fn check_backward(random: &mut Rng, device: &Device, batch: &Batch, label: &str) {
    let prepared = batch.prepare(random);
    let memory = prepared.upload(device);
    let captures = prepared.captures(&memory);
    let call = prepared.call(device, &memory, &captures);
    let best = call.problem.ranked(Hardware::of(device), Scope::Defaults).unwrap().remove(0);
    let context = format!("{label}, {} on {device}", best.name);
    assert!(best.name.starts_with("sm80_backward"), "{context}");
    let (gradients, outcome) = prepared.run(random, device, &call, best);
    outcome.expect(&context);
    prepared.assert_accurate(&gradients, &context);
}

#[test]
fn forward_kernels_match_the_reference() {
    let cases = [
        (IN_F32, "sm80_attention_64"),
        (Menu { most_queries: &[1, 3], ..IN_F32 }, "decode"),
        (Menu { types: &[[F32; 2]], ..WIDE }, "sm80_attention"),
        (Menu { types: &[[F16; 2], [BF16; 2]], ..WIDE }, "_team"),
        (Menu { types: &[[F32, F16], [F32, E4M3], [BF16, E4M3]], sizes: WIDE.sizes, ..SERVING }, "_team"),
        (Menu { selects: true, most_queries: &[1, 3], ..SERVING }, "sm80_attention_64"),
        (Menu { selects: true, most_queries: &[1, 3], sizes: WIDE.sizes, ..SERVING }, "_team"),
    ];
    let gpus = gpus();
    for seed in seeds(cases.len() as u64) {
        let (menu, wanted) = &cases[seed as usize % cases.len()];
        let turn = seed as usize + seed as usize / cases.len() + 1;
        check_forward(&gpus[turn % gpus.len()], menu, wanted, seed);
    }
}

#[test]
fn products_in_8_bits_match_the_reference() {
    let has_them = |device: &&Device| {
        let Hardware::Gpu(specs) = Hardware::of(device) else { return false };
        let capabilities = specs.target.capabilities();
        capabilities.has_fp8 && capabilities.tensor_cores == TensorCores::MmaSync
    };
    let menu =
        Menu { types: &[[E4M3; 2]], sizes: &[[128, 128], [64, 64], [80, 80], [192, 128], [256, 256]], ..SERVING };
    let gpus = gpus();
    assert!(gpus.iter().any(|gpu| has_them(&gpu) || !gpu.is_emulated()), "the emulator has an Ada");
    for device in gpus.iter().filter(has_them) {
        seeds(2).for_each(|seed| check_forward(device, &menu, "sm80_attention_fp8", seed));
    }
}

#[test]
fn backward_kernels_match_the_reference() {
    let menus = [IN_F32, WIDE, Menu { types: &[[F32; 2]], ..WIDE }];
    let gpus = gpus();
    for seed in seeds(4) {
        let random = &mut Rng::with_seed(seed);
        let menu = Menu { has_gradients: true, page_sizes: &[0], ..menus[seed as usize % menus.len()] };
        let batch = menu.draw(random);
        check_backward(random, &gpus[(seed as usize + 1) % gpus.len()], &batch, &format!("seed {seed}"));
    }
}

#[test]
fn gradients_in_f32_have_its_range() {
    let mut batch = Batch::plain(F32, Side::even(1, 40, 1), Side::even(1, 50, 1), 32, Options::default());
    for loss_scale in [1e-30, 1e30] {
        batch.loss_scale = loss_scale;
        check_backward(&mut Rng::with_seed(0), &gpus()[0], &batch, &format!("d_out of {loss_scale:e}"));
    }
}

const COLUMNS: usize = 32;
const KEYS: usize = 50;

/// Runs a GPU's kernel with `wanted` in its name on row-major Q, K and V in f32, and holds it against the reference.
fn attend_in_f32(device: &Device, wanted: &str, operands: &[Vec<f32>; 3]) -> Vec<f32> {
    let layouts =
        operands.each_ref().map(|values| Strided::plain(F32, &[1, 1, values.len() / COLUMNS, COLUMNS], values));
    let cpu = Device::cpu();
    let memories = [device, &cpu].map(|device| layouts.each_ref().map(|layout| layout.upload(device)));
    let [call, host_call] = [(device, &memories[0]), (&cpu, &memories[1])].map(|(device, memory)| {
        let [q, k, v] = [0, 1, 2].map(|at| layouts[at].view(&memory[at]));
        Call::new(device, &Options::default(), &AttentionInputs::new(q, k, v)).unwrap()
    });
    let candidates = call.problem.ranked(Hardware::of(device), Scope::All).unwrap();
    let candidate = candidates.into_iter().find(|candidate| candidate.name.contains(wanted)).unwrap();
    let mut out = Tensor::zeros(device, F32, &call.output_shape()).unwrap();
    let results = call.results(device, out.view_mut(), None).unwrap();
    // SAFETY: the candidate and the results are this call's, on this device.
    unsafe { run(candidate, device, &call, &results) }.unwrap();
    let out = out.to_f32().unwrap();
    let accuracy = Accuracy::of(&host_call, &out, None, 1).unwrap();
    assert!(accuracy.is_within_bounds(), "{wanted}: {accuracy:?}");
    out
}

#[test]
fn split_operands_have_the_range_of_f32() {
    const QUERIES: usize = 9;
    let device = &gpus()[0];
    let scaled = |scales: [f32; 3]| {
        [0, 1, 2].map(|at| {
            let rows = if at == 0 { QUERIES } else { KEYS };
            Vec::from_iter(normal(at as u64, rows * COLUMNS, F32).into_iter().map(|value| scales[at] * value))
        })
    };
    for wanted in ["sm80_attention_64", "decode"] {
        attend_in_f32(device, wanted, &scaled([1e30, 1e-30, 1e30]));
        attend_in_f32(device, wanted, &scaled([1e-30, 1e30, 1e-30]));

        let [mut q, mut k, mut v] = scaled([1.0; 3]);
        // Every score of the first key is -inf, and so has no weight.
        q.iter_mut().step_by(COLUMNS).for_each(|value| *value = -1e3 * value.abs());
        k.iter_mut().step_by(COLUMNS).for_each(|value| *value *= 1e-3);
        k[0] = f32::INFINITY;
        // The last of these would round to infinity in bf16.
        v[COLUMNS..][..4].copy_from_slice(&[f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 3.4e38]);
        for row in attend_in_f32(device, wanted, &[q, k, v]).chunks(COLUMNS) {
            assert_eq!(row[..2], [f32::INFINITY, f32::NEG_INFINITY], "{wanted}");
            assert!(row[2].is_nan() && row[3..].iter().all(|value| value.is_finite()), "{wanted}: {row:?}");
        }
    }
}
