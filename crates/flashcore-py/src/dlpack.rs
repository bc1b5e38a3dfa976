//! DLPack's C exchange interface, which describes a tensor and gives the current stream with no call into Python.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;

use flashcore_api::DType;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::{ffi, intern};

const CAPSULE_NAME: &CStr = c"dlpack_exchange_api";
const MAJOR_VERSION: u32 = 1;
const CPU: i32 = 1;
const CUDA: i32 = 2;
/// Pinned memory, which the CPU can read.
const CUDA_HOST: i32 = 3;
const MAX_RANK: usize = 4;

/// `DLTensor`.
#[repr(C)]
struct RawTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLPackExchangeAPI`. A producer's table lasts as long as the process.
#[repr(C)]
pub struct Exchange {
    version: [u32; 2],
    older: *const c_void,
    /// The three functions that move ownership, which borrowing does not need.
    owning: [*const c_void; 3],
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut RawTensor) -> c_int>,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

/// Where a tensor's elements are.
pub struct Description {
    pub first: *mut c_void,
    pub cuda_ordinal: Option<usize>,
    pub dtype: DType,
    pub rank: usize,
    pub shape: [usize; MAX_RANK],
    pub strides: [usize; MAX_RANK],
}

impl Exchange {
    pub fn of(name: &str, tensor: &Bound<PyAny>) -> PyResult<&'static Self> {
        let kind = tensor.get_type();
        let wrong = || PyTypeError::new_err(format!("{name}: expected a tensor with DLPack's C exchange, got {kind}"));
        let capsule = kind.getattr(intern!(tensor.py(), "__dlpack_c_exchange_api__")).map_err(|_| wrong())?;
        // SAFETY: both calls take any object. A capsule of this name holds a table that starts with its version, has
        // this layout in version 1, and is never freed.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule.as_ptr(), CAPSULE_NAME.as_ptr()) == 0 {
                return Err(wrong());
            }
            let table = ffi::PyCapsule_GetPointer(capsule.as_ptr(), CAPSULE_NAME.as_ptr());
            if *table.cast::<u32>() == MAJOR_VERSION { Ok(&*table.cast()) } else { Err(wrong()) }
        }
    }

    pub fn describe(name: &str, tensor: &Bound<PyAny>) -> PyResult<Description> {
        let Some(describe) = Self::of(name, tensor)?.describe else {
            return Err(PyTypeError::new_err(format!("{name}: its library does not lend tensors by DLPack")));
        };
        let mut raw = MaybeUninit::uninit();
        // SAFETY: the function is that of the tensor's own type, and `raw` is writable.
        if unsafe { describe(tensor.as_ptr(), raw.as_mut_ptr()) } != 0 {
            let cause = PyErr::fetch(tensor.py());
            let error = PyTypeError::new_err(format!("{name}: expected a dense tensor in the memory of a device"));
            error.set_cause(tensor.py(), Some(cause));
            return Err(error);
        }
        // SAFETY: success means that `raw` was filled, and its arrays last until Python runs again.
        unsafe { raw.assume_init().checked(name) }
    }

    /// The `CUstream` on which the producer is queueing work for this GPU.
    pub fn current_stream(&self, py: Python, cuda_ordinal: usize) -> PyResult<*mut c_void> {
        let mut stream = std::ptr::null_mut();
        // SAFETY: the function has this signature, and `stream` is writable.
        match unsafe { (self.current_stream)(CUDA, cuda_ordinal as i32, &mut stream) } {
            0 => Ok(stream),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

impl RawTensor {
    /// # Safety
    /// `shape`, and `strides` unless it is null, point to `rank` values.
    unsafe fn checked(&self, name: &str) -> PyResult<Description> {
        let invalid =
            |expected: &str, got: String| PyValueError::new_err(format!("{name}: expected {expected}, got {got}"));
        let cuda_ordinal = match (self.device_type, usize::try_from(self.device_id)) {
            (CPU | CUDA_HOST, _) => None,
            (CUDA, Ok(ordinal)) => Some(ordinal),
            (other, _) => return Err(invalid("the CPU or a CUDA device", format!("DLPack device type {other}"))),
        };
        let Ok(rank @ 0..=MAX_RANK) = usize::try_from(self.rank) else {
            return Err(invalid("at most 4 axes", self.rank.to_string()));
        };
        let (mut shape, mut strides, mut row_major) = ([1; MAX_RANK], [0; MAX_RANK], 1_i64);
        for axis in (0..rank).rev() {
            // SAFETY: the caller's promise.
            let (extent, stride) = unsafe {
                (*self.shape.add(axis), if self.strides.is_null() { row_major } else { *self.strides.add(axis) })
            };
            let unsigned = |value: i64| {
                usize::try_from(value).map_err(|_| invalid("no negative extent or stride", value.to_string()))
            };
            (shape[axis], strides[axis]) = (unsigned(extent)?, unsigned(stride)?);
            row_major = row_major.saturating_mul(extent);
        }
        let first = self.data.wrapping_byte_add(self.byte_offset as usize);
        Ok(Description { first, cuda_ordinal, dtype: self.dtype(name)?, rank, shape, strides })
    }

    fn dtype(&self, name: &str) -> PyResult<DType> {
        let kinds = ["int", "uint", "float", "handle", "bfloat", "complex", "bool"];
        match (kinds.get(usize::from(self.type_code)).copied().unwrap_or("float"), self.type_bits, self.type_lanes) {
            ("float", 16, 1) => Ok(DType::F16),
            ("bfloat", 16, 1) => Ok(DType::BF16),
            ("float", 32, 1) => Ok(DType::F32),
            ("int", 32, 1) => Ok(DType::I32),
            ("bool", 8, 1) => Ok(DType::Bool),
            (kind, bits, _) => Err(PyTypeError::new_err(format!(
                "{name}: expected float16, bfloat16 or float32 values, int32 indices or a bool mask, got {kind}{bits}"
            ))),
        }
    }
}
