//! Random products with a quantized factor.

use fastrand::Rng;
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::Strided;
use flashcore_runtime::{DType, Device, Tensor};
use flashcore_sparse::{BsrView, Call, Factor, GroupedInputs, MatmulInputs, Options, Pattern, sample};

use crate::check::{self, one_of};
use crate::formats::{E4M3_SPREAD, Format, Weights, draw_scales};
use crate::grouped::Routing;
use crate::plain::{ACTIVATIONS, Choices, OUT_DTYPES};

/// Lengths of a weight matrix: whole scale blocks, partial ones, and lines that are not aligned.
const LENGTHS: [usize; 8] = [32, 64, 128, 128, 160, 256, 288, 38];
const SPARSE_BLOCKS: [[usize; 2]; 9] =
    [[16, 16], [32, 32], [64, 64], [64, 64], [128, 128], [16, 48], [64, 112], [3, 5], [1, 1]];

fn activations(random: &mut Rng, dtype: DType, shape: &[usize]) -> Strided {
    let values = normal(random.u64(..), shape.iter().product(), dtype);
    if random.u32(..4) == 0 {
        Strided::random(random, dtype, shape, &values)
    } else {
        Strided::plain(dtype, shape, &values)
    }
}

fn draw_options(random: &mut Rng) -> Options {
    let mut options = Options { out_dtype: one_of(random, &OUT_DTYPES), ..Options::default() };
    if random.bool() {
        options.activation = one_of(random, &ACTIVATIONS);
    }
    options
}

/// A grouped product with quantized experts: mostly a forward pass, and else the gradient of its tokens.
pub struct Experts {
    options: Options,
    routing: Routing,
    tokens: Strided,
    gather: Option<Vec<i32>>,
    bias: Option<Strided>,
    weights: Weights,
    /// Whether the stored rows lie along k, as in the forward pass.
    is_transposed: bool,
}

impl Experts {
    pub fn draw(random: &mut Rng, formats: &[Format]) -> Self {
        let dtype = one_of(random, Choices::ALL.dtypes);
        let routing = Routing::draw(random, &[(1, 200), (3, 150), (4, 40), (8, 3), (8, 12), (20, 2)]);
        let groups = routing.ends.len();
        let options = Options { gated: random.u32(..3) == 0, ..draw_options(random) };
        let inner = one_of(random, &LENGTHS);
        let columns = one_of(random, &LENGTHS[if groups > 8 { 0..3 } else { 0..LENGTHS.len() }]);
        let columns = if options.gated { 2 * columns } else { columns };

        let mut gather = None;
        let mut rows = routing.tokens;
        if random.bool() {
            rows = random.usize(1..50);
            gather = Some(routing.draw_gather(random, rows));
        }
        let is_transposed = random.u32(..4) > 0;
        let shape = if is_transposed { [groups, columns, inner] } else { [groups, inner, columns] };
        let format = one_of(random, formats);
        let bias_type = one_of(random, &[DType::F32, dtype]);
        Self {
            options,
            routing,
            tokens: activations(random, dtype, &[rows, inner]),
            gather,
            bias: random.bool().then(|| activations(random, bias_type, &[groups, columns])),
            weights: Weights::draw(random, format, &shape),
            is_transposed,
        }
    }
}

impl check::Scenario for Experts {
    fn options(&self) -> Options {
        self.options
    }

    fn upload(&self, device: &Device) -> Vec<Tensor> {
        let list = |items: &[i32]| Tensor::from_slice(device, items, &[items.len()]).unwrap();
        let gather = list(self.gather.as_deref().unwrap_or_default());
        let mut memory = vec![self.tokens.upload(device), list(&self.routing.ends), gather];
        memory.extend(self.weights.upload(device));
        memory.extend(self.bias.iter().map(|bias| bias.upload(device)));
        memory
    }

    fn call<'a>(&'a self, device: &Device, memory: &'a [Tensor]) -> Call<'a> {
        let stored = self.weights.view(&memory[3..]);
        let weights = if self.is_transposed { stored.transpose() } else { stored };
        let mut inputs = GroupedInputs::new(self.tokens.view(&memory[0]), weights, &memory[1]);
        if self.gather.is_some() {
            inputs = inputs.gather(&memory[2]);
        }
        if let Some(bias) = &self.bias {
            inputs = inputs.bias(bias.view(memory.last().unwrap()));
        }
        Call::grouped(device, &self.options, &inputs).unwrap()
    }
}

