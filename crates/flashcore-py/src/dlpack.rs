//! Where a tensor's elements are, by DLPack's C exchange interface, which needs no call into Python.
//!
//! The interface's types are dlpark's. Its own way to borrow a tensor asks for the stream and sizes up the whole tensor
//! each time, which makes a small call a third slower, so the two functions are called from here.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLPACK_MAJOR_VERSION, DLPackExchangeAPI,
    DLPackExchangeAPIHeader, DLTensor,
};
use flashcore_api::DType;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

const CAPSULE_NAME: &CStr = c"dlpack_exchange_api";
const MAX_RANK: usize = 4;

pub struct Description {
    pub first: *mut c_void,
    pub cuda_ordinal: Option<usize>,
    pub dtype: DType,
    /// What `first` must be a multiple of: the size of the library's elements.
    pub alignment: usize,
    pub rank: usize,
    pub shape: [usize; MAX_RANK],
    pub strides: [usize; MAX_RANK],
}

impl Description {
    pub fn of(name: &str, tensor: &Bound<PyAny>) -> PyResult<Self> {
        Self::typed(name, tensor, |given| dtype(name, given))
    }

    /// FlashCore's views have no int64, so these integers get one more last axis: their 32-bit words, the low one first.
    pub fn of_words(name: &str, tensor: &Bound<PyAny>) -> PyResult<Self> {
        let mut words = 1;
        let mut description = Self::typed(name, tensor, |given| match (given.code, given.bits, given.lanes) {
            (DLDataTypeCode::INT, 32 | 64, 1) => {
                words = usize::from(given.bits / 32);
                Ok(DType::I32)
            }
            _ => Err(PyTypeError::new_err(format!("{name}: expected int32 or int64, got {}", type_name(given)))),
        })?;
        if description.rank == MAX_RANK {
            return Err(invalid(name, "at most 3 axes", MAX_RANK));
        }
        description.strides = description.strides.map(|stride| stride.wrapping_mul(words));
        description.shape[description.rank] = words;
        description.strides[description.rank] = 1;
        description.rank += 1;
        Ok(description)
    }

    /// The low words of int64, with no further axis. Each is the first half of an int64.
    pub fn of_low_words(name: &str, tensor: &Bound<PyAny>) -> PyResult<Self> {
        let mut description = Self::typed(name, tensor, |given| match (given.code, given.bits, given.lanes) {
            (DLDataTypeCode::INT, 64, 1) => Ok(DType::I32),
            _ => Err(PyTypeError::new_err(format!("{name}: expected int64, got {}", type_name(given)))),
        })?;
        description.strides = description.strides.map(|stride| stride.wrapping_mul(2));
        Ok(description)
    }

    #[inline]
    fn typed(name: &str, tensor: &Bound<PyAny>, dtype: impl FnOnce(DLDataType) -> PyResult<DType>) -> PyResult<Self> {
        let describe = exchange(name, tensor)?.dltensor_from_py_object_no_sync;
        let Some(describe) = describe else { return Err(not_a_tensor(name, tensor)) };
        let mut lent = DLTensor::default();
        // SAFETY: the function is that of the tensor's own type, and `lent` is writable.
        if unsafe { describe(tensor.as_ptr().cast(), &mut lent) } != 0 {
            let error = PyTypeError::new_err(format!("{name}: expected a dense tensor in the memory of a device"));
            error.set_cause(tensor.py(), Some(PyErr::fetch(tensor.py())));
            return Err(error);
        }
        // SAFETY: the library filled `lent`, and its arrays last until Python runs again.
        let shape = unsafe { lent.shape() }.map_err(|error| invalid(name, "a valid shape", error))?;
        if shape.len() > MAX_RANK {
            return Err(invalid(name, "at most 4 axes", shape.len()));
        }
        // SAFETY: as for the shape.
        let strides = unsafe { lent.strides_or_compact() }.map_err(|error| invalid(name, "valid strides", error))?;
        Ok(Self {
            first: lent.data.wrapping_byte_add(lent.byte_offset as usize),
            cuda_ordinal: cuda_ordinal(name, lent.device)?,
            dtype: dtype(lent.dtype)?,
            alignment: usize::from(lent.dtype.bits).div_ceil(8),
            rank: shape.len(),
            shape: unsigned(name, shape)?,
            strides: unsigned(name, &strides)?,
        })
    }
}

