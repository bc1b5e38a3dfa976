//! Random calls with narrow and latent caches, selected keys, draft tokens and shared prefixes, on every device. Each
//! is run again with one value of each table out of range.

mod edges;
#[path = "../scenario/mod.rs"]
mod scenario;

use fastrand::Rng;
use flashcore_runtime::DType::{BF16, E4M3, E5M2, F16, F32};
use flashcore_runtime::compile::Target;
use flashcore_runtime::testing::seeds;
use flashcore_runtime::{Device, Hardware};

use self::scenario::{ANY_CALL, Batch, Menu, Side};

const NARROW: Menu = Menu {
    types: &[[BF16, E4M3], [BF16, E4M3], [F16, E4M3], [F16, E5M2], [BF16, E5M2], [E4M3, E4M3], [E4M3, E5M2]],
    sizes: &[[128, 128], [128, 128], [64, 64], [80, 80], [192, 128], [256, 256], [32, 48], [40, 24]],
    groups: &[1, 2, 4, 7],
    most_queries: &[1, 1, 4, 16, 70, 150],
    most_keys: &[40, 200, 450, 700],
    page_sizes: &[0, 0, 1, 16, 16, 48, 256],
    scales: &[None, None, None, Some(-0.05)],
    windows: &[[None; 2], [None; 2], [None; 2], [None; 2], [None; 2], [Some(70), Some(9)]],
    is_cache: true,
    ..ANY_CALL
};
const ANY_TYPE: Menu = Menu { types: &[[BF16, BF16], [F16, F16], [BF16, E4M3], [F16, E5M2], [E4M3, E4M3]], ..NARROW };
const WIDE_QUERIES: Menu = Menu { types: &[[F32, F16], [F32, BF16], [F32, E4M3], [F32, E5M2]], ..NARROW };
const ALL_IN_8_BITS: Menu = Menu { types: &[[E4M3, E4M3]], ..NARROW };
const LATENT: Menu = Menu {
    sizes: &[[576, 512], [576, 512], [288, 256], [512, 512], [320, 200], [96, 64]],
    groups: &[5, 16, 20, 64, 128],
    most_queries: &[1, 1, 2, 5],
    is_latent: true,
    ..ANY_TYPE
};
const PLAIN_LATENT: Menu = Menu { types: &[[BF16, BF16]], groups: &[32, 64, 128], ..LATENT };
const SELECTED: Menu = Menu { groups: &[1, 4, 12], most_queries: &[1, 1, 3, 20], selects: true, ..ANY_TYPE };
const SELECTED_LATENT: Menu = Menu { selects: true, ..LATENT };
const SHARED: Menu = Menu {
    most_queries: &[1, 1, 3, 40],
    most_keys: &[300],
    page_sizes: &[1, 16, 16, 32],
    shares_prefixes: true,
    ..ANY_TYPE
};
const PLAIN: Menu = Menu { types: &[[BF16, BF16], [F16, F16]], page_sizes: &[0, 16, 48], ..NARROW };
const SHARED_LATENT: Menu =
    Menu { groups: &[16], most_keys: &[300], page_sizes: &[16, 64], shares_prefixes: true, ..LATENT };
const WIDE_HEADS: Menu = Menu {
    sizes: &[[512, 512], [512, 512], [320, 288], [576, 512], [512, 64], [128, 384]],
    groups: &[1, 2, 4],
    most_queries: &[1, 4, 70, 150],
    most_keys: &[40, 200, 300],
    ..PLAIN
};
const PAIRED_LATENT: Menu =
    Menu { types: &[[BF16, E4M3], [F16, E5M2]], groups: &[128], most_queries: &[1, 2], ..LATENT };
const PROMPTS: Menu = Menu {
    types: &[[BF16, BF16], [F16, F16]],
    sizes: &[[64, 64], [128, 128], [80, 80]],
    most_queries: &[70, 130, 200],
    most_keys: &[17, 130, 200, 301],
    ..ANY_CALL
};

/// Which of a menu's batches a test is for.
type Filter = fn(&Batch) -> bool;

const ANY_BATCH: Filter = |_| true;

/// Checks the first scenario from `seed` on that `suits`, and that a kernel with `wanted` in its name serves.
fn check(device: &Device, menu: &Menu, suits: Filter, wanted: &str, seed: u64) {
    const ATTEMPTS: usize = 200;
    let random = &mut Rng::with_seed(seed);
    let label = format!("seed {seed}");
    for _ in 0..ATTEMPTS {
        let batch = menu.draw(random);
        if !suits(&batch) {
            continue;
        }
        let prepared = batch.prepare_forward(random);
        let checked = prepared.check_forward(random, device, wanted, &label);
        checked.iter().for_each(|kernel| prepared.check_faults(random, device, kernel, &label));
        if !checked.is_empty() {
            return;
        }
    }
    panic!("{label}: no kernel named {wanted} on {device}");
}

fn check_on_cpu(menus: &[Menu]) {
    let devices = [1, 3].map(|threads| Device::cpu_with_threads(threads).unwrap());
    for seed in seeds(8) {
        check(&devices[seed as usize % 2], &menus[seed as usize / 2 % menus.len()], ANY_BATCH, "", seed);
    }
}

/// Each case is a menu, and a part of the names of its kernels. Only Hopper has those of `sm90`.
fn check_on_gpus(cases: &[(Menu, &str)]) {
    check_some_on_gpus(ANY_BATCH, cases);
}

