//! The backward pass against the f64 reference, on every device: random batches, and those that make schedules hard.
//! With random rules, the forward pass is checked too.

mod training;

use fastrand::Rng;
use flashcore_kernels::{Alignment, Layout, Options};
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::{Strided, pick, seeds};
use flashcore_runtime::{DType, Device, Hardware, Operation, Scope};
use training::{Batch, PLAIN, Side, expressions};

const DTYPES: [DType; 5] = [DType::F16, DType::F16, DType::BF16, DType::BF16, DType::F32];
const HEAD_DIMS: [[usize; 2]; 12] = [
    [64, 64],
    [64, 64],
    [128, 128],
    [128, 128],
    [80, 80],
    [96, 96],
    [192, 128],
    [192, 192],
    [256, 256],
    [40, 24],
    [7, 3],
    [320, 288],
];

fn one_of<T: Copy>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())]
}

fn one_in(random: &mut Rng, odds: u32) -> bool {
    random.u32(..odds) == 0
}

fn draw_side(random: &mut Rng, sequences: usize, most_rows: usize, heads: usize, is_packed: bool) -> Side {
    let mut side = Side::even(sequences, most_rows, heads);
    if is_packed {
        let mut lengths: Vec<usize> = (0..sequences).map(|_| random.usize(..=most_rows)).collect();
        lengths[random.usize(..sequences)] = most_rows;
        side = Side::packed(&lengths, one_of(random, &[0, 5]), heads);
    }
    if one_in(random, 5) {
        side.valid.iter_mut().for_each(|valid| valid.end = random.usize(..=valid.end));
    }
    side
}

fn draw_options(random: &mut Rng) -> Options {
    Options {
        layout: one_of(random, &[Layout::Bhsd, Layout::Bshd]),
        scale: one_of(random, &[None, None, None, None, Some(0.0), Some(-0.2), Some(0.5)]),
        softcap: one_of(random, &[0.0, 0.0, 0.0, 5.0]),
        causal: random.bool(),
        window: one_of(random, &[[None; 2], [None; 2], [None; 2], [Some(20), None], [Some(150), Some(9)]]),
        alignment: Some(one_of(random, &[Alignment::TopLeft, Alignment::BottomRight])),
        batch_invariant: one_in(random, 8),
        dropout: one_of(random, &[0.0, 0.0, 0.0, 0.3]),
        ..Options::default()
    }
}

/// A mask over blocks of this size that hides about a third of them, and is broadcast along some axes.
fn draw_mask(random: &mut Rng, batch: &Batch, dtype: DType, [rows, columns]: [usize; 2]) -> Strided {
    let Batch { queries, keys, .. } = batch;
    let full = [queries.room.len(), queries.heads, queries.longest().div_ceil(rows), keys.longest().div_ceil(columns)];
    let shape = full.map(|extent| if one_in(random, 3) { 1 } else { extent });
    let hidden = if dtype == DType::Bool { 0.0 } else { f32::NEG_INFINITY };
    let mut values = normal(random.u64(..), shape.iter().product(), batch.dtype);
    values.iter_mut().filter(|value| **value < -0.4).for_each(|value| *value = hidden);
    Strided::random(random, dtype, &shape, &values)
}

fn draw(random: &mut Rng) -> Batch {
    let sequences = random.usize(1..4);
    let kv_heads = random.usize(1..3);
    let heads = kv_heads * one_of(random, &[1, 1, 2, 3]);
    let is_packed = one_in(random, 3);
    let most_queries = one_of(random, &[1, 70, 130, 200, 330]);
    let most_keys = one_of(random, &[1, 17, 130, 200, 400]);
    let queries = draw_side(random, sequences, most_queries, heads, is_packed);
    let mut keys = draw_side(random, sequences, most_keys, kv_heads, is_packed);
    if one_in(random, 6) {
        keys.valid.iter_mut().for_each(|valid| valid.start = random.usize(..=valid.end));
    }
    let mut batch = Batch::plain(one_of(random, &DTYPES), queries, keys, 0, draw_options(random));
    batch.head_dims = one_of(random, &HEAD_DIMS);
    // One odd tensor among so many takes a call off its best kernel, so half of the batches have none.
    batch.lay = if random.bool() { PLAIN } else { Strided::random };
    batch.has_d_lse = one_in(random, 3);
    if one_in(random, 3) {
        let dtype = one_of(random, &[DType::Bool, DType::F32, batch.dtype]);
        batch.mask_gradient = dtype != DType::Bool && !one_in(random, 4);
        batch.extras.insert("mask", draw_mask(random, &batch, dtype, [1, 1]));
    }
    if one_in(random, 4) {
        batch.mask_block = one_of(random, &[[16, 16], [64, 128], [1, 50]]);
        batch.extras.insert("block_mask", draw_mask(random, &batch, DType::Bool, batch.mask_block));
    }
    for name in ["alibi_slopes", "sinks"] {
        let per_head: Vec<f32> = (0..heads).map(|_| random.f32() / 4.0).collect();
        if one_in(random, 5) {
            batch.extras.insert(name, Strided::plain(DType::F32, &[heads], &per_head));
        }
    }
    batch
}

