//! The forward pass of the gated delta rule.

use candle_core::{DType, Result, Tensor, bail};
use flashcore_api::{DeltaInputs, ViewMut};

use crate::memory::{read, share_storage, write};
use crate::output::{Coverage, Output};
use crate::place::{ATTENTION_PLANS, Place};

/// The gated delta rule, which is the linear attention of Gated DeltaNet and of Kimi Delta Attention.
///
/// Each value head keeps a state `S`, and for each token `S ← diag(exp g) S`, `S ← S + β k (v − Sᵀk)ᵀ` and
/// `out = scale · Sᵀq`. Both methods take `[q, k, v, g, beta]`, with the shapes and types of
/// [`flashcore_api::DeltaInputs::new`]. A `backward` through a result is an error.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use flashcore_candle::DeltaRule;
///
/// // Two tokens write to the same key. With β = 1 the second value replaces the first.
/// let k = Tensor::new(&[[[[1_f32, 0.0]], [[1.0, 0.0]]]], &Device::Cpu)?;
/// let v = Tensor::new(&[[[[5_f32]], [[7.0]]]], &Device::Cpu)?;
/// let g = Tensor::new(&[[[0_f32], [0.0]]], &Device::Cpu)?;
/// let (out, state) = DeltaRule::new().scale(1.0).forward([&k, &k, &v, &g, &g.ones_like()?], None)?;
/// assert_eq!(out.flatten_all()?.to_vec1::<f32>()?, [5.0, 7.0]);
/// assert_eq!(state.flatten_all()?.to_vec1::<f32>()?, [7.0, 0.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeltaRule {
    rule: flashcore_api::DeltaRule,
    cu_seqlens: Option<Tensor>,
}

impl DeltaRule {
    /// With a scale of `1 / √(key size)`, and no normalisation.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the factor of the output.
    pub fn scale(self, scale: f32) -> Self {
        Self { rule: self.rule.scale(scale), ..self }
    }

    /// Divides each row of `q` and `k` by `√(Σx² + 10⁻⁶)` inside the kernel.
    pub fn l2_norm(self) -> Self {
        Self { rule: self.rule.l2_norm(), ..self }
    }

    /// Cuts a batch of one row into sequences at these offsets, which are u32 or i32.
    pub fn cu_seqlens(self, offsets: &Tensor) -> Self {
        Self { cu_seqlens: Some(offsets.clone()), ..self }
    }

    /// The output and the final states. States are f32, `[sequences, value heads, key size, value size]`, and start as
    /// zeros unless they are given.
    ///
    /// # Errors
    /// The message names a tensor whose shape, type, device or offsets are wrong. On a GPU,
    /// [`check_lengths`](crate::check_lengths) reports a bad offset.
    pub fn forward(&self, inputs: [&Tensor; 5], initial_state: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let [q, _, v, ..] = inputs;
        let (&[batch, _, _, key_dim], &[_, _, heads, value_dim]) = (q.dims(), v.dims()) else {
            bail!(
                "flashcore: q and v: expected [batch, tokens, heads, head size], got {:?} and {:?}",
                q.dims(),
                v.dims()
            );
        };
        let sequences = self.cu_seqlens.as_ref().map_or(batch, |offsets| offsets.elem_count().saturating_sub(1));
        let place = Place::of(q.device())?;
        let initial_state = initial_state.map(Tensor::contiguous).transpose()?;
        let mut out = None;
        let state_form = ((sequences, heads, key_dim, value_dim).into(), DType::F32);
        let state = Output::compute(&place, state_form, Coverage::Whole, |state| {
            out = Some(self.output(&place, inputs, [initial_state.as_ref(), None], state));
            Ok(())
        })?;
        let out = out.expect("the work has run")?;
        let tracked = || inputs.into_iter().chain(&initial_state);
        Ok((out.into_tensor(tracked())?, state.into_tensor(tracked())?))
    }

    /// The output, when sequence `n` starts from `pool[slots[n]]` and leaves its final state there. The slots are u32 or
    /// i32 and are read on the device. A sequence whose slot is -1 is padding.
    ///
    /// # Errors
    /// As for [`Self::forward`], and of the slots too. The pool shares no storage with an input.
    pub fn forward_in_pool(&self, inputs: [&Tensor; 5], pool: &Tensor, slots: &Tensor) -> Result<Tensor> {
        if inputs.into_iter().chain([slots]).chain(&self.cu_seqlens).any(|input| share_storage(input, pool)) {
            bail!("flashcore: pool: expected storage that no input shares");
        }
        let place = Place::of(inputs[0].device())?;
        let mut out = None;
        write(&place, ("pool", pool), |pool| {
            out = Some(self.output(&place, inputs, [None, Some(slots)], pool)?);
            Ok(())
        })?;
        out.expect("the work has run").into_tensor(inputs)
    }

    fn output(
        &self,
        place: &Place,
        [q, k, v, g, beta]: [&Tensor; 5],
        [initial_state, slots]: [Option<&Tensor>; 2],
        state: ViewMut,
    ) -> Result<Output> {
        // A GPU's tuned kernels need contiguous rows, and a convolution leaves contiguous columns.
        let with_rows = |tensor: &Tensor| match tensor.stride().last() {
            Some(&stride) if stride != 1 && tensor.device().is_cuda() => tensor.contiguous(),
            _ => Ok(tensor.clone()),
        };
        let [q, k, v, g] = [with_rows(q)?, with_rows(k)?, with_rows(v)?, with_rows(g)?];
        let out_form = (v.shape().clone(), v.dtype());
        let required = [("q", &q), ("k", &k), ("v", &v), ("g", &g), ("beta", beta)];
        let optional = [("initial_state", initial_state), ("cu_seqlens", self.cu_seqlens.as_ref()), ("slots", slots)];
        read(place, required, optional, |[q, k, v, g, beta], [initial_state, offsets, slots]| {
            let mut inputs = DeltaInputs::new(q, k, v, g, beta);
            inputs = initial_state.map_or(inputs, |state| inputs.initial_state(state));
            inputs = offsets.map_or(inputs, |offsets| inputs.cu_seqlens(offsets));
            inputs = slots.map_or(inputs, |slots| inputs.state_indices(slots));
            Output::compute(place, out_form, Coverage::Whole, |out| {
                ATTENTION_PLANS.with(|plans| plans.delta_rule(&self.rule, &place.stream, inputs, out, Some(state)))
            })
        })
    }
}
