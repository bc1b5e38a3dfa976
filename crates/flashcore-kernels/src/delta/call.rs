//! Validates a call of either pass, and puts its views in the axis order that kernels see.
//!
//! That order is `[batch, head, token, column]`, where `beta` and a decay for each head have one column. States are
//! `[state, head, key column, value column]` in both layouts, which so differ only in their strides.

use flashcore_runtime::check::{expect_device, expect_dtype, expect_rank, expect_shape, invalid};
use flashcore_runtime::cuda::rows_are_aligned;
use flashcore_runtime::{DType, Device, Float, Mistake, Result, View, ViewMut};

use super::inputs::{DeltaBackwardInputs, DeltaGradientsMut, DeltaInputs, Options};
use super::problem::{Backward, Decay, MAX_HEAD_DIM, Problem, StateLayout, States};

/// Kernels count rows and blocks in 32 bits.
const MAX_ROWS: usize = i32::MAX as usize;
/// A GPU's fault word has room for the number of each.
const MAX_SEQUENCES: usize = 1 << 24;

/// The type of a tensor, and its shape as callers see it.
#[derive(Clone, Copy, Debug)]
pub struct Form {
    /// Its type.
    pub dtype: DType,
    extents: [usize; 4],
    rank: usize,
}

impl Form {
    /// Its shape.
    pub fn shape(&self) -> &[usize] {
        &self.extents[..self.rank]
    }

    fn expect(&self, name: &'static str, view: &View, device: &Device) -> Result<()> {
        expect_device(name, view, device)?;
        expect_dtype(name, view, self.dtype)?;
        expect_shape(name, view, self.shape())
    }
}

/// The checked inputs of the forward pass.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// With the call's exact sizes.
    pub problem: Problem,
    pub(super) scale: f32,
    pub(super) q: View<'a>,
    pub(super) k: View<'a>,
    pub(super) v: View<'a>,
    pub(super) g: View<'a>,
    pub(super) beta: View<'a>,
    pub(super) initial_state: Option<View<'a>>,
    /// i32, `[sequences + 1]`, with any stride.
    pub(super) cu_seqlens: Option<View<'a>>,
    /// i32, `[sequences, columns]`, with any strides. [`States::Pool`] has one column.
    pub(super) state_indices: Option<View<'a>>,
    /// i32, `[sequences]`, with any stride.
    pub(super) accepted_tokens: Option<View<'a>>,
}

/// The checked, writable outputs of the forward pass.
pub struct Outputs<'a> {
    pub(super) out: View<'a>,
    /// The final states if they are wanted, or the pool.
    pub(super) state: Option<View<'a>>,
}

/// The checked inputs of the backward pass.
pub struct BackwardCall<'a> {
    /// With the call's exact sizes.
    pub problem: Backward,
    pub(super) forward: Call<'a>,
    pub(super) d_out: View<'a>,
    pub(super) d_final_state: Option<View<'a>>,
}

/// The checked, writable outputs of the backward pass.
pub struct GradientViews<'a> {
    pub(super) d_q: View<'a>,
    pub(super) d_k: View<'a>,
    pub(super) d_v: View<'a>,
    pub(super) d_g: View<'a>,
    pub(super) d_beta: View<'a>,
    pub(super) d_initial_state: Option<View<'a>>,
}

impl<'a> Call<'a> {
    /// Checks all that can be checked without reading a tensor.
    pub fn new(device: &Device, options: &Options, inputs: &DeltaInputs<'a>) -> Result<Self> {
        let (mut problem, batch) = problem_of_shapes(options, inputs)?;
        let tensors = [("q", inputs.q), ("k", inputs.k), ("v", inputs.v), ("g", inputs.g), ("beta", inputs.beta)];
        for ((name, view), form) in tensors.iter().zip(input_forms(&problem, batch)) {
            form.expect(name, view, device)?;
        }
        let state_indices = check_tables(&mut problem, inputs, device)?;
        let scale = options.scale.unwrap_or((problem.key_dim as f64).sqrt().recip() as f32);
        if !scale.is_finite() {
            return Err(invalid(Mistake::Value, "scale", "a finite number", scale));
        }
        problem.aligned = device.is_cuda()
            && [inputs.q, inputs.k, inputs.v].iter().chain(&inputs.initial_state).all(has_aligned_rows)
            && (problem.decay == Decay::PerHead || has_aligned_rows(&inputs.g));
        let mut call = Self {
            problem,
            scale,
            q: heads_first(inputs.q)?,
            k: heads_first(inputs.k)?,
            v: heads_first(inputs.v)?,
            g: heads_first(inputs.g)?,
            beta: heads_first(inputs.beta)?,
            initial_state: None,
            cu_seqlens: inputs.cu_seqlens,
            state_indices,
            accepted_tokens: inputs.accepted_tokens,
        };
        call.initial_state = call.optional_state("initial_state", inputs.initial_state, device)?;
        Ok(call)
    }

