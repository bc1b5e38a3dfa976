//! A step's new tokens and the cache that they go into, as the caller gives them.

use flashcore_runtime::{View, ViewMut};

use super::rotary::Rotary;
use crate::problem::{Scales, Tables};

/// New keys and values, and the cache that they go into. It can also rotate them, round them to 8 bits, and prepare the
/// step's queries likewise, all in one launch.
///
/// ```
/// # use flashcore_kernels::CacheUpdate;
/// # use flashcore_runtime::{DType, Device, Tensor};
/// let device = Device::best()?;
/// let token = Tensor::zeros(&device, DType::F16, &[1, 8, 1, 64])?;
/// let mut k_cache = Tensor::zeros(&device, DType::F16, &[1, 8, 512, 64])?;
/// let mut v_cache = Tensor::zeros(&device, DType::F16, &[1, 8, 512, 64])?;
/// // The length counts the new token, so this writes key 99.
/// let length = Tensor::from_slice(&device, &[100], &[1])?;
/// let update = CacheUpdate::new((&token, &token), (&mut k_cache, &mut v_cache), &length);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct CacheUpdate<'a> {
    /// Each is a tensor and where it goes.
    pub(super) keys: (View<'a>, ViewMut<'a>),
    pub(super) values: Option<(View<'a>, ViewMut<'a>)>,
    pub(super) queries: Option<(View<'a>, ViewMut<'a>)>,
    pub(super) tables: Tables<'a>,
    pub(super) new_lens: Option<ViewMut<'a>>,
    pub(super) scales: Scales<'a>,
    pub(super) rotary: Option<Rotary<'a>>,
}

impl<'a> CacheUpdate<'a> {
    /// `new_k` and `new_v` are shaped as `q` is, with the KV heads. They become the last keys of each sequence:
    /// `kv_lens` already counts them, as it will for the attention that follows.
    ///
    /// A cache of a narrower type gets them rounded to nearest, ties to even.
    pub fn new(
        (new_k, new_v): (impl Into<View<'a>>, impl Into<View<'a>>),
        (k, v): (impl Into<ViewMut<'a>>, impl Into<ViewMut<'a>>),
        kv_lens: impl Into<View<'a>>,
    ) -> Self {
        Self { values: Some((new_v.into(), v.into())), ..Self::latent(new_k, k, kv_lens) }
    }

    /// As [`Self::new`], for a latent cache, which has only keys.
    pub fn latent(new_k: impl Into<View<'a>>, k: impl Into<ViewMut<'a>>, kv_lens: impl Into<View<'a>>) -> Self {
        Self {
            keys: (new_k.into(), k.into()),
            values: None,
            queries: None,
            tables: Tables { kv_lens: Some(kv_lens.into()), ..Tables::default() },
            new_lens: None,
            scales: Scales::default(),
            rotary: None,
        }
    }

    /// Takes `kv_lens` as the lengths before the new keys, as FlashAttention's `cache_seqlens` are, and writes the lengths
    /// that count them to `new_lens`, for the attention that follows. The cache must not be packed.
    pub fn new_lens(self, new_lens: impl Into<ViewMut<'a>>) -> Self {
        Self { new_lens: Some(new_lens.into()), ..self }
    }

    /// Where each sequence starts in packed `new_k` and `new_v`.
    pub fn cu_seqlens_q(self, starts: impl Into<View<'a>>) -> Self {
        Self { tables: Tables { cu_seqlens_q: Some(starts.into()), ..self.tables }, ..self }
    }

    /// Where each sequence starts in a packed cache.
    pub fn cu_seqlens_k(self, starts: impl Into<View<'a>>) -> Self {
        Self { tables: Tables { cu_seqlens_k: Some(starts.into()), ..self.tables }, ..self }
    }

    /// Each sequence's pages in a paged cache. One with a length of 0 and a first page of -1 is padding: its tokens are
    /// dropped, and its prepared queries may hold anything.
    pub fn page_table(self, table: impl Into<View<'a>>) -> Self {
        Self { tables: Tables { page_table: Some(table.into()), ..self.tables }, ..self }
    }

    /// Rotates the new keys on their way, and any [queries](Self::queries).
    pub fn rotary(self, rotary: Rotary<'a>) -> Self {
        Self { rotary: Some(rotary), ..self }
    }

    /// Also writes the step's queries to `prepared`, which has their shape: rotated, and rounded if it has 8 bits.
    pub fn queries(self, q: impl Into<View<'a>>, prepared: impl Into<ViewMut<'a>>) -> Self {
        Self { queries: Some((q.into(), prepared.into())), ..self }
    }

    /// The scale of an 8-bit `k`, as attention takes it. New keys are divided by it, unless they have 8 bits already, and
    /// what is then out of range becomes the type's largest value.
    pub fn k_scale(self, scale: impl Into<View<'a>>) -> Self {
        Self { scales: Scales { k: Some(scale.into()), ..self.scales }, ..self }
    }

    /// As [`Self::k_scale`], for `v`.
    pub fn v_scale(self, scale: impl Into<View<'a>>) -> Self {
        Self { scales: Scales { v: Some(scale.into()), ..self.scales }, ..self }
    }

    /// As [`Self::k_scale`], for prepared queries of 8 bits.
    pub fn q_scale(self, scale: impl Into<View<'a>>) -> Self {
        Self { scales: Scales { q: Some(scale.into()), ..self.scales }, ..self }
    }
}
