//! The gated delta rule, such as `delta:t=1024,h=16,d=128,bf16`, with `kda` for a decay for each key column. It runs from
//! an initial to a final state, and normalises its queries and keys. `backward` and `training` are as for attention.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use flashcore_api::{
    DType, DeltaBackwardInputs, DeltaBackwardPlan, DeltaGradients, DeltaGradientsMut, DeltaInputs, DeltaOutput,
    DeltaPlan, DeltaRule, Device, Tensor, Tuner, TuningReport,
};
use flashcore_kernels::delta::{self, Deviation, error_bound};
use flashcore_runtime::{Float, PORTABLE, sample};
use serde::Serialize;

use crate::inputs::{Inputs, PERIOD, Periodic, Recipe};
use crate::operation::{Call, Operation, Planned, Runner, Sample, Verdict, Work};
use crate::settings::Settings;

/// The elements of the main output that are held against the reference.
const CHECKED_ELEMENTS: usize = 512;
/// Sequences this short are steps of decoding.
const DECODED_TOKENS: usize = 8;
/// For each element of a state and each token: two reads and an update.
const FLOPS_PER_ELEMENT: f64 = 6.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Passes {
    Forward,
    Backward,
    Both,
}

/// One case's sizes and settings.
#[derive(Clone, Debug, Serialize)]
pub struct Delta {
    lengths: Vec<usize>,
    /// Whether the sequences lie end to end in one row.
    packed: bool,
    key_heads: usize,
    value_heads: usize,
    key_dim: usize,
    value_dim: usize,
    kda: bool,
    passes: Passes,
    #[serde(skip)]
    dtype: DType,
}

/// The main output, which is `out` or `d_k`, is the [`Planned`]'s. The one in here is unused.
struct Plans {
    forward: Option<(DeltaPlan, DeltaOutput)>,
    backward: Option<(DeltaBackwardPlan, DeltaGradients)>,
}

impl Delta {
    pub fn parse(settings: &mut Settings) -> Result<Self> {
        let lengths = settings.lengths("t")?.context("t= is missing")?;
        let batch = settings.size("b")?;
        ensure!(batch.is_none() || lengths.len() == 1, "b: expected one length beside it");
        let key_heads = settings.required_size("h")?;
        let key_dim = settings.required_size("d")?;
        let passes = match (settings.flag("backward"), settings.flag("training")) {
            (_, true) => Passes::Both,
            (true, false) => Passes::Backward,
            (false, false) => Passes::Forward,
        };
        let case = Self {
            packed: lengths.len() > 1,
            lengths: lengths.repeat(batch.unwrap_or(1)),
            key_heads,
            value_heads: settings.size("hv")?.unwrap_or(key_heads),
            key_dim,
            value_dim: settings.size("dv")?.unwrap_or(key_dim),
            kda: settings.flag("kda"),
            passes,
            dtype: settings.dtype(),
        };
        ensure!(case.value_heads.is_multiple_of(key_heads), "hv: expected a multiple of h");
        ensure!(case.tokens().saturating_mul(case.value_heads) <= i32::MAX as usize, "t: there are too many tokens");
        Ok(case)
    }

    fn tokens(&self) -> usize {
        self.lengths.iter().sum()
    }

    fn builder(kernel: Option<&str>) -> DeltaRule {
        kernel.into_iter().fold(DeltaRule::new().l2_norm(), DeltaRule::kernel)
    }

    fn arguments<'a>(tensor: impl Fn(&str) -> Option<&'a Tensor>) -> DeltaInputs<'a> {
        let [q, k, v, g, beta, state] =
            ["q", "k", "v", "g", "beta", "state"].map(|name| tensor(name).expect("the recipe has it"));
        let arguments = DeltaInputs::new(q, k, v, g, beta).initial_state(state);
        tensor("cu_seqlens").map_or(arguments, |offsets| arguments.cu_seqlens(offsets))
    }

    fn forward_arguments(inputs: &Inputs) -> DeltaInputs<'_> {
        Self::arguments(|name| inputs.tensors.get(name))
    }

    fn backward_arguments(inputs: &Inputs) -> DeltaBackwardInputs<'_> {
        DeltaBackwardInputs::new(Self::forward_arguments(inputs), &inputs.tensors["d_out"])
    }

    /// The row-major places of the last key head's share of some rows of a tensor, each of `row_length` elements.
    fn last_group(&self, rows: Range<usize>, row_length: usize) -> impl Iterator<Item = usize> {
        let share = row_length / self.key_heads;
        rows.flat_map(move |row| (row + 1) * row_length - share..(row + 1) * row_length)
    }

    /// The main output of the last sequence and key head, from the portable kernel, which is the recurrence in f64.
    fn exact_group(&self, recipe: &Recipe) -> Result<Sample> {
        let cpu = Device::cpu();
        let sequences = self.lengths.len();
        let tokens = self.tokens() - self.lengths[sequences - 1]..self.tokens();
        let mut tensors = std::collections::BTreeMap::new();
        for (&name, tensor) in recipe.tensors.iter().filter(|(name, _)| **name != "cu_seqlens") {
            let (rows, head_axis) = if name == "state" { (sequences - 1..sequences, 1) } else { (tokens.clone(), 2) };
            let mut shape = tensor.shape.clone();
            let row_length = shape[head_axis..].iter().product();
            shape[0] = 1;
            shape[head_axis - 1] = rows.len();
            shape[head_axis] /= self.key_heads;
            let values: Vec<f32> = self.last_group(rows, row_length).map(|place| tensor.at(place) as f32).collect();
            tensors.insert(name, Tensor::from_slice(&cpu, &values, &shape)?);
        }
        let rule = Self::builder(Some(PORTABLE));
        let arguments = Self::arguments(|name| tensors.get(name));
        let (values, row_length) = if self.passes == Passes::Forward {
            (rule.run(&cpu, arguments)?.out, self.value_heads * self.value_dim)
        } else {
            let gradients = rule.backward(&cpu, DeltaBackwardInputs::new(arguments, &tensors["d_out"]))?;
            (gradients.d_k, self.key_heads * self.key_dim)
        };
        let values = values.to_f32()?;
        let step = sample::stride(values.len(), CHECKED_ELEMENTS);
        Ok(Sample {
            places: self.last_group(tokens, row_length).step_by(step).collect(),
            values: values.into_iter().step_by(step).map(f64::from).collect(),
        })
    }
}