    /// The forms of `q`, `k`, `v`, `g` and `beta`, and so of their gradients.
    pub fn input_forms(&self) -> [Form; 5] {
        input_forms(&self.problem, self.q.shape()[0])
    }

    /// The form of `out`, which is that of `v`.
    pub fn out_form(&self) -> Form {
        self.input_forms()[2]
    }

    /// The form of a state for each sequence.
    pub fn state_form(&self) -> Form {
        let Problem { sequences, value_heads, key_dim, value_dim, .. } = self.problem;
        let extents = match self.problem.state_layout {
            StateLayout::KeyFirst => [sequences, value_heads, key_dim, value_dim],
            StateLayout::ValueFirst => [sequences, value_heads, value_dim, key_dim],
        };
        Form { dtype: DType::F32, extents, rank: 4 }
    }

    /// The same call from states of zeros. The tuner runs this, since it must leave a pool alone.
    pub fn without_pool(&self) -> Self {
        let problem = Problem { states: States::PerSequence, ..self.problem };
        Self { problem, state_indices: None, accepted_tokens: None, ..*self }
    }

    /// Checks the outputs of a run. `state` takes the final states, or is the pool.
    pub fn outputs<'o>(&self, device: &Device, out: ViewMut<'o>, state: Option<ViewMut<'o>>) -> Result<Outputs<'o>> {
        self.checked_outputs(device, out.into_view(), state.map(ViewMut::into_view))
    }

    pub(super) fn checked_outputs<'o>(
        &self,
        device: &Device,
        out: View<'o>,
        state: Option<View<'o>>,
    ) -> Result<Outputs<'o>> {
        self.out_form().expect("out", &out, device)?;
        self.expect_aligned("out", Some(out))?;
        let mut form = self.state_form();
        if self.problem.states != States::PerSequence {
            let pool = state.ok_or_else(|| invalid(Mistake::Value, "state", "a pool beside state_indices", "none"))?;
            form.extents[0] = expect_rank::<4>("state", &pool, "with the pool's slots first")?[0];
        }
        let checked = state.map(|state| self.state("state", state, form, device)).transpose()?;
        self.expect_aligned("state", state)?;
        Ok(Outputs { out: heads_first(out)?, state: checked })
    }

    fn optional_state<'o>(
        &self,
        name: &'static str,
        view: Option<View<'o>>,
        device: &Device,
    ) -> Result<Option<View<'o>>> {
        view.map(|view| self.state(name, view, self.state_form(), device)).transpose()
    }

    fn state<'o>(&self, name: &'static str, view: View<'o>, form: Form, device: &Device) -> Result<View<'o>> {
        form.expect(name, &view, device)?;
        let [.., rows, columns] = form.extents;
        let strides = view.strides();
        let is_dense = (rows == 1 || strides[2] == columns) && (columns == 1 || strides[3] == 1);
        if !is_dense && !view.is_empty() {
            let expected = format!("dense matrices, whose last strides are [{columns}, 1]");
            return Err(invalid(Mistake::Stride, name, expected, format!("{strides:?}")));
        }
        let view = view.with_strides(form.shape(), &[strides[0], strides[1], columns, 1])?;
        match self.problem.state_layout {
            StateLayout::KeyFirst => Ok(view),
            StateLayout::ValueFirst => view.transpose(2, 3),
        }
    }

    /// A GPU's kernel is chosen by its inputs, and may then need outputs that are as well aligned.
    fn expect_aligned(&self, name: &'static str, output: Option<View>) -> Result<()> {
        match output {
            Some(view) if self.problem.aligned && !has_aligned_rows(&view) => {
                let got = format!("strides {:?} at {:p}", view.strides(), view.as_ptr());
                Err(invalid(Mistake::Stride, name, "contiguous rows at multiples of 16 bytes, as the inputs have", got))
            }
            _ => Ok(()),
        }
    }
}

