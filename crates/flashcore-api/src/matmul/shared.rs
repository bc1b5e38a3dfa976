//! What [`Matmul`](crate::Matmul) and [`GroupedMatmul`](crate::GroupedMatmul) have in common. They are one operation,
//! and differ only in their inputs and in a few options.

use std::time::Duration;

use flashcore_sparse::{Call, Problem};

use super::{GroupedMatmul, GroupedMatmulPlan, Matmul, MatmulPlan};
use crate::plan::OwnedPlan;
use crate::plan_cache::{OWN_PLANS, PlanCache};
use crate::policy::{Policy, kernel_names};
use crate::tuning::{Tuner, TuningReport};
use crate::{Activation, DType, Device, GroupedInputs, MatmulInputs, Result, Stream, Tensor, ViewMut};

/// Implements the shared methods of a builder, of its plan, and of `PlanCache`. The builder has the fields `options` and
/// `policy`, and the plan has `options` and `plan`. `check` is the function that validates the inputs.
macro_rules! impl_product {
    (builder: $Builder:ident, plan: $Plan:ident, inputs: $Inputs:ident, check: $check:path, cached: $cached:ident) => {
        impl $Builder {
            /// The product alone, with an f32 output.
            pub fn new() -> Self {
                Self::default()
            }

            /// Sets the function that is applied to each sum, after the bias.
            pub fn activation(mut self, activation: Activation) -> Self {
                self.options.activation = activation;
                self
            }

            /// Sets the output's type: f32, f16 or bf16. A result too large for it becomes infinite.
            pub fn out_dtype(mut self, dtype: DType) -> Self {
                self.options.out_dtype = dtype;
                self
            }

            /// Forces one of [`Self::kernels`]. `portable` is the plain one; other names may change between releases.
            pub fn kernel(mut self, name: impl Into<String>) -> Self {
                self.policy.forced = Some(name.into());
                self
            }

            /// Tunes for at most about `budget` when a plan is made for a class of shapes that has no tuning yet. The
            /// inputs are then read.
            pub fn tuned(mut self, budget: Duration) -> Self {
                self.policy.tuning_budget = Some(budget);
                self
            }

            /// The names of the kernels that serve `inputs` on `device`, in the cost model's order.
            pub fn kernels<'a>(&self, device: &Device, inputs: impl Into<$Inputs<'a>>) -> Result<Vec<String>> {
                kernel_names(device, &self.call(device, inputs)?.problem)
            }

            /// Finds the fastest kernel for `inputs`, whose values should be typical, and saves it for all later plans
            /// of their class of shapes.
            pub fn tune<'a>(
                &self,
                device: &Device,
                inputs: impl Into<$Inputs<'a>>,
                tuner: Tuner,
            ) -> Result<TuningReport> {
                tuner.tune::<Problem>(device, &self.call(device, inputs)?)
            }

            /// Compiles, on all cores, the kernels that plans will choose for `inputs` and for a range of smaller
            /// sizes, so that serving does not wait for the compiler. No tensor is read.
            pub fn warm_up<'a>(&self, device: &Device, inputs: impl Into<$Inputs<'a>>) -> Result<()> {
                self.policy.warm_up(device, &self.call(device, inputs)?.problem)
            }

            /// Computes the product on the default stream, into a new tensor whose old values count as zeros. A grouped
            /// product waits for the device, so that it can report a bad offset or index.
            ///
            /// # Errors
            /// As for [`Self::plan`], and if there is no memory for the output.
            pub fn run<'a>(&self, device: &Device, inputs: impl Into<$Inputs<'a>>) -> Result<Tensor> {
                run_once(device, &self.policy, &self.call(device, inputs)?)
            }

            /// Chooses and compiles a kernel. No value is read: `inputs` gives the patterns, the types, the memory
            /// order, and the largest batch and number of tokens that runs will have.
            ///
            /// # Errors
            /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) names an input with a wrong shape, type or
            /// device, or a forced kernel that does not serve the inputs. On a GPU, compiling may fail too.
            pub fn plan<'a>(&self, device: &Device, inputs: impl Into<$Inputs<'a>>) -> Result<$Plan> {
                let plan = OwnedPlan::for_call(device, &self.call(device, inputs)?, &self.policy)?;
                Ok($Plan { options: self.options, plan })
            }

            #[inline]
            fn call<'a>(&self, device: &Device, inputs: impl Into<$Inputs<'a>>) -> Result<Call<'a>> {
                $check(device, &self.options, &inputs.into())
            }
        }

        impl PlanCache {
            #[doc = concat!("As [`", stringify!($Plan), "::run`], with a plan that this cache makes and keeps.")]
            pub fn $cached<'a, 'out>(
                &self,
                product: &$Builder,
                stream: &Stream,
                inputs: impl Into<$Inputs<'a>>,
                out: impl Into<ViewMut<'out>>,
            ) -> Result<()> {
                let call = product.call(stream.device(), inputs)?;
                let operands = call.with_output(stream.device(), out.into())?;
                // SAFETY: the call and its operands were checked against the stream's device.
                unsafe { self.matmul.tune_and_run(stream, &product.policy, &call, &operands) }
            }
        }

        impl $Plan {
            /// A new tensor of the right shape and type for a run on `inputs`.
            pub fn new_output<'a>(&self, inputs: impl Into<$Inputs<'a>>) -> Result<Tensor> {
                let call = self.admitted(&inputs.into())?;
                let allocate = if call.problem.overwrites_all_output() { Tensor::for_output } else { Tensor::zeros };
                allocate(&self.plan.device, call.out_dtype(), &call.output_shape())
            }

            /// Computes `out`; on a GPU it only queues the work. The inputs have the plan's patterns and any values,
            /// and may have a smaller batch or fewer tokens. Any strides will do for `out`, and row-major is fastest.
            ///
            /// # Errors
            /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) names an input or output that the plan does
            /// not serve. [`Error::EarlierCall`](crate::Error::EarlierCall) reports a bad index in an earlier run.
            pub fn run<'a, 'out>(
                &self,
                stream: &Stream,
                inputs: impl Into<$Inputs<'a>>,
                out: impl Into<ViewMut<'out>>,
            ) -> Result<()> {
                self.queue(stream, None, &inputs.into(), out.into())
            }

            /// As [`Self::run`], in the caller's workspace: see [`AttentionPlan::run_in`](crate::AttentionPlan::run_in).
            pub fn run_in<'a, 'out, 'workspace>(
                &self,
                stream: &Stream,
                workspace: impl Into<ViewMut<'workspace>>,
                inputs: impl Into<$Inputs<'a>>,
                out: impl Into<ViewMut<'out>>,
            ) -> Result<()> {
                self.queue(stream, Some(workspace.into()), &inputs.into(), out.into())
            }

            /// The device memory that a run needs between its launches: see
            /// [`AttentionPlan::workspace_bytes`](crate::AttentionPlan::workspace_bytes).
            pub fn workspace_bytes(&self) -> usize {
                self.plan.workspace_bytes()
            }

            /// The name of its kernel.
            pub fn kernel(&self) -> &str {
                self.plan.name()
            }

            /// What was chosen and why, for people to read.
            pub fn explain(&self) -> &str {
                self.plan.explanation()
            }

            #[inline]
            fn admitted<'a>(&self, inputs: &$Inputs<'a>) -> Result<Call<'a>> {
                let call = $check(&self.plan.device, &self.options, inputs)?;
                self.plan.admits(&call)?;
                Ok(call)
            }

            fn queue(&self, stream: &Stream, workspace: Option<ViewMut>, inputs: &$Inputs, out: ViewMut) -> Result<()> {
                let call = self.admitted(inputs)?;
                let operands = call.with_output(&self.plan.device, out)?;
                // SAFETY: the call is admitted, and the operands are its own.
                unsafe { self.plan.run(stream, workspace, &call, &operands) }
            }
        }

        impl std::fmt::Debug for $Plan {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                write!(f, "{}({} on {})", stringify!($Plan), self.kernel(), self.plan.device)
            }
        }
    };
}