fn check_some_on_gpus(suits: Filter, cases: &[(Menu, &str)]) {
    flashcore_emulator::install();
    let gpus = Device::all().split_off(1);
    let has_own_kernels = |gpu: &&Device| match Hardware::of(gpu) {
        Hardware::Gpu(specs) => specs.target == Target::HOPPER,
        Hardware::Cpu(_) => false,
    };
    let hoppers: Vec<&Device> = gpus.iter().filter(has_own_kernels).collect();
    for seed in seeds(cases.len() as u64) {
        let (menu, wanted) = &cases[seed as usize % cases.len()];
        let turn = seed as usize + seed as usize / cases.len();
        if !wanted.starts_with("sm90") {
            check(&gpus[turn % gpus.len()], menu, suits, wanted, seed);
        } else if !hoppers.is_empty() {
            check(hoppers[turn % hoppers.len()], menu, suits, wanted, seed);
        }
    }
}

#[test]
fn narrow_caches_on_the_cpu() {
    check_on_cpu(&[NARROW, NARROW, NARROW, WIDE_QUERIES]);
}

#[test]
fn latent_caches_and_selected_keys_on_the_cpu() {
    check_on_cpu(&[LATENT, SELECTED, SELECTED, SELECTED_LATENT]);
}

#[test]
fn shared_prefixes_on_the_cpu() {
    check_on_cpu(&[SHARED, SHARED, SHARED, SHARED_LATENT]);
}

fn windowed(menu: Menu) -> Menu {
    Menu { windows: &[[Some(20), Some(9)], [Some(70), Some(9)], [Some(150), Some(9)]], has_masks: false, ..menu }
}

#[test]
fn windows_over_stale_caches_on_the_cpu() {
    check_on_cpu(&[PLAIN, NARROW, LATENT, SELECTED].map(windowed));
}

#[test]
fn windows_over_stale_caches_on_gpus() {
    let cases = [
        (PLAIN, "sm90_attention_128"),
        (PLAIN, "sm80_attention_64"),
        (NARROW, "sm90_attention_64"),
        (NARROW, "decode"),
        (ALL_IN_8_BITS, "sm90_attention_fp8"),
        (Menu { page_sizes: &[0, 16], ..PLAIN_LATENT }, "sm90_attention_latent"),
    ];
    check_on_gpus(&cases.map(|(menu, wanted)| (windowed(menu), wanted)));
}

#[test]
fn narrow_caches_on_gpus() {
    check_on_gpus(&[
        (NARROW, "sm90_attention_128"),
        (NARROW, "sm90_attention_64"),
        (NARROW, "decode"),
        (NARROW, "sm80_attention_64"),
        (WIDE_QUERIES, "decode"),
        (NARROW, "portable"),
    ]);
}

#[test]
fn hopper_widens_8_bit_caches_from_either_feed() {
    check_on_gpus(&[
        (NARROW, "sm90_attention_128x128_widened"),
        (windowed(NARROW), "sm90_attention_128x64_widened"),
        (NARROW, "sm90_attention_128x64_gathered"),
        (PAIRED_LATENT, "sm90_attention_latent_128x64_gathered"),
        (Menu { selects: true, ..PAIRED_LATENT }, "sm90_attention_latent_128x64_gathered"),
    ]);
}

#[test]
fn hopper_splits_the_columns_of_wide_heads() {
    let training = Menu { is_cache: false, ..WIDE_HEADS };
    check_on_gpus(&[
        (WIDE_HEADS, "sm90_attention_wide_64"),
        (windowed(WIDE_HEADS), "sm90_attention_wide_128"),
        (training, "sm90_attention_wide"),
    ]);
}

#[test]
fn hopper_stages_dense_masks() {
    let has_mask = |batch: &Batch| batch.extras.contains_key("mask");
    let cases = [PROMPTS, PROMPTS, PROMPTS, PLAIN].map(|menu| (menu, "sm90_attention_128"));
    check_some_on_gpus(has_mask, &[&cases[..], &[(PLAIN, "sm90_attention_64x64")]].concat());
}

#[test]
fn hopper_stages_the_output_of_wide_tiles_in_q() {
    let menu = Menu { sizes: &[[256, 256]], has_masks: false, ..PLAIN };
    check_on_gpus(&[(menu, "sm90_attention_128x80")]);
}

/// Only tiles that the scheduler finds without reading lengths are overlapped.
#[test]
fn hopper_overlaps_neighbouring_tiles() {
    fn is_even(side: &Side) -> bool {
        side.token_shape().len() == 2 && !side.has_lengths && side.valid.iter().all(|valid| valid.start == 0)
    }
    let is_plain = |batch: &Batch| is_even(&batch.queries) && is_even(&batch.keys) && batch.options.dropout == 0.0;
    let menu = Menu { groups: &[3, 4], page_sizes: &[0], has_masks: false, ..PROMPTS };
    check_some_on_gpus(is_plain, &[(menu, "sm90_attention_192x128"), (menu, "sm90_attention_128x128")]);
}

#[test]
fn products_in_8_bits_on_gpus() {
    check_on_gpus(&[(ALL_IN_8_BITS, "sm90_attention_fp8"); 2]);
}

#[test]
fn latent_caches_on_gpus() {
    check_on_gpus(&[
        (LATENT, "sm90_attention_latent"),
        (PLAIN_LATENT, "sm90_attention_latent_128"),
        (LATENT, "decode"),
    ]);
}

#[test]
fn selected_keys_on_gpus() {
    check_on_gpus(&[(SELECTED, "decode"), (SELECTED_LATENT, "sm90_attention_latent"), (SELECTED, "portable")]);
}

#[test]
fn shared_prefixes_on_gpus() {
    check_on_gpus(&[(SHARED, "sm90_attention"), (SHARED, "sm80_attention"), (SHARED_LATENT, "sm90_attention_latent")]);
}