impl<'a> BackwardCall<'a> {
    /// Checks all that can be checked without reading a tensor.
    pub fn new(device: &Device, options: &Options, inputs: &DeltaBackwardInputs<'a>) -> Result<Self> {
        if inputs.forward.state_indices.is_some() {
            let expected = "none in the backward pass, since the forward pass has overwritten the pool";
            return Err(invalid(Mistake::Value, "state_indices", expected, "some"));
        }
        let mut forward = Call::new(device, options, &inputs.forward)?;
        forward.out_form().expect("d_out", &inputs.d_out, device)?;
        let d_final_state = forward.optional_state("d_final_state", inputs.d_final_state, device)?;
        forward.problem.aligned &= [inputs.d_out].iter().chain(&inputs.d_final_state).all(has_aligned_rows);
        let problem = Backward { forward: forward.problem };
        Ok(Self { problem, forward, d_out: heads_first(inputs.d_out)?, d_final_state })
    }

    /// The forms of `d_q`, `d_k`, `d_v`, `d_g` and `d_beta`, and that of `d_initial_state` if there is an initial state.
    pub fn gradient_forms(&self) -> ([Form; 5], Option<Form>) {
        (self.forward.input_forms(), self.forward.initial_state.map(|_| self.forward.state_form()))
    }

    /// Checks the outputs of a run.
    pub fn gradients<'o>(&self, device: &Device, gradients: DeltaGradientsMut<'o>) -> Result<GradientViews<'o>> {
        let DeltaGradientsMut { d_q, d_k, d_v, d_g, d_beta, d_initial_state } = gradients;
        let views = [d_q, d_k, d_v, d_g, d_beta].map(ViewMut::into_view);
        self.checked_gradients(device, views, d_initial_state.map(ViewMut::into_view))
    }

    pub(super) fn checked_gradients<'o>(
        &self,
        device: &Device,
        mut views: [View<'o>; 5],
        state: Option<View<'o>>,
    ) -> Result<GradientViews<'o>> {
        let call = &self.forward;
        let names = ["d_q", "d_k", "d_v", "d_g", "d_beta"];
        for ((name, view), form) in names.into_iter().zip(&mut views).zip(call.input_forms()) {
            form.expect(name, view, device)?;
            if form.rank == 4 {
                call.expect_aligned(name, Some(*view))?;
            }
            *view = heads_first(*view)?;
        }
        let d_initial_state = call.optional_state("d_initial_state", state, device)?;
        call.expect_aligned("d_initial_state", state)?;
        let [d_q, d_k, d_v, d_g, d_beta] = views;
        Ok(GradientViews { d_q, d_k, d_v, d_g, d_beta, d_initial_state })
    }
}

/// The problem as far as the five main tensors show it, and the rows of their batch.
fn problem_of_shapes(options: &Options, inputs: &DeltaInputs) -> Result<(Problem, usize)> {
    let [batch, tokens, key_heads, key_dim] = expect_rank("q", &inputs.q, "[batch, tokens, heads, head size]")?;
    let [_, _, value_heads, value_dim] = expect_rank("v", &inputs.v, "[batch, tokens, heads, head size]")?;
    for (name, size) in [("q", key_dim), ("v", value_dim)] {
        if !(1..=MAX_HEAD_DIM).contains(&size) {
            return Err(invalid(Mistake::Shape, name, format!("a head size from 1 to {MAX_HEAD_DIM}"), size));
        }
    }
    if key_heads == 0 || value_heads == 0 || !value_heads.is_multiple_of(key_heads) {
        let expected = format!("one or more heads for each of the {key_heads} of q, and as many for each");
        return Err(invalid(Mistake::Shape, "v", expected, value_heads));
    }
    if batch.max(1).saturating_mul(tokens.max(1)).saturating_mul(value_heads) > MAX_ROWS {
        return Err(invalid(Mistake::Shape, "v", "fewer than 2^31 rows", format!("shape {:?}", inputs.v.shape())));
    }
    let problem = Problem {
        float: Float::expect("q", inputs.q.dtype())?,
        g_float: Float::expect("g", inputs.g.dtype())?,
        beta_float: Float::expect("beta", inputs.beta.dtype())?,
        decay: if inputs.g.shape().len() == 4 { Decay::PerKey } else { Decay::PerHead },
        key_heads,
        value_heads,
        key_dim,
        value_dim,
        l2_norm: options.l2_norm,
        state_layout: options.state_layout,
        states: States::PerSequence,
        packed: inputs.cu_seqlens.is_some(),
        aligned: false,
        sequences: batch,
        tokens,
    };
    Ok((problem, batch))
}