/// Values that `shape` repeats, each a function of a uniform draw that has few enough bits for every type.
fn gates(seed: u64, dtype: DType, shape: &[usize], of_draw: fn(f32) -> f32) -> Result<Periodic> {
    let mut random = fastrand::Rng::with_seed(seed);
    let count = shape.iter().fold(1_usize, |count, &extent| count.saturating_mul(extent)).min(PERIOD);
    Periodic::floats((0..count).map(|_| of_draw(f32::from(random.u8(..)) / 256.0)).collect(), dtype, shape)
}

impl Operation for Delta {
    fn recipe(&self) -> Result<Recipe> {
        let Self { key_heads, value_heads, key_dim, value_dim, dtype, .. } = *self;
        let sequences = self.lengths.len();
        let [batch, tokens] = if self.packed { [1, self.tokens()] } else { [sequences, self.lengths[0]] };
        let key_shape = [batch, tokens, key_heads, key_dim];
        let value_shape = [batch, tokens, value_heads, value_dim];
        let g_shape = &[batch, tokens, value_heads, key_dim][..if self.kda { 4 } else { 3 }];
        let mut recipe = Recipe::default();
        recipe.tensors.extend([
            ("q", Periodic::normal(1, dtype, &key_shape)?),
            ("k", Periodic::normal(2, dtype, &key_shape)?),
            ("v", Periodic::normal(3, dtype, &value_shape)?),
            ("g", gates(4, DType::F32, g_shape, |draw| -draw.powi(4))?),
            ("beta", gates(5, dtype, &g_shape[..3], |draw| draw)?),
            ("state", Periodic::normal(6, DType::F32, &[sequences, value_heads, key_dim, value_dim])?),
        ]);
        if self.passes != Passes::Forward {
            recipe.tensors.insert("d_out", Periodic::normal(7, dtype, &value_shape)?);
        }
        if self.packed {
            let ends = self.lengths.iter().scan(0, |end, length| {
                *end += length;
                Some(*end)
            });
            recipe.tensors.insert("cu_seqlens", Periodic::integers([0].into_iter().chain(ends), &[sequences + 1]));
        }
        Ok(recipe)
    }

    fn work(&self, recipe: &Recipe) -> Work {
        let bytes_of = |names: &[&str]| -> f64 {
            names.iter().map(|name| recipe.tensors[name].count() * recipe.tensors[name].dtype.size()).sum::<usize>()
                as f64
        };
        let inputs = bytes_of(&["q", "k", "v", "g", "beta", "state"]);
        let forward_bytes = inputs + bytes_of(&["v", "state"]);
        let backward_bytes = 2.0 * inputs + bytes_of(&["v"]);
        // Each product of the forward pass has two gradients.
        let (passes, bytes) = match self.passes {
            Passes::Forward => (1.0, forward_bytes),
            Passes::Backward => (2.0, backward_bytes),
            Passes::Both => (3.0, forward_bytes + backward_bytes),
        };
        Work {
            useful_flops: passes * FLOPS_PER_ELEMENT * recipe.tensors["v"].count() as f64 * self.key_dim as f64,
            bytes,
            // A model's weights and other layers pass through the caches between two steps.
            is_cold: self.lengths.iter().all(|&length| length <= DECODED_TOKENS),
            ..Work::default()
        }
    }

    fn exact_sample(&self, recipe: &Recipe) -> Sample {
        // A case that the library refuses fails with its cause when it is planned.
        self.exact_group(recipe).unwrap_or_default()
    }

