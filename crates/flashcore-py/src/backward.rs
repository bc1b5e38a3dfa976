//! The backward pass of attention.

use flashcore_api::{BackwardInputs, DType, GradientsMut, ViewMut};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::allocator::LibraryAllocator;
use crate::attention::PLANS;
use crate::call::{Call, Pass};
use crate::dlpack::exchange;

type Owned<'py> = Bound<'py, PyAny>;

/// Fills `gradients`: those of `q`, `k` and `v`, and of the mask, the sinks and the captured tables unless they are `None`.
///
/// `results` is `out`, `lse`, `d_out` and `d_lse`.
#[pyfunction]
#[pyo3(signature = (threads, call, results, gradients, /))]
pub fn attention_backward<'py>(
    py: Python<'py>,
    threads: usize,
    call: &Bound<'py, PyTuple>,
    results: (Owned<'py>, Owned<'py>, Owned<'py>, Option<Owned<'py>>),
    gradients: Vec<Option<Owned<'py>>>,
) -> PyResult<()> {
    let fields = Vec::from_iter(call);
    let mut ruled = None;
    let Call { site, attention, inputs } = Call::read(threads, call, &fields, &mut ruled, Pass::Backward)?;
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

    let allocator = LibraryAllocator::of(exchange("out", out)?);
    site.run(py, |stream| {
        // It is held until the work is queued.
        let mut workspace = None;
        let lend = |bytes: usize| {
            let device = stream.device();
            let ordinal = device.cuda_ordinal().expect("only a GPU's kernels have a workspace");
            let first = workspace.insert(allocator.allocate(ordinal, bytes)?).first();
            // SAFETY: this is new memory of that device, and a bool takes one byte.
            unsafe { ViewMut::from_raw_parts(device, first, DType::Bool, &[bytes], &[1]) }
        };
        PLANS.with(|plans| plans.attention_backward(&attention, stream, inputs, views, lend))
    })
}
