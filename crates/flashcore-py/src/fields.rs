//! Reads a Python named tuple by position, which is faster than by name.

use flashcore_api::View;
use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::error::bad_argument;
use crate::tensors::{Site, Tensor};

/// The fields that are still to be read. Each method takes the next one's name, for errors.
pub struct Fields<'a, 'py>(std::slice::Iter<'a, Bound<'py, PyAny>>);

impl<'a, 'py> Fields<'a, 'py> {
    pub fn new(fields: &'a [Bound<'py, PyAny>]) -> Self {
        Self(fields.iter())
    }

    pub fn next(&mut self, name: &str) -> PyResult<Tensor<'a, 'py>> {
        self.0.next().ok_or_else(|| bad_argument::<PyTypeError>(name, "missing from the call"))
    }

    /// The next field, unless it is `None`.
    pub fn view(&mut self, site: &Site, name: &'static str) -> PyResult<Option<View<'a>>> {
        let tensor = self.next(name)?;
        if tensor.is_none() { Ok(None) } else { site.read(name, tensor).map(Some) }
    }

    pub fn value<T: FromPyObjectOwned<'py>>(&mut self, name: &str) -> PyResult<T> {
        let field = self.next(name)?;
        field.extract::<T>().map_err(|cause| {
            let cause: PyErr = cause.into();
            bad_argument::<PyTypeError>(name, cause.value(field.py()))
        })
    }
}
