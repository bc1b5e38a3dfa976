//! Chooses the blocks of a dense weight that stay.

use flashcore_api::Keep;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::tensors::{Site, Tensor};

/// The numbers of the `count` blocks with the largest sums of squares, rising, as int64. The weight is on the CPU.
#[pyfunction]
#[pyo3(signature = (threads, weight, block, count, /))]
pub fn largest_blocks<'py>(
    threads: usize,
    weight: Tensor<'_, 'py>,
    block: [usize; 2],
    count: usize,
) -> PyResult<Bound<'py, PyByteArray>> {
    let site = Site::of("weight", weight, threads, &[])?;
    let matrix = site.read("weight", weight)?;
    let numbers = site.run(weight.py(), |stream| Keep::largest_blocks(stream.device(), matrix, block, count))?;
    let words = Vec::from_iter(numbers.into_iter().map(|number| i64::from(number).to_ne_bytes()));
    Ok(PyByteArray::new(weight.py(), words.as_flattened()))
}