fn input_forms(problem: &Problem, batch: usize) -> [Form; 5] {
    let Problem { tokens, key_heads, value_heads, key_dim, value_dim, .. } = *problem;
    let form = |float: Float, heads, columns, rank| Form {
        dtype: float.dtype(),
        extents: [batch, tokens, heads, columns],
        rank,
    };
    let keys = form(problem.float, key_heads, key_dim, 4);
    let values = form(problem.float, value_heads, value_dim, 4);
    let g = form(problem.g_float, value_heads, key_dim, if problem.decay == Decay::PerKey { 4 } else { 3 });
    [keys, keys, values, g, form(problem.beta_float, value_heads, 1, 3)]
}

/// Checks the tables of integers, and completes `problem` from them. Returns `state_indices` with two axes.
fn check_tables<'a>(problem: &mut Problem, inputs: &DeltaInputs<'a>, device: &Device) -> Result<Option<View<'a>>> {
    let expect_table = |name, view: &View| expect_device(name, view, device).and(expect_dtype(name, view, DType::I32));
    if let Some(offsets) = &inputs.cu_seqlens {
        expect_table("cu_seqlens", offsets)?;
        let [count] = expect_rank("cu_seqlens", offsets, "[sequences + 1]")?;
        if problem.sequences != 1 {
            return Err(invalid(Mistake::Shape, "q", "a batch of 1 beside cu_seqlens", problem.sequences));
        }
        let no_offset = || invalid(Mistake::Shape, "cu_seqlens", "one or more offsets", "none");
        problem.sequences = count.checked_sub(1).ok_or_else(no_offset)?;
    }
    let sequences = problem.sequences;
    if sequences > MAX_SEQUENCES || sequences * problem.value_heads > MAX_ROWS {
        return Err(invalid(
            Mistake::Shape,
            "q",
            "at most 2^24 sequences, with fewer than 2^31 heads in all",
            sequences,
        ));
    }
    if let Some(counts) = &inputs.accepted_tokens {
        expect_table("accepted_tokens", counts)?;
        expect_shape("accepted_tokens", counts, &[sequences])?;
        if inputs.state_indices.is_none_or(|indices| indices.shape().len() != 2) {
            return Err(invalid(Mistake::Value, "accepted_tokens", "state_indices of two axes beside it", "none"));
        }
    }
    let Some(indices) = inputs.state_indices else { return Ok(None) };
    expect_table("state_indices", &indices)?;
    if inputs.initial_state.is_some() {
        return Err(invalid(Mistake::Value, "initial_state", "none beside state_indices, which name a pool", "one"));
    }
    let least_columns = if problem.packed { 1 } else { problem.tokens.max(1) };
    match *indices.shape() {
        [rows] if rows == sequences => {
            problem.states = States::Pool;
            indices.with_strides(&[rows, 1], &[indices.strides()[0], 0]).map(Some)
        }
        [rows, columns] if rows == sequences && (least_columns..=MAX_ROWS).contains(&columns) => {
            problem.states = States::PoolPerToken;
            Ok(Some(indices))
        }
        _ => {
            let expected = format!("shape [{sequences}], or [{sequences}, {least_columns} or more]");
            Err(invalid(Mistake::Shape, "state_indices", expected, format!("{:?}", indices.shape())))
        }
    }
}

/// `[batch, token, head]` with or without columns, as `[batch, head, token, column]`.
fn heads_first(view: View) -> Result<View> {
    match (view.shape(), view.strides()) {
        (&[batch, tokens, heads], strides) => {
            view.with_strides(&[batch, heads, tokens, 1], &[strides[0], strides[2], strides[1], 0])
        }
        _ => view.transpose(1, 2),
    }
}

/// Whole pieces of 16 bytes make up each row, so that a dense tensor of the same shape is aligned too.
fn has_aligned_rows(view: &View) -> bool {
    let row_bytes = view.shape().last().unwrap_or(&1) * view.dtype().size();
    row_bytes.is_multiple_of(16) && (view.is_empty() || rows_are_aligned(view))
}
