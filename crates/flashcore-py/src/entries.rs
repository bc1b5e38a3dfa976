//! Products of CSR and COO matrices on the CPU, which read the tensors' own indices.

use flashcore_api::scattered::{self, EntriesView};
use flashcore_runtime::Backend;
use pyo3::prelude::*;

use crate::error::{Names, to_python};
use crate::host_indices::HostIndices;
use crate::sparse::{INDICES, activation_named};
use crate::tensors::{Site, Tensor};
use crate::threads::cpu;

const COO_INDICES: Names = &[("rows", "indices[0]"), ("columns", "indices[1]")];

/// Keeps a matrix's entries sorted by row or by column, for as long as they stay the same.
#[pyclass(frozen, module = "flashcore._native")]
#[derive(Default)]
pub struct Groups(scattered::Groups);

#[pymethods]
impl Groups {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

/// A matrix's shape, its rows and columns, and whether the rows are compressed. The caller holds their tensors.
#[derive(Clone, Copy, FromPyObject)]
pub struct Entries((usize, usize), HostIndices, HostIndices, bool);

impl Entries {
    fn get(&self) -> PyResult<scattered::Entries<'_>> {
        let &Self(shape, rows, columns, is_compressed) = self;
        // SAFETY: the type's invariant.
        let [rows, columns] = unsafe { [rows.list()?, columns.list()?] };
        Ok(scattered::Entries { shape: shape.into(), rows, columns, is_compressed })
    }

    fn names(&self) -> Names {
        if self.3 { INDICES } else { COO_INDICES }
    }
}

/// A matrix's entries and values, whether it is transposed, and where to keep its entries if they have to be sorted.
#[derive(FromPyObject)]
pub struct Matrix<'py>(Entries, Bound<'py, PyAny>, bool, Option<Bound<'py, Groups>>);

impl Matrix<'_> {
    fn view(&self, site: &Site, name: &'static str) -> PyResult<EntriesView<'_>> {
        let Self(entries, values, transposed, groups) = self;
        let groups = groups.as_ref().map(|groups| &groups.get().0);
        Ok(EntriesView { entries: entries.get()?, values: site.read(name, values)?, transposed: *transposed, groups })
    }
}

/// Fills `out` with the activation of `sparse · dense + bias` or `dense · sparse + bias`.
#[pyfunction]
#[pyo3(signature = (threads, out, sparse, dense, bias, sparse_first, activation, /))]
pub fn multiply_entries(
    threads: usize,
    out: Tensor,
    sparse: Matrix,
    dense: Tensor,
    bias: Option<Tensor>,
    sparse_first: bool,
    activation: &str,
) -> PyResult<()> {
    let py = out.py();
    let [sparse_name, dense_name] = if sparse_first { ["a", "b"] } else { ["b", "a"] };
    let site = Site::of(dense_name, dense, threads, sparse.0.names())?;
    let factors = (sparse.view(&site, sparse_name)?, site.read(dense_name, dense)?, sparse_first);
    let epilogue = (site.read_optional("bias", bias)?, activation_named(activation)?);
    let out = site.write("out", out)?;
    site.run(py, |stream| scattered::multiply_entries(stream.device(), factors, epilogue, out))
}

/// Fills `out` with `a · b`.
#[pyfunction]
#[pyo3(signature = (threads, out, a, b, /))]
pub fn multiply_entry_pair(threads: usize, out: Tensor, a: Matrix, b: Matrix) -> PyResult<()> {
    let py = out.py();
    let site = Site::of("a", &a.1, threads, a.0.names())?;
    let [a, b] = [a.view(&site, "a")?, b.view(&site, "b")?];
    let out = site.write("out", out)?;
    site.run(py, |stream| scattered::multiply_entry_pair(stream.device(), a, b, out))
}

/// Fills `out` with `a · b` at each of `entries` (SDDMM).
#[pyfunction]
#[pyo3(signature = (threads, out, entries, a, b, /))]
pub fn sample_entries(threads: usize, out: Tensor, entries: Entries, a: Tensor, b: Tensor) -> PyResult<()> {
    let py = out.py();
    let site = Site::of("a", a, threads, entries.names())?;
    let factors = [site.read("a", a)?, site.read("b", b)?];
    let entries = entries.get()?;
    let out = site.write("out", out)?;
    site.run(py, |stream| scattered::sample_entries(stream.device(), &entries, factors, out))
}

/// Sets the flag of each entry whose place an earlier one has too, and returns whether there is any.
#[pyfunction]
#[pyo3(signature = (threads, flags, entries, groups, /))]
pub fn flag_repeats(
    py: Python,
    threads: usize,
    flags: HostIndices,
    entries: Entries,
    groups: &Groups,
) -> PyResult<bool> {
    let names = entries.names();
    let device = cpu(threads).map_err(|error| to_python(names, error))?;
    let Backend::Cpu(cpu) = Backend::of(&device) else { unreachable!("it is the CPU") };
    // SAFETY: the caller holds a tensor of bool there.
    let flags = unsafe { flags.slice() }?;
    let entries = entries.get()?;
    py.detach(|| groups.0.flag_repeats(cpu, &entries, flags)).map_err(|error| to_python(names, error))
}
