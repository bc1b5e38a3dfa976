//! Where each sequence of a batch keeps its queries and keys: the checks on their tensors, and the host's reading of
//! lengths and pages. `sequence.cuh` is the GPU's.

use std::ops::Range;

use flashcore_runtime::check::{expect_device, expect_dtype, expect_float, expect_rank, expect_shape, invalid};
use flashcore_runtime::{DType, Device, Error, Mistake, Result, View};

use crate::Layout;
use crate::inputs::Tables;
use crate::problem::{MAX_HEAD_DIM, MAX_LENGTH, Sizes, Storage};

/// The arguments whose values can be at fault, numbered as in `sequence.cuh`.
#[derive(Clone, Copy)]
pub(crate) enum Culprit {
    CuSeqlensQ,
    CuSeqlensK,
    KvLens,
    PageTable,
}

impl Culprit {
    pub const ALL: [Self; 4] = [Self::CuSeqlensQ, Self::CuSeqlensK, Self::KvLens, Self::PageTable];

    pub fn error(self, sequence: usize, got: impl std::fmt::Display) -> Error {
        let offsets = "offsets that do not decrease, and stay within the tensor and any mask";
        let (argument, expected) = match self {
            Self::CuSeqlensQ => ("cu_seqlens_q", offsets),
            Self::CuSeqlensK => ("cu_seqlens_k", offsets),
            Self::KvLens => ("kv_lens", "a length that the cache has room for, and that counts any appended keys"),
            Self::PageTable => ("page_table", "pages that are in the cache"),
        };
        invalid(Mistake::Index, argument, expected, format!("{got} for sequence {sequence}"))
    }
}

/// `view` as `[batch, head, row, column]`. A packed one has a single batch.
pub(crate) fn canonical<'a>(name: &'static str, view: View<'a>, layout: Layout, packed: bool) -> Result<View<'a>> {
    if packed {
        let [tokens, heads, columns] = expect_rank(name, &view, "[tokens, heads, head size] in a packed batch")?;
        let strides = view.strides();
        return view.with_strides(&[1, heads, tokens, columns], &[0, strides[1], strides[0], strides[2]]);
    }
    match layout {
        Layout::Bhsd => expect_rank::<4>(name, &view, "[batch, heads, sequence, head size]").map(|_| view),
        Layout::Bshd => {
            expect_rank::<4>(name, &view, "[batch, sequence, heads, head size]").and_then(|_| view.transpose(1, 2))
        }
    }
}

/// The extents of a canonical view.
pub(crate) fn extents(view: &View) -> [usize; 4] {
    std::array::from_fn(|axis| view.shape()[axis])
}

/// The cache and the tables of a call, checked against each other. In a paged cache the batch axis counts pages.
#[derive(Clone, Copy)]
pub(crate) struct Batch<'a> {
    pub k: View<'a>,
    pub v: View<'a>,
    pub tables: Tables<'a>,
    pub storage: Storage,
    pub sizes: Sizes,
}

