//! Every product, with random blocks, strides and epilogues, against the f64 reference on every device.

use fastrand::Rng;
use flashcore_runtime::sample::{normal, stride};
use flashcore_runtime::testing::{Strided, pick, run, seeds};
use flashcore_runtime::{DType, Device, Hardware, Operation, Scope, Tensor};
use flashcore_sparse::reference::Accuracy;
use flashcore_sparse::{Activation, BsrView, Call, Factor, MatmulInputs, Options, Pattern, sample};

const BLOCKS: [[usize; 2]; 14] = [
    [1, 1],
    [3, 5],
    [4, 4],
    [8, 8],
    [8, 16],
    [16, 16],
    [32, 32],
    [16, 48],
    [64, 64],
    [64, 16],
    [128, 128],
    [256, 112],
    [20, 100],
    [72, 80],
];

const SIZES: [usize; 7] = [1, 7, 16, 64, 136, 264, 520];

const DTYPES: [DType; 6] = [DType::F16, DType::F16, DType::F16, DType::BF16, DType::BF16, DType::F32];

fn one_of<T: Copy>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())]
}

struct Scenario {
    options: Options,
    /// Each with its pattern, and whether that is transposed.
    factors: [(Strided, Option<(Pattern, bool)>); 2],
    bias: Option<Strided>,
    sampled: Option<Pattern>,
}

impl Scenario {
    /// A dense factor has one of `sizes` along the output.
    fn draw(random: &mut Rng, sizes: &[usize], dtypes: &[DType]) -> Self {
        let dtype = one_of(random, dtypes);
        let sparse = one_of(
            random,
            &[[true, false], [true, false], [true, false], [false, true], [false, true], [true, true], [false, false]],
        );
        let (block, other) = (one_of(random, &BLOCKS), one_of(random, &BLOCKS));
        let (extents, is_skewed) = ([block[0], if sparse[0] { other[0] } else { block[0] }], random.u32(..5) == 0);
        let mut length = |side: usize, most: usize| {
            (side * random.usize(1..=(most / side).max(2))).saturating_sub(one_of(random, &[0, 0, 8, 3])).max(1)
        };
        let (mut outer, inner) =
            ([length(extents[0], 200), length(extents[1], 200)], length(block[1], if is_skewed { 6000 } else { 300 }));
        for side in (0..2).filter(|&side| !sparse[side]) {
            outer[side] = one_of(random, if is_skewed { &[1, 8, 40] } else { sizes });
        }
        let (batches, density) = (one_of(random, &[None, None, None, Some(2)]), random.f64());
        let matrix = |random: &mut Rng, shape: [usize; 2], block: [usize; 2]| {
            let places = shape[1].div_ceil(block[1]) as f64;
            sample::matrix(random.u64(..), shape, block, dtype, |row| {
                if is_skewed {
                    [usize::MAX, 1][row.min(1)]
                } else {
                    (2.0 * density * random.f64() * places).round() as usize
                }
            })
            .unwrap()
        };
        let factors = [0, 1].map(|side| {
            let (mut shape, mut block) = ([outer[side], inner], [extents[side], block[1]]);
            let (batch, transposed) =
                (batches.filter(|_| random.bool()), sparse[side] && (random.u32(..4) == 0) != (side == 1));
            if (side == 1) != transposed {
                shape.reverse();
                block.reverse();
            }
            let (shape, values, pattern) = if sparse[side] {
                let matrix = matrix(random, shape, block);
                let values = (0..batch.unwrap_or(1))
                    .flat_map(|at| matrix.values().iter().map(move |&x| x as f32 * [1.0, -2.0][at]));
                (
                    vec![matrix.pattern().columns().len(), block[0], block[1]],
                    values.collect(),
                    Some((matrix.pattern().clone(), transposed)),
                )
            } else {
                (shape.to_vec(), normal(random.u64(..), batch.unwrap_or(1) * shape[0] * shape[1], dtype), None)
            };
            (Strided::random(random, dtype, &[batch.as_slice(), &shape].concat(), &values), pattern)
        });
        let sampled =
            (sparse == [false; 2] && random.u32(..4) > 0).then(|| matrix(random, outer, other).pattern().clone());
        let mut options = Options {
            out_dtype: one_of(random, &[DType::F32, DType::F32, DType::F16, DType::BF16]),
            ..Options::default()
        };
        let (fused, bias_shape) = (random.bool(), one_of(random, &[[1, outer[1]], [outer[0], 1], outer]));
        if fused {
            (options.alpha, options.beta) = (one_of(random, &[1.0, -0.5]), one_of(random, &[0.0, 0.0, 2.0]));
            options.activation =
                one_of(random, &[Activation::Identity, Activation::Relu, Activation::Gelu, Activation::Silu]);
        }
        let (bias_type, bias) =
            (one_of(random, &[DType::F32, dtype]), normal(random.u64(..), outer[0] * outer[1], dtype));
        let bias = (fused && sampled.is_none() && random.bool())
            .then(|| Strided::random(random, bias_type, &bias_shape, &bias));
        Self { options, factors, bias, sampled }
    }

