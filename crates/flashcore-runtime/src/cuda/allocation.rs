//! Device memory.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUresult;

use super::{Gpu, driver, log_failed_release};
use crate::{Error, Result};

/// Untyped device memory, aligned to 256 bytes. Dropping it waits for the work that may still use it.
pub struct Allocation {
    pub(super) gpu: Arc<Gpu>,
    address: u64,
    bytes: usize,
}

impl Allocation {
    /// Memory with arbitrary contents.
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let (_bound, mut address) = (gpu.bind()?, 0);
        // SAFETY: the context is current and `address` is writable. The driver refuses a size of zero.
        match unsafe { driver!(cuMemAlloc_v2(&mut address, bytes.max(1))) } {
            Err(Error::Driver { code, .. }) if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32 => {
                Err(Error::OutOfMemory { bytes: bytes as u128, place: "GPU" })
            }
            result => result.map(|()| Self { gpu: gpu.clone(), address, bytes }),
        }
    }

    /// A copy of `items`.
    pub fn from_slice<T: bytemuck::NoUninit>(gpu: &Arc<Gpu>, items: &[T]) -> Result<Self> {
        let mut allocation = Self::new(gpu, size_of_val(items))?;
        allocation.write(bytemuck::cast_slice(items))?;
        Ok(allocation)
    }

    /// Its device address.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Fills it with zeros.
    pub fn zero(&self) -> Result<()> {
        // SAFETY: the range is this allocation.
        self.on_default_stream(|| unsafe { driver!(cuMemsetD8_v2(self.address, 0, self.bytes)) })
    }

    pub(crate) fn write(&mut self, from: &[u8]) -> Result<()> {
        assert_eq!(from.len(), self.bytes);
        // SAFETY: both ranges hold `bytes` bytes.
        self.on_default_stream(|| unsafe { driver!(cuMemcpyHtoD_v2(self.address, from.as_ptr().cast(), self.bytes)) })
    }

    /// Copies all of it to the host, once the device is idle.
    pub fn read(&self, into: &mut [u8]) -> Result<()> {
        assert_eq!(into.len(), self.bytes);
        self.gpu.synchronize()?;
        // SAFETY: both ranges hold `bytes` bytes.
        self.on_default_stream(|| unsafe {
            driver!(cuMemcpyDtoH_v2(into.as_mut_ptr().cast(), self.address, self.bytes))
        })
    }

    /// A "synchronous" copy or fill may return before it has landed, and other streams do not wait for it.
    fn on_default_stream(&self, transfer: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.bytes == 0 {
            return Ok(());
        }
        let _bound = self.gpu.bind()?;
        transfer()?;
        // SAFETY: the context is current.
        unsafe { driver!(cuStreamSynchronize(null_mut())) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address came from `cuMemAlloc` and is not used again; the call waits for queued work.
        log_failed_release(self.gpu.bind().and_then(|_bound| unsafe { driver!(cuMemFree_v2(self.address)) }));
    }
}
