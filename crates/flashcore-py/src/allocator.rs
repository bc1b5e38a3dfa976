//! Workspaces from PyTorch's caching allocator, through DLPack's C exchange interface.

use std::ffi::{c_char, c_void};
use std::ptr::{NonNull, null_mut};

use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensorVersioned, DLPackExchangeAPI, DLTensor,
};
use flashcore_api::{Error, Result};
use flashcore_runtime::Allocator;
use pyo3::prelude::*;

/// The allocator of the library whose table of functions this is.
#[derive(Debug)]
#[repr(transparent)]
pub struct LibraryAllocator(DLPackExchangeAPI);

// SAFETY: the table never changes, and its allocating function may be called from any thread, without the GIL.
unsafe impl Send for LibraryAllocator {}
// SAFETY: as for `Send`.
unsafe impl Sync for LibraryAllocator {}

/// A tensor of the library's, which it may reuse in the current stream's order once this is dropped.
pub struct Workspace(NonNull<DLManagedTensorVersioned>);

impl LibraryAllocator {
    pub fn of(table: &'static DLPackExchangeAPI) -> &'static Self {
        // SAFETY: it is a transparent wrapper.
        unsafe { &*std::ptr::from_ref(table).cast() }
    }

    pub fn allocate(&self, cuda_ordinal: usize, bytes: usize) -> Result<Workspace> {
        unsafe extern "C" fn ignore_message(_context: *mut c_void, _kind: *const c_char, _message: *const c_char) {}

        let mut shape = [bytes as i64];
        let mut prototype = DLTensor {
            device: DLDevice { device_type: DLDeviceType::CUDA, device_id: cuda_ordinal as i32 },
            dtype: DLDataType { code: DLDataTypeCode::UINT, bits: 8, lanes: 1 },
            ndim: 1,
            shape: shape.as_mut_ptr(),
            ..DLTensor::default()
        };
        let mut tensor = null_mut();
        if let Some(allocate) = self.0.managed_tensor_allocator {
            // SAFETY: the prototype has all the fields that the function reads, and `tensor` is writable.
            unsafe { allocate(&mut prototype, &mut tensor, null_mut(), Some(ignore_message)) };
        }
        NonNull::new(tensor).map(Workspace).ok_or_else(|| Error::out_of_gpu_memory(bytes))
    }
}

// SAFETY: PyTorch aligns its tensors to 512 bytes, and allocates and frees them in the order of the current stream.
unsafe impl Allocator for LibraryAllocator {
    fn lend(&self, cuda_ordinal: usize, bytes: usize, queue: &dyn Fn(u64) -> Result<()>) -> Result<()> {
        queue(self.allocate(cuda_ordinal, bytes)?.first() as u64)
    }
}

impl Workspace {
    pub fn first(&self) -> *mut c_void {
        // SAFETY: the tensor lives until this is dropped.
        let tensor = unsafe { &self.0.as_ref().dl_tensor };
        tensor.data.wrapping_byte_add(tensor.byte_offset as usize)
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // SAFETY: this is the tensor's only owner, and the deleter is its own.
        unsafe {
            if let Some(delete) = self.0.as_ref().deleter {
                delete(self.0.as_ptr());
            }
        }
    }
}

/// Compiled kernels and the schedules of sparse products need memory from the driver, of which PyTorch may hold all.
pub fn empty_pytorchs_cache() {
    // If this fails, the allocation that asked for it fails again, and reports that.
    Python::attach(|py| drop(py.import("torch.cuda").and_then(|cuda| cuda.call_method0("empty_cache"))));
}
