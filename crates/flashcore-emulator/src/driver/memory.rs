//! Allocation and copies.

use std::sync::Arc;

use super::queue::DEFAULT_STREAM;
use super::{Gpu, Handle, Out, Status, give, injection, with_context};
use crate::GlobalMemory;

impl Gpu {
    pub(super) fn allocate(&mut self, bytes: usize) -> Result<u64, Status> {
        self.allow_unsafe_call("an allocation")?;
        if bytes == 0 {
            return Err(Status::INVALID_VALUE);
        }
        if injection::has("no-memory") {
            return Err(Status::OUT_OF_MEMORY);
        }
        self.memory.allocate(bytes).ok_or(Status::OUT_OF_MEMORY)
    }

    /// Like the driver's, this returns once the data is staged: only `stream` is sure to see it.
    ///
    /// # Safety
    /// `from` holds `bytes` bytes.
    unsafe fn upload(&mut self, to: u64, from: *const u8, bytes: usize, stream: Handle) -> Result<(), Status> {
        self.allow_eager_use(stream)?;
        if bytes == 0 {
            return Ok(());
        }
        self.range(to, bytes)?;
        // SAFETY: the caller's promise.
        let staged = unsafe { std::slice::from_raw_parts(from, bytes) }.to_vec();
        self.submit(stream, Arc::new(move |gpu| gpu.memory.bytes(to, bytes).map(|to| to.copy_from_slice(&staged))))
    }

    /// # Safety
    /// `to` is host memory that holds `bytes` bytes.
    unsafe fn download(&mut self, to: *mut u8, from: u64, bytes: usize, stream: Handle) -> Result<(), Status> {
        self.finish(stream)?;
        if bytes > 0 {
            let from = self.range(from, bytes)?;
            // SAFETY: the caller's promise.
            unsafe { to.copy_from_nonoverlapping(from.as_ptr(), bytes) };
        }
        Ok(())
    }

    fn copy_within(&mut self, to: u64, from: u64, bytes: usize, stream: Handle) -> Result<(), Status> {
        self.range(to, bytes)?;
        self.range(from, bytes)?;
        let copy = move |gpu: &mut Gpu| {
            let moved = gpu.memory.bytes(from, bytes)?.to_vec();
            gpu.memory.bytes(to, bytes).map(|to| to.copy_from_slice(&moved))
        };
        self.submit(stream, Arc::new(copy))
    }

    /// The memory that a copy names. A bad range is the caller's error and does not spoil the context.
    fn range(&mut self, address: u64, bytes: usize) -> Result<&mut [u8], Status> {
        self.memory.bytes(address, bytes).map_err(|fault| Status::INVALID_VALUE.because(fault))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(out: Out<u64>, bytes: usize) -> Status {
    with_context(|gpu| give(out, gpu.allocate(bytes)?))
}

/// Whether the process has the CUDA runtime, whose users count on `cudaFree` waiting. PyTorch's allocator does.
fn has_cuda_runtime() -> bool {
    #[cfg(unix)]
    // SAFETY: the symbol is not used.
    return unsafe { libloading::os::unix::Library::this().get::<*const u8>("cudaFree") }.is_ok();
    #[cfg(not(unix))]
    false
}

/// The driver's may wait for the device, or may not. So this counts as a wait, and leaves queued work to fault.
#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    let waits = has_cuda_runtime();
    with_context(|gpu| {
        gpu.allow_unsafe_call("cuMemFree")?;
        gpu.device_waits += 1;
        if waits {
            gpu.finish_all()?;
        }
        Ok(gpu.memory.free(address)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Status {
    with_context(|gpu| give(free, gpu.memory.available()).and(give(total, GlobalMemory::CAPACITY)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize) -> Status {
    with_context(|gpu| {
        gpu.finish(DEFAULT_STREAM)?;
        // SAFETY: the caller's buffer holds `bytes` bytes.
        unsafe { gpu.upload(to, from, bytes, DEFAULT_STREAM) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) -> Status {
    // SAFETY: the caller's buffer holds `bytes` bytes.
    with_context(|gpu| unsafe { gpu.download(to, from, bytes, DEFAULT_STREAM) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyAsync(to: u64, from: u64, bytes: usize, stream: Handle) -> Status {
    // SAFETY: an address that is not the device's is a buffer of the caller's that holds `bytes` bytes.
    with_context(|gpu| unsafe {
        match (gpu.memory.is_device_address(to), gpu.memory.is_device_address(from)) {
            (true, true) => gpu.copy_within(to, from, bytes, stream),
            (true, false) => gpu.upload(to, from as *const u8, bytes, stream),
            (false, true) => gpu.download(to as *mut u8, from, bytes, stream),
            (false, false) => {
                gpu.finish(stream)?;
                (to as *mut u8).copy_from(from as *const u8, bytes);
                Ok(())
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: Handle) -> Status {
    with_context(|gpu| {
        gpu.range(to, bytes)?;
        gpu.submit(stream, Arc::new(move |gpu| gpu.memory.bytes(to, bytes).map(|to| to.fill(value))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(to: u64, value: u8, bytes: usize) -> Status {
    cuMemsetD8Async(to, value, bytes, DEFAULT_STREAM)
}
