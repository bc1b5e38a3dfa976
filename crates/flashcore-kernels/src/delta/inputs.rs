//! The arguments of the delta rule, as callers give them.

use flashcore_runtime::{View, ViewMut};

use super::problem::StateLayout;

/// The settings of a call that are not tensors.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// The factor of the output. The default is `1 / √(key size)`.
    pub scale: Option<f32>,
    /// Whether `q` and `k` are normalised first.
    pub l2_norm: bool,
    /// The order of the states' last two axes.
    pub state_layout: StateLayout,
}

/// The tensors that the gated delta rule reads. They may have any strides, except that each state is a dense matrix.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct DeltaInputs<'a> {
    pub(super) q: View<'a>,
    pub(super) k: View<'a>,
    pub(super) v: View<'a>,
    pub(super) g: View<'a>,
    pub(super) beta: View<'a>,
    pub(super) initial_state: Option<View<'a>>,
    pub(super) cu_seqlens: Option<View<'a>>,
    pub(super) state_indices: Option<View<'a>>,
    pub(super) accepted_tokens: Option<View<'a>>,
}

impl<'a> DeltaInputs<'a> {
    /// The inputs that every call has.
    ///
    /// | | shape | type |
    /// | --- | --- | --- |
    /// | `q`, `k` | `[batch, tokens, key heads, key size]` | f16, bf16 or f32 |
    /// | `v` | `[batch, tokens, value heads, value size]`, where the key heads divide the value heads | that of `q` |
    /// | `g` | the logarithm of the decay: `[batch, tokens, value heads]`, or with a last axis of the key size | any of the three |
    /// | `beta` | `[batch, tokens, value heads]` | any of the three |
    pub fn new(
        q: impl Into<View<'a>>,
        k: impl Into<View<'a>>,
        v: impl Into<View<'a>>,
        g: impl Into<View<'a>>,
        beta: impl Into<View<'a>>,
    ) -> Self {
        Self {
            q: q.into(),
            k: k.into(),
            v: v.into(),
            g: g.into(),
            beta: beta.into(),
            initial_state: None,
            cu_seqlens: None,
            state_indices: None,
            accepted_tokens: None,
        }
    }

    /// The state that each sequence starts from, in place of zeros: f32, `[sequences, value heads, key size, value size]`.
    pub fn initial_state(self, state: impl Into<View<'a>>) -> Self {
        Self { initial_state: Some(state.into()), ..self }
    }

    /// Makes a batch of one row a packed batch. Sequence `n` has the tokens from `offsets[n]` up to `offsets[n + 1]`,
    /// which are i32. The outputs and gradients of tokens outside every sequence are zero.
    pub fn cu_seqlens(self, offsets: impl Into<View<'a>>) -> Self {
        Self { cu_seqlens: Some(offsets.into()), ..self }
    }

    /// Makes the run's `state` a pool of slots, which is updated in place. The indices are i32, and are read on the device.
    ///
    /// With `[sequences]`, each sequence starts from its slot and leaves its final state there. With
    /// `[sequences, draft tokens]`, the state after each token goes to that token's slot, and a sequence starts from the
    /// slot that [`Self::accepted_tokens`] picks, or else from its first.
    ///
    /// A sequence that starts from slot -1 is padding: its output is zero, and it writes no state. Nor is a token's state
    /// written to slot -1. No two sequences may use one slot. The CPU checks that, and a GPU does not.
    pub fn state_indices(self, indices: impl Into<View<'a>>) -> Self {
        Self { state_indices: Some(indices.into()), ..self }
    }

    /// How many tokens of its last step each sequence keeps: i32, `[sequences]`, from 1 up. The sequence starts from the
    /// slot of the last of those.
    pub fn accepted_tokens(self, counts: impl Into<View<'a>>) -> Self {
        Self { accepted_tokens: Some(counts.into()), ..self }
    }
}

/// The tensors that the backward pass reads. It needs nothing that the forward pass computed.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct DeltaBackwardInputs<'a> {
    pub(super) forward: DeltaInputs<'a>,
    pub(super) d_out: View<'a>,
    pub(super) d_final_state: Option<View<'a>>,
}

impl<'a> DeltaBackwardInputs<'a> {
    /// The inputs of the forward pass, which has no pool, and the gradient of its output.
    pub fn new(forward: DeltaInputs<'a>, d_out: impl Into<View<'a>>) -> Self {
        Self { forward, d_out: d_out.into(), d_final_state: None }
    }

    /// The gradient of the final state, in place of zeros.
    pub fn d_final_state(self, gradient: impl Into<View<'a>>) -> Self {
        Self { d_final_state: Some(gradient.into()), ..self }
    }
}

/// Where the backward pass writes. Each gradient has the shape and type of its input.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct DeltaGradientsMut<'a> {
    pub d_q: ViewMut<'a>,
    pub d_k: ViewMut<'a>,
    pub d_v: ViewMut<'a>,
    pub d_g: ViewMut<'a>,
    pub d_beta: ViewMut<'a>,
    /// It is computed if it is given, also for an initial state of zeros.
    pub d_initial_state: Option<ViewMut<'a>>,
}