/// The `CUstream` on which the tensor's library is queueing work for this GPU.
pub fn current_stream(name: &str, tensor: &Bound<PyAny>, cuda_ordinal: usize) -> PyResult<*mut c_void> {
    let Some(current_stream) = exchange(name, tensor)?.current_work_stream else {
        return Err(not_a_tensor(name, tensor));
    };
    let mut stream = std::ptr::null_mut();
    // SAFETY: the function is that of the tensor's own type, and `stream` is writable.
    if unsafe { current_stream(DLDeviceType::CUDA, cuda_ordinal as i32, &mut stream) } != 0 {
        return Err(PyErr::fetch(tensor.py()));
    }
    Ok(stream)
}

/// The table of functions of the tensor's type.
pub fn exchange(name: &str, tensor: &Bound<PyAny>) -> PyResult<&'static DLPackExchangeAPI> {
    // The first type that was seen, which is nearly always the one in use, and the address of its table.
    static FIRST: OnceLock<(Py<PyType>, usize)> = OnceLock::new();
    if let Some((kind, table)) = FIRST.get()
        && kind.as_ptr() == tensor.get_type_ptr().cast()
    {
        // SAFETY: the address is that of a `'static` table.
        return Ok(unsafe { &*(*table as *const DLPackExchangeAPI) });
    }
    let table = known_exchange(tensor).ok_or_else(|| not_a_tensor(name, tensor))?;
    FIRST.get_or_init(|| (tensor.get_type().unbind(), std::ptr::from_ref(table) as usize));
    Ok(table)
}

/// That table, if there is one in the version that we know.
fn known_exchange(tensor: &Bound<PyAny>) -> Option<&'static DLPackExchangeAPI> {
    let attribute = tensor.get_type().getattr(intern!(tensor.py(), "__dlpack_c_exchange_api__")).ok()?;
    let table = attribute.cast::<PyCapsule>().ok()?.pointer_checked(Some(CAPSULE_NAME)).ok()?;
    // SAFETY: a capsule of this name holds a table that is never freed, and starts with this header in every version.
    let header = unsafe { table.cast::<DLPackExchangeAPIHeader>().as_ref() };
    if header.version.major != DLPACK_MAJOR_VERSION {
        return None;
    }
    // SAFETY: in this version the table has this layout.
    Some(unsafe { table.cast().as_ref() })
}

fn not_a_tensor(name: &str, value: &Bound<PyAny>) -> PyErr {
    match value.get_type().name() {
        Ok(kind) => PyTypeError::new_err(format!("{name}: expected a torch.Tensor, got {kind}")),
        Err(error) => error,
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
    match (dtype.code, dtype.bits, dtype.lanes) {
        (DLDataTypeCode::FLOAT, 16, 1) => Ok(DType::F16),
        (DLDataTypeCode::BFLOAT, 16, 1) => Ok(DType::BF16),
        (DLDataTypeCode::FLOAT, 32, 1) => Ok(DType::F32),
        (DLDataTypeCode::FLOAT8_E4M3FN, 8, 1) => Ok(DType::E4M3),
        (DLDataTypeCode::FLOAT8_E5M2, 8, 1) => Ok(DType::E5M2),
        (DLDataTypeCode::FLOAT8_E8M0FNU, 8, 1) => Ok(DType::E8M0),
        (DLDataTypeCode::FLOAT4_E2M1FN, 4, 2) => Ok(DType::E2M1x2),
        (DLDataTypeCode::INT, 32, 1) => Ok(DType::I32),
        (DLDataTypeCode::BOOL, 8, 1) => Ok(DType::Bool),
        _ => {
            let expected =
                "float16, bfloat16, float32, float8_e4m3fn or float8_e5m2 values, int32 indices or a bool mask";
            Err(PyTypeError::new_err(format!("{name}: expected {expected}, got {}", type_name(dtype))))
        }
    }
}

fn type_name(dtype: DLDataType) -> String {
    let kind = match dtype.code {
        DLDataTypeCode::BOOL => return "bool".into(),
        DLDataTypeCode::INT => "int",
        DLDataTypeCode::UINT => "uint",
        DLDataTypeCode::COMPLEX => "complex",
        _ => "float",
    };
    format!("{kind}{}", dtype.bits)
}
