//! The grouped product.

use flashcore_api::{GroupedInputs, GroupedMatmul};
use pyo3::prelude::*;

use crate::attention::PLANS;
use crate::error::Names;
use crate::sparse::activation_named;
use crate::tensors::{Site, Tensor};

const NAMES: Names = &[("a", "mat_a"), ("b", "mat_b"), ("offsets", "offs")];

/// Fills `out` with the grouped product. `check_lengths` reports a bad offset or index that a GPU finds.
#[pyfunction]
#[pyo3(signature = (threads, out, a, b, offsets, bias, gather, activation, gated, /))]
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
) -> PyResult<()> {
    let py = out.py();
    let site = Site::of("a", a, threads, NAMES)?;
    let mut inputs = GroupedInputs::new(site.read("a", a)?, site.read("b", b)?, site.read("offsets", offsets)?);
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
