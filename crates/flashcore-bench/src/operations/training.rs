//! Attention's backward pass: alone, as in `attention:q=512,d=64,backward`, or after its forward pass, with `training`.

use anyhow::{Context, Result, ensure};
use flashcore_api::{
    AttentionOutput, AttentionPlan, BackwardInputs, BackwardPlan, DType, GradientsMut, Tensor, Tuner, TuningReport,
    ViewMut,
};
use flashcore_kernels::BackwardCall;
use flashcore_kernels::backward_reference::Accuracy;

use super::attention::Attention;
use crate::inputs::{Inputs, Periodic, Recipe};
use crate::operation::{Call, Curve, Operation, Planned, Runner, Sample, Verdict, Work};

/// The backward pass has five products where the forward pass has two. That is how FlashAttention counts them too.
const FLOPS_OVER_FORWARD: f64 = 2.5;
/// It reads Q, K, V, the output and its gradient, and writes three gradients.
const BYTES_OVER_FORWARD: f64 = 2.0;
/// Of each gradient, for the f64 reference.
const CHECKED_ROWS: usize = 8;
/// The tensors whose gradients lie end to end in the output.
const DIFFERENTIATED: [&str; 3] = ["q", "k", "v"];

#[derive(Debug)]
pub struct Training {
    attention: Attention,
    /// Whether each timed call runs that first.
    with_forward: bool,
}

struct Plans {
    forward: AttentionPlan,
    results: AttentionOutput,
    backward: BackwardPlan,
}

impl Training {
    pub fn new(attention: Attention, with_forward: bool) -> Result<Self> {
        ensure!(attention.is_trainable(), "a backward pass has no pages, and nothing else that only inference has");
        Ok(Self { attention, with_forward })
    }

    fn arguments<'a>(&self, inputs: &'a Inputs, out: &'a Tensor, lse: &'a Tensor) -> BackwardInputs<'a> {
        BackwardInputs::new(self.attention.arguments(inputs), out, lse, &inputs.tensors["d_out"])
    }

    /// For what reads no tensor.
    fn arguments_in_shape<'a>(&self, inputs: &'a Inputs) -> BackwardInputs<'a> {
        self.arguments(inputs, &inputs.tensors["d_out"], &inputs.tensors["like_lse"])
    }
}

fn element_count(tensor: &Tensor) -> usize {
    tensor.shape().iter().product()
}

/// The three gradients, as parts of one flat tensor.
fn gradients_in<'a>(output: &'a mut Tensor, inputs: &Inputs) -> Result<GradientsMut<'a>> {
    let mut start = output.view_mut().as_view().as_ptr().cast_mut();
    let [d_q, d_k, d_v] = DIFFERENTIATED.map(|name| {
        let like = &inputs.tensors[name];
        // SAFETY: `plan` made the output as long as the three together, so the parts lie in it and apart. It is borrowed
        // uniquely for as long as they live.
        let part = unsafe {
            ViewMut::from_raw_parts(&inputs.device, start, like.dtype(), like.shape(), like.view().strides())
        };
        start = start.wrapping_byte_add(element_count(like) * like.dtype().size());
        part
    });
    Ok(GradientsMut::new(d_q?, d_k?, d_v?))
}

impl Operation for Training {
    fn recipe(&self) -> Result<Recipe> {
        let mut recipe = self.attention.recipe()?;
        let mut shape = recipe.tensors["q"].shape.clone();
        shape.pop();
        recipe.tensors.insert("like_lse", Periodic::floats(vec![0.0], DType::F32, &shape)?);
        shape.extend(recipe.tensors["v"].shape.last());
        recipe.tensors.insert("d_out", Periodic::normal(7, recipe.tensors["q"].dtype, &shape)?);
        Ok(recipe)
    }

    fn work(&self, recipe: &Recipe) -> Work {
        let forward = self.attention.work(recipe);
        let forward_passes = if self.with_forward { 1.0 } else { 0.0 };
        Work {
            useful_flops: forward.useful_flops * (FLOPS_OVER_FORWARD + forward_passes),
            bytes: forward.bytes * (BYTES_OVER_FORWARD + forward_passes),
            is_cold: false,
            ..forward
        }
    }

    /// Of `d_q` alone: a row of the others needs every query's softmax.
    fn exact_sample(&self, recipe: &Recipe) -> Sample {
        self.attention.exact_d_q_sample(recipe)
    }

