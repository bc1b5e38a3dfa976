//! FlashCore's errors as Python's.

use flashcore_api::{Error, Mistake};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::{PyErr, import_exception};

import_exception!(torch, OutOfMemoryError);
import_exception!(flashcore._spelling, EarlierCallError);

/// The Python names of arguments, each after its name in `flashcore-api`.
pub type Names = &'static [(&'static str, &'static str)];

pub fn python_name(names: Names, argument: &'static str) -> &'static str {
    names.iter().find(|(ours, _)| *ours == argument).map_or(argument, |(_, theirs)| theirs)
}

pub fn to_python(names: Names, mut error: Error) -> PyErr {
    if let Error::InvalidArgument { argument, .. } = &mut error {
        *argument = python_name(names, argument);
    }
    let message = error.to_string();
    match error {
        Error::EarlierCall(_) => EarlierCallError::new_err(message),
        Error::InvalidArgument { mistake: Mistake::DType, .. } => PyTypeError::new_err(message),
        Error::InvalidArgument { .. } => PyValueError::new_err(message),
        _ if error.is_out_of_gpu_memory() => OutOfMemoryError::new_err(message),
        Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}
