//! Random products without groups.

use fastrand::Rng;
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::Strided;
use flashcore_runtime::{DType, Device, Tensor};
use flashcore_sparse::{Activation, BsrMatrix, BsrView, Call, Factor, MatmulInputs, Options, Pattern, sample};

use crate::check::{self, one_of};

pub const ACTIVATIONS: [Activation; 4] = [Activation::Identity, Activation::Relu, Activation::Gelu, Activation::Silu];
pub const OUT_DTYPES: [DType; 4] = [DType::F32, DType::F32, DType::F16, DType::BF16];
/// Which factors are sparse.
const KINDS: [[bool; 2]; 7] =
    [[true, false], [true, false], [true, false], [false, true], [false, true], [true, true], [false, false]];

pub struct Choices {
    /// Of a dense factor, along the output.
    pub sizes: &'static [usize],
    pub blocks: &'static [[usize; 2]],
    pub dtypes: &'static [DType],
}

impl Choices {
    #[rustfmt::skip]
    pub const ALL: Self = Self {
        sizes: &[1, 7, 16, 64, 137, 264, 520],
        blocks: &[
            [1, 1], [3, 5], [4, 4], [8, 8], [8, 16], [16, 16], [32, 32], [16, 48], [64, 64], [64, 16], [128, 128],
            [256, 112], [20, 100], [72, 80],
        ],
        dtypes: &[DType::F16, DType::F16, DType::F16, DType::BF16, DType::BF16, DType::F32],
    };
}

struct Operand {
    values: Strided,
    pattern: Option<Pattern>,
    is_transposed: bool,
}

pub struct Scenario {
    options: Options,
    factors: [Operand; 2],
    bias: Option<Strided>,
    sampled: Option<Pattern>,
}

/// What all of a scenario's matrices have in common.
struct Matrices {
    dtype: DType,
    density: f64,
    /// Whether the first block row is full, and the rest have one block.
    is_skewed: bool,
    batches: Option<usize>,
}

/// Some blocks of `side`, up to about `most`, of which the last may be short.
fn length(random: &mut Rng, side: usize, most: usize) -> usize {
    let whole = side * random.usize(1..=(most / side).max(2));
    whole.saturating_sub(one_of(random, &[0, 0, 8, 3])).max(1)
}

impl Matrices {
    fn sparse(&self, random: &mut Rng, shape: [usize; 2], block: [usize; 2]) -> BsrMatrix {
        let places = shape[1].div_ceil(block[1]) as f64;
        let seed = random.u64(..);
        let count = |row: usize| match row {
            0 if self.is_skewed => usize::MAX,
            _ if self.is_skewed => 1,
            _ => (2.0 * self.density * random.f64() * places).round() as usize,
        };
        sample::matrix(seed, shape, block, self.dtype, count).unwrap()
    }

    /// `shape` and `block` have k last.
    fn factor(&self, random: &mut Rng, side: usize, mut shape: [usize; 2], block: Option<[usize; 2]>) -> Operand {
        let batch = self.batches.filter(|_| random.bool());
        let is_transposed = block.is_some() && (random.u32(..4) == 0) != (side == 1);
        let has_k_first = (side == 1) != is_transposed;
        if has_k_first {
            shape.reverse();
        }
        let mut axes = Vec::from_iter(batch);
        let Some(mut block) = block else {
            axes.extend(shape);
            let values = normal(random.u64(..), axes.iter().product(), self.dtype);
            return Operand {
                values: Strided::random(random, self.dtype, &axes, &values),
                pattern: None,
                is_transposed,
            };
        };
        if has_k_first {
            block.reverse();
        }
        let matrix = self.sparse(random, shape, block);
        axes.extend([matrix.pattern().columns().len(), block[0], block[1]]);
        let values = Vec::from_iter(
            [1.0, -2.0].iter().flat_map(|scale| matrix.values().iter().map(move |x| (scale * x) as f32)),
        );
        let pattern = Some(matrix.pattern().clone());
        Operand { values: Strided::random(random, self.dtype, &axes, &values), pattern, is_transposed }
    }
}

impl Scenario {
    pub fn draw(random: &mut Rng, choices: &Choices) -> Self {
        let matrices = Matrices {
            dtype: one_of(random, choices.dtypes),
            density: random.f64().powi(2),
            is_skewed: random.u32(..5) == 0,
            batches: one_of(random, &[None, None, None, Some(2)]),
        };
        let is_sparse = one_of(random, &KINDS);
        let [extent, depth] = one_of(random, choices.blocks);
        let other_block = one_of(random, choices.blocks);
        let extents = [extent, if is_sparse[0] { other_block[0] } else { extent }];
        let is_deep = matrices.is_skewed || random.u32(..5) == 0;
        let inner = length(
            random,
            depth,
            if matrices.is_skewed {
                6000
            } else if is_deep {
                1500
            } else {
                300
            },
        );
        let outer = [0, 1].map(|side| {
            if is_sparse[side] {
                return length(random, extents[side], 300);
            }
            one_of(random, choices.sizes).min(if matrices.is_skewed { 40 } else { usize::MAX })
        });
        let factors = [0, 1].map(|side| {
            matrices.factor(random, side, [outer[side], inner], is_sparse[side].then_some([extents[side], depth]))
        });

        let options = Options { out_dtype: one_of(random, &OUT_DTYPES), ..Options::default() };
        let mut scenario = Self { options, factors, bias: None, sampled: None };
        if is_sparse == [false; 2] && random.u32(..4) > 0 {
            scenario.sampled = Some(matrices.sparse(random, outer, other_block).pattern().clone());
        }
        if random.bool() {
            scenario.draw_epilogue(random, matrices.dtype, outer);
        }
        scenario
    }

    fn draw_epilogue(&mut self, random: &mut Rng, dtype: DType, outer: [usize; 2]) {
        self.options.alpha = one_of(random, &[1.0, -0.5]);
        self.options.beta = one_of(random, &[0.0, 0.0, 2.0]);
        self.options.activation = one_of(random, &ACTIVATIONS);
        if self.sampled.is_none() && random.bool() {
            let shape = one_of(random, &[[1, outer[1]], [outer[0], 1], outer]);
            let values = normal(random.u64(..), shape[0] * shape[1], dtype);
            let bias_type = one_of(random, &[DType::F32, dtype]);
            self.bias = Some(Strided::random(random, bias_type, &shape, &values));
        }
    }
}

impl check::Scenario for Scenario {
    fn options(&self) -> Options {
        self.options
    }

    fn upload(&self, device: &Device) -> Vec<Tensor> {
        let all = self.factors.iter().map(|factor| &factor.values).chain(&self.bias);
        all.map(|values| values.upload(device)).collect()
    }

    fn call<'a>(&'a self, device: &Device, memory: &'a [Tensor]) -> Call<'a> {
        let [a, b] = [0, 1].map(|side| {
            let Operand { values, pattern, is_transposed } = &self.factors[side];
            let view = values.view(&memory[side]);
            let Some(pattern) = pattern else { return Factor::from(view) };
            let sparse = BsrView::new(pattern, view).unwrap();
            Factor::from(if *is_transposed { sparse.transpose() } else { sparse })
        });
        let mut inputs = MatmulInputs::new(a, b);
        if let Some(bias) = &self.bias {
            inputs = inputs.bias(bias.view(&memory[2]));
        }
        if let Some(pattern) = &self.sampled {
            inputs = inputs.sampled_at(pattern);
        }
        Call::new(device, &self.options, &inputs).unwrap()
    }
}
