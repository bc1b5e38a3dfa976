//! Attention, cache updates and merges.
#![allow(clippy::too_many_arguments, reason = "positional arguments are the cheapest way in from Python")]

use flashcore_api::{Alignment, Attention, AttentionInputs, CacheUpdate, Layout, PlanCache};
use pyo3::prelude::*;

use crate::error::{Names, to_python};
use crate::tensors::{Site, Tensor};

const PYTORCH: Names = &[("q", "query"), ("k", "key"), ("v", "value"), ("mask", "attn_mask")];
const FLASH: Names = &[("scale", "softmax_scale"), ("page_table", "block_table"), ("kv_lens", "cache_seqlens")];
const APPEND: Names = &[
    ("q", "k"),
    ("new_k", "k"),
    ("new_v", "v"),
    ("k", "k_cache"),
    ("v", "v_cache"),
    ("page_table", "block_table"),
    ("kv_lens", "cache_seqlens"),
];

thread_local!(static PLANS: PlanCache = const { PlanCache::new() });

/// Fills `out` and `lse`. A negative side of the window is unbounded.
#[pyfunction]
#[pyo3(signature = (
    threads, out, lse, q, k, v, heads_first, bottom_right, scale, before, after, mask, softcap = 0.0,
    alibi_slopes = None, sinks = None, kv_lens = None, cu_seqlens_q = None, cu_seqlens_k = None, page_table = None, /
))]
pub fn attention(
    threads: usize,
    out: Tensor,
    lse: Option<Tensor>,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads_first: bool,
    bottom_right: bool,
    scale: Option<f32>,
    before: i64,
    after: i64,
    mask: Option<Tensor>,
    softcap: f32,
    alibi_slopes: Option<Tensor>,
    sinks: Option<Tensor>,
    kv_lens: Option<Tensor>,
    cu_seqlens_q: Option<Tensor>,
    cu_seqlens_k: Option<Tensor>,
    page_table: Option<Tensor>,
) -> PyResult<()> {
    let (layout, names) = if heads_first { (Layout::Bhsd, PYTORCH) } else { (Layout::Bshd, FLASH) };
    let alignment = if bottom_right { Alignment::BottomRight } else { Alignment::TopLeft };
    let attention = Attention::new().layout(layout).align(alignment).softcap(softcap);
    let attention = attention.window(before.try_into().ok(), after.try_into().ok());
    let attention = scale.into_iter().fold(attention, Attention::scale);
    let site = Site::of("q", q, threads, names)?;
    let mut inputs = AttentionInputs::new(site.read("q", q)?, site.read("k", k)?, site.read("v", v)?);
    let optional: [(_, _, fn(_, _) -> _); 7] = [
        ("mask", mask, AttentionInputs::mask),
        ("alibi_slopes", alibi_slopes, AttentionInputs::alibi_slopes),
        ("sinks", sinks, AttentionInputs::sinks),
        ("kv_lens", kv_lens, AttentionInputs::kv_lens),
        ("cu_seqlens_q", cu_seqlens_q, AttentionInputs::cu_seqlens_q),
        ("cu_seqlens_k", cu_seqlens_k, AttentionInputs::cu_seqlens_k),
        ("page_table", page_table, AttentionInputs::page_table),
    ];
    for (name, tensor, set) in optional {
        if let Some(tensor) = tensor {
            inputs = set(inputs, site.read(name, tensor)?);
        }
    }
    let (out, lse) = (site.write("out", out)?, lse.map(|lse| site.write("lse", lse)).transpose()?);
    site.run(q.py(), |stream| PLANS.with(|plans| plans.attention(&attention, stream, inputs, out, lse)))
}

/// Copies `k` and `v` into the caches. `kv_lens` already counts them.
#[pyfunction]
#[pyo3(signature = (threads, k_cache, v_cache, k, v, kv_lens, page_table, /))]
pub fn append(
    threads: usize,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lens: Tensor,
    page_table: Option<Tensor>,
) -> PyResult<()> {
    let site = Site::of("k", k_cache, threads, APPEND)?;
    let (new, kv_lens) = ((site.read("new_k", k)?, site.read("new_v", v)?), site.read("kv_lens", kv_lens)?);
    let update = CacheUpdate::new(new, (site.write("k", k_cache)?, site.write("v", v_cache)?), kv_lens);
    let update = site.read_optional("page_table", page_table)?.into_iter().fold(update, CacheUpdate::page_table);
    site.run(k.py(), |stream| PLANS.with(|plans| plans.append(Layout::Bshd, stream, update)))
}

/// Fills `out` and `lse` with the merge of two results.
#[pyfunction]
#[pyo3(signature = (threads, out, lse, first_out, first_lse, second_out, second_lse, /))]
pub fn merge(
    threads: usize,
    out: Tensor,
    lse: Tensor,
    first_out: Tensor,
    first_lse: Tensor,
    second_out: Tensor,
    second_lse: Tensor,
) -> PyResult<()> {
    let site = Site::of("first out", first_out, threads, &[])?;
    let first = (site.read("first out", first_out)?, site.read("first lse", first_lse)?);
    let second = (site.read("second out", second_out)?, site.read("second lse", second_lse)?);
    let merged = (site.write("out", out)?, site.write("lse", lse)?);
    site.run(out.py(), |stream| flashcore_api::merge(stream, first, second, merged))
}

/// Waits for the GPU, and raises ValueError for a length or page out of range that this thread's calls found there.
///
/// That sequence's output was zeros. On the CPU the call itself raises the error.
#[pyfunction]
pub fn check_lengths(py: Python) -> PyResult<()> {
    py.detach(|| PLANS.with(PlanCache::check)).map_err(|error| to_python(FLASH, error))
}
