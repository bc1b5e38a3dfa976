//! The checks on a call's cache, and on the tables that say where each sequence keeps its queries and keys.

use std::ops::RangeInclusive;

use flashcore_runtime::check::{expect_device, expect_dtype, expect_rank, expect_shape, invalid};
use flashcore_runtime::{DType, Device, Format, Mistake, Result, View};

use super::axes::{canonical, extents};
use super::descriptor::{MAX_HEAD_DIM, MAX_LENGTH, Sizes, Storage, output_float};
use super::inputs::Tables;
use super::options::Layout;

/// The cache and the tables of a call, checked against each other. In a paged cache the batch axis counts pages.
#[derive(Clone, Copy)]
pub(crate) struct Batch<'a> {
    pub k: View<'a>,
    pub v: View<'a>,
    pub tables: Tables<'a>,
    pub storage: Storage,
    pub sizes: Sizes,
}

impl<'a> Batch<'a> {
    /// `q` is canonical, and is called `name`. Errors about other tensors refer to it `in_words`.
    pub fn new(
        device: &Device,
        layout: Layout,
        (name, in_words, q): (&'static str, &str, &View),
        [k, v]: [View<'a>; 2],
        tables: Tables<'a>,
    ) -> Result<Self> {
        let query = Format::expect(name, q.dtype())?;
        for (name, view) in [(name, q), ("k", &k), ("v", &v)] {
            expect_device(name, view, device)?;
        }
        let cache = Format::expect("k", k.dtype())?;
        expect_dtype("v", &v, k.dtype())?;
        tables.expect_compatible()?;
        let is_paged = tables.page_table.is_some();
        let packed_keys = tables.cu_seqlens_k.is_some();
        let [k, v] = canonical_cache([k, v], if is_paged { Layout::Bshd } else { layout }, packed_keys)?;
        let [query_batches, _, query_rows, head_dim] = extents(q);
        let [key_batches, kv_heads, key_rows, key_dim] = extents(&k);
        let value_dim = v.shape()[3];
        if key_dim != head_dim {
            return Err(invalid(Mistake::Shape, "k", format!("the head size of {in_words}, {head_dim}"), key_dim));
        }
        let sequences = match tables.cu_seqlens_q {
            Some(starts) => starts.shape().iter().product::<usize>().saturating_sub(1),
            None => query_batches,
        };
        if !is_paged && !packed_keys && key_batches != sequences {
            let expected = format!("a batch size of {sequences}, as for {in_words}");
            return Err(invalid(Mistake::Shape, "k", expected, key_batches));
        }
        let pages = tables.expect_shapes(sequences, device)?;
        let max_keys = key_rows.saturating_mul(pages);

        expect_within(name, "a head size", head_dim, 1..=MAX_HEAD_DIM)?;
        expect_within("v", "a head size", value_dim, 1..=MAX_HEAD_DIM)?;
        expect_within("k", "a number of heads", kv_heads, 1..=MAX_LENGTH / MAX_HEAD_DIM)?;
        expect_within(name, "a batch size", sequences, 0..=MAX_LENGTH)?;
        expect_within(name, "a length", query_rows, 0..=MAX_LENGTH)?;
        expect_within("k", "a length", max_keys, 0..=MAX_LENGTH)?;
        expect_within("k", "a batch size or number of pages", key_batches, 0..=MAX_LENGTH)?;
        if is_paged {
            expect_within("k", "a page size", key_rows, 1..=MAX_LENGTH)?;
        }
        let storage = Storage {
            float: output_float(query),
            query,
            cache,
            latent: false,
            layout,
            kv_heads,
            head_dim,
            value_dim,
            packed_queries: tables.cu_seqlens_q.is_some(),
            packed_keys,
            has_q_lens: tables.q_lens.is_some(),
            has_kv_lens: tables.kv_lens.is_some(),
            has_kv_starts: tables.kv_starts.is_some(),
            page_size: is_paged.then_some(key_rows),
        };
        let sizes = Sizes { sequences, query_rows, max_queries: query_rows, max_keys };
        Ok(Self { k, v, tables, storage, sizes })
    }
}

fn canonical_cache([given_k, given_v]: [View; 2], layout: Layout, packed: bool) -> Result<[View; 2]> {
    let k = canonical("k", given_k, layout, packed)?;
    let v = canonical("v", given_v, layout, packed)?;
    if v.shape()[..3] != k.shape()[..3] {
        let expected = format!("the keys' shape, {:?}, but for the head size", given_k.shape());
        return Err(invalid(Mistake::Shape, "v", expected, format!("{:?}", given_v.shape())));
    }
    Ok([k, v])
}

#[inline]
fn expect_within(name: &'static str, what: &str, size: usize, legal: RangeInclusive<usize>) -> Result<()> {
    if legal.contains(&size) {
        return Ok(());
    }
    Err(invalid(Mistake::Shape, name, format!("{what} of {} to {}", legal.start(), legal.end()), size))
}

impl Tables<'_> {
    fn expect_compatible(&self) -> Result<()> {
        if self.page_table.is_none() {
            return Ok(());
        }
        if self.kv_lens.is_none() {
            return Err(invalid(Mistake::Value, "kv_lens", "the sequences' lengths beside a page table", "none"));
        }
        if self.cu_seqlens_k.is_some() {
            return Err(invalid(Mistake::Value, "cu_seqlens_k", "none beside a page table", "both"));
        }
        Ok(())
    }

    /// Returns the pages that a sequence may have, which is one without a page table.
    fn expect_shapes(&self, sequences: usize, device: &Device) -> Result<usize> {
        let pages = match &self.page_table {
            Some(table) => expect_rank::<2>("page_table", table, "[batch, pages]")?[1],
            None => 1,
        };
        for (name, table, shape) in [
            ("cu_seqlens_q", &self.cu_seqlens_q, &[sequences + 1][..]),
            ("cu_seqlens_k", &self.cu_seqlens_k, &[sequences + 1]),
            ("q_lens", &self.q_lens, &[sequences]),
            ("kv_lens", &self.kv_lens, &[sequences]),
            ("kv_starts", &self.kv_starts, &[sequences]),
            ("page_table", &self.page_table, &[sequences, pages]),
        ] {
            if let Some(table) = table {
                expect_table(name, table, shape, device)?;
            }
        }
        Ok(pages)
    }
}

pub(super) fn expect_table(name: &'static str, table: &View, shape: &[usize], device: &Device) -> Result<()> {
    expect_device(name, table, device)?;
    expect_dtype(name, table, DType::I32)?;
    expect_shape(name, table, shape)?;
    let last = shape.len() - 1;
    if shape[last] > 1 && table.strides()[last] != 1 {
        return Err(invalid(Mistake::Stride, name, "a last stride of 1", table.strides()[last]));
    }
    Ok(())
}
