//! Writes to a cache of keys and values.

use std::ops::Range;

use flashcore_api::{CacheUpdate, Layout, Rotary, View};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::fields::Fields;
use crate::plans::PLANS;
use crate::tensors::{Site, Tensor};

/// Runs an `Update` of `_kv_cache.py`, whose fields it reads in their order. With `new_lens`, its lengths do not count
/// the new keys yet. It returns False, and writes nothing, if what it would read may lie in a cache.
#[pyfunction]
#[pyo3(signature = (threads, update, new_lens = None, /))]
pub fn append(py: Python, threads: usize, update: &Bound<PyTuple>, new_lens: Option<Tensor>) -> PyResult<bool> {
    let fields = Vec::from_iter(update);
    let mut fields = Fields::new(&fields);
    let k_cache = fields.next("k")?;
    let site = Site::of("k", k_cache, threads, &[])?;
    let cache = (site.write("k", k_cache)?, site.write("v", fields.next("v")?)?);
    let new = (site.read("new_k", fields.next("new_k")?)?, site.read("new_v", fields.next("new_v")?)?);
    let written = [addresses(&cache.0.as_view()), addresses(&cache.1.as_view())];
    let is_in_cache = |view: &View| {
        let read = addresses(view);
        written.iter().any(|written| read.start.max(written.start) < read.end.min(written.end))
    };
    if is_in_cache(&new.0) || is_in_cache(&new.1) {
        return Ok(false);
    }
    let mut update = CacheUpdate::new(new, cache, site.read("kv_lens", fields.next("kv_lens")?)?);
    if let Some(new_lens) = new_lens {
        update = update.new_lens(site.write("new_lens", new_lens)?);
    }
    if let Some(table) = fields.view(&site, "page_table")? {
        update = update.page_table(table);
    }
    if let Some(starts) = fields.view(&site, "cu_seqlens_q")? {
        update = update.cu_seqlens_q(starts);
    }
    fields.next("aliases")?;
    if let Some(scale) = fields.view(&site, "k_scale")? {
        update = update.k_scale(scale);
    }
    if let Some(scale) = fields.view(&site, "v_scale")? {
        update = update.v_scale(scale);
    }
    if let (Some(cos), Some(sin)) = (fields.view(&site, "rotary_cos")?, fields.view(&site, "rotary_sin")?) {
        let mut rotary = Rotary::new(cos, sin);
        if fields.value("rotary_interleaved")? {
            rotary = rotary.interleaved();
        }
        if fields.value("queries_share_position")? {
            rotary = rotary.queries_share_position();
        }
        if let Some(positions) = fields.view(&site, "rotary_seqlens")? {
            rotary = rotary.positions(positions);
        }
        update = update.rotary(rotary);
        if let Some(q) = fields.view(&site, "q")? {
            if is_in_cache(&q) {
                return Ok(false);
            }
            update = update.queries(q, site.write("rotated_q", fields.next("rotated_q")?)?);
        }
    }
    site.run(py, |stream| PLANS.with(|plans| plans.append(Layout::Bshd, stream, update)))?;
    Ok(true)
}

/// From its first byte to its last.
fn addresses(view: &View) -> Range<usize> {
    let start = view.as_ptr().addr();
    if view.is_empty() {
        return start..start;
    }
    let last: usize = view.shape().iter().zip(view.strides()).map(|(extent, stride)| (extent - 1) * stride).sum();
    start..start + (last + 1) * view.dtype().size()
}

/// Copies whole pages within `cache`.
#[pyfunction]
#[pyo3(signature = (threads, cache, pairs, /))]
pub fn copy_pages(py: Python, threads: usize, cache: Tensor, pairs: Tensor) -> PyResult<()> {
    let site = Site::of("cache", cache, threads, &[])?;
    let cache = site.write("cache", cache)?;
    let pairs = site.read("pairs", pairs)?;
    site.run(py, |stream| PLANS.with(|plans| plans.copy_pages(stream, cache, pairs)))
}
