//! Indices in host memory, which the package passes by address since FlashCore's views have no int64.

use flashcore_api::scattered::IndexList;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The address, the number and the size of contiguous items.
#[derive(Clone, Copy, FromPyObject)]
pub struct HostIndices(usize, usize, usize);

impl HostIndices {
    /// # Safety
    /// It describes int32 or int64 that stay alive for `'a`.
    pub unsafe fn list<'a>(self) -> PyResult<IndexList<'a>> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.2 == size_of::<i32>() { self.slice().map(IndexList::I32) } else { self.slice().map(IndexList::I64) }
        }
    }

    /// # Safety
    /// It describes items of type `T` that stay alive for `'a`.
    pub unsafe fn slice<'a, T>(self) -> PyResult<&'a [T]> {
        let Self(address, count, size) = self;
        if count == 0 {
            return Ok(&[]);
        }
        if address == 0 || size != size_of::<T>() || !address.is_multiple_of(size) {
            return Err(PyValueError::new_err("indices: expected int32 or int64 at a multiple of their size"));
        }
        // SAFETY: the caller's promise, and the address was checked.
        Ok(unsafe { std::slice::from_raw_parts(address as *const T, count) })
    }
}