impl_product!(builder: Matmul, plan: MatmulPlan, inputs: MatmulInputs, check: Call::new, cached: matmul);
impl_product!(
    builder: GroupedMatmul, plan: GroupedMatmulPlan, inputs: GroupedInputs, check: Call::grouped, cached: grouped_matmul
);

impl PlanCache {
    /// As [`MatmulPlan::explain`], for the plan that [`Self::matmul`] runs on `inputs`.
    #[doc(hidden)]
    pub fn explain_matmul(&self, matmul: &Matmul, device: &Device, inputs: MatmulInputs) -> Result<String> {
        self.matmul.explain(device, &matmul.policy, &matmul.call(device, inputs)?.problem)
    }
}

/// Runs a call that was checked against `device`, with this thread's plans, into a new tensor.
fn run_once(device: &Device, policy: &Policy, call: &Call) -> Result<Tensor> {
    let allocate = if call.problem.overwrites_all_output() { Tensor::on_default_stream } else { Tensor::zeros };
    let mut out = allocate(device, call.out_dtype(), &call.output_shape())?;
    let operands = call.with_output(device, out.view_mut())?;
    OWN_PLANS.with(|plans| {
        // SAFETY: the call and its operands were checked against this device.
        unsafe { plans.matmul.tune_and_run(&device.default_stream(), policy, call, &operands) }?;
        if call.problem.is_grouped() { plans.matmul.check_on(device) } else { Ok(()) }
    })?;
    Ok(out)
}
