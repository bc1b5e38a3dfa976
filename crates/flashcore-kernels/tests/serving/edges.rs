//! Cases that random calls do not reach, on each device's default kernel.

use flashcore_kernels::{AttentionInputs, Call, Merge, MergeCall, Options};
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::run;
use flashcore_runtime::{DType, Device, Float, Hardware, Operation, Result, Scope, Tensor};

const INFINITY: f32 = f32::INFINITY;

/// The CPU, and with the emulator a Hopper and an older GPU.
fn devices() -> impl Iterator<Item = Device> {
    flashcore_emulator::install();
    Device::all().into_iter().enumerate().filter(|(at, _)| [0, 1, 3].contains(at)).map(|(_, device)| device)
}

fn tensor(device: &Device, dtype: DType, shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_f32(device, dtype, values, shape).unwrap()
}

fn ones(device: &Device, dtype: DType, shape: &[usize]) -> Tensor {
    tensor(device, dtype, shape, &vec![1.0; shape.iter().product()])
}

/// Returns `out` and `lse`, which hold ones before the run.
fn attend(device: &Device, options: &Options, inputs: &AttentionInputs) -> (Result<()>, [Vec<f32>; 2]) {
    let call = Call::new(device, options, inputs).unwrap();
    let shape = call.output_shape();
    let mut out = ones(device, call.dtype(), &shape);
    let mut lse = ones(device, DType::F32, &shape[..shape.len() - 1]);
    let results = call.results(device, out.view_mut(), Some(lse.view_mut())).unwrap();
    let candidate = call.problem.ranked(Hardware::of(device), Scope::Defaults).unwrap().remove(0);
    // SAFETY: the candidate and the results are this call's, on this device.
    let status = unsafe { run(candidate, device, &call, &results) };
    (status, [out, lse].map(|result| result.to_f32().unwrap()))
}

/// Its prompts are more than a wave of tiles, so a GPU sorts them.
#[test]
fn a_packed_batch_has_every_row_written_whatever_its_offsets() {
    const TOKENS: usize = 700;
    const HEADS: usize = 2;
    for device in devices() {
        let q = tensor(&device, DType::F16, &[TOKENS, HEADS, 16], &normal(1, TOKENS * HEADS * 16, DType::F16));
        let cache = tensor(&device, DType::F16, &[3, HEADS, 16], &[2.0; 3 * HEADS * 16]);
        let attend = |offsets: &[f32]| {
            let query_starts = tensor(&device, DType::I32, &[offsets.len()], offsets);
            let key_starts = tensor(&device, DType::I32, &[offsets.len()], &[0.0, 1.0, 2.0, 3.0][..offsets.len()]);
            let inputs = AttentionInputs::new(&q, &cache, &cache).cu_seqlens_q(&query_starts).cu_seqlens_k(&key_starts);
            attend(&device, &Options::default(), &inputs.fill_padding())
        };
        for (offsets, valid) in [(&[40.0, 300.0, 300.0, 650.0][..], 40..650), (&[7.0], 0..0)] {
            let (status, [out, lse]) = attend(offsets);
            status.unwrap();
            for (row, (out, lse)) in out.chunks(16).zip(lse).enumerate() {
                let is_valid = valid.contains(&(row / HEADS));
                assert_eq!(out, [if is_valid { 2.0 } else { 0.0 }; 16], "row {row} on {device}");
                assert!(if is_valid { lse.is_finite() } else { lse == -INFINITY }, "row {row} on {device}");
            }
        }
        // The first and the last sequence are each in range, but overlap.
        let (status, results) = attend(&[40.0, 500.0, 200.0, 650.0]);
        let error = status.unwrap_err().to_string();
        assert!(error.starts_with("cu_seqlens_q") && error.ends_with("sequence 1"), "{error}");
        assert!(!device.is_cuda() || results.iter().flatten().all(|value| value.is_nan()), "{device}");
    }
}

/// With one key, `lse` is the capped score itself.
#[test]
fn the_soft_cap_is_accurate_at_every_size_of_score() {
    let sizes = (-160..=160).map(|step| Float::BF16.round((step as f32 / 8.0).exp2()));
    let scores: Vec<f32> = sizes.chain([0.0, 1e30]).flat_map(|size| [size, -size]).collect();
    let queries: Vec<f32> = scores.iter().flat_map(|&score| [score, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]).collect();
    for device in devices() {
        let q = tensor(&device, DType::BF16, &[1, 1, scores.len(), 8], &queries);
        let cache = ones(&device, DType::BF16, &[1, 1, 1, 8]);
        for cap in [0.7, 50.0, 1e5] {
            let options = Options { scale: Some(1.0), softcap: cap, ..Options::default() };
            let (status, [_, lse]) = attend(&device, &options, &AttentionInputs::new(&q, &cache, &cache));
            status.unwrap();
            for (&score, lse) in scores.iter().zip(lse) {
                let exact = f64::from(cap) * (f64::from(score) / f64::from(cap)).tanh();
                // The logarithm of the weights' sum has an absolute error too.
                let bound = 2e-6 * exact.abs() + 5e-7;
                assert!((f64::from(lse) - exact).abs() <= bound, "{lse} for {score} under {cap} on {device}");
            }
        }
    }
}

#[test]
fn a_merge_takes_either_infinity_as_an_empty_part_and_keeps_a_nan() {
    const NAN: f32 = f32::NAN;
    // The `out` and `lse` of both parts, and of their merge.
    let rows = [
        [[NAN, INFINITY], [3.0, 0.5], [3.0, 0.5]],
        [[3.0, -200.0], [0.0, INFINITY], [3.0, -200.0]],
        [[0.0, INFINITY], [0.0, INFINITY], [0.0, -INFINITY]],
        [[0.0, -INFINITY], [NAN, INFINITY], [0.0, -INFINITY]],
        [[NAN, NAN], [3.0, 0.5], [NAN, NAN]],
        [[0.0, -INFINITY], [NAN, NAN], [NAN, NAN]],
    ];
    for device in devices() {
        let part = |part: usize| {
            let column =
                |at: usize, shape: &[usize]| tensor(&device, DType::F32, shape, &rows.map(|row| row[part][at]));
            [column(0, &[rows.len(), 1]), column(1, &[rows.len()])]
        };
        let [first, second, wanted] = [0, 1, 2].map(part);
        let [mut out, mut lse] = wanted.each_ref().map(|like| ones(&device, DType::F32, like.shape()));
        let [first, second] = [&first, &second].map(|[out, lse]| (out.view(), lse.view()));
        let (call, results) = MergeCall::new(&device, first, second, (out.view_mut(), lse.view_mut())).unwrap();
        let candidate = Merge::of(&call).candidates(Hardware::of(&device), Scope::Defaults).unwrap().remove(0);
        // SAFETY: the candidate and the results are this call's, on this device.
        unsafe { run(candidate, &device, &call, &results) }.unwrap();
        for (got, wanted) in [out, lse].iter().zip(&wanted) {
            for (got, wanted) in got.to_f32().unwrap().into_iter().zip(wanted.to_f32().unwrap()) {
                let is_right = got == wanted || (got - wanted).abs() < 1e-6 || (got.is_nan() && wanted.is_nan());
                assert!(is_right, "{got} for {wanted} on {device}");
            }
        }
    }
}