    /// The gradients, and then the forward pass's results, which the reference starts from as the kernel did.
    fn read(&self, planned: &Planned) -> Result<Vec<f32>> {
        let Plans { results, .. } = planned.plan.downcast_ref().context("the plan is for another operation")?;
        Ok([planned.output.to_f32()?, results.out.to_f32()?, results.lse.to_f32()?].concat())
    }

    fn check(&self, inputs: &Inputs, mut values: &[f32]) -> Result<Verdict> {
        let mut next =
            |name: &str| values.split_off(..element_count(&inputs.tensors[name])).context("a result is short");
        let gradients = [next("q")?.to_vec(), next("k")?.to_vec(), next("v")?.to_vec()];
        let like = |name: &str, values| {
            let like = &inputs.tensors[name];
            Tensor::from_f32(&inputs.device, like.dtype(), values, like.shape())
        };
        let out_values = next("d_out")?;
        let out = like("d_out", out_values)?;
        let lse = like("like_lse", next("like_lse")?)?;
        let call = BackwardCall::new(&inputs.device, &self.attention.options()?, &self.arguments(inputs, &out, &lse))?;
        let accuracy = Accuracy::of(&call, &gradients, CHECKED_ROWS)?;
        Ok(Verdict {
            error: accuracy.0.iter().map(|deviation| deviation.error).fold(0.0, f64::max),
            is_accurate: accuracy.is_within_bounds() && self.attention.check(inputs, out_values)?.is_accurate,
        })
    }

    fn kernels(&self, inputs: &Inputs) -> Result<Vec<String>> {
        Ok(self.attention.builder()?.backward_kernels(&inputs.device, self.arguments_in_shape(inputs))?)
    }

    fn tune(&self, inputs: &Inputs, tuner: Tuner) -> Result<TuningReport> {
        let builder = self.attention.builder()?;
        let results = builder.run(&inputs.device, self.attention.arguments(inputs))?;
        Ok(builder.tune_backward(&inputs.device, self.arguments(inputs, &results.out, &results.lse), tuner)?)
    }

    fn plan(&self, inputs: &Inputs, kernel: Option<&str>) -> Result<Planned> {
        let device = &inputs.device;
        let mut builder = self.attention.builder()?;
        let forward = builder.plan(device, self.attention.arguments(inputs))?;
        let results = builder.run(device, self.attention.arguments(inputs))?;
        device.synchronize()?;
        if let Some(kernel) = kernel {
            builder = builder.kernel(kernel);
        }
        let backward = builder.plan_backward(device, self.arguments(inputs, &results.out, &results.lse))?;
        let elements = DIFFERENTIATED.iter().map(|name| element_count(&inputs.tensors[name])).sum();
        Ok(Planned {
            kernel: backward.kernel().into(),
            workspace_bytes: backward.workspace_bytes(),
            output: Tensor::zeros(device, results.out.dtype(), &[elements])?,
            plan: Box::new(Plans { forward, results, backward }),
        })
    }

    fn runner<'a>(&self, inputs: &'a Inputs) -> Runner<'a> {
        let arguments = self.attention.arguments(inputs);
        let with_forward = self.with_forward;
        Box::new(move |planned, stream| {
            let plans = planned.plan.downcast_mut().context("the plan is for another operation")?;
            let Plans { forward, results, backward } = plans;
            if with_forward {
                forward.run(stream, arguments, &mut results.out, Some(results.lse.view_mut()))?;
            }
            let arguments = BackwardInputs::new(arguments, &results.out, &results.lse, &inputs.tensors["d_out"]);
            Ok(backward.run(stream, arguments, gradients_in(&mut planned.output, inputs)?)?)
        })
    }

    fn call<'a>(&self, inputs: &'a Inputs) -> Result<Call<'a>> {
        let call = BackwardCall::new(&inputs.device, &self.attention.options()?, &self.arguments_in_shape(inputs))?;
        Ok(Call::Backward(call))
    }

    fn python_peers(&self) -> (&'static str, serde_json::Value) {
        let (_, mut settings) = self.attention.python_peers();
        settings["passes"] = if self.with_forward { "both" } else { "backward" }.into();
        ("training", settings)
    }

    fn curve(&self) -> Option<Curve> {
        self.attention.curve()
    }
}
