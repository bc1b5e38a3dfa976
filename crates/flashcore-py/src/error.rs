//! FlashCore's errors as Python's. One that is about an argument starts with its name, and has it as `argument`.

use std::fmt::Display;

use flashcore_api::{Error, Mistake};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::types::PyAnyMethods;
use pyo3::{PyErr, PyTypeInfo, Python, import_exception};

import_exception!(torch, OutOfMemoryError);
import_exception!(flashcore._errors, EarlierCallError);

/// The Python names of arguments, each after its name in `flashcore-api`.
pub type Names = &'static [(&'static str, &'static str)];

pub fn python_name(names: Names, argument: &'static str) -> &'static str {
    names.iter().find(|(ours, _)| *ours == argument).map_or(argument, |(_, theirs)| theirs)
}

/// Gives `error` the attribute `argument`.
pub fn about(argument: &str, error: PyErr) -> PyErr {
    Python::attach(|py| error.value(py).setattr("argument", argument)).err().unwrap_or(error)
}

/// An exception of type `E` that says what is wrong with `argument`.
pub fn bad_argument<E: PyTypeInfo>(argument: &str, detail: impl Display) -> PyErr {
    about(argument, PyErr::new::<E, _>(format!("{argument}: {detail}")))
}

pub fn to_python(names: Names, mut error: Error) -> PyErr {
    if let Error::InvalidArgument { argument, .. } = &mut error {
        *argument = python_name(names, argument);
    }
    let message = error.to_string();
    match error {
        Error::EarlierCall(cause) => match *cause {
            Error::InvalidArgument { argument, .. } => about(argument, EarlierCallError::new_err(message)),
            _ => EarlierCallError::new_err(message),
        },
        Error::InvalidArgument { mistake: Mistake::DType, argument, .. } => {
            about(argument, PyTypeError::new_err(message))
        }
        Error::InvalidArgument { argument, .. } => about(argument, PyValueError::new_err(message)),
        _ if error.is_out_of_gpu_memory() => OutOfMemoryError::new_err(message),
        Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}
