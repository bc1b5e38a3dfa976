//! The backward pass against the f64 reference, on every device: random batches, and those that make schedules hard.
//! With random rules, the forward pass is checked too.

mod scenario;

use fastrand::Rng;
use flashcore_kernels::rules::{Bool, Float, RuleBuilder, Table};
use flashcore_kernels::{Alignment, Options};
use flashcore_runtime::compile::Target;
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::{Strided, pick, seeds};
use flashcore_runtime::{DType, Device, Hardware, Operation, Result, Scope};
use scenario::{ANY_CALL, Batch, Menu, Prepared, Side, expressions};

const TRAINING: Menu = Menu {
    groups: &[1, 1, 2, 3],
    most_queries: &[1, 70, 130, 200, 330],
    most_keys: &[1, 17, 130, 200, 400],
    page_sizes: &[0],
    has_gradients: true,
    ..ANY_CALL
};

fn check_random(device: &Device, seed: u64, has_rules: bool) {
    let random = &mut Rng::with_seed(seed);
    let mut batch = TRAINING.draw(random);
    if has_rules {
        let (rules, tables) = expressions::draw(random, batch.dtype);
        batch.options.rules = Some(rules);
        batch.tables = tables;
        batch.table_gradients = expressions::FLOAT_TABLES.into_iter().filter(|_| random.bool()).collect();
        // The reference cannot sample a table's gradient, and would take long over wide heads.
        if !batch.table_gradients.is_empty() && !device.is_cuda() {
            batch.head_dims = batch.head_dims.map(|columns| columns.min(16));
        }
    }
    let prepared = batch.prepare(random);
    let scope = if device.is_cuda() { Scope::All } else { Scope::Defaults };
    if has_rules {
        prepared.check_forward(random, device, "", &format!("seed {seed}"));
    }
    let memory = prepared.upload(device);
    let captures = prepared.captures(&memory);
    let call = prepared.call(device, &memory, &captures);
    for candidate in pick(random, device, call.problem.candidates(Hardware::of(device), scope).unwrap()) {
        let context = format!("seed {seed}, {} on {device}", candidate.name);
        let (gradients, outcome) = prepared.run(random, device, &call, candidate);
        outcome.expect(&context);
        prepared.assert_accurate(&gradients, &context);
    }
}

fn gpus() -> Vec<Device> {
    flashcore_emulator::install();
    Device::all().split_off(1)
}

fn devices() -> Vec<Device> {
    gpus().into_iter().chain([Device::cpu()]).collect()
}

/// The default kernel of each device, and the portable one of each kind of device, by the ends of their names.
fn kernels() -> Vec<(Device, &'static str)> {
    let portable = [gpus().remove(0), Device::cpu()].map(|device| (device, "portable"));
    devices().into_iter().map(|device| (device, "")).chain(portable).collect()
}

/// Runs the best of a device's kernels whose names end so.
fn run_best(prepared: &Prepared, device: &Device, suffix: &str) -> (Vec<Vec<f32>>, Result<()>) {
    let memory = prepared.upload(device);
    let captures = prepared.captures(&memory);
    let call = prepared.call(device, &memory, &captures);
    let scope = if suffix.is_empty() { Scope::Defaults } else { Scope::All };
    let candidates = call.problem.ranked(Hardware::of(device), scope).unwrap();
    let best = candidates.into_iter().find(|candidate| candidate.name.ends_with(suffix)).unwrap();
    prepared.run(&mut Rng::with_seed(0), device, &call, best)
}

fn check_best(prepared: &Prepared, device: &Device, suffix: &str) -> Vec<Vec<f32>> {
    let (gradients, outcome) = run_best(prepared, device, suffix);
    outcome.unwrap();
    prepared.assert_accurate(&gradients, &format!("{device} {suffix}"));
    gradients
}

fn prepare(batch: &Batch) -> Prepared<'_> {
    batch.prepare(&mut Rng::with_seed(0))
}

