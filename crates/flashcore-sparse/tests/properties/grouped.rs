//! Random grouped products.

use fastrand::Rng;
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::Strided;
use flashcore_runtime::{DType, Device, Tensor};
use flashcore_sparse::{Call, GroupedInputs, Options};

use crate::check::{self, one_of};
use crate::plain::{ACTIVATIONS, Choices, OUT_DTYPES};

pub struct Scenario {
    options: Options,
    /// Each with its last two axes swapped if the flag says so.
    factors: [(Strided, bool); 2],
    ends: Vec<i32>,
    gather: Option<Vec<i32>>,
    bias: Option<Strided>,
}

fn filled(random: &mut Rng, dtype: DType, shape: &[usize], change: impl FnOnce(&mut [f32])) -> Strided {
    let mut values = normal(random.u64(..), shape.iter().product(), dtype);
    change(&mut values);
    Strided::random(random, dtype, shape, &values)
}

/// The groups that some tokens are in.
pub struct Routing {
    pub ends: Vec<i32>,
    /// The tokens that are in a group. A few more may follow them.
    pub used: usize,
    pub tokens: usize,
}

impl Routing {
    /// `sizes` has numbers of groups, each with the most tokens in one.
    pub fn draw(random: &mut Rng, sizes: &[(usize, usize)]) -> Self {
        let (groups, longest) = one_of(random, sizes);
        let mut ends = Vec::new();
        let mut used = 0;
        for _ in 0..groups {
            used += if random.u32(..4) == 0 { 0 } else { random.usize(..=longest) };
            ends.push(used as i32);
        }
        Self { ends, used, tokens: used + one_of(random, &[0, 0, 5]) }
    }

    /// One of `rows` for each token in a group, and an index that must not be followed for the rest.
    pub fn draw_gather(&self, random: &mut Rng, rows: usize) -> Vec<i32> {
        (0..self.tokens).map(|at| if at < self.used { random.usize(..rows) as i32 } else { -1 }).collect()
    }
}

impl Scenario {
    pub fn draw(random: &mut Rng) -> Self {
        let dtype = one_of(random, Choices::ALL.dtypes);
        let routing = Routing::draw(random, &[(1, 300), (3, 300), (5, 70), (8, 3), (8, 12), (40, 3), (2, 700)]);
        let Routing { used, tokens, .. } = routing;
        let ends = routing.ends.clone();
        let groups = ends.len();
        let sizes = if groups > 8 { [16, 24, 40, 13] } else { [64, 136, 264, 37] };
        let inner = one_of(random, &sizes);
        let columns = one_of(random, &sizes);
        let mut options = Options { out_dtype: one_of(random, &OUT_DTYPES), ..Options::default() };
        // Nothing may read the tokens after the last group.
        let spoil = |width: usize| move |values: &mut [f32]| values[used * width..].fill(f32::NAN);

        if random.u32(..3) == 0 {
            let a = filled(random, dtype, &[tokens, inner], spoil(inner));
            let b = filled(random, dtype, &[tokens, columns], spoil(columns));
            return Self { options, factors: [(a, true), (b, false)], ends, gather: None, bias: None };
        }
        options.gated = random.bool();
        if options.gated || random.bool() {
            options.activation = one_of(random, &ACTIVATIONS);
        }
        let columns = if options.gated { 2 * columns } else { columns };
        let mut gather = None;
        let mut a = filled(random, dtype, &[tokens, inner], spoil(inner));
        if random.bool() {
            let rows = random.usize(1..50);
            gather = Some(routing.draw_gather(random, rows));
            a = filled(random, dtype, &[rows, inner], |_| {});
        }
        let is_transposed = random.u32(..3) > 0;
        let b_shape = if is_transposed { [groups, columns, inner] } else { [groups, inner, columns] };
        let b = filled(random, dtype, &b_shape, |_| {});
        let mut bias = None;
        if random.bool() {
            let bias_type = one_of(random, &[DType::F32, dtype]);
            let shape = one_of(random, &[[groups, columns], [1, columns]]);
            bias = Some(filled(random, bias_type, &shape, |_| {}));
        }
        Self { options, factors: [(a, false), (b, is_transposed)], ends, gather, bias }
    }
}

impl check::Scenario for Scenario {
    fn options(&self) -> Options {
        self.options
    }

    fn upload(&self, device: &Device) -> Vec<Tensor> {
        let list = |items: &[i32]| Tensor::from_slice(device, items, &[items.len()]).unwrap();
        let mut memory = Vec::from_iter(self.factors.iter().map(|(values, _)| values.upload(device)));
        memory.extend([list(&self.ends), list(self.gather.as_deref().unwrap_or_default())]);
        memory.extend(self.bias.iter().map(|bias| bias.upload(device)));
        memory
    }

    fn call<'a>(&'a self, device: &Device, memory: &'a [Tensor]) -> Call<'a> {
        let [a, b] = [0, 1].map(|side| {
            let (values, is_transposed) = &self.factors[side];
            let view = values.view(&memory[side]);
            let rank = view.shape().len();
            if *is_transposed { view.transpose(rank - 2, rank - 1).unwrap() } else { view }
        });
        let mut inputs = GroupedInputs::new(a, b, &memory[2]);
        if self.gather.is_some() {
            inputs = inputs.gather(&memory[3]);
        }
        if let Some(bias) = &self.bias {
            inputs = inputs.bias(bias.view(&memory[4]));
        }
        Call::grouped(device, &self.options, &inputs).unwrap()
    }
}
