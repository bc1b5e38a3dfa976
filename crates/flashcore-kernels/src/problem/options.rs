//! The settings of attention that are not tensors.

use flashcore_runtime::check::invalid;
use flashcore_runtime::{Mistake, Result};

/// The axis order of batched `q`, `k`, `v` and `out`.
///
/// ```
/// # use flashcore_kernels::Layout;
/// assert_eq!(Layout::default(), Layout::Bhsd);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// `[batch, heads, sequence, head size]`, as in PyTorch.
    #[default]
    Bhsd,
    /// `[batch, sequence, heads, head size]`, as in FlashAttention.
    Bshd,
}

/// Where query `i` stands among the keys, for causal masks, windows and ALiBi.
///
/// It matters when a sequence has more keys than queries. One new query over a cache of 100 keys stands at key 0 if it
/// is aligned top-left, so under a causal mask it sees only that key. Aligned bottom-right, it sees them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Alignment {
    /// At key `i`, as in PyTorch.
    TopLeft,
    /// So that the last query is at the sequence's last key, as in FlashAttention and in generation.
    BottomRight,
}

/// What `flashcore_api::Attention` collects; its methods say what each field means.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Options {
    pub layout: Layout,
    pub scale: Option<f32>,
    pub softcap: f32,
    pub causal: bool,
    pub window: [Option<usize>; 2],
    pub alignment: Option<Alignment>,
    pub batch_invariant: bool,
    pub dropout: f32,
    pub shares_prefixes: bool,
    pub rules: Option<crate::expression::Rules>,
}

impl Options {
    pub(crate) fn validate(&self) -> Result<()> {
        if let Some(scale) = self.scale.filter(|scale| !scale.is_finite()) {
            return Err(invalid(Mistake::Value, "scale", "a finite number", scale));
        }
        if self.softcap != 0.0 && !(self.softcap > 0.0 && self.softcap.is_normal()) {
            return Err(invalid(Mistake::Value, "softcap", "a positive, finite number, or 0 for none", self.softcap));
        }
        if !(0.0..=1.0).contains(&self.dropout) {
            return Err(invalid(Mistake::Value, "dropout", "a probability from 0 to 1", self.dropout));
        }
        Ok(())
    }
}