/// One sequence's rows.
#[derive(Clone)]
pub(crate) struct Sequence {
    pub index: usize,
    pub query_batch: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl<'a> Batch<'a> {
    /// `q` is canonical, and is called `name`.
    pub fn new(
        device: &Device,
        layout: Layout,
        (name, q): (&'static str, &View),
        [k, v]: [View<'a>; 2],
        tables: Tables<'a>,
    ) -> Result<Self> {
        expect_float(name, q.dtype())?;
        for (name, view) in [(name, q), ("k", &k), ("v", &v)] {
            expect_device(name, view, device)?;
            expect_dtype(name, view, q.dtype())?;
        }
        let (packed_queries, packed_keys) = (tables.cu_seqlens_q.is_some(), tables.cu_seqlens_k.is_some());
        let paged = tables.page_table.is_some();
        if paged && tables.kv_lens.is_none() {
            return Err(invalid(Mistake::Value, "kv_lens", "the sequences' lengths beside page_table", "none"));
        }
        if paged && packed_keys {
            return Err(invalid(Mistake::Value, "cu_seqlens_k", "none beside page_table", "both"));
        }
        let cache_layout = if paged { Layout::Bshd } else { layout };
        let (given_k, given_v) = (k, v);
        let (k, v) = (canonical("k", k, cache_layout, packed_keys)?, canonical("v", v, cache_layout, packed_keys)?);
        let ([query_batches, _, query_rows, head_dim], [key_batches, kv_heads, key_rows, key_dim]) =
            (extents(q), extents(&k));
        let value_dim = v.shape()[3];
        if v.shape()[..3] != k.shape()[..3] {
            let expected = format!("the shape of k, {:?}, but for the head size", given_k.shape());
            return Err(invalid(Mistake::Shape, "v", expected, format!("{:?}", given_v.shape())));
        }
        if key_dim != head_dim {
            return Err(invalid(Mistake::Shape, "k", format!("the head size of {name}, {head_dim}"), key_dim));
        }
        let sequences =
            tables.cu_seqlens_q.map_or(query_batches, |starts| starts.shape().iter().product::<usize>().max(1) - 1);
        if !paged && !packed_keys && key_batches != sequences {
            return Err(invalid(
                Mistake::Shape,
                "k",
                format!("a batch size of {sequences}, as for {name}"),
                key_batches,
            ));
        }
        let pages =
            tables.page_table.map(|table| expect_rank::<2>("page_table", &table, "[batch, pages]")).transpose()?;
        let pages = pages.map_or(1, |[_, pages]| pages);
        for (name, table, shape) in [
            ("cu_seqlens_q", tables.cu_seqlens_q, &[sequences + 1][..]),
            ("cu_seqlens_k", tables.cu_seqlens_k, &[sequences + 1]),
            ("kv_lens", tables.kv_lens, &[sequences]),
            ("page_table", tables.page_table, &[sequences, pages]),
        ] {
            table.map_or(Ok(()), |table| expect_table(name, &table, shape, device))?;
        }
        let max_keys = key_rows.saturating_mul(pages);
        for (name, what, size, legal) in [
            (name, "a head size", head_dim, 1..=MAX_HEAD_DIM),
            ("v", "a head size", value_dim, 1..=MAX_HEAD_DIM),
            ("k", "a number of heads", kv_heads, 1..=MAX_LENGTH / MAX_HEAD_DIM),
            (name, "a batch size", sequences, 0..=MAX_LENGTH),
            (name, "a length", query_rows, 0..=MAX_LENGTH),
            ("k", "a length", max_keys, 0..=MAX_LENGTH),
            ("k", "a batch size or number of pages", key_batches, 0..=MAX_LENGTH),
            ("k", "a page size", if paged { key_rows } else { 1 }, 1..=MAX_LENGTH),
        ] {
            if !legal.contains(&size) {
                return Err(invalid(
                    Mistake::Shape,
                    name,
                    format!("{what} of {} to {}", legal.start(), legal.end()),
                    size,
                ));
            }
        }
        let (dtype, key_counts, page_size) = (q.dtype(), tables.kv_lens.is_some(), paged.then_some(key_rows));
        let storage = Storage {
            dtype,
            layout,
            kv_heads,
            head_dim,
            value_dim,
            packed_queries,
            packed_keys,
            key_counts,
            page_size,
        };
        Ok(Self { k, v, tables, storage, sizes: Sizes { sequences, query_rows, max_queries: query_rows, max_keys } })
    }

    /// Checks every length and page in use.
    ///
    /// # Safety
    /// The tables are in host memory.
    pub unsafe fn on_host(&self) -> Result<HostBatch<'_>> {
        let host = HostBatch(self);
        for index in 0..self.sizes.sequences {
            let keys = host.try_sequence(index)?.keys;
            for key in
                keys.step_by(self.storage.page_size.unwrap_or(1)).take_while(|_| self.storage.page_size.is_some())
            {
                let (page, pages) = (host.page(index, key), self.k.shape()[0]);
                if !(0..pages as i32).contains(&page) {
                    return Err(Culprit::PageTable.error(index, format!("page {page} of {pages}")));
                }
            }
        }
        Ok(host)
    }
}

fn expect_table(name: &'static str, table: &View, shape: &[usize], device: &Device) -> Result<()> {
    expect_device(name, table, device)?;
    expect_dtype(name, table, DType::I32)?;
    expect_shape(name, table, shape)?;
    match (shape.last(), table.strides().last()) {
        (Some(2..), Some(stride @ (0 | 2..))) => Err(invalid(Mistake::Stride, name, "a last stride of 1", stride)),
        _ => Ok(()),
    }
}

/// A batch whose tables are in host memory and hold nothing out of range.
#[derive(Clone, Copy)]
pub(crate) struct HostBatch<'a>(&'a Batch<'a>);

impl HostBatch<'_> {
    fn entry(table: &View, offset: usize) -> i32 {
        // SAFETY: the table is i32 host memory, and callers keep within the shape that `Batch::new` checked.
        unsafe { *table.as_ptr().cast::<i32>().add(offset) }
    }

    fn try_sequence(&self, index: usize) -> Result<Sequence> {
        let Batch { tables, sizes, k, storage, .. } = self.0;
        assert!(index < sizes.sequences);
        let span = |starts: Option<View>, rows: usize, most: usize, culprit: Culprit| {
            let Some(starts) = starts else { return Ok(0..most) };
            let (start, end) = (Self::entry(&starts, index), Self::entry(&starts, index + 1));
            match 0 <= start && start <= end && end as usize <= rows && (end - start) as usize <= most {
                true => Ok(start as usize..end as usize),
                false => Err(culprit.error(index, format!("{start}..{end} of {rows} rows"))),
            }
        };
        let queries = span(tables.cu_seqlens_q, sizes.query_rows, sizes.max_queries, Culprit::CuSeqlensQ)?;
        let mut keys = span(tables.cu_seqlens_k, k.shape()[2], sizes.max_keys, Culprit::CuSeqlensK)?;
        if let Some(count) = tables.kv_lens.map(|counts| Self::entry(&counts, index)) {
            if !(0..=keys.len() as i32).contains(&count) {
                return Err(Culprit::KvLens.error(index, format!("{count} with room for {}", keys.len())));
            }
            keys.end = keys.start + count as usize;
        }
        Ok(Sequence { index, query_batch: if storage.packed_queries { 0 } else { index }, queries, keys })
    }

    pub fn sequence(&self, index: usize) -> Sequence {
        self.try_sequence(index).expect("every sequence was checked")
    }

    /// The last sequence whose `first(index, its first query)` is at most `target`.
    pub fn search(&self, target: usize, first: impl Fn(usize, usize) -> usize) -> Sequence {
        let (mut low, mut high) = (0, self.0.sizes.sequences - 1);
        while low < high {
            let middle = (low + high).div_ceil(2);
            if first(middle, self.sequence(middle).queries.start) <= target { low = middle } else { high = middle - 1 }
        }
        self.sequence(low)
    }

    fn page(&self, sequence: usize, key: usize) -> i32 {
        let (Some(table), Some(page_size)) = (self.0.tables.page_table, self.0.storage.page_size) else { return 0 };
        Self::entry(&table, sequence * table.strides()[0] + key / page_size)
    }

    /// Where `key` of a sequence starts in `cache`, which is `k` or `v`.
    #[inline]
    pub fn key_offset(&self, cache: &View, sequence: &Sequence, head: usize, key: usize) -> usize {
        assert!(key < sequence.keys.len());
        let (batch, row) = match self.0.storage.page_size {
            Some(page_size) => (self.page(sequence.index, key) as usize, key % page_size),
            None => (if self.0.storage.packed_keys { 0 } else { sequence.index }, sequence.keys.start + key),
        };
        offset(cache, batch, head, row)
    }
}

/// Where a row of a canonical view starts.
#[inline]
pub(crate) fn offset(view: &View, batch: usize, head: usize, row: usize) -> usize {
    let strides = view.strides();
    batch * strides[0] + head * strides[1] + row * strides[2]
}
