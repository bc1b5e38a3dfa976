//! Merges the results of attention over several sets of keys.

use flashcore_api::{MergeParts, View, ViewMut};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::{Names, to_python};
use crate::tensors::{Site, Tensor};

const NAMES: Names = &[
    ("first out", "first_out"),
    ("first lse", "first_lse"),
    ("second out", "second_out"),
    ("second lse", "second_lse"),
];

/// Tensors that are only read, or only written.
trait Access<'a>: Sized {
    fn view(site: &Site, name: &'static str, tensor: Tensor<'a, '_>) -> PyResult<Self>;

    fn with_last_axes_swapped(self) -> flashcore_api::Result<Self>;

    /// An `out` and its `lse`. In a pair that has its heads before its queries, and in a stack after them.
    fn state(
        site: &Site,
        names: [&'static str; 2],
        tensors: [Tensor<'a, '_>; 2],
        is_pair: bool,
    ) -> PyResult<(Self, Self)> {
        let out = Self::view(site, names[0], tensors[0])?;
        let mut lse = Self::view(site, names[1], tensors[1])?;
        if is_pair {
            lse = lse.with_last_axes_swapped().map_err(|error| to_python(NAMES, error))?;
        }
        Ok((out, lse))
    }

    fn parts(site: &Site, tensors: &'a [Bound<PyAny>]) -> PyResult<MergeParts<Self>> {
        match tensors {
            [first_out, first_lse, second_out, second_lse] => Ok(MergeParts::Pair([
                Self::state(site, ["first out", "first lse"], [first_out, first_lse], true)?,
                Self::state(site, ["second out", "second lse"], [second_out, second_lse], true)?,
            ])),
            [out, lse] => Self::state(site, ["out_partial", "lse_partial"], [out, lse], false).map(MergeParts::Stack),
            _ => Err(PyValueError::new_err("parts: expected the four tensors of a pair, or the two of a stack")),
        }
    }
}

impl<'a> Access<'a> for View<'a> {
    fn view(site: &Site, name: &'static str, tensor: Tensor<'a, '_>) -> PyResult<Self> {
        site.read(name, tensor)
    }

    fn with_last_axes_swapped(self) -> flashcore_api::Result<Self> {
        let last = self.shape().len().max(2) - 1;
        self.transpose(last - 1, last)
    }
}

impl<'a> Access<'a> for ViewMut<'a> {
    fn view(site: &Site, name: &'static str, tensor: Tensor<'a, '_>) -> PyResult<Self> {
        site.write(name, tensor)
    }

    fn with_last_axes_swapped(self) -> flashcore_api::Result<Self> {
        let last = self.as_view().shape().len().max(2) - 1;
        self.transpose(last - 1, last)
    }
}

/// Fills `out` and `lse` with the merge of a pair of results, or on the CPU of a stack.
#[pyfunction]
#[pyo3(signature = (threads, out, lse, parts, /))]
pub fn merge(threads: usize, out: Tensor, lse: Tensor, parts: Vec<Bound<PyAny>>) -> PyResult<()> {
    let site = Site::of("first out", parts.first().unwrap_or(out), threads, NAMES)?;
    let parts = View::parts(&site, &parts)?;
    let merged = ViewMut::state(&site, ["out", "lse"], [out, lse], matches!(parts, MergeParts::Pair(_)))?;
    site.run(out.py(), |stream| match parts {
        MergeParts::Pair([first, second]) => flashcore_api::merge(stream, first, second, merged),
        MergeParts::Stack(_) => parts.merge(stream.device(), merged),
    })
}

/// Fills `gradients`, which are shaped as `parts`, on the CPU.
#[pyfunction]
#[pyo3(signature = (threads, gradients, d_out, d_lse, parts, /))]
pub fn merge_backward(
    threads: usize,
    gradients: Vec<Bound<PyAny>>,
    d_out: Tensor,
    d_lse: Tensor,
    parts: Vec<Bound<PyAny>>,
) -> PyResult<()> {
    let site = Site::of("d_out", d_out, threads, NAMES)?;
    let parts = View::parts(&site, &parts)?;
    let upstream = View::state(&site, ["d_out", "d_lse"], [d_out, d_lse], matches!(parts, MergeParts::Pair(_)))?;
    let gradients = ViewMut::parts(&site, &gradients)?;
    site.run(d_out.py(), |stream| parts.backward(stream.device(), upstream, gradients))
}
