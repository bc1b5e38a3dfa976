//! The problem of either pass: all that decides which kernels can serve a call.

use flashcore_runtime::check::{expect_as_planned as same, invalid};
use flashcore_runtime::sample::sizes_up_to;
use flashcore_runtime::{Float, Mistake, Result};

/// The largest head size of keys, and of values.
pub const MAX_HEAD_DIM: usize = 512;
/// The `ε` of the L2 normalisation, which is that of Flash Linear Attention.
pub const L2_EPSILON: f32 = 1e-6;

/// How many decays a token has for each head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decay {
    /// One, as in Gated DeltaNet.
    PerHead,
    /// One for each column of the keys, which is a row of the state, as in Kimi Delta Attention (KDA).
    PerKey,
}

/// The order of the last two axes of the delta rule's states.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StateLayout {
    /// `[states, value heads, key size, value size]`, which Transformers uses.
    #[default]
    KeyFirst,
    /// `[states, value heads, value size, key size]`, which Flash Linear Attention calls `state_v_first`.
    ValueFirst,
}

/// Where a call's states are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum States {
    /// Sequence `n` has entry `n` of the initial and of the final states. Either tensor may be missing from a run.
    PerSequence,
    /// Sequence `n` reads the slot `state_indices[n]` of a pool, and writes its final state back to it.
    Pool,
    /// For speculative decoding. Sequence `n` reads the slot `state_indices[n, accepted_tokens[n] - 1]` of a pool, and
    /// writes its state after token `t` to the slot `state_indices[n, t]`.
    PoolPerToken,
}

/// The problem of the forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The type of `q`, `k`, `v` and `out`, and of their gradients.
    pub float: Float,
    /// The type of `g` and its gradient.
    pub g_float: Float,
    /// The type of `beta` and its gradient.
    pub beta_float: Float,
    /// The shape of `g`.
    pub decay: Decay,
    /// The heads of `q` and `k`.
    pub key_heads: usize,
    /// The heads of all else. Each key head serves a run of [`Self::group_size`] of them.
    pub value_heads: usize,
    /// The head size of `q` and `k`.
    pub key_dim: usize,
    /// The head size of `v` and `out`.
    pub value_dim: usize,
    /// Whether the rows of `q` and `k` are first divided by `√(Σx² + ε)`, with [`L2_EPSILON`].
    pub l2_norm: bool,
    /// Each state is one dense matrix in this order.
    pub state_layout: StateLayout,
    /// Where the states are.
    pub states: States,
    /// Whether `cu_seqlens` cuts the one row of the batch into sequences.
    pub packed: bool,
    /// On a GPU, whether every tensor with a head size as its last axis, outputs and states included, has contiguous
    /// rows that start at multiples of 16 bytes. It is false on the CPU.
    pub aligned: bool,
    /// The most sequences.
    pub sequences: usize,
    /// The most rows of the token axis: those of each sequence, or of all together if they are packed.
    pub tokens: usize,
}

/// The problem of the backward pass. Its states are [`States::PerSequence`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backward {
    /// That of the forward pass. Its `aligned` also covers the gradients.
    pub forward: Problem,
}

impl Problem {
    /// The value heads that share a key head.
    pub fn group_size(&self) -> usize {
        self.value_heads / self.key_heads
    }

    /// The decays of one token and head.
    pub fn decay_columns(&self) -> usize {
        match self.decay {
            Decay::PerHead => 1,
            Decay::PerKey => self.key_dim,
        }
    }

    /// The most tokens of all sequences together.
    pub fn total_tokens(&self) -> usize {
        if self.packed { self.tokens } else { self.sequences * self.tokens }
    }

    /// Whether a run on a GPU can find a bad length or index.
    pub fn may_fault(&self) -> bool {
        self.packed || self.states != States::PerSequence
    }

    pub(super) fn expect_admitted(&self, other: &Self) -> Result<()> {
        same(Mistake::DType, "q", "type", self.float, other.float)?;
        same(Mistake::DType, "g", "type", self.g_float, other.g_float)?;
        same(Mistake::DType, "beta", "type", self.beta_float, other.beta_float)?;
        same(Mistake::Shape, "g", "kind of decay", self.decay, other.decay)?;
        same(Mistake::Shape, "q", "heads", self.key_heads, other.key_heads)?;
        same(Mistake::Shape, "v", "heads", self.value_heads, other.value_heads)?;
        same(Mistake::Shape, "q", "head size", self.key_dim, other.key_dim)?;
        same(Mistake::Shape, "v", "head size", self.value_dim, other.value_dim)?;
        same(Mistake::Value, "l2_norm", "setting", self.l2_norm, other.l2_norm)?;
        same(Mistake::Value, "state_layout", "setting", self.state_layout, other.state_layout)?;
        same(Mistake::Value, "state_indices", "kind of states", self.states, other.states)?;
        same(Mistake::Value, "cu_seqlens", "presence", self.packed, other.packed)?;
        if self.aligned && !other.aligned {
            let expected = "contiguous rows at multiples of 16 bytes in every input, as the plan's were";
            return Err(invalid(Mistake::Stride, "inputs", expected, "others"));
        }
        for (what, most, got) in [("sequences", self.sequences, other.sequences), ("tokens", self.tokens, other.tokens)]
        {
            if got > most {
                return Err(invalid(Mistake::Shape, "q", format!("at most the plan's {most} {what}"), got));
            }
        }
        Ok(())
    }

    pub(super) fn with_rounded_sizes(&self) -> Self {
        Self { sequences: self.sequences.next_power_of_two(), tokens: self.tokens.next_power_of_two(), ..*self }
    }

    pub(super) fn with_smaller_sizes(&self) -> Vec<Self> {
        let mut problems = Vec::new();
        for sequences in sizes_up_to(self.sequences) {
            for tokens in sizes_up_to(self.tokens) {
                let exact = Self { sequences, tokens, ..*self };
                problems.extend([exact, exact.with_rounded_sizes()]);
            }
        }
        problems.dedup();
        problems
    }

    /// Its class in a tuning table. A call on a pool shares that of the same call without one, which the tuner runs.
    pub(super) fn describe_class(&self) -> String {
        let Self { float, key_heads, value_heads, key_dim, value_dim, sequences, tokens, .. } =
            self.with_rounded_sizes();
        let mut class =
            format!("delta {float} heads={key_heads}/{value_heads} d={key_dim}/{value_dim} b={sequences} t={tokens}");
        let flags = [
            (self.decay == Decay::PerKey, " kda"),
            (self.packed, " packed"),
            (self.state_layout == StateLayout::ValueFirst, " value_first"),
            (self.aligned, " aligned"),
        ];
        class.extend(flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, name)| name));
        class
    }
}
