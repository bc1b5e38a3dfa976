//! FlashCore's errors as Python's.

use flashcore_api::{Error, Mistake};
use pyo3::PyErr;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};

/// The Python names of arguments, each after its name in `flashcore-api`.
pub type Names = &'static [(&'static str, &'static str)];

pub fn python_name(names: Names, argument: &'static str) -> &'static str {
    names.iter().find(|(ours, _)| *ours == argument).map_or(argument, |(_, theirs)| theirs)
}

pub fn to_python(names: Names, error: Error) -> PyErr {
    match error {
        Error::InvalidArgument { mistake, argument, expected, got, .. } => {
            let message = format!("{}: expected {expected}, got {got}", python_name(names, argument));
            if mistake == Mistake::DType { PyTypeError::new_err(message) } else { PyValueError::new_err(message) }
        }
        Error::OutOfMemory { .. } => PyMemoryError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}
