//! What the CPU's kernels promise beyond the random problems of `properties.rs`.

use flashcore_kernels::reference::Accuracy;
use flashcore_kernels::{Alignment, AttentionInputs, Call, Layout, MergeCall, Options};
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::{is_full, run};
use flashcore_runtime::{DType, Device, Hardware, Operation, PORTABLE, Scope, Tensor};

const HIDDEN: f32 = f32::NEG_INFINITY;

fn tensor(dtype: DType, shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_f32(&Device::cpu(), dtype, values, shape).unwrap()
}

fn random(seed: u64, dtype: DType, shape: &[usize]) -> Tensor {
    tensor(dtype, shape, &normal(seed, shape.iter().product(), dtype))
}

fn matrix(rows: usize, columns: usize, entry: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    (0..rows * columns).map(|at| entry(at / columns, at % columns)).collect()
}

struct Outcome {
    kernel: String,
    out: Vec<f32>,
    lse: Vec<f32>,
}

/// Runs each tuned kernel whose name is `wanted`.
fn outcomes(device: &Device, options: &Options, inputs: &AttentionInputs, wanted: fn(&str) -> bool) -> Vec<Outcome> {
    let call = Call::new(device, options, inputs).unwrap();
    let shape = call.output_shape();
    let mut outcomes = Vec::new();
    for candidate in call.problem.candidates(Hardware::of(device), Scope::Defaults).unwrap() {
        let kernel = candidate.name.clone();
        if kernel == PORTABLE || !wanted(&kernel) {
            continue;
        }
        let mut out = Tensor::zeros(device, call.dtype(), &shape).unwrap();
        let mut lse = Tensor::zeros(device, DType::F32, &shape[..shape.len() - 1]).unwrap();
        let results = call.results(device, out.view_mut(), Some(lse.view_mut())).unwrap();
        // SAFETY: the candidate and the results are this call's, on this device.
        unsafe { run(candidate, device, &call, &results) }.unwrap();
        outcomes.push(Outcome { kernel, out: out.to_f32().unwrap(), lse: lse.to_f32().unwrap() });
    }
    assert!(!outcomes.is_empty());
    outcomes
}

/// The kernels that a release build has. The wider ones in software are too slow for large problems.
fn is_shipped(kernel: &str) -> bool {
    !kernel.starts_with("software256") && !kernel.starts_with("software512")
}

fn is_best(kernel: &str) -> bool {
    let device = Device::cpu();
    matches!(Hardware::of(&device), Hardware::Cpu(cpu) if kernel.starts_with(cpu.isas()[0].name()))
}

#[track_caller]
fn assert_accurate(what: &str, device: &Device, options: &Options, inputs: &AttentionInputs) {
    // A prime, so that the rows which are checked fall in every lane.
    const ROW_STRIDE: usize = 5;
    let call = Call::new(device, options, inputs).unwrap();
    for Outcome { kernel, out, lse } in outcomes(device, options, inputs, is_shipped) {
        let accuracy = Accuracy::of(&call, &out, Some(&lse), ROW_STRIDE).unwrap();
        assert!(accuracy.is_within_bounds(), "{what}, {kernel}: {accuracy:?}");
    }
}

/// Random masks have only partial tiles. These have empty, full and faint ones too.
#[test]
fn masks_with_structure_match_the_reference() {
    const KEYS: usize = 270;
    type Pattern = fn(usize, usize) -> bool;
    let patterns: [(&str, Pattern); 4] = [
        ("right padding", |_, key| key < 130),
        ("left padding and causality", |query, key| (70..=2 * query + 60).contains(&key)),
        ("documents", |query, key| query / 40 == key / 100),
        ("a first key and a band", |query, key| key == 0 || (key + query).abs_diff(250) < 20),
    ];
    let device = Device::cpu_with_threads(2).unwrap();
    let skipped = tensor(DType::I32, &[2], &[0.0, 37.0]);
    for (seed, (name, sees)) in (0..).zip(patterns) {
        let dtype = [DType::F32, DType::BF16][seed as usize % 2];
        let [k, v] = [1, 2].map(|at| random(seed + at, dtype, &[2, 1, KEYS, 16]));
        let kinds = [(DType::Bool, 1.0, 0.0), (dtype, 0.0, HIDDEN), (dtype, 0.0, -1e4), (DType::F32, 0.0, f32::MIN)];
        for (mask_type, shown, hidden) in kinds {
            for (heads, queries) in [(1, 101), (3, 2)] {
                let q = random(seed, dtype, &[2, heads, queries, 16]);
                let entries = matrix(queries, KEYS, |query, key| if sees(query, key) { shown } else { hidden });
                let mask = tensor(mask_type, &[queries, KEYS], &entries);
                let inputs = AttentionInputs::new(&q, &k, &v).mask(&mask).kv_starts(&skipped);
                assert_accurate(&format!("{name}, {queries} queries, {hidden}"), &device, &Options::default(), &inputs);
            }
        }
    }
}

