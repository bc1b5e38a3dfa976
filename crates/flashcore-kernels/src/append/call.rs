//! Validates a call that adds keys and values to a cache.

use flashcore_runtime::check::{expect_device, expect_dtype, expect_shape, invalid};
use flashcore_runtime::{DType, Device, Format, Mistake, Result, View, ViewMut};

use super::rotary::Rotary;
use super::update::CacheUpdate;
use crate::problem::{Batch, Layout, MAX_HEAD_DIM, MAX_LENGTH, Problem, Storage, canonical, extents};

/// The problem of an append: how its cache is stored. The new tokens' type and what is done to them are no part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Append {
    pub(super) storage: Storage,
}

impl Append {
    /// The one that fills the cache of `attention`, if that has lengths to append at.
    pub fn into_cache_of(attention: &Problem) -> Option<Self> {
        let mut storage = Storage { has_q_lens: false, has_kv_starts: false, ..attention.storage };
        if storage.latent {
            storage.value_dim = storage.head_dim;
        }
        storage.has_kv_lens.then_some(Self { storage })
    }
}

/// Numbered as in `append.cu`.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub(super) enum Role {
    Keys,
    Values,
    Queries,
}

/// One tensor's way to its place. The views are canonical, and `to` is writable.
#[derive(Clone, Copy)]
pub(super) struct Transfer<'a> {
    pub role: Role,
    pub from: View<'a>,
    pub to: View<'a>,
    /// What its values are divided by.
    pub scale: Option<View<'a>>,
}

impl<'a> Transfer<'a> {
    /// `name` is that of `to`.
    fn new(role: Role, name: &'static str, [from, to]: [View<'a>; 2], scale: Option<View<'a>>) -> Result<Self> {
        let source = Format::expect(name, from.dtype())?;
        let destination = Format::expect(name, to.dtype())?;
        if destination != source && destination.size() >= source.size() {
            let expected = format!("type {source}, as for what is written to it, or a narrower one");
            return Err(invalid(Mistake::DType, name, expected, destination));
        }
        Ok(Self { role, from, to, scale: if source.is_8_bit() { None } else { scale } })
    }
}

/// A validated [`CacheUpdate`].
pub struct AppendCall<'a> {
    pub(super) problem: Append,
    /// The keys', then the values' and the queries'.
    transfers: [Option<Transfer<'a>>; 3],
    pub(super) batch: Batch<'a>,
    /// If there are any, the run first fills the batch's lengths from these.
    pub(super) old_lens: Option<View<'a>>,
    pub(super) rotary: Option<Rotary<'a>>,
}

impl<'a> AppendCall<'a> {
    /// Checks all that can be checked without reading a tensor.
    pub fn new(device: &Device, layout: Layout, update: CacheUpdate<'a>) -> Result<Self> {
        let CacheUpdate { keys, values, queries, tables, new_lens, scales, rotary } = update;
        let is_packed = tables.cu_seqlens_q.is_some();
        let new_k = canonical("new_k", keys.0, layout, is_packed)?;
        let k = keys.1.into_view();
        let given_v = values.as_ref().map(|(new_v, _)| *new_v);
        let v = values.map_or(k, |(_, v)| v.into_view());
        let mut batch = Batch::new(device, layout, ("new_k", "the new keys", &new_k), [k, v], tables)?;
        batch.storage.latent = given_v.is_none();
        let mut old_lens = None;
        if let Some(new_lens) = new_lens {
            old_lens = batch.tables.kv_lens.replace(checked_new_lens(device, &batch, new_lens.into_view())?);
        }
        let storage = batch.storage;
        let heads = new_k.shape()[1];
        if heads != storage.kv_heads {
            return Err(invalid(Mistake::Shape, "new_k", format!("the cache's {} heads", storage.kv_heads), heads));
        }
        let rotary = rotary.map(|rotary| rotary.checked(device, &new_k, is_packed)).transpose()?;

        let mut call = Self { problem: Append { storage }, transfers: [None; 3], batch, old_lens, rotary };
        let queries = queries.map(|queries| call.checked_queries(device, &new_k, queries)).transpose()?;
        let scales = match queries {
            Some([_, to]) => {
                scales.checked(device, Format::expect("prepared q", to.dtype())?, to.shape()[1], &batch)?
            }
            None if scales.q.is_some() => return Err(invalid(Mistake::Value, "q_scale", "queries beside it", "none")),
            None => scales.checked(device, storage.query, heads, &batch)?,
        };
        call.transfers[0] = Some(Transfer::new(Role::Keys, "k", [new_k, batch.k], scales.k)?);
        if let Some(given_v) = given_v {
            let new_v = call.checked_values(device, &new_k, given_v)?;
            call.transfers[1] = Some(Transfer::new(Role::Values, "v", [new_v, batch.v], scales.v)?);
        }
        if let Some(views) = queries {
            call.transfers[2] = Some(Transfer::new(Role::Queries, "prepared q", views, scales.q)?);
        }
        Ok(call)
    }