fn check_random(device: &Device, seed: u64, has_rules: bool) {
    let random = &mut Rng::with_seed(seed);
    let mut batch = draw(random);
    if has_rules {
        let (rules, tables) = expressions::draw(random, batch.dtype);
        batch.options.rules = Some(rules);
        batch.tables = tables;
        batch.table_gradients = expressions::FLOAT_TABLES.into_iter().filter(|_| random.bool()).collect();
        // A lone key's weight is 1 whatever its score. The gradients are then 0, and have no size to hold an error against.
        if batch.keys.valid.iter().all(|keys| keys.len() <= 1) {
            batch.table_gradients.clear();
        }
        // The reference cannot sample a table's gradient, and would take long over wide heads.
        if !batch.table_gradients.is_empty() && !device.is_cuda() {
            batch.head_dims = batch.head_dims.map(|columns| columns.min(16));
        }
    }
    let prepared = batch.prepare(random);
    let scope = if device.is_cuda() { Scope::All } else { Scope::Defaults };
    if has_rules {
        prepared.check_forward(random, device, scope, &format!("seed {seed}"));
    }
    let memory = prepared.upload(device);
    let captures = prepared.captures(&memory);
    let call = prepared.call(device, &memory, &captures);
    for candidate in pick(random, device, call.problem.candidates(Hardware::of(device), scope).unwrap()) {
        let context = format!("seed {seed}, {} on {device}", candidate.name);
        prepared.assert_accurate(&prepared.run(random, device, &call, candidate), &context);
    }
}

fn gpus() -> Vec<Device> {
    flashcore_emulator::install();
    Device::all().split_off(1)
}

/// Checks the default kernel of each device, and gives its gradients.
fn check_everywhere(batch: &Batch) -> Vec<Vec<Vec<f32>>> {
    let random = &mut Rng::with_seed(0);
    let prepared = batch.prepare(random);
    let check = |device: &Device| {
        let memory = prepared.upload(device);
        let captures = prepared.captures(&memory);
        let call = prepared.call(device, &memory, &captures);
        let best = call.problem.ranked(Hardware::of(device), Scope::Defaults).unwrap().remove(0);
        let context = format!("{} on {device}", best.name);
        let gradients = prepared.run(random, device, &call, best);
        prepared.assert_accurate(&gradients, &context);
        gradients
    };
    gpus().iter().chain([&Device::cpu()]).map(check).collect()
}

fn causal() -> Options {
    Options { causal: true, alignment: Some(Alignment::BottomRight), ..Options::default() }
}

#[test]
fn cpu_kernels_match_the_reference() {
    let devices = [1, 3].map(|threads| Device::cpu_with_threads(threads).unwrap());
    seeds(16).for_each(|seed| check_random(&devices[seed as usize % 2], seed, false));
}

#[test]
fn gpu_kernels_match_the_reference() {
    let gpus = gpus();
    seeds(9).for_each(|seed| check_random(&gpus[seed as usize % gpus.len()], seed, false));
}

#[test]
fn random_rules_match_the_reference_on_the_cpu() {
    let devices = [1, 3].map(|threads| Device::cpu_with_threads(threads).unwrap());
    seeds(12).for_each(|seed| check_random(&devices[seed as usize % 2], seed, true));
}

#[test]
fn random_rules_match_the_reference_on_gpus() {
    let gpus = gpus();
    seeds(6).for_each(|seed| check_random(&gpus[seed as usize % gpus.len()], seed, true));
}

#[test]
fn long_key_tiles_are_cut_by_heads_and_by_rows() {
    let many_heads = Batch::plain(DType::F16, Side::even(1, 300, 14), Side::even(1, 300, 1), 32, causal());
    let few_keys = Batch::plain(DType::F16, Side::even(1, 2500, 1), Side::even(1, 150, 1), 32, Options::default());
    check_everywhere(&many_heads);
    check_everywhere(&few_keys);
}

#[test]
fn a_narrow_head_leaves_some_warps_without_a_square() {
    check_everywhere(&Batch::plain(DType::BF16, Side::even(1, 300, 1), Side::even(1, 40, 1), 16, Options::default()));
}

#[test]
fn more_sequences_than_one_sort_takes() {
    let lengths: Vec<usize> = (0..270).map(|index| if index % 90 == 7 { 140 } else { index % 3 }).collect();
    let side = Side::packed(&lengths, 3, 1);
    check_everywhere(&Batch::plain(DType::F16, side.clone(), side, 32, causal()));
}

#[test]
fn an_empty_side_gives_zeros() {
    for [sequences, queries, keys] in [[2, 0, 5], [2, 5, 0], [0, 5, 5]] {
        let batch =
            Batch::plain(DType::F16, Side::even(sequences, queries, 1), Side::even(sequences, keys, 1), 32, causal());
        assert!(check_everywhere(&batch).iter().flatten().flatten().all(|&value| value == 0.0));
    }
    let no_sequences = Side::packed(&[], 4, 1);
    check_everywhere(&Batch::plain(DType::F16, no_sequences.clone(), no_sequences, 32, causal()));
}

#[test]
fn a_row_that_a_finite_mask_hides_whole_weighs_its_keys_equally() {
    const KEYS: usize = 150;
    let mut batch = Batch::plain(DType::BF16, Side::even(1, 1, 1), Side::even(1, KEYS, 1), 32, Options::default());
    batch.extras.insert("mask", Strided::plain(DType::F32, &[1, KEYS], &[f32::MIN; KEYS]));
    let mut flat = Batch::plain(DType::BF16, Side::even(1, 1, 1), Side::even(1, KEYS, 1), 32, Options::default());
    flat.options.scale = Some(0.0);
    flat.extras.insert("mask", Strided::plain(DType::F32, &[1, KEYS], &[0.0; KEYS]));
    for (hidden, flat) in check_everywhere(&batch).iter().zip(check_everywhere(&flat)) {
        assert_eq!(hidden[2], flat[2], "d_v");
    }
}
