//! What calls into NVIDIA's C libraries share.

use std::any::Any;
use std::ffi::c_void;

use anyhow::Result;
use flashcore_runtime::Tensor;

/// The factors of `alpha · a · b + beta · c`, which the libraries take by address.
static ALPHA_AND_BETA: [f32; 2] = [1.0, 0.0];

pub fn alpha() -> *const c_void {
    std::ptr::from_ref(&ALPHA_AND_BETA[0]).cast()
}

pub fn beta() -> *const c_void {
    std::ptr::from_ref(&ALPHA_AND_BETA[1]).cast()
}

pub fn pointer(tensor: &Tensor) -> *mut c_void {
    tensor.view().as_ptr().cast_mut()
}

/// A library's object, with the function that destroys it and the memory that it points to.
pub struct Owned<T: Copy, Status> {
    raw: T,
    destroy: unsafe fn(T) -> Status,
    _memory: Option<Box<dyn Any>>,
}

impl<T, Status> Owned<*mut T, Status> {
    /// # Safety
    /// `create` writes an object that `destroy` destroys, or fails.
    pub unsafe fn new(
        create: impl FnOnce(*mut *mut T) -> Result<()>,
        destroy: unsafe fn(*mut T) -> Status,
    ) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        create(&mut raw)?;
        Ok(Self { raw, destroy, _memory: None })
    }

    pub fn keeping(mut self, memory: impl Any) -> Self {
        self._memory = Some(Box::new(memory));
        self
    }

    pub fn raw(&self) -> *mut T {
        self.raw
    }
}

impl<T: Copy, Status> Drop for Owned<T, Status> {
    fn drop(&mut self) {
        // SAFETY: the promise of `new`, and the object is not used again.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// Calls a function of the library that is in scope as `sys`. Both give 0 for success.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        match sys::$function($($argument),*) {
            status if status as u32 == 0 => Ok(()),
            status => Err(anyhow::anyhow!("{} failed with {status:?}", stringify!($function))),
        }
    };
}

/// The name that the library in scope as `sys` has for a type. Each has an enum of its own.
macro_rules! data_type {
    ($dtype:expr) => {
        match $dtype {
            flashcore_runtime::DType::F16 => Ok(sys::cudaDataType::CUDA_R_16F),
            flashcore_runtime::DType::BF16 => Ok(sys::cudaDataType::CUDA_R_16BF),
            flashcore_runtime::DType::F32 => Ok(sys::cudaDataType::CUDA_R_32F),
            other => Err(crate::gemm::Unavailable(format!("it is not given {other} values"))),
        }
    };
}

/// The version that the library in scope as `sys` reports through `$property`.
macro_rules! version {
    ($name:literal, $property:ident) => {{
        use sys::libraryPropertyType::{MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL};
        // SAFETY: a library of this name is NVIDIA's.
        let is_present = unsafe { sys::is_culib_present() };
        crate::gemm::require(is_present, concat!($name, " is in neither pip's wheels, a toolkit nor LD_LIBRARY_PATH"))?;
        let mut parts = Vec::new();
        for kind in [MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL] {
            let mut part = 0;
            // SAFETY: `part` is writable.
            unsafe { call!($property(kind, &mut part)) }?;
            parts.push(part.to_string());
        }
        Ok(parts.join("."))
    }};
}

pub(crate) use {call, data_type, version};