/// A weight of 0 times NaN is NaN, so a tile that was multiplied would show.
#[test]
fn hidden_and_outweighed_tiles_are_never_multiplied() {
    let device = Device::cpu();
    let q = random(1, DType::F32, &[1, 1, 60, 8]);
    let k = random(2, DType::F32, &[1, 1, 256, 8]);
    let is_shown = |key: usize| !(64..192).contains(&key);
    let v = tensor(DType::F32, &[1, 1, 256, 8], &matrix(256, 8, |key, _| if is_shown(key) { 0.0 } else { f32::NAN }));
    for (mask_type, shown, hidden) in [(DType::Bool, 1.0, 0.0), (DType::F32, 0.0, HIDDEN), (DType::F32, 0.0, -1e4)] {
        let mask = tensor(mask_type, &[60, 256], &matrix(60, 256, |_, key| if is_shown(key) { shown } else { hidden }));
        let inputs = AttentionInputs::new(&q, &k, &v).mask(&mask);
        for Outcome { kernel, out, .. } in outcomes(&device, &Options::default(), &inputs, |_| true) {
            assert_eq!(out, [0.0; 60 * 8], "{kernel}, {hidden}");
        }
    }
}

#[test]
fn a_score_that_outgrows_a_low_bias_counts() {
    for dtype in [DType::F32, DType::BF16] {
        let q = tensor(dtype, &[1, 1, 20, 1], &[128.0; 20]);
        let k = tensor(dtype, &[1, 1, 128, 1], &matrix(128, 1, |key, _| if key == 100 { 128.0 } else { 0.0 }));
        let v = tensor(dtype, &[1, 1, 128, 1], &matrix(128, 1, |key, _| key as f32));
        let mask = tensor(dtype, &[128], &matrix(1, 128, |_, key| if key < 64 { 0.0 } else { -1e4 }));
        let inputs = AttentionInputs::new(&q, &k, &v).mask(&mask);
        for Outcome { kernel, out, .. } in outcomes(&Device::cpu(), &Options::default(), &inputs, |_| true) {
            assert_eq!(out, [100.0; 20], "{kernel}");
        }
    }
}

#[test]
fn a_nan_query_gives_nan_in_its_row_alone() {
    for (dtype, queries) in [(DType::F32, 2), (DType::F32, 20), (DType::BF16, 20)] {
        let values = matrix(queries, 4, |query, _| if query == 1 { f32::NAN } else { 1.0 });
        let q = tensor(dtype, &[1, 1, queries, 4], &values);
        let cache = random(1, dtype, &[1, 1, 70, 4]);
        let inputs = AttentionInputs::new(&q, &cache, &cache);
        for Outcome { kernel, out, .. } in outcomes(&Device::cpu(), &Options::default(), &inputs, |_| true) {
            assert!(out.iter().zip(&values).all(|(out, query)| out.is_nan() == query.is_nan()), "{kernel}");
        }
    }
}

