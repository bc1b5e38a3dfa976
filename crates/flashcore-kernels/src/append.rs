//! Validates a call that adds keys and values to a cache.

use flashcore_runtime::check::{expect_device, expect_dtype, invalid};
use flashcore_runtime::{Device, Mistake, Result, View, ViewMut};

use crate::inputs::Tables;
use crate::sequence::{Batch, canonical};
use crate::{AttentionInputs, Problem};

/// New keys and values, and the cache that they go into.
#[derive(Debug)]
#[must_use]
pub struct CacheUpdate<'a> {
    new: [View<'a>; 2],
    cache: [ViewMut<'a>; 2],
    tables: Tables<'a>,
}

impl<'a> CacheUpdate<'a> {
    /// `new_k` and `new_v` are shaped as `q` is, with the KV heads. They become the last keys of each sequence:
    /// `kv_lens` already counts them, as it will for the attention that follows.
    pub fn new(
        (new_k, new_v): (impl Into<View<'a>>, impl Into<View<'a>>),
        (k, v): (impl Into<ViewMut<'a>>, impl Into<ViewMut<'a>>),
        kv_lens: impl Into<View<'a>>,
    ) -> Self {
        let tables = Tables { kv_lens: Some(kv_lens.into()), ..Tables::default() };
        Self { new: [new_k.into(), new_v.into()], cache: [k.into(), v.into()], tables }
    }

    /// Where each sequence starts in packed `new_k` and `new_v`.
    pub fn cu_seqlens_q(self, starts: impl Into<View<'a>>) -> Self {
        Self { tables: Tables { cu_seqlens_q: Some(starts.into()), ..self.tables }, ..self }
    }

    /// Where each sequence starts in a packed cache.
    pub fn cu_seqlens_k(self, starts: impl Into<View<'a>>) -> Self {
        Self { tables: Tables { cu_seqlens_k: Some(starts.into()), ..self.tables }, ..self }
    }

    /// Each sequence's pages in a paged cache.
    pub fn page_table(self, table: impl Into<View<'a>>) -> Self {
        Self { tables: Tables { page_table: Some(table.into()), ..self.tables }, ..self }
    }

    /// Attention over this cache, with the new keys as its queries. Its plan admits this update.
    #[doc(hidden)]
    pub fn as_attention(&self) -> AttentionInputs<'_> {
        let [k, v] = self.cache.each_ref().map(ViewMut::as_view);
        AttentionInputs { tables: self.tables, ..AttentionInputs::new(self.new[0], k, v) }
    }
}

/// A validated [`CacheUpdate`]. The batch's cache is writable.
pub struct Append<'a> {
    pub(crate) new: [View<'a>; 2],
    pub(crate) batch: Batch<'a>,
}

impl<'a> Append<'a> {
    /// Checks `update` against the problem whose cache it fills.
    pub fn new(device: &Device, problem: &Problem, update: &'a mut CacheUpdate) -> Result<Self> {
        let (layout, packed) = (problem.storage.layout, update.tables.cu_seqlens_q.is_some());
        let (new_k, new_v) =
            (canonical("new_k", update.new[0], layout, packed)?, canonical("new_v", update.new[1], layout, packed)?);
        let batch = Batch::new(
            device,
            layout,
            ("new_k", &new_k),
            update.cache.each_ref().map(ViewMut::as_view),
            update.tables,
        )?;
        problem.storage.admits(&batch.storage)?;
        expect_device("new_v", &new_v, device)?;
        expect_dtype("new_v", &new_v, new_k.dtype())?;
        let (storage, shape) = (batch.storage, new_k.shape());
        if shape[1] != storage.kv_heads {
            return Err(invalid(Mistake::Shape, "new_k", format!("the cache's {} heads", storage.kv_heads), shape[1]));
        }
        if new_v.shape() != [shape[0], shape[1], shape[2], storage.value_dim] {
            let expected = format!("the shape of new_k with a head size of {}", storage.value_dim);
            return Err(invalid(Mistake::Shape, "new_v", expected, format!("{:?}", update.new[1].shape())));
        }
        Ok(Self { new: [new_k, new_v], batch })
    }
}
