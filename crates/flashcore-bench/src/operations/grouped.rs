//! Grouped products, such as `grouped:e=8,t=1024,n=2048,k=1024,bf16,mxfp4`.

use anyhow::{Context, Result, ensure};
use flashcore_api::{Activation, DType, Factor, GroupedInputs, GroupedMatmul, GroupedMatmulPlan, Tuner, TuningReport};
use flashcore_runtime::sample;
use flashcore_sparse::reference::Accuracy;
use serde::Serialize;

use crate::inputs::{Inputs, PERIOD, Periodic, Recipe};
use crate::operation::{Call, Operation, Planned, Runner, Sample, Verdict, Work};
use crate::quantized::Quantized;
use crate::settings::Settings;

/// The elements of the output that a reference computes.
const CHECKED_ELEMENTS: usize = 512;

/// One case's sizes and settings. The weights are `[experts, n, k]`, as a linear layer has them.
#[derive(Clone, Debug, Serialize)]
pub struct Grouped {
    experts: usize,
    /// In all groups together.
    tokens: usize,
    n: usize,
    k: usize,
    /// Whether the weights are `[experts, k, n]` instead.
    across: bool,
    /// Whether the tokens are gathered, and half of the `n` columns are SiLU gates.
    fused: bool,
    /// Whether it is the gradient of the weights.
    gradient: bool,
    /// The format of the weights, unless they have the tokens' type. With `across` it is the tokens' gradient.
    quantized: Option<Quantized>,
    ends: Vec<usize>,
    #[serde(skip)]
    dtype: DType,
}

impl Grouped {
    pub fn parse(settings: &mut Settings) -> Result<Self> {
        let experts = settings.required_size("e")?;
        let tokens = settings.required_size("t")?;
        let case = Self {
            experts,
            tokens,
            n: settings.required_size("n")?,
            k: settings.required_size("k")?,
            across: settings.flag("across"),
            fused: settings.flag("fused"),
            gradient: settings.flag("gradient"),
            quantized: Quantized::parse(settings),
            ends: route(experts, tokens, settings.flag("skewed")),
            dtype: settings.dtype(),
        };
        ensure!(!case.gradient || !(case.fused || case.across), "a gradient is neither fused nor across");
        ensure!(!case.gradient || case.quantized.is_none(), "quantized weights have no gradient");
        ensure!(!case.fused || case.n.is_multiple_of(2), "n: expected an even number, half of them gates");
        Ok(case)
    }

    fn tokens_of(&self, expert: usize) -> std::ops::Range<usize> {
        self.ends[..expert].last().copied().unwrap_or(0)..self.ends[expert]
    }

    /// The row of `a` that a token is gathered from. A prime stride scatters them.
    fn source_row(&self, token: usize) -> usize {
        if self.fused { token * PERIOD % self.tokens } else { token }
    }

    fn columns(&self) -> usize {
        if self.fused { self.n / 2 } else { self.n }
    }

    fn output_elements(&self) -> usize {
        if self.gradient { self.experts * self.n * self.k } else { self.tokens * self.columns() }
    }

    fn exact_element(&self, recipe: &Recipe, place: usize) -> f64 {
        let Self { n, k, .. } = *self;
        let [a, b] = ["a", "b"].map(|name| &recipe.tensors[name]);
        if self.gradient {
            let tokens = self.tokens_of(place / (n * k));
            return tokens.map(|token| a.at(token * n + place / k % n) * b.at(token * k + place % k)).sum();
        }
        let token = place / self.columns();
        let expert = self.ends.partition_point(|&end| end <= token);
        let dot = |column: usize| -> f64 {
            let weight = |term: usize| match self.quantized {
                Some(format) => {
                    format.at(recipe, if self.across { [expert, term, column] } else { [expert, column, term] })
                }
                None => b.at(expert * n * k + if self.across { term * n + column } else { column * k + term }),
            };
            (0..k).map(|term| a.at(self.source_row(token) * k + term) * weight(term)).sum()
        };
        let sum = dot(place % self.columns());
        if self.fused { sum / (1.0 + (-sum).exp()) * dot(self.columns() + place % self.columns()) } else { sum }
    }

    fn builder(&self) -> GroupedMatmul {
        let builder = GroupedMatmul::new().out_dtype(self.dtype);
        if self.fused { builder.activation(Activation::Silu).gated() } else { builder }
    }

    fn arguments<'a>(&self, inputs: &'a Inputs) -> GroupedInputs<'a> {
        let [mut a, mut b, offsets] = ["a", "b", "offsets"].map(|name| inputs.tensors[name].view());
        if self.gradient {
            a = a.transpose(0, 1).expect("it is a matrix");
        } else if !self.across {
            b = b.transpose(1, 2).expect("it has a matrix for each expert");
        }
        let b = match self.quantized.map(|format| format.view(inputs)) {
            Some(stored) => Factor::from(if self.across { stored } else { stored.transpose() }),
            None => b.into(),
        };
        let arguments = GroupedInputs::new(a, b, offsets);
        if self.fused { arguments.gather(&inputs.tensors["gather"]) } else { arguments }
    }

    fn validate<'a>(&self, inputs: &'a Inputs) -> Result<flashcore_sparse::Call<'a>> {
        let activation = if self.fused { Activation::Silu } else { Activation::Identity };
        let options =
            flashcore_sparse::Options { out_dtype: self.dtype, activation, gated: self.fused, ..Default::default() };
        Ok(flashcore_sparse::Call::grouped(&inputs.device, &options, &self.arguments(inputs))?)
    }
}