/// With many threads, keys are split, and a token's heads are shared out in other ways.
#[test]
fn any_number_of_threads_matches_the_reference() {
    let options =
        Options { layout: Layout::Bshd, causal: true, alignment: Some(Alignment::BottomRight), ..Options::default() };
    let [k, v] = [1, 2].map(|seed| random(seed, DType::BF16, &[2, 2100, 6, 16]));
    let kv_lens = tensor(DType::I32, &[2], &[2100.0, 300.0]);
    let sinks = random(3, DType::F32, &[12]);
    for threads in [2, 7, 48] {
        let device = Device::cpu_with_threads(threads).unwrap();
        for (queries, q_lens) in [(1, [1.0, 1.0]), (3, [0.0, 3.0]), (6, [6.0, 2.0])] {
            let q = random(4, DType::BF16, &[2, queries, 12, 16]);
            let q_lens = tensor(DType::I32, &[2], &q_lens);
            let inputs = AttentionInputs::new(&q, &k, &v).kv_lens(&kv_lens).q_lens(&q_lens).sinks(&sinks);
            assert_accurate(&format!("{threads} threads, {queries} queries"), &device, &options, &inputs);
        }
    }
}

/// Clears this thread's flags for a subnormal operand and for an underflow, and returns whether either was set.
#[cfg(target_arch = "x86_64")]
fn take_subnormal_flags() -> bool {
    const DENORMAL_OR_UNDERFLOW: u32 = 0x12;
    let mut status = 0_u32;
    // SAFETY: it changes only sticky flags.
    unsafe {
        std::arch::asm!("stmxcsr [{}]", in(reg) &mut status);
        std::arch::asm!("ldmxcsr [{}]", in(reg) &(status & !DENORMAL_OR_UNDERFLOW));
    }
    status & DENORMAL_OR_UNDERFLOW != 0
}

/// The processor itself records each subnormal number, also where they cost it nothing.
#[cfg(target_arch = "x86_64")]
#[test]
fn sharp_softmaxes_meet_no_subnormal_number() {
    let device = Device::cpu_with_threads(1).unwrap();
    let slopes = tensor(DType::F32, &[1], &[0.3]);
    take_subnormal_flags();
    std::hint::black_box(std::hint::black_box(1e-30_f32) * 1e-10);
    assert!(take_subnormal_flags(), "the flags do not work");

    // The longest rows are summed in segments, whose parts are weighed too.
    for (dtype, queries, keys) in [(DType::F32, 50, 700), (DType::BF16, 50, 700), (DType::F32, 3, 9000)] {
        let q = random(1, dtype, &[1, 1, queries, 16]);
        let [k, v] = [2, 3].map(|seed| random(seed, dtype, &[1, 1, keys, 16]));
        let plain = AttentionInputs::new(&q, &k, &v);
        for (scale, inputs) in [(25.0 / 4.0, plain), (25.0, plain), (0.25, plain.alibi_slopes(&slopes))] {
            let options = Options { scale: Some(scale), alignment: Some(Alignment::BottomRight), ..Options::default() };
            take_subnormal_flags();
            outcomes(&device, &options, &inputs, is_shipped);
            assert!(!take_subnormal_flags(), "{dtype}, {queries} queries, scale {scale}");
        }
    }
}

/// One head of a million keys. The reference's naive sums run one key after another, which at this length would allow
/// far more than a real implementation's error. So these add in a tree, which is as well as f32 can do.
struct LongRows {
    q: Vec<f32>,
    k: Vec<f32>,
    v: Vec<f32>,
}

impl LongRows {
    const KEYS: usize = 1 << 20;
    const COLUMNS: usize = 4;
    /// One more than `decode` takes.
    const QUERIES: usize = 9;
    const SCALE: f32 = 0.5;

    /// The largest error allowed in the first `queries` rows, and their exact values.
    fn bound_and_exact(&self, queries: usize) -> (f64, Vec<f64>) {
        let mut naive_error = 0.0_f64;
        let mut exact = Vec::new();
        for query in self.q.chunks(Self::COLUMNS).take(queries) {
            let mut weights = Vec::new();
            let mut naive_weights = Vec::new();
            for key in self.k.chunks(Self::COLUMNS) {
                let dot: f64 = (0..Self::COLUMNS).map(|at| f64::from(query[at]) * f64::from(key[at])).sum();
                weights.push((dot * f64::from(Self::SCALE)).exp());
                naive_weights.push((dot as f32 * Self::SCALE).exp());
            }
            let sum: f64 = weights.iter().sum();
            let naive_sum = tree_sum(0..Self::KEYS, &|key| naive_weights[key]);
            for column in 0..Self::COLUMNS {
                let value = |key: usize| self.v[key * Self::COLUMNS + column];
                let out = (0..Self::KEYS).map(|key| weights[key] * f64::from(value(key))).sum::<f64>() / sum;
                let naive = tree_sum(0..Self::KEYS, &|key| naive_weights[key] / naive_sum * value(key));
                naive_error = naive_error.max((f64::from(naive) - out).abs());
                exact.push(out);
            }
        }
        let largest = exact.iter().fold(0.0, |largest, out| out.abs().max(largest));
        (2.0 * naive_error + flashcore_runtime::Float::F32.ulp(largest), exact)
    }
}

