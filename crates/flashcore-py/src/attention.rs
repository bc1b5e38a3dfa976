//! Attention and merges. Errors use the names of `flashcore-api`, which `_errors.py` replaces by the caller's.

use std::time::Duration;

use flashcore_api::{Error, PlanCache, Result, Stream};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::call::{Call, Objects, Pass};
use crate::error::to_python;
use crate::plans::PLANS;
use crate::tensors::Tensor;

/// Fills `out` and `lse`.
#[pyfunction]
#[pyo3(signature = (threads, call, out, lse, /))]
pub fn attention(py: Python, threads: usize, call: &Bound<PyTuple>, out: Tensor, lse: Option<Tensor>) -> PyResult<()> {
    let objects = Objects::of(call)?;
    let mut held = None;
    let Call { site, attention, inputs } = Call::read(threads, &objects, &mut held, Pass::Forward)?;
    let out = site.write("out", out)?;
    let lse = match lse {
        Some(lse) => Some(site.write("lse", lse)?),
        None => None,
    };
    site.run(py, |stream| PLANS.with(|plans| plans.attention(&attention, stream, inputs.fill_padding(), out, lse)))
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
    let objects = Objects::of(packed)?;
    let mut held = None;
    let call = Call::read(threads, &objects, &mut held, Pass::Forward)?;
    call.site.run(packed.py(), |stream| work(&call, stream))
}

/// Waits for the GPUs, and raises ValueError for a length or page out of range that any call found there.
#[pyfunction]
pub fn check_lengths(py: Python) -> PyResult<()> {
    py.detach(PlanCache::check_all).map_err(|error| to_python(&[], Error::EarlierCall(error.into())))
}
