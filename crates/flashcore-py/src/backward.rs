//! The backward pass of attention.

use flashcore_api::{BackwardInputs, DType, GradientsMut, Input, ViewMut};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::allocator::LibraryAllocator;
use crate::call::{Call, Objects, Pass};
use crate::dlpack::exchange;
use crate::error::bad_argument;
use crate::plans::PLANS;

type Owned<'py> = Bound<'py, PyAny>;

/// What a further gradient belongs to: an input, or the captured tensor of this number.
#[derive(FromPyObject)]
pub enum Owner {
    Input(String),
    Capture(usize),
}

/// Fills the `gradients` of `q`, `k` and `v`, and the `further` ones.
///
/// `results` is `out`, `lse`, `d_out` and `d_lse`.
#[pyfunction]
#[pyo3(signature = (threads, call, results, gradients, further, /))]
pub fn attention_backward<'py>(
    py: Python<'py>,
    threads: usize,
    call: &Bound<'py, PyTuple>,
    results: (Owned<'py>, Owned<'py>, Owned<'py>, Option<Owned<'py>>),
    gradients: [Owned<'py>; 3],
    further: Vec<(Owner, Owned<'py>)>,
) -> PyResult<()> {
    let objects = Objects::of(call)?;
    let mut held = None;
    let Call { site, attention, inputs } = Call::read(threads, &objects, &mut held, Pass::Backward)?;
    let (out, lse, d_out, d_lse) = &results;
    let mut inputs =
        BackwardInputs::new(inputs, site.read("out", out)?, site.read("lse", lse)?, site.read("d_out", d_out)?);
    if let Some(d_lse) = d_lse {
        inputs = inputs.d_lse(site.read("d_lse", d_lse)?);
    }
    let [d_q, d_k, d_v] = &gradients;
    let mut views = GradientsMut::new(site.write("d_q", d_q)?, site.write("d_k", d_k)?, site.write("d_v", d_v)?);
    for (owner, gradient) in &further {
        match owner {
            Owner::Capture(table) => {
                inputs = inputs.table_gradient(*table);
                views = views.d_table(*table, site.write("d_table", gradient)?);
            }
            Owner::Input(name) => match Input::named(name) {
                Some(Input::Mask) => {
                    inputs = inputs.mask_gradient();
                    views = views.d_mask(site.write("d_mask", gradient)?);
                }
                Some(Input::Sinks) => views = views.d_sinks(site.write("d_sinks", gradient)?),
                _ => return Err(bad_argument::<PyTypeError>(name, "it has no gradient")),
            },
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