fn tree_sum(keys: std::ops::Range<usize>, term: &impl Fn(usize) -> f32) -> f32 {
    const LEAF: usize = 16;
    if keys.len() <= LEAF {
        return keys.map(term).sum();
    }
    let middle = keys.start.midpoint(keys.end);
    tree_sum(keys.start..middle, term) + tree_sum(middle..keys.end, term)
}

#[test]
fn rows_of_a_million_keys_keep_their_accuracy() {
    let cache_values = LongRows::KEYS * LongRows::COLUMNS;
    // Values with a mean make a running sum grow, and its rounding with it.
    let rows = LongRows {
        q: normal(1, LongRows::QUERIES * LongRows::COLUMNS, DType::F32),
        k: normal(2, cache_values, DType::F32),
        v: normal(3, cache_values, DType::F32).into_iter().map(|value| value + 1.5).collect(),
    };
    let (bound, exact) = rows.bound_and_exact(2);
    let check = |what: &str, out: &[f32]| {
        let error = out.iter().zip(&exact).map(|(&out, exact)| (f64::from(out) - exact).abs()).fold(0.0, f64::max);
        assert!(error <= bound && out.iter().all(|out| out.is_finite()), "{what}: {error:e} against {bound:e}");
    };
    let q = tensor(DType::F32, &[1, 1, LongRows::QUERIES, LongRows::COLUMNS], &rows.q);
    let [k, v] = [&rows.k, &rows.v].map(|cache| tensor(DType::F32, &[1, 1, LongRows::KEYS, LongRows::COLUMNS], cache));
    let options = Options { scale: Some(LongRows::SCALE), ..Options::default() };
    let attend = |threads: usize, queries: usize, keys: std::ops::Range<usize>, wanted| {
        let [k, v] = [&k, &v].map(|cache| cache.view().narrow(2, keys.clone()).unwrap());
        let inputs = AttentionInputs::new(q.view().narrow(2, 0..queries).unwrap(), k, v);
        outcomes(&Device::cpu_with_threads(threads).unwrap(), &options, &inputs, wanted)
    };
    // All instruction sets sum in the same way, and the narrow ones are slow in a debug build.
    let is_tried: fn(&str) -> bool = if is_full() { is_shipped } else { is_best };
    for (threads, queries) in [(1, 2), (2, 2), (1, LongRows::QUERIES), (2, LongRows::QUERIES)] {
        for Outcome { kernel, out, .. } in attend(threads, queries, 0..LongRows::KEYS, is_tried) {
            check(&format!("{kernel}, {threads} threads, {queries} queries"), &out);
        }
    }

    let device = Device::cpu();
    let middle = LongRows::KEYS / 3;
    let [first, second, mut merged] = [0..middle, middle..LongRows::KEYS, 0..1].map(|keys| {
        let Outcome { out, lse, .. } = attend(2, 2, keys, is_best).remove(0);
        [tensor(DType::F32, &[2, LongRows::COLUMNS], &out), tensor(DType::F32, &[2], &lse)]
    });
    let [first, second] = [&first, &second].map(|[out, lse]| (out.view(), lse.view()));
    let [out, lse] = &mut merged;
    let (call, results) = MergeCall::new(&device, first, second, (out.view_mut(), lse.view_mut())).unwrap();
    let problem = flashcore_kernels::Merge::of(&call);
    let candidate = problem.candidates(Hardware::of(&device), Scope::Defaults).unwrap().remove(0);
    // SAFETY: the candidate and the results are this call's, on this device.
    unsafe { run(candidate, &device, &call, &results) }.unwrap();
    check("a merge", &out.to_f32().unwrap());
}
