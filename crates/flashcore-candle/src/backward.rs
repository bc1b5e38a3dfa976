//! Attention's place in candle's graph, and its gradients.
//!
//! An operation of candle's has at most three arguments, and attention has gradients for five. So it is two operations: the
//! outer one takes the mask, the sinks and a token, and the inner one makes that token from Q, K and V.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::ThreadId;

use candle_core::{CpuStorage, CudaStorage, CustomOp3, DType, Layout, Result, Shape, Tensor, bail};
use flashcore_api::{BackwardInputs, GradientsMut, Input};

use crate::call::Call;
use crate::memory::{read, write_each};
use crate::output::{Coverage, Output};
use crate::place::{ATTENTION_PLANS, Place, to_candle};

type Three = (Option<Tensor>, Option<Tensor>, Option<Tensor>);

/// The output, and each row's log-sum-exp.
pub(crate) fn forward_with_lse(call: &Call, place: &Place, [q, k, v]: [&Tensor; 3]) -> Result<(Output, Tensor)> {
    let lse = Tensor::zeros(&q.dims()[..q.rank().saturating_sub(1)], DType::F32, &place.device)?;
    let mut output = None;
    read(place, [("q", q), ("k", k), ("v", v)], [], |views, []| {
        write_each(place, &[("lse", &lse)], &mut |mut lse| {
            output = Some(call.forward(place, views, lse.pop())?);
            Ok(())
        })
    })?;
    let Some(output) = output else { bail!("flashcore: attention did not run") };
    Ok((output, lse))
}

/// The gradients of Q, K and V, and in f32 those of a mask and of sinks that need them.
pub(crate) fn gradients(
    call: &Call,
    [q, k, v]: [&Tensor; 3],
    [out, lse, d_out]: [&Tensor; 3],
) -> Result<(Three, [Option<Tensor>; 2])> {
    let place = &Place::of(q.device())?;
    let [d_q, d_k, d_v] = [q.zeros_like()?, k.zeros_like()?, v.zeros_like()?];
    let optional = |input| {
        let tracked = call.get(input).filter(|tensor| tensor.track_op() && tensor.dtype().is_float());
        tracked.map(|tensor| Tensor::zeros(tensor.shape(), DType::F32, &place.device)).transpose()
    };
    let d_mask = optional(Input::Mask)?;
    let d_sinks = optional(Input::Sinks)?;
    let mut written = vec![("d_q", &d_q), ("d_k", &d_k), ("d_v", &d_v)];
    written.extend(d_mask.iter().map(|tensor| ("d_mask", tensor)));
    written.extend(d_sinks.iter().map(|tensor| ("d_sinks", tensor)));

    // The gradient of a sum is one expanded value, which a GPU's tuned kernels cannot address.
    let d_out = &d_out.contiguous()?;
    let named = [("q", q), ("k", k), ("v", v), ("out", out), ("lse", lse), ("d_out", d_out)];
    read(place, named, [], |[q, k, v, out, lse, d_out], []| {
        call.with_inputs(place, [q, k, v], |inputs| {
            write_each(place, &written, &mut |views| {
                let mut views = views.into_iter();
                let mut next =
                    || views.next().ok_or_else(|| candle_core::Error::msg("flashcore: a gradient is missing"));
                let mut inputs = BackwardInputs::new(inputs, out, lse, d_out);
                let mut gradients = GradientsMut::new(next()?, next()?, next()?);
                if d_mask.is_some() {
                    inputs = inputs.mask_gradient();
                    gradients = gradients.d_mask(next()?);
                }
                if d_sinks.is_some() {
                    gradients = gradients.d_sinks(next()?);
                }
                run_backward(call, place, inputs, gradients)
            })
        })
    })?;
    Ok(((Some(d_q), Some(d_k), Some(d_v)), [d_mask, d_sinks]))
}

fn run_backward(call: &Call, place: &Place, inputs: BackwardInputs, gradients: GradientsMut) -> Result<()> {
    // It is freed in the order of the streams that use it.
    let mut workspace = None;
    let slot = &mut workspace;
    let outcome = ATTENTION_PLANS.with(|plans| {
        plans.attention_backward(&call.options(), &place.stream, inputs, gradients, |bytes| {
            let words = [bytes.div_ceil(size_of::<i32>())];
            let tensor = flashcore_api::Tensor::for_output(place.stream.device(), flashcore_api::DType::I32, &words)?;
            Ok(Option::insert(slot, tensor).view_mut())
        })
    });
    outcome.map_err(|error| to_candle(call.respelled(error)))
}

/// Attention whose result `backward` can pass through.
pub(crate) fn tracked_forward(call: &Call, place: &Place, [q, k, v]: [&Tensor; 3]) -> Result<Tensor> {
    let (output, lse) = forward_with_lse(call, place, [q, k, v])?;
    let handed_over = Handover::default();
    let zero = Output::compute(place, (Shape::from(1), DType::F32), Coverage::Part, |_| Ok(()))?;
    let token = q.apply_op3(k, v, Inner { output: zero, handed_over: handed_over.clone() })?;
    let [mask, sinks] = [Input::Mask, Input::Sinks].map(|input| call.get(input).unwrap_or(&lse));
    let outer =
        Outer { output, call: call.to_owned(), inputs: [q, k, v].map(Tensor::clone), lse: lse.clone(), handed_over };
    token.apply_op3(mask, sinks, outer)
}

/// The gradients of Q, K and V on their way to the inner operation, for each thread that is in `backward`.
type Handover = Arc<Mutex<HashMap<ThreadId, Three>>>;

struct Inner {
    output: Output,
    handed_over: Handover,
}

struct Outer {
    output: Output,
    call: Call<'static>,
    inputs: [Tensor; 3],
    lse: Tensor,
    handed_over: Handover,
}

/// The forward pass of an operation whose `output` is already there.
macro_rules! give_output {
    () => {
        fn name(&self) -> &'static str {
            "flashcore"
        }

        give_output!(cpu_fwd, CpuStorage, take_on_host);
        give_output!(cuda_fwd, CudaStorage, take_on_gpu);
    };
    ($method:ident, $storage:ty, $take:ident) => {
        fn $method(
            &self,
            _: &$storage,
            _: &Layout,
            _: &$storage,
            _: &Layout,
            _: &$storage,
            _: &Layout,
        ) -> Result<($storage, Shape)> {
            self.output.$take()
        }
    };
}

impl CustomOp3 for Inner {
    give_output!();

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor, _: &Tensor, _: &Tensor) -> Result<Three> {
        let mut handed_over = self.handed_over.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(gradients) = handed_over.remove(&std::thread::current().id()) else {
            bail!("flashcore: attention's gradients were not computed")
        };
        Ok(gradients)
    }
}

impl CustomOp3 for Outer {
    give_output!();

    fn bwd(&self, token: &Tensor, mask: &Tensor, sinks: &Tensor, out: &Tensor, d_out: &Tensor) -> Result<Three> {
        let (of_inputs, [d_mask, d_sinks]) = gradients(&self.call, self.inputs.each_ref(), [out, &self.lse, d_out])?;
        let mut handed_over = self.handed_over.lock().unwrap_or_else(PoisonError::into_inner);
        handed_over.insert(std::thread::current().id(), of_inputs);
        let like = |gradient: Option<Tensor>, tensor: &Tensor| gradient.map(|x| x.to_dtype(tensor.dtype())).transpose();
        Ok((Some(token.zeros_like()?), like(d_mask, mask)?, like(d_sinks, sinks)?))
    }
}
