//! Device memory.

use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUresult};

use super::{Gpu, driver, log_failed_release, status};
use crate::{Error, Result};

/// Untyped device memory, aligned to 256 bytes. It may be dropped while work still uses it.
pub struct Allocation {
    pub(super) gpu: Arc<Gpu>,
    address: u64,
    bytes: usize,
}

impl Allocation {
    /// Memory with arbitrary contents.
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let made = |address| Self { gpu: gpu.clone(), address, bytes };
        if let Some(address) = gpu.spares.take(bytes) {
            return Ok(made(address));
        }
        let (_bound, mut address) = (gpu.bind()?, 0);
        // SAFETY: the context is current and `address` is writable. The driver refuses a size of zero.
        let mut allocate = || unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) };
        let mut outcome = allocate();
        if outcome == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            gpu.spares.take_all().for_each(|spare| free(gpu, spare));
            outcome = allocate();
        }
        match outcome {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory { bytes: bytes as u128, place: "GPU" }),
            outcome => status("cuMemAlloc", outcome).map(|()| made(address)),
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
        // The default stream orders the next owner's work after this one's. Other streams have to be waited for.
        if self.gpu.has_other_streams.load(Ordering::Acquire) {
            log_failed_release(self.gpu.synchronize());
        }
        self.gpu.spares.keep(self.address, self.bytes, |address| free(&self.gpu, address));
    }
}

fn free(gpu: &Gpu, address: u64) {
    // SAFETY: the address came from `cuMemAlloc` and is not used again; the call waits for queued work.
    log_failed_release(gpu.bind().and_then(|_bound| unsafe { driver!(cuMemFree_v2(address)) }));
}

/// The allocations that were dropped last, with their sizes. The driver takes longer to allocate and free than a short
/// kernel takes to run.
#[derive(Default)]
pub(super) struct Spares(Mutex<VecDeque<(u64, usize)>>);

impl Spares {
    const MOST: usize = 32;
    const MOST_BYTES: usize = 256 << 20;

    fn lock(&self) -> MutexGuard<'_, VecDeque<(u64, usize)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has_been_used(&self) -> bool {
        self.lock().capacity() > 0
    }

    fn take(&self, bytes: usize) -> Option<u64> {
        let mut spares = self.lock();
        let at = spares.iter().position(|spare| spare.1 == bytes)?;
        spares.remove(at).map(|(address, _)| address)
    }

    fn take_all(&self) -> impl Iterator<Item = u64> + use<> {
        self.lock().drain(..).map(|(address, _)| address).collect::<Vec<_>>().into_iter()
    }

    fn keep(&self, address: u64, bytes: usize, free: impl Fn(u64)) {
        if bytes > Self::MOST_BYTES {
            return free(address);
        }
        let mut spares = self.lock();
        spares.push_front((address, bytes));
        while spares.len() > Self::MOST || spares.iter().map(|spare| spare.1).sum::<usize>() > Self::MOST_BYTES {
            spares.pop_back().into_iter().for_each(|(oldest, _)| free(oldest));
        }
    }
}
