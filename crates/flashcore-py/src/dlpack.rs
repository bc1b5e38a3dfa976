//! Where a tensor's elements are, by DLPack's C exchange interface, which needs no call into Python.

use std::ffi::c_void;

use dlpark::TensorRef;
use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType};
use dlpark::python::consumer::exchange::ExchangeApi;
use flashcore_api::DType;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

const MAX_RANK: usize = 4;

pub struct Description {
    pub first: *mut c_void,
    pub cuda_ordinal: Option<usize>,
    /// The `CUstream` on which the tensor's library is queueing work for its GPU.
    pub stream: *mut c_void,
    pub dtype: DType,
    pub rank: usize,
    pub shape: [usize; MAX_RANK],
    pub strides: [usize; MAX_RANK],
}

impl Description {
    pub fn of(name: &str, tensor: &Bound<PyAny>) -> PyResult<Self> {
        let Some(exchange) = ExchangeApi::from_object(tensor.as_borrowed())? else {
            let kind = tensor.get_type().name()?;
            return Err(PyTypeError::new_err(format!("{name}: expected a torch.Tensor, got {kind}")));
        };
        let described = exchange.with_tensor_view_no_sync(tensor.as_borrowed(), |raw, stream| {
            // SAFETY: the library keeps the shape and the strides alive until this closure returns.
            let lent = unsafe { TensorRef::from_raw(raw) }.map_err(|error| invalid(name, "a valid tensor", error))?;
            Self::new(name, &lent, stream)
        });
        described.unwrap_or_else(|cause| {
            let error = PyTypeError::new_err(format!("{name}: expected a dense tensor in the memory of a device"));
            error.set_cause(tensor.py(), Some(cause));
            Err(error)
        })
    }

    fn new(name: &str, tensor: &TensorRef, stream: *mut c_void) -> PyResult<Self> {
        let rank = tensor.ndim();
        if rank > MAX_RANK {
            return Err(invalid(name, "at most 4 axes", rank));
        }
        let strides = tensor.strides_or_compact().map_err(|error| invalid(name, "valid strides", error))?;
        Ok(Self {
            first: tensor.data_ptr().cast_mut().wrapping_byte_add(tensor.byte_offset() as usize),
            cuda_ordinal: cuda_ordinal(name, tensor.device())?,
            stream,
            dtype: dtype(name, tensor.dtype())?,
            rank,
            shape: unsigned(name, tensor.shape())?,
            strides: unsigned(name, &strides)?,
        })
    }
}

fn invalid(name: &str, expected: &str, got: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(format!("{name}: expected {expected}, got {got}"))
}

fn unsigned(name: &str, values: &[i64]) -> PyResult<[usize; MAX_RANK]> {
    let mut converted = [0; MAX_RANK];
    for (slot, &value) in converted.iter_mut().zip(values) {
        *slot = value.try_into().map_err(|_| invalid(name, "no negative extent or stride", value))?;
    }
    Ok(converted)
}

fn cuda_ordinal(name: &str, device: DLDevice) -> PyResult<Option<usize>> {
    match (device.device_type, usize::try_from(device.device_id)) {
        // The second is pinned memory, which the CPU can read.
        (DLDeviceType::CPU | DLDeviceType::CUDAHOST, _) => Ok(None),
        (DLDeviceType::CUDA, Ok(ordinal)) => Ok(Some(ordinal)),
        (other, _) => Err(invalid(name, "the CPU or a CUDA device", format!("DLPack device type {}", other.0))),
    }
}

fn dtype(name: &str, dtype: DLDataType) -> PyResult<DType> {
    let kind = match (dtype.code, dtype.bits, dtype.lanes) {
        (DLDataTypeCode::FLOAT, 16, 1) => return Ok(DType::F16),
        (DLDataTypeCode::BFLOAT, 16, 1) => return Ok(DType::BF16),
        (DLDataTypeCode::FLOAT, 32, 1) => return Ok(DType::F32),
        (DLDataTypeCode::INT, 32, 1) => return Ok(DType::I32),
        (DLDataTypeCode::BOOL, 8, 1) => return Ok(DType::Bool),
        (DLDataTypeCode::INT, ..) => "int",
        (DLDataTypeCode::UINT, ..) => "uint",
        (DLDataTypeCode::COMPLEX, ..) => "complex",
        _ => "float",
    };
    let expected = "float16, bfloat16 or float32 values, int32 indices or a bool mask";
    Err(PyTypeError::new_err(format!("{name}: expected {expected}, got {kind}{}", dtype.bits)))
}
