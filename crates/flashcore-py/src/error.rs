//! FlashCore's errors as Python's.

use flashcore_api::{Error, Mistake};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::{PyErr, create_exception, import_exception};

import_exception!(torch, OutOfMemoryError);
create_exception!(
    flashcore._native,
    EarlierCallError,
    PyValueError,
    "A GPU has found a bad length or index in a call that had returned already."
);

/// The Python names of arguments, each after its name in `flashcore-api`.
pub type Names = &'static [(&'static str, &'static str)];

/// A GPU finds a fault long after the call that knew its caller's names, so such an error gives all of them.
pub const ALL_NAMES: Names = &[
    ("kv_lens", "kv_lens/cache_seqlens/seqused_k"),
    ("page_table", "page_table/block_table/cache_batch_idx"),
    ("kv_starts", "kv_starts/cache_leftpad"),
    ("q_lens", "q_lens/seqused_q"),
    ("offsets", "offsets/offs"),
];

pub fn python_name(names: Names, argument: &'static str) -> &'static str {
    names.iter().find(|(ours, _)| *ours == argument).map_or(argument, |(_, theirs)| theirs)
}

pub fn to_python(names: Names, mut error: Error) -> PyErr {
    let new_error = match &mut error {
        Error::EarlierCall(cause) => {
            rename(ALL_NAMES, cause);
            EarlierCallError::new_err
        }
        Error::InvalidArgument { mistake: Mistake::DType, .. } => PyTypeError::new_err,
        Error::InvalidArgument { .. } => PyValueError::new_err,
        error if error.is_out_of_gpu_memory() => OutOfMemoryError::new_err,
        Error::OutOfMemory { .. } => PyMemoryError::new_err,
        _ => PyRuntimeError::new_err,
    };
    rename(names, &mut error);
    new_error(error.to_string())
}

fn rename(names: Names, error: &mut Error) {
    if let Error::InvalidArgument { argument, .. } = error {
        *argument = python_name(names, argument);
    }
}