/// Checks the default kernel of each device, and gives its gradients.
fn check_everywhere(batch: &Batch) -> Vec<Vec<Vec<f32>>> {
    let prepared = prepare(batch);
    devices().iter().map(|device| check_best(&prepared, device, "")).collect()
}

/// One sequence and one head of 32 columns.
fn single(dtype: DType, queries: usize, keys: usize, options: Options) -> Batch {
    Batch::plain(dtype, Side::even(1, queries, 1), Side::even(1, keys, 1), 32, options)
}

/// Gives a batch rules that capture one table.
fn set_rules(
    batch: &mut Batch,
    table: &[f32],
    define: impl for<'b> Fn(&'b RuleBuilder, Table<'b>) -> (Option<Float<'b>>, Option<Bool<'b>>),
) {
    let rule = RuleBuilder::new();
    // Every batch with rules passes these.
    let _ = (rule.int_scalar(), rule.float_scalar());
    let (score, mask) = define(&rule, rule.table(DType::F32, 1));
    batch.options.rules = Some(rule.build(score, mask).unwrap());
    batch.tables = vec![Strided::plain(DType::F32, &[table.len()], table)];
}

/// The rule adds each query's entry of the table to its scores.
fn add_to_rows(batch: &mut Batch, offsets: &[f32]) {
    set_rules(batch, offsets, |rule, table| (Some(rule.score() + table.float_at(&[rule.query()])), None));
}

fn causal() -> Options {
    Options { causal: true, alignment: Some(Alignment::BottomRight), ..Options::default() }
}

#[test]
fn cpu_kernels_match_the_reference() {
    let devices = [1, 3].map(|threads| Device::cpu_with_threads(threads).unwrap());
    seeds(16).for_each(|seed| check_random(&devices[seed as usize % 2], seed, false));
}

/// Enough threads that every kind of split is taken.
const MANY_THREADS: usize = 40;

#[test]
fn short_sequences_match_the_reference_on_the_cpu() {
    let short = Menu {
        groups: &[1, 1, 2, 5],
        most_queries: &[1, 2, 7, 17, 33, 49, 65],
        most_keys: &[1, 3, 16, 31, 49, 64, 130],
        ..TRAINING
    };
    let devices = [1, 2, MANY_THREADS].map(|threads| Device::cpu_with_threads(threads).unwrap());
    for seed in seeds(48) {
        let random = &mut Rng::with_seed(seed);
        let batch = short.draw(random);
        check_on_the_cpu(&batch.prepare(random), &devices[seed as usize % devices.len()]);
    }
}

/// Checks the kernel of each instruction set and packing, and that a second run gives the same bits.
fn check_on_the_cpu(prepared: &Prepared, device: &Device) {
    let memory = prepared.upload(device);
    let captures = prepared.captures(&memory);
    let call = prepared.call(device, &memory, &captures);
    let candidates = || call.problem.candidates(Hardware::of(device), Scope::Defaults).unwrap();
    for (first, second) in candidates().into_iter().zip(candidates()).filter(|(first, _)| first.name != "portable") {
        let context = format!("{} on {device}", first.name);
        let [first, second] = [first, second].map(|candidate| {
            let (gradients, outcome) = prepared.run(&mut Rng::with_seed(0), device, &call, candidate);
            outcome.expect(&context);
            gradients
        });
        prepared.assert_accurate(&first, &context);
        assert!(first == second, "{context}: two runs differ");
    }
}

#[test]
fn one_kv_head_is_split_by_queries_and_by_keys_on_the_cpu() {
    let device = Device::cpu_with_threads(MANY_THREADS).unwrap();
    for [queries, heads, keys] in [[1, 4, 3000], [1500, 1, 5], [200, 1, 200], [150, 3, 400]] {
        for (dtype, options) in [(DType::F32, causal()), (DType::BF16, Options::default())] {
            let mut batch = Batch::plain(dtype, Side::even(1, queries, heads), Side::even(1, keys, 1), 32, options);
            batch.extras.insert("sinks", Strided::plain(DType::F32, &[heads], &[0.5, -1.0, 2.0, 0.0][..heads]));
            check_on_the_cpu(&prepare(&batch), &device);
        }
    }
}