    pub(super) fn transfers(&self) -> impl Iterator<Item = &Transfer<'a>> {
        self.transfers.iter().flatten()
    }

    fn checked_values(&self, device: &Device, new_k: &View, given: View<'a>) -> Result<View<'a>> {
        let storage = &self.batch.storage;
        let new_v = canonical("new_v", given, storage.layout, storage.packed_queries)?;
        expect_device("new_v", &new_v, device)?;
        expect_dtype("new_v", &new_v, new_k.dtype())?;
        let [batches, heads, rows, _] = extents(new_k);
        if new_v.shape() != [batches, heads, rows, storage.value_dim] {
            let expected = format!("the new keys' shape with a head size of {}", storage.value_dim);
            return Err(invalid(Mistake::Shape, "new_v", expected, format!("{:?}", given.shape())));
        }
        Ok(new_v)
    }

    fn checked_queries(&self, device: &Device, new_k: &View, given: (View<'a>, ViewMut<'a>)) -> Result<[View<'a>; 2]> {
        let storage = &self.batch.storage;
        let given_q = given.0;
        let prepared = given.1.into_view();
        expect_device("q", &given_q, device)?;
        Format::expect("q", given_q.dtype())?;
        expect_device("prepared q", &prepared, device)?;
        expect_shape("prepared q", &prepared, given_q.shape())?;
        let q = canonical("q", given_q, storage.layout, storage.packed_queries)?;
        let [batches, heads, rows, columns] = extents(&q);
        // A batched sequence may have more or fewer queries than new keys, unless a table has an entry for each.
        let has_tables = storage.packed_queries || self.rotary.is_some_and(|rotary| rotary.positions.is_some());
        let rows_fit = if has_tables { rows == new_k.shape()[2] } else { rows <= MAX_LENGTH };
        if batches != new_k.shape()[0] || columns != storage.head_dim || !rows_fit || heads > MAX_LENGTH / MAX_HEAD_DIM
        {
            let expected = "the sequences, tokens and head size of new_k, in up to 2^19 heads";
            return Err(invalid(Mistake::Shape, "q", expected, format!("{:?}", given_q.shape())));
        }
        Ok([q, canonical("prepared q", prepared, storage.layout, storage.packed_queries)?])
    }
}

fn checked_new_lens<'a>(device: &Device, batch: &Batch, new_lens: View<'a>) -> Result<View<'a>> {
    expect_device("new_lens", &new_lens, device)?;
    expect_dtype("new_lens", &new_lens, DType::I32)?;
    expect_shape("new_lens", &new_lens, &[batch.sizes.sequences])?;
    if batch.sizes.sequences > 1 && new_lens.strides() != [1] {
        return Err(invalid(Mistake::Stride, "new_lens", "a stride of 1", new_lens.strides()[0]));
    }
    if batch.storage.packed_keys {
        return Err(invalid(Mistake::Value, "new_lens", "none beside cu_seqlens_k", "both"));
    }
    Ok(new_lens)
}
