//! A block pattern and the products that use it.

use flashcore_api::{BsrView, Matmul, MatmulInputs, PlanCache, Stream, ViewMut};
use pyo3::prelude::*;

use crate::error::{Names, to_python};
use crate::tensors::{Site, Tensor};

const INDICES: Names = &[("row_starts", "crow_indices"), ("columns", "col_indices")];

/// The stored blocks of a matrix. It keeps the plans of its products, so they last as long as it does.
#[pyclass(frozen, module = "flashcore._native")]
pub struct Pattern {
    blocks: flashcore_api::Pattern,
    plans: PlanCache,
}

#[pymethods]
impl Pattern {
    /// The indices are contiguous int32 tensors on the CPU.
    #[new]
    #[pyo3(signature = (shape, block, crow_indices, col_indices, /))]
    fn new(shape: [usize; 2], block: [usize; 2], crow_indices: Tensor, col_indices: Tensor) -> PyResult<Self> {
        let site = Site::of("row_starts", crow_indices, 1, INDICES)?;
        let row_starts = site.read_indices("row_starts", crow_indices)?;
        let blocks = flashcore_api::Pattern::new(shape, block, row_starts, site.read_indices("columns", col_indices)?);
        Ok(Self { blocks: blocks.map_err(|error| to_python(INDICES, error))?, plans: PlanCache::new() })
    }

    /// Fills `out` with `S · dense + bias` or `dense · S + bias`, where `S` is the matrix of `values` or its transpose.
    #[pyo3(signature = (threads, out, values, dense, bias, sparse_first, transposed, /))]
    #[allow(clippy::too_many_arguments, reason = "positional arguments are the cheapest way in from Python")]
    fn multiply(
        &self,
        threads: usize,
        out: Tensor,
        values: Tensor,
        dense: Tensor,
        bias: Option<Tensor>,
        sparse_first: bool,
        transposed: bool,
    ) -> PyResult<()> {
        let (py, [sparse_name, dense_name]) = (out.py(), if sparse_first { ["a", "b"] } else { ["b", "a"] });
        let site = Site::of(dense_name, dense, threads, &[])?;
        let (values, dense) = (site.read(sparse_name, values)?, site.read(dense_name, dense)?);
        let (bias, out) = (site.read_optional("bias", bias)?, site.write("out", out)?);
        site.run(py, |stream| {
            let sparse = BsrView::new(&self.blocks, values)?;
            let sparse = if transposed { sparse.transpose() } else { sparse };
            let inputs = if sparse_first { MatmulInputs::new(sparse, dense) } else { MatmulInputs::new(dense, sparse) };
            let inputs = bias.into_iter().fold(inputs, MatmulInputs::bias);
            self.run(stream, inputs, out)
        })
    }

    /// Fills `out` with this pattern's blocks of `a · b`. What lies outside the matrix is not written.
    #[pyo3(signature = (threads, out, a, b, /))]
    fn sample(&self, threads: usize, out: Tensor, a: Tensor, b: Tensor) -> PyResult<()> {
        let (py, site) = (out.py(), Site::of("a", a, threads, &[])?);
        let (a, b, out) = (site.read("a", a)?, site.read("b", b)?, site.write("out", out)?);
        let inputs = MatmulInputs::new(a, b).sampled_at(&self.blocks);
        site.run(py, |stream| self.run(stream, inputs, out))
    }
}

impl Pattern {
    fn run(&self, stream: &Stream, inputs: MatmulInputs, out: ViewMut) -> flashcore_api::Result<()> {
        self.plans.matmul(&Matmul::new().out_dtype(out.as_view().dtype()), stream, inputs, out)
    }
}
