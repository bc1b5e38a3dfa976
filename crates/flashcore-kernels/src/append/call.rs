//! Validates a call that adds keys and values to a cache.

use flashcore_runtime::check::{expect_device, expect_dtype, invalid};
use flashcore_runtime::{Device, Mistake, Result, View, ViewMut};

use crate::problem::{Batch, Layout, Problem, Storage, Tables, canonical};

/// New keys and values, and the cache that they go into.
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
}

/// The problem of an append: how its cache is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Append {
    pub(super) storage: Storage,
}

impl Append {
    /// The one that fills the cache of `attention`, if that has lengths to append at.
    pub fn into_cache_of(attention: &Problem) -> Option<Self> {
        let storage = Storage { query_counts: false, key_skips: false, ..attention.storage };
        storage.key_counts.then_some(Self { storage })
    }
}

/// A validated [`CacheUpdate`]. The batch's cache is writable.
pub struct AppendCall<'a> {
    pub(super) problem: Append,
    pub(super) new: [View<'a>; 2],
    pub(super) batch: Batch<'a>,
}

impl<'a> AppendCall<'a> {
    /// Checks all that can be checked without reading a tensor.
    pub fn new(device: &Device, layout: Layout, update: CacheUpdate<'a>) -> Result<Self> {
        let CacheUpdate { new: [given_k, given_v], cache, tables } = update;
        let is_packed = tables.cu_seqlens_q.is_some();
        let new_k = canonical("new_k", given_k, layout, is_packed)?;
        let new_v = canonical("new_v", given_v, layout, is_packed)?;
        let batch = Batch::new(device, layout, ("new_k", &new_k), cache.map(ViewMut::into_view), tables)?;
        let storage = batch.storage;
        expect_device("new_v", &new_v, device)?;
        expect_dtype("new_v", &new_v, new_k.dtype())?;
        let shape = new_k.shape();
        if shape[1] != storage.kv_heads {
            return Err(invalid(Mistake::Shape, "new_k", format!("the cache's {} heads", storage.kv_heads), shape[1]));
        }
        if new_v.shape() != [shape[0], shape[1], shape[2], storage.value_dim] {
            let expected = format!("the shape of new_k with a head size of {}", storage.value_dim);
            return Err(invalid(Mistake::Shape, "new_v", expected, format!("{:?}", given_v.shape())));
        }
        Ok(Self { problem: Append { storage }, new: [new_k, new_v], batch })
    }
}
