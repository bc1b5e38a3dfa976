//! The grouped GEMM of a mixture of experts (MoE), and the routing around it.

use flashcore_api::{Factor, GroupedInputs, GroupedMatmul, PlanCache, QuantizedView};
use pyo3::prelude::*;

use crate::error::Names;
use crate::plans::PLANS;
use crate::sparse::activation_named;
use crate::tensors::{Site, Tensor};

const NAMES: Names = &[("a", "mat_a"), ("b", "mat_b"), ("offsets", "offs")];

/// A quantized factor's block scales, its global scale, its scale block, and whether the product takes its transpose.
type Scaling<'py> = (Bound<'py, PyAny>, Option<Bound<'py, PyAny>>, [usize; 2], bool);

/// Fills `out` with the grouped product. With `scaling`, `b` holds quantized matrices as they are stored.
#[pyfunction]
#[pyo3(signature = (threads, out, a, b, offsets, bias, gather, activation, gated, scaling = None, /))]
#[allow(clippy::too_many_arguments, reason = "positional arguments are the cheapest way in from Python")]
pub fn grouped(
    threads: usize,
    out: Tensor,
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    bias: Option<Tensor>,
    gather: Option<Tensor>,
    activation: &str,
    gated: bool,
    scaling: Option<Scaling>,
) -> PyResult<()> {
    let py = out.py();
    let site = Site::of("a", a, threads, NAMES)?;
    let b = site.read("b", b)?;
    let b = match &scaling {
        None => Factor::from(b),
        Some((scales, global_scale, block, transposed)) => {
            let mut stored = QuantizedView::new(b, site.read("scale_b", scales)?, *block);
            if let Some(scale) = site.read_optional("scale_b", global_scale.as_ref())? {
                stored = stored.with_global_scale(scale);
            }
            Factor::from(if *transposed { stored.transpose() } else { stored })
        }
    };
    let mut inputs = GroupedInputs::new(site.read("a", a)?, b, site.read("offsets", offsets)?);
    if let Some(bias) = site.read_optional("bias", bias)? {
        inputs = inputs.bias(bias);
    }
    if let Some(gather) = site.read_optional("gather", gather)? {
        inputs = inputs.gather(gather);
    }
    let out = site.write("out", out)?;
    let mut product = GroupedMatmul::new().activation(activation_named(activation)?).out_dtype(out.as_view().dtype());
    if gated {
        product = product.gated();
    }
    site.run(py, |stream| PLANS.with(|plans| plans.grouped_matmul(&product, stream, inputs, out)))
}

/// Sorts a router's choices by expert, into the `offsets` and `gather` of a grouped product, and each choice's row in it.
#[pyfunction]
#[pyo3(signature = (threads, choices, offsets, gather, places, /))]
pub fn permute(threads: usize, choices: Tensor, offsets: Tensor, gather: Tensor, places: Tensor) -> PyResult<()> {
    let py = choices.py();
    let site = Site::of_words("choices", choices, threads, &[("choices", "top_k_index")])?;
    let choices = site.read_words("choices", choices)?;
    let tables = [site.write("offsets", offsets)?, site.write("gather", gather)?, site.write("places", places)?];
    site.run(py, |stream| PLANS.with(|plans| plans.permute(stream, choices, tables)))
}

/// Fills `out` with the sum of each token's results, by the router's weights.
#[pyfunction]
#[pyo3(signature = (threads, out, results, places, weights, /))]
pub fn unpermute(threads: usize, out: Tensor, results: Tensor, places: Tensor, weights: Tensor) -> PyResult<()> {
    let py = out.py();
    let site = Site::of("results", results, threads, &[("weights", "top_k_weights")])?;
    let results = site.read("results", results)?;
    let places = site.read("places", places)?;
    let weights = site.read("weights", weights)?;
    let out = site.write("out", out)?;
    site.run(py, |stream| PLANS.with(|plans| plans.unpermute(stream, results, places, weights, out)))
}

/// Fills the gradients of that sum's results and weights, on the CPU.
#[pyfunction]
#[pyo3(signature = (threads, d_results, d_weights, results, places, weights, d_out, /))]
pub fn unpermute_backward(
    threads: usize,
    d_results: Tensor,
    d_weights: Tensor,
    results: Tensor,
    places: Tensor,
    weights: Tensor,
    d_out: Tensor,
) -> PyResult<()> {
    let site = Site::of("results", results, threads, &[])?;
    let inputs = [
        site.read("results", results)?,
        site.read("places", places)?,
        site.read("weights", weights)?,
        site.read("d_out", d_out)?,
    ];
    let gradients = [site.write("d_results", d_results)?, site.write("d_weights", d_weights)?];
    site.run(d_out.py(), |stream| PlanCache::unpermute_backward(stream, inputs, gradients))
}
