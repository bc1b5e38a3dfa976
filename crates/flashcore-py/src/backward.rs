//! The backward pass of attention.

use flashcore_api::{BackwardInputs, GradientsMut, Mistake};
use flashcore_runtime::check::invalid;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::attention::PLANS;
use crate::call::{Call, Pass};
use crate::tensors::{Site, Tensor};

type Owned<'py> = Bound<'py, PyAny>;

/// Fills `gradients`: those of `q`, `k` and `v`, and of the mask, the sinks and the captured tables unless they are `None`.
///
/// `results` is `out`, `lse`, `d_out` and `d_lse`. On a GPU, `allocate` is asked for a tensor of so many bytes or more.
#[pyfunction]
#[pyo3(signature = (threads, call, results, gradients, allocate, /))]
pub fn attention_backward<'py>(
    py: Python<'py>,
    threads: usize,
    call: &Bound<'py, PyTuple>,
    results: (Owned<'py>, Owned<'py>, Owned<'py>, Option<Owned<'py>>),
    gradients: Vec<Option<Owned<'py>>>,
    allocate: Py<PyAny>,
) -> PyResult<()> {
    let fields = Vec::from_iter(call);
    let mut captures = None;
    let Call { site, attention, inputs } = Call::read(threads, call, &fields, &mut captures, Pass::Backward)?;
    let (out, lse, d_out, d_lse) = &results;
    let mut inputs =
        BackwardInputs::new(inputs, site.read("out", out)?, site.read("lse", lse)?, site.read("d_out", d_out)?);
    if let Some(d_lse) = d_lse {
        inputs = inputs.d_lse(site.read("d_lse", d_lse)?);
    }
    let [Some(d_q), Some(d_k), Some(d_v), d_mask, d_sinks, d_tables @ ..] = &gradients[..] else {
        return Err(PyTypeError::new_err("gradients: expected those of q, k and v, and two more or None"));
    };
    let mut views = GradientsMut::new(site.write("d_q", d_q)?, site.write("d_k", d_k)?, site.write("d_v", d_v)?);
    if let Some(d_mask) = d_mask {
        inputs = inputs.mask_gradient();
        views = views.d_mask(site.write("d_mask", d_mask)?);
    }
    if let Some(d_sinks) = d_sinks {
        views = views.d_sinks(site.write("d_sinks", d_sinks)?);
    }
    for (table, d_table) in d_tables.iter().enumerate() {
        if let Some(d_table) = d_table {
            inputs = inputs.table_gradient(table);
            views = views.d_table(table, site.write("d_table", d_table)?);
        }
    }

    // It holds the workspace until the work is queued, or else what the allocator raised.
    let mut allocated: Option<PyResult<Py<PyAny>>> = None;
    let ran = site.run(py, |stream| {
        let workspace = |bytes: usize| {
            Python::attach(|py| {
                let lent = allocate.call1(py, (bytes,)).and_then(|tensor| Ok((lend(&site, tensor.bind(py))?, tensor)));
                let (view, tensor) = match lent {
                    Ok((view, tensor)) => (Some(view), Ok(tensor)),
                    Err(error) => (None, Err(error)),
                };
                allocated = Some(tensor);
                view.ok_or_else(|| invalid(Mistake::Value, "workspace", format!("{bytes} bytes"), "none"))
            })
        };
        PLANS.with(|plans| plans.attention_backward(&attention, stream, inputs, views, workspace))
    });
    allocated.transpose()?;
    ran
}

/// The caller keeps `tensor` for as long as it uses the result.
fn lend<'a>(site: &Site, tensor: Tensor) -> PyResult<flashcore_api::ViewMut<'a>> {
    let view = site.write("workspace", tensor)?;
    // SAFETY: only the lifetime changes, and the one caller holds the tensor until the work is queued.
    Ok(unsafe { std::mem::transmute::<flashcore_api::ViewMut<'_>, flashcore_api::ViewMut<'a>>(view) })
}
