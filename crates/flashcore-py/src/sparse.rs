//! A block pattern and the products that use it.

use flashcore_api::{Activation, BsrView, Factor, Matmul, MatmulInputs, PlanCache, Stream, View, ViewMut};
use flashcore_runtime::Backend;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::{Names, to_python};
use crate::host_indices::HostIndices;
use crate::tensors::{Site, Tensor};
use crate::threads::cpu;

pub const INDICES: Names = &[("row_starts", "crow_indices"), ("columns", "col_indices")];

/// The activation of this name, or none for an empty one.
pub fn activation_named(name: &str) -> PyResult<Activation> {
    match name {
        "" => Ok(Activation::Identity),
        "relu" => Ok(Activation::Relu),
        "gelu" => Ok(Activation::Gelu),
        "silu" => Ok(Activation::Silu),
        _ => Err(PyValueError::new_err(format!("activation: expected 'relu', 'gelu' or 'silu', got {name:?}"))),
    }
}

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

    /// Whether it has these indices, which are contiguous int32 or int64 at these addresses in host memory.
    #[pyo3(signature = (threads, crow_indices, col_indices, /))]
    fn has_indices(&self, threads: usize, crow_indices: HostIndices, col_indices: HostIndices) -> PyResult<bool> {
        let device = cpu(threads).map_err(|error| to_python(&[], error))?;
        let Backend::Cpu(cpu) = Backend::of(&device) else { unreachable!("it is the CPU") };
        // SAFETY: the caller holds the tensors that these describe.
        let [starts, columns] = unsafe { [crow_indices.list()?, col_indices.list()?] };
        Ok(starts.equals(Some(cpu), self.blocks.row_starts()) && columns.equals(Some(cpu), self.blocks.columns()))
    }

    /// Fills `out` with the activation of `S · dense + bias` or `dense · S + bias`, where `S` is the matrix of `values`
    /// or its transpose. E4M3 values have `scales`. If asked to `explain`, it returns which kernel it got, and why.
    #[pyo3(signature = (
        threads, out, values, dense, bias, sparse_first, transposed, activation = "", explain = false, scales = None, /
    ))]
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
        activation: &str,
        explain: bool,
        scales: Option<Tensor>,
    ) -> PyResult<Option<String>> {
        let py = out.py();
        let [sparse_name, dense_name, scales_name] =
            if sparse_first { ["a", "b", "scale_a"] } else { ["b", "a", "scale_b"] };
        let site = Site::of(dense_name, dense, threads, &[])?;
        let values = site.read(sparse_name, values)?;
        let scales = site.read_optional(scales_name, scales)?;
        let dense = Factor::from(site.read(dense_name, dense)?);
        let bias = site.read_optional("bias", bias)?;
        let out = site.write("out", out)?;
        let activation = activation_named(activation)?;
        site.run(py, |stream| {
            let mut sparse = self.with_values(values, transposed)?;
            if let Some(scales) = scales {
                sparse = sparse.with_scales(scales);
            }
            let mut inputs =
                if sparse_first { MatmulInputs::new(sparse, dense) } else { MatmulInputs::new(dense, sparse) };
            if let Some(bias) = bias {
                inputs = inputs.bias(bias);
            }
            let product = product_into(&out, activation);
            let explanation =
                explain.then(|| self.plans.explain_matmul(&product, stream.device(), inputs)).transpose()?;
            self.plans.matmul(&product, stream, inputs, out)?;
            Ok(explanation)
        })
    }

    /// Fills `out` with the product of its own matrix and another's. `transposed` says it of each.
    #[pyo3(signature = (threads, out, values, other, other_values, transposed, /))]
    fn multiply_sparse(
        &self,
        threads: usize,
        out: Tensor,
        values: Tensor,
        other: &Self,
        other_values: Tensor,
        transposed: [bool; 2],
    ) -> PyResult<()> {
        let py = out.py();
        let site = Site::of("a", values, threads, &[])?;
        let a = site.read("a", values)?;
        let b = site.read("b", other_values)?;
        let out = site.write("out", out)?;
        site.run(py, |stream| {
            let inputs = MatmulInputs::new(self.with_values(a, transposed[0])?, other.with_values(b, transposed[1])?);
            self.run(stream, inputs, out)
        })
    }

    /// Fills `out` with this pattern's blocks of `a · b` (SDDMM). What lies outside the matrix is not written.
    #[pyo3(signature = (threads, out, a, b, /))]
    fn sample(&self, threads: usize, out: Tensor, a: Tensor, b: Tensor) -> PyResult<()> {
        let py = out.py();
        let site = Site::of("a", a, threads, &[])?;
        let inputs = MatmulInputs::new(site.read("a", a)?, site.read("b", b)?).sampled_at(&self.blocks);
        let out = site.write("out", out)?;
        site.run(py, |stream| self.run(stream, inputs, out))
    }
}

impl Pattern {
    fn with_values<'a>(&'a self, values: View<'a>, transposed: bool) -> flashcore_api::Result<BsrView<'a>> {
        let sparse = BsrView::new(&self.blocks, values)?;
        Ok(if transposed { sparse.transpose() } else { sparse })
    }

    fn run(&self, stream: &Stream, inputs: MatmulInputs, out: ViewMut) -> flashcore_api::Result<()> {
        self.plans.matmul(&product_into(&out, Activation::Identity), stream, inputs, out)
    }
}

fn product_into(out: &ViewMut, activation: Activation) -> Matmul {
    Matmul::new().activation(activation).out_dtype(out.as_view().dtype())
}

/// Whether a graph is being captured on the current stream of the indices' GPU. That graph then keeps them alive:
/// whoever replays it takes the same addresses for the same tensors, so no other indices may get theirs.
#[pyfunction]
#[pyo3(signature = (crow_indices, col_indices, /))]
pub fn keep_in_graph(crow_indices: Tensor, col_indices: Tensor) -> PyResult<bool> {
    let site = Site::of_words("columns", col_indices, 1, INDICES)?;
    Ok(site.keep_in_graph(crow_indices)? && site.keep_in_graph(col_indices)?)
}

/// Copies a GPU's indices to the CPU on a stream of its own, so that a graph may be under capture meanwhile.
#[pyfunction]
#[pyo3(signature = (threads, indices, copy, /))]
pub fn download(threads: usize, indices: Tensor, copy: Tensor) -> PyResult<()> {
    let site = Site::of("indices", indices, threads, &[])?;
    let from = site.read("indices", indices)?;
    let to = Site::of("copy", copy, threads, &[])?.write("copy", copy)?;
    site.run(indices.py(), |stream| stream.device().new_stream()?.copy(from, to))
}
