//! Attention, cache updates and merges. Errors use the names of `flashcore-api`, which `_spelling.py` translates.
#![allow(clippy::too_many_arguments, reason = "positional arguments are the cheapest way in from Python")]

use std::time::Duration;

use flashcore_api::{CacheUpdate, Layout, PlanCache, Result, Stream};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::call::Call;
use crate::error::{Names, to_python};
use crate::tensors::{Site, Tensor};

thread_local! {
    /// Each thread has its own, so that `check_lengths` hears only of that thread's faults.
    pub static PLANS: PlanCache = const { PlanCache::new() };
}

/// Fills `out` and `lse`.
#[pyfunction]
#[pyo3(signature = (threads, call, out, lse, /))]
pub fn attention(py: Python, threads: usize, call: &Bound<PyTuple>, out: Tensor, lse: Option<Tensor>) -> PyResult<()> {
    let fields = Vec::from_iter(call);
    let Call { site, attention, inputs } = Call::read(threads, &fields)?;
    let out = site.write("out", out)?;
    let lse = match lse {
        Some(lse) => Some(site.write("lse", lse)?),
        None => None,
    };
    site.run(py, |stream| PLANS.with(|plans| plans.attention(&attention, stream, inputs, out, lse)))
}

/// Which kernel the call gets, and why.
#[pyfunction]
#[pyo3(signature = (threads, call, /))]
pub fn explain(threads: usize, call: &Bound<PyTuple>) -> PyResult<String> {
    with_call(threads, call, |call, stream| {
        PLANS.with(|plans| plans.explain_attention(&call.attention, stream.device(), call.inputs))
    })
}

/// Compiles the kernels for the call and for smaller ones.
#[pyfunction]
#[pyo3(signature = (threads, call, /))]
pub fn warm_up(threads: usize, call: &Bound<PyTuple>) -> PyResult<()> {
    with_call(threads, call, |call, stream| call.attention.warm_up(stream.device(), call.inputs))
}

/// Tunes the call's class of shapes, unless that has a tuning.
#[pyfunction]
#[pyo3(signature = (threads, call, seconds, /))]
pub fn tune(threads: usize, call: &Bound<PyTuple>, seconds: f64) -> PyResult<()> {
    let budget =
        Duration::try_from_secs_f64(seconds).map_err(|error| PyValueError::new_err(format!("seconds: {error}")))?;
    with_call(threads, call, |call, stream| {
        // The tuner reads the inputs on a stream of its own.
        stream.synchronize()?;
        call.attention.clone().tuned(budget).plan(stream.device(), call.inputs).map(drop)
    })
}

fn with_call<R: Send>(
    threads: usize,
    packed: &Bound<PyTuple>,
    work: impl FnOnce(&Call, &Stream) -> Result<R> + Send,
) -> PyResult<R> {
    let fields = Vec::from_iter(packed);
    let call = Call::read(threads, &fields)?;
    call.site.run(packed.py(), |stream| work(&call, stream))
}

/// Copies `k` and `v` into the caches. `kv_lens` already counts them.
#[pyfunction]
#[pyo3(signature = (threads, k_cache, v_cache, k, v, kv_lens, page_table, cu_seqlens_new, /))]
pub fn append(
    threads: usize,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lens: Tensor,
    page_table: Option<Tensor>,
    cu_seqlens_new: Option<Tensor>,
) -> PyResult<()> {
    let site = Site::of("k", k_cache, threads, &[])?;
    let new = (site.read("new_k", k)?, site.read("new_v", v)?);
    let cache = (site.write("k", k_cache)?, site.write("v", v_cache)?);
    let mut update = CacheUpdate::new(new, cache, site.read("kv_lens", kv_lens)?);
    if let Some(table) = page_table {
        update = update.page_table(site.read("page_table", table)?);
    }
    if let Some(starts) = cu_seqlens_new {
        update = update.cu_seqlens_q(site.read("cu_seqlens_q", starts)?);
    }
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
    const NAMES: Names = &[
        ("first out", "first_out"),
        ("first lse", "first_lse"),
        ("second out", "second_out"),
        ("second lse", "second_lse"),
    ];
    let site = Site::of("first out", first_out, threads, NAMES)?;
    let first = (site.read("first out", first_out)?, site.read("first lse", first_lse)?);
    let second = (site.read("second out", second_out)?, site.read("second lse", second_lse)?);
    let merged = (site.write("out", out)?, site.write("lse", lse)?);
    site.run(out.py(), |stream| flashcore_api::merge(stream, first, second, merged))
}

/// Waits for the GPU, and raises ValueError for a length or page out of range that this thread's calls found there.
#[pyfunction]
pub fn check_lengths(py: Python) -> PyResult<()> {
    py.detach(|| PLANS.with(PlanCache::check)).map_err(|error| to_python(&[], error))
}