/// The end of each group, when each token picks an expert at random: any alike, or by Zipf's law.
fn route(experts: usize, tokens: usize, skewed: bool) -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut ends = vec![0; experts];
    for _ in 0..tokens {
        let share = random.f64();
        let rank = if skewed { (1.0 + experts as f64).powf(share) - 1.0 } else { share * experts as f64 };
        ends[(rank as usize).min(experts - 1)] += 1;
    }
    for expert in 1..experts {
        ends[expert] += ends[expert - 1];
    }
    ends
}

impl Operation for Grouped {
    fn recipe(&self) -> Result<Recipe> {
        let Self { experts, tokens, n, k, dtype, .. } = *self;
        let (a_shape, b_shape) = match (self.gradient, self.across) {
            (true, _) => ([tokens, n], vec![tokens, k]),
            (false, true) => ([tokens, k], vec![experts, k, n]),
            (false, false) => ([tokens, k], vec![experts, n, k]),
        };
        let mut recipe = Recipe::default();
        recipe.tensors.insert("a", Periodic::normal(3, dtype, &a_shape)?);
        if let Some(format) = self.quantized {
            format.add_to(&mut recipe, [experts, b_shape[1], b_shape[2]])?;
        } else {
            recipe.tensors.insert("b", Periodic::normal(4, dtype, &b_shape)?);
        }
        recipe.tensors.insert("offsets", Periodic::integers(self.ends.iter().copied(), &[experts]));
        if self.fused {
            recipe
                .tensors
                .insert("gather", Periodic::integers((0..tokens).map(|token| self.source_row(token)), &[tokens]));
        }
        Ok(recipe)
    }

    fn work(&self, recipe: &Recipe) -> Work {
        let experts_in_use = (0..self.experts).filter(|&expert| !self.tokens_of(expert).is_empty()).count();
        let of_b = ["b", "scales"].into_iter().filter_map(|name| recipe.tensors.get(name));
        let mut b_bytes: usize = of_b.map(Periodic::size_in_bytes).sum();
        if !self.gradient {
            b_bytes = b_bytes / self.experts * experts_in_use;
        }
        let elements = recipe.tensors["a"].count() + self.output_elements();
        Work {
            useful_flops: 2.0 * self.tokens as f64 * self.n as f64 * self.k as f64,
            bytes: (elements * self.dtype.size() + b_bytes) as f64,
            // A model has many layers, and each step picks other experts.
            is_cold: true,
            ..Work::default()
        }
    }

    fn exact_sample(&self, recipe: &Recipe) -> Sample {
        let count = self.output_elements();
        let places = Vec::from_iter((0..count).step_by(sample::stride(count, CHECKED_ELEMENTS)));
        Sample { values: places.iter().map(|&place| self.exact_element(recipe, place)).collect(), places }
    }

    fn check(&self, inputs: &Inputs, out: &[f32]) -> Result<Verdict> {
        let accuracy = Accuracy::of(&self.validate(inputs)?, out, None, sample::stride(out.len(), CHECKED_ELEMENTS))?;
        Ok(Verdict { error: accuracy.error, is_accurate: accuracy.is_within_bounds() })
    }

    fn kernels(&self, inputs: &Inputs) -> Result<Vec<String>> {
        Ok(self.builder().kernels(&inputs.device, self.arguments(inputs))?)
    }

    fn tune(&self, inputs: &Inputs, tuner: Tuner) -> Result<TuningReport> {
        Ok(self.builder().tune(&inputs.device, self.arguments(inputs), tuner)?)
    }

    fn plan(&self, inputs: &Inputs, kernel: Option<&str>) -> Result<Planned> {
        let builder = kernel.into_iter().fold(self.builder(), GroupedMatmul::kernel);
        let plan = builder.plan(&inputs.device, self.arguments(inputs))?;
        let output = plan.new_output(self.arguments(inputs))?;
        Ok(Planned {
            kernel: plan.kernel().into(),
            workspace_bytes: plan.workspace_bytes(),
            output,
            plan: Box::new(plan),
        })
    }

    fn runner<'a>(&self, inputs: &'a Inputs) -> Runner<'a> {
        let arguments = self.arguments(inputs);
        Box::new(move |planned, stream| {
            let plan: &GroupedMatmulPlan = planned.plan.downcast_ref().context("the plan is for another operation")?;
            Ok(plan.run(stream, arguments, &mut planned.output)?)
        })
    }

    fn call<'a>(&self, inputs: &'a Inputs) -> Result<Call<'a>> {
        Ok(Call::Product(self.validate(inputs)?))
    }

    fn python_peers(&self) -> (&'static str, serde_json::Value) {
        ("grouped", serde_json::json!(self))
    }
}