enum LayerWeights {
    Sparse { pattern: Pattern, values: Strided, scales: Strided },
    Dense(Weights),
}

/// A product without groups, of activations and quantized weights on either side.
pub struct Layer {
    options: Options,
    activations: Strided,
    weights: LayerWeights,
    weights_side: usize,
    is_transposed: bool,
}

impl Layer {
    /// With BSR weights of E4M3 and a scale for each block.
    pub fn sparse(random: &mut Rng) -> Self {
        let block = one_of(random, &SPARSE_BLOCKS);
        let shape = block.map(|side| side * random.usize(2..=(300 / side).clamp(3, 40)) - one_of(random, &[0, 0, 1]));
        let places = shape[1].div_ceil(block[1]);
        let matrix = sample::matrix(random.u64(..), shape, block, DType::F32, |_| random.usize(..=places)).unwrap();
        let blocks = matrix.pattern().columns().len();
        let codes = Vec::from_iter(matrix.values().iter().map(|&x| E4M3_SPREAD * x as f32));
        let scale_type = one_of(random, &[DType::F32, DType::F32, DType::E8M0]);
        let weights = LayerWeights::Sparse {
            pattern: matrix.pattern().clone(),
            values: Strided::random_rows(random, DType::E4M3, &[blocks, block[0], block[1]], &codes),
            scales: draw_scales(random, scale_type, &[blocks], 1.0 / E4M3_SPREAD),
        };
        Self::around(random, weights, shape)
    }

    /// With dense weights in one of `formats`.
    pub fn dense(random: &mut Rng, formats: &[Format]) -> Self {
        let shape = [one_of(random, &LENGTHS), one_of(random, &LENGTHS)];
        let format = one_of(random, formats);
        let weights = LayerWeights::Dense(Weights::draw(random, format, &shape));
        Self::around(random, weights, shape)
    }

    fn around(random: &mut Rng, weights: LayerWeights, stored_shape: [usize; 2]) -> Self {
        let weights_side = random.usize(..2);
        let rows_lie_along_k = random.u32(..4) > 0;
        let inner = stored_shape[usize::from(rows_lie_along_k)];
        let tokens = one_of(random, &[1, 3, 8, 16, 64, 137]);
        let mut shape = if weights_side == 1 { vec![tokens, inner] } else { vec![inner, tokens] };
        if random.u32(..6) == 0 {
            shape.insert(0, 2);
        }
        let dtype = one_of(random, Choices::ALL.dtypes);
        let mut options = draw_options(random);
        options.alpha = one_of(random, &[1.0, 1.0, -0.5]);
        options.beta = one_of(random, &[0.0, 0.0, 0.0, 2.0]);
        let is_transposed = rows_lie_along_k == (weights_side == 1);
        Self { options, activations: activations(random, dtype, &shape), weights, weights_side, is_transposed }
    }
}

impl check::Scenario for Layer {
    fn options(&self) -> Options {
        self.options
    }

    fn upload(&self, device: &Device) -> Vec<Tensor> {
        let mut memory = vec![self.activations.upload(device)];
        match &self.weights {
            LayerWeights::Sparse { values, scales, .. } => {
                memory.extend([values.upload(device), scales.upload(device)])
            }
            LayerWeights::Dense(weights) => memory.extend(weights.upload(device)),
        }
        memory
    }

    fn call<'a>(&'a self, device: &Device, memory: &'a [Tensor]) -> Call<'a> {
        let weights = match &self.weights {
            LayerWeights::Sparse { pattern, values, scales } => {
                let view = BsrView::new(pattern, values.view(&memory[1])).unwrap().with_scales(scales.view(&memory[2]));
                Factor::from(if self.is_transposed { view.transpose() } else { view })
            }
            LayerWeights::Dense(weights) => {
                let view = weights.view(&memory[1..]);
                Factor::from(if self.is_transposed { view.transpose() } else { view })
            }
        };
        let mut factors = [weights, self.activations.view(&memory[0]).into()];
        factors.rotate_left(self.weights_side);
        Call::new(device, &self.options, &MatmulInputs::new(factors[0], factors[1])).unwrap()
    }
}