    /// The main output, and then the others.
    fn read(&self, planned: &Planned) -> Result<Vec<f32>> {
        let Plans { forward, backward } = planned.plan.downcast_ref().context("the plan is for another operation")?;
        let mut tensors = vec![&planned.output];
        tensors.extend(forward.iter().map(|(_, output)| &output.final_state));
        if let Some((_, gradients)) = backward {
            tensors.extend([&gradients.d_q, &gradients.d_v, &gradients.d_g, &gradients.d_beta]);
            tensors.extend(&gradients.d_initial_state);
        }
        Ok(tensors.into_iter().map(Tensor::to_f32).collect::<Result<Vec<_>, _>>()?.concat())
    }

    fn check(&self, inputs: &Inputs, out: &[f32]) -> Result<Verdict> {
        let Sample { places, values } = self.exact_group(&inputs.recipe)?;
        let got: Vec<f32> = places.iter().map(|&place| out[place]).collect();
        let error = got.iter().zip(&values).map(|(&got, value)| (f64::from(got) - value).abs()).fold(0.0, f64::max);
        let float = Float::expect("q", self.dtype)?;
        let mut deviation = Deviation::default();
        deviation.add(float, &got, values);
        Ok(Verdict { error, is_accurate: deviation.share() <= error_bound(float) })
    }

    fn kernels(&self, inputs: &Inputs) -> Result<Vec<String>> {
        Ok(match self.passes {
            Passes::Forward => Self::builder(None).kernels(&inputs.device, Self::forward_arguments(inputs)),
            _ => Self::builder(None).backward_kernels(&inputs.device, Self::backward_arguments(inputs)),
        }?)
    }

    fn tune(&self, inputs: &Inputs, tuner: Tuner) -> Result<TuningReport> {
        Ok(match self.passes {
            Passes::Forward => Self::builder(None).tune(&inputs.device, Self::forward_arguments(inputs), tuner),
            _ => Self::builder(None).tune_backward(&inputs.device, Self::backward_arguments(inputs), tuner),
        }?)
    }

    fn plan(&self, inputs: &Inputs, kernel: Option<&str>) -> Result<Planned> {
        let device = &inputs.device;
        let mut plans = Plans { forward: None, backward: None };
        let mut reported = (String::new(), 0, &inputs.tensors["v"]);
        if self.passes != Passes::Backward {
            let arguments = Self::forward_arguments(inputs);
            let plan = Self::builder(kernel.filter(|_| self.passes == Passes::Forward)).plan(device, arguments)?;
            reported = (plan.kernel().into(), plan.workspace_bytes(), &inputs.tensors["v"]);
            let output = plan.new_output(arguments)?;
            plans.forward = Some((plan, output));
        }
        if self.passes != Passes::Forward {
            let arguments = Self::backward_arguments(inputs);
            let plan = Self::builder(kernel).plan_backward(device, arguments)?;
            reported = (plan.kernel().into(), plan.workspace_bytes(), &inputs.tensors["k"]);
            let gradients = plan.new_gradients(arguments)?;
            plans.backward = Some((plan, gradients));
        }
        let (kernel, workspace_bytes, like) = reported;
        let output = Tensor::zeros(device, like.dtype(), like.shape())?;
        Ok(Planned { kernel, workspace_bytes, output, plan: Box::new(plans) })
    }

    fn runner<'a>(&self, inputs: &'a Inputs) -> Runner<'a> {
        let arguments = Self::forward_arguments(inputs);
        Box::new(move |planned, stream| {
            let Plans { forward, backward } =
                planned.plan.downcast_mut().context("the plan is for another operation")?;
            if let Some((plan, output)) = forward {
                let out = if backward.is_some() { &mut output.out } else { &mut planned.output };
                plan.run(stream, arguments, out, Some(output.final_state.view_mut()))?;
            }
            if let Some((plan, gradients)) = backward {
                let gradients = DeltaGradientsMut { d_k: planned.output.view_mut(), ..gradients.into() };
                plan.run(stream, DeltaBackwardInputs::new(arguments, &inputs.tensors["d_out"]), gradients)?;
            }
            Ok(())
        })
    }

    fn call<'a>(&self, inputs: &'a Inputs) -> Result<Call<'a>> {
        let options = &delta::Options { l2_norm: true, ..Default::default() };
        let device = &inputs.device;
        // Its tensors are on the host, and on a GPU they would be aligned if their rows' lengths allow it.
        let aligned = [self.key_dim, self.value_dim].iter().all(|size| (size * self.dtype.size()).is_multiple_of(16));
        Ok(if self.passes == Passes::Forward {
            let problem = delta::Call::new(device, options, &Self::forward_arguments(inputs))?.problem;
            Call::Delta(delta::Problem { aligned, ..problem })
        } else {
            let problem = delta::BackwardCall::new(device, options, &Self::backward_arguments(inputs))?.problem;
            Call::DeltaBackward(delta::Backward { forward: delta::Problem { aligned, ..problem.forward } })
        })
    }

    fn python_peers(&self) -> (&'static str, serde_json::Value) {
        ("delta", serde_json::json!(self))
    }
}