#[test]
fn a_long_sequence_among_short_ones_gets_all_threads_on_the_cpu() {
    let side = Side::packed(&[3, 0, 450, 20, 1], 7, 1);
    let batch = Batch::plain(DType::F16, side.clone(), side, 32, causal());
    check_on_the_cpu(&prepare(&batch), &Device::cpu_with_threads(3).unwrap());
}

#[test]
fn a_mask_that_broadcasts_along_any_axes_gets_its_gradient_on_the_cpu() {
    const SCORES: [usize; 4] = [3, 4, 35, 70];
    let devices = [2, MANY_THREADS].map(|threads| Device::cpu_with_threads(threads).unwrap());
    let [sequences, heads, queries, keys] = SCORES;
    for broadcast_axes in 0..16_usize {
        let shape: [usize; 4] =
            std::array::from_fn(|axis| if broadcast_axes >> axis & 1 == 1 { 1 } else { SCORES[axis] });
        let variant = broadcast_axes.count_ones() as usize;
        let dtype = [DType::F32, DType::BF16][variant % 2];
        let sides = (Side::even(sequences, queries, heads), Side::even(sequences, keys, 2));
        let mut batch = Batch::plain(dtype, sides.0, sides.1, 16, Options::default());
        let biases = normal(0, shape.iter().product(), DType::F32);
        batch.extras.insert("mask", Strided::plain(DType::F32, &shape, &biases));
        batch.mask_gradient = true;
        let prepared = prepare(&batch);
        for device in &devices {
            check_best(&prepared, device, "");
        }
    }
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
fn causal_heads_beyond_l2_take_their_key_tiles_in_both_orders() {
    check_everywhere(&Batch::plain(DType::F16, Side::even(1, 300, 24), Side::even(1, 300, 6), 32, causal()));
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
fn a_lone_key_in_f32_leaves_only_the_rounding_of_its_sums() {
    let batch = Batch::plain(DType::F32, Side::even(2, 70, 2), Side::even(2, 1, 1), 256, Options::default());
    for seed in seeds(4) {
        let prepared = batch.prepare(&mut Rng::with_seed(seed));
        for device in devices() {
            check_best(&prepared, &device, "");
        }
    }
}

/// From too small to matter in any type, to so large that no digit is left for a score.
const OFFSETS: [f32; 10] = [0.0, -300.0, -1e4, -65504.0, 1e6, -1e7, -1e8, -2.6e8, -1e9, f32::MIN];

#[test]
fn a_row_that_a_finite_mask_hides_whole_weighs_its_keys_equally() {
    const KEYS: usize = 150;
    for dtype in [DType::F16, DType::F32] {
        let mut batch = single(dtype, OFFSETS.len(), KEYS, Options { scale: Some(0.0), ..Options::default() });
        batch.extras.insert("mask", Strided::plain(DType::F32, &[OFFSETS.len(), 1], &OFFSETS));
        let d_out = column_sums(&prepare(&batch).values("d_out"));
        let tolerance = if dtype == DType::F32 { 1e-5 } else { 1e-2 };
        for gradients in check_everywhere(&batch) {
            for (d_v, d_out) in gradients[2].iter().zip(d_out.iter().cycle()) {
                assert!((d_v * KEYS as f32 - d_out).abs() < tolerance, "{dtype}: {d_v} is no equal share of {d_out}");
            }
        }
    }
}

fn column_sums(rows: &[f32]) -> Vec<f32> {
    (0..32).map(|column| rows[column..].iter().step_by(32).sum()).collect()
}

/// However its logits were rounded, each row's weights add up to 1. The keys' `d_v` then add up to the queries' `d_out`.
fn assert_weights_add_up(batch: &Batch, devices: &[Device]) {
    let prepared = prepare(batch);
    let d_out = column_sums(&prepared.values("d_out"));
    for device in devices {
        for (d_v, d_out) in column_sums(&check_best(&prepared, device, "")[2]).iter().zip(&d_out) {
            assert!((d_v - d_out).abs() < 0.02, "{device}: {d_v} against {d_out}");
        }
    }
}

#[test]
fn weights_add_up_whatever_makes_lse_large() {
    let mut by_rule = single(DType::F16, OFFSETS.len(), 150, Options::default());
    add_to_rows(&mut by_rule, &OFFSETS);
    assert_weights_add_up(&by_rule, &devices());

    // The first queries stand far before the first key.
    let bottom_right = Options { alignment: Some(Alignment::BottomRight), ..Options::default() };
    let mut by_alibi = single(DType::F16, 150, 20, bottom_right);
    by_alibi.extras.insert("alibi_slopes", Strided::plain(DType::F32, &[1], &[1e5]));
    assert_weights_add_up(&by_alibi, &devices());

    for scale in [1e3, 1e6, 1e9] {
        let by_scores = single(DType::F32, 50, 150, Options { scale: Some(scale), ..Options::default() });
        assert_weights_add_up(&by_scores, &[Device::cpu()]);
    }
}

#[test]
fn keys_outside_the_call_keep_their_share_of_a_large_lse() {
    let mut batch = single(DType::F16, OFFSETS.len(), 150, Options::default());
    add_to_rows(&mut batch, &[-1e4; OFFSETS.len()]);
    batch.table_gradients = vec![0];
    let mut prepared = prepare(&batch);
    prepared.raise_lse(4_f32.ln());
    let d_out = column_sums(&prepared.values("d_out"));
    for (device, suffix) in kernels() {
        for (d_v, d_out) in column_sums(&check_best(&prepared, &device, suffix)[2]).iter().zip(&d_out) {
            assert!((d_v - d_out / 4.0).abs() < 0.01, "{device} {suffix}: {d_v} is no quarter of {d_out}");
        }
    }
}

#[test]
fn a_large_sink_shares_a_row_with_keys_as_large() {
    let mut batch = single(DType::F16, 3, 70, Options { scale: Some(0.0), ..Options::default() });
    let gradients = [0.0, -1e8].map(|offset| {
        batch.extras.insert("mask", Strided::plain(DType::F32, &[1, 1], &[offset]));
        batch.extras.insert("sinks", Strided::plain(DType::F32, &[1], &[offset]));
        check_everywhere(&batch)
    });
    for (flat, large) in gradients[0].iter().zip(&gradients[1]) {
        assert!((flat[3][0] - large[3][0]).abs() < 1e-3 * flat[3][0].abs(), "{:?} against {:?}", large[3], flat[3]);
    }
}

#[test]
fn a_tables_gradient_has_the_range_of_f32() {
    let mut batch = single(DType::BF16, 40, 70, Options::default());
    set_rules(&mut batch, &[0.01, 0.0], |rule, table| {
        let distance = (rule.query() - rule.key()).abs().to_float();
        (Some(rule.score() - table.float_at(&[rule.head()]) * distance), None)
    });
    batch.table_gradients = vec![0];
    for (device, unscaled) in devices().iter().zip(check_everywhere(&batch)) {
        // These put the terms at all places in the sums' digits.
        let powers_of_two = (-80..=100).step_by(12).map(|exponent| 2_f32.powi(exponent));
        for scale in powers_of_two.chain([f32::INFINITY, f32::NAN]) {
            batch.loss_scale = scale;
            let d_table = &run_best(&prepare(&batch), device, "").0[3];
            if scale.is_finite() {
                assert_eq!(d_table[0], scale * unscaled[3][0], "{device}");
            } else {
                assert!(!d_table[0].is_finite(), "{device}");
            }
            assert_eq!(d_table[1], 0.0, "no score reads it");
        }
    }
}

#[test]
fn what_is_added_to_a_whole_row_gets_only_the_gradient_of_lse() {
    const QUERIES: usize = 40;
    let mut batch = single(DType::BF16, QUERIES, 70, Options { dropout: 0.3, ..Options::default() });
    batch.has_d_lse = true;
    batch.extras.insert("mask", Strided::plain(DType::F32, &[QUERIES, 1], &[0.5; QUERIES]));
    batch.mask_gradient = true;
    add_to_rows(&mut batch, &[0.25; QUERIES]);
    batch.table_gradients = vec![0];
    let prepared = prepare(&batch);
    let d_lse = prepared.values("d_lse");
    for (device, suffix) in kernels() {
        // With the delta that the rounded `out` gives, they would be off by a hundred times as much.
        for gradient in &check_best(&prepared, &device, suffix)[3..] {
            assert!(
                gradient.iter().zip(&d_lse).all(|(found, exact)| (found - exact).abs() < 2e-5),
                "{device} {suffix}"
            );
        }
    }
}

#[test]
fn keys_outside_all_windows_may_hold_anything() {
    for alignment in [Alignment::TopLeft, Alignment::BottomRight] {
        let options = Options { window: [Some(20), Some(3)], alignment: Some(alignment), ..Options::default() };
        check_everywhere(&single(DType::F16, 41, 200, options));
    }
}

#[test]
fn keys_behind_any_mask_may_hold_anything() {
    const KEYS: usize = 150;
    let mut batch = single(DType::BF16, 41, KEYS, Options { softcap: 5.0, ..Options::default() });
    let biases: Vec<f32> = (0..KEYS).map(|key| if key % 5 == 1 { f32::NEG_INFINITY } else { 0.0 }).collect();
    batch.extras.insert("mask", Strided::plain(DType::F32, &[1, KEYS], &biases));
    batch.mask_gradient = true;
    batch.mask_block = [30, 30];
    // The last queries see no key at all.
    let blocks = [[1.0, 0.0, 1.0, 1.0, 1.0], [0.0; 5]];
    batch.extras.insert("block_mask", Strided::plain(DType::Bool, &[2, 5], blocks.as_flattened()));
    set_rules(&mut batch, &[0.0], |rule, _| (None, Some(!(rule.key() % 7).equals(3))));
    batch.is_ruled_out = |key| key % 7 == 3;
    let prepared = prepare(&batch);
    for (device, suffix) in kernels() {
        check_best(&prepared, &device, suffix);
    }
}

#[test]
fn a_sequence_with_a_bad_length_gets_nan_on_a_gpu() {
    const ROWS: usize = 20;
    for (name, entries, side) in [
        ("kv_lens", &[ROWS, 99][..], Side::even(2, ROWS, 1)),
        ("cu_seqlens_k", &[0, ROWS, 99], Side::packed(&[ROWS; 2], 0, 1)),
    ] {
        let batch = Batch::plain(DType::F16, side.clone(), side, 32, Options::default());
        let mut prepared = prepare(&batch);
        prepared.set_table(name, entries);
        for (device, suffix) in kernels().into_iter().filter(|(device, _)| device.is_cuda()) {
            let (gradients, outcome) = run_best(&prepared, &device, suffix);
            assert!(outcome.unwrap_err().to_string().contains(name));
            for gradient in gradients {
                let (good, bad) = gradient.split_at(ROWS * 32);
                assert!(good.iter().all(|value| value.is_finite()), "{name}, {device} {suffix}");
                assert!(bad.iter().all(|value| value.is_nan()), "{name}, {device} {suffix}");
            }
        }
    }
}

#[test]
fn hopper_has_a_form_whose_products_take_whole_swizzled_rows() {
    let is_hopper =
        |device: &Device| matches!(Hardware::of(device), Hardware::Gpu(specs) if specs.target == Target::HOPPER);
    for head_dim in [80, 96] {
        let batch = Batch::plain(DType::F16, Side::even(1, 100, 1), Side::even(1, 150, 1), head_dim, causal());
        for device in gpus().into_iter().filter(is_hopper) {
            check_best(&prepare(&batch), &device, "_padded");
        }
    }
}