    fn upload(&self, device: &Device) -> Vec<Tensor> {
        self.factors.iter().map(|factor| &factor.0).chain(&self.bias).map(|values| values.upload(device)).collect()
    }

    fn call<'a>(&'a self, device: &Device, memory: &'a [Tensor]) -> Call<'a> {
        let [a, b] = [0, 1].map(|side| match (self.factors[side].0.view(&memory[side]), &self.factors[side].1) {
            (view, None) => Factor::from(view),
            (view, Some((pattern, false))) => BsrView::new(pattern, view).unwrap().into(),
            (view, Some((pattern, true))) => BsrView::new(pattern, view).unwrap().transpose().into(),
        });
        let inputs = self.bias.iter().fold(MatmulInputs::new(a, b), |inputs, bias| inputs.bias(bias.view(&memory[2])));
        Call::new(device, &self.options, &self.sampled.iter().fold(inputs, MatmulInputs::sampled_at)).unwrap()
    }
}

fn check(device: &Device, seed: u64, sizes: &[usize], dtypes: &[DType]) {
    let random = &mut Rng::with_seed(seed);
    let scenario = Scenario::draw(random, sizes, dtypes);
    let cpu = Device::cpu();
    let (host_memory, memory) = (scenario.upload(&cpu), scenario.upload(device));
    let (host, call) = (scenario.call(&cpu, &host_memory), scenario.call(device, &memory));
    // Without beta the old output is NaN, which must never be read.
    let (shape, dtype) = (call.output_shape(), call.out_dtype());
    let old = normal(seed, if scenario.options.beta == 0.0 { 0 } else { shape.iter().product() }, dtype);
    let (layout, scope) =
        (Strided::random(random, dtype, &shape, &old), if device.is_cuda() { Scope::All } else { Scope::Defaults });
    for candidate in pick(random, device, call.problem.candidates(Hardware::of(device), scope).unwrap()) {
        let context = format!("seed {seed}, {} on {device}: {:?}", candidate.name, call.problem);
        let mut out = layout.upload(device);
        let operands = call.with_output(device, layout.view_mut(&mut out)).unwrap();
        // SAFETY: the candidate and the operands are this call's, on this device.
        unsafe { run(candidate, device, &call, &operands) }.expect(&context);
        let out = layout.read(&out);
        let accuracy =
            Accuracy::of(&host, &out, Some(&old), stride(out.len(), if device.is_cuda() { 8000 } else { 500 }))
                .unwrap();
        assert!(accuracy.is_within_bounds(), "{context}: {accuracy:?}");
        assert!(
            scenario.sampled.is_some() || out.iter().all(|value| value.is_finite()),
            "{context}: an output was not written"
        );
    }
}

#[test]
fn every_cpu_kernel_at_every_width_matches_the_reference() {
    let devices = [1, 3].map(|threads| Device::cpu_with_threads(threads).unwrap());
    seeds(40).for_each(|seed| check(&devices[seed as usize % 2], seed, &SIZES, &DTYPES));
}

#[test]
fn cpu_kernels_match_the_reference_with_few_columns() {
    let cpu = Device::cpu_with_threads(2).unwrap();
    seeds(20).for_each(|seed| check(&cpu, seed, &[2, 3, 8, 9, 17, 25, 49], &DTYPES));
}

#[test]
fn cpu_kernels_match_the_reference_in_pairs_of_bf16() {
    let cpu = Device::cpu_with_threads(2).unwrap();
    seeds(20).for_each(|seed| check(&cpu, 1000 + seed, &[3, 17, 49, 200], &[DType::BF16]));
}

#[test]
fn gpu_kernels_match_the_reference() {
    flashcore_emulator::install();
    let gpus = Device::all().split_off(1);
    seeds(32).for_each(|seed| check(&gpus[seed as usize % gpus.len()], seed, &SIZES, &DTYPES));
}
