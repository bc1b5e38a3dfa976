//! Allocation and copies.

use std::sync::Arc;

use super::queue::DEFAULT_STREAM;
use super::{Gpu, Handle, Out, Status, give, injection, with_context};
use crate::GlobalMemory;

impl Gpu {
    /// The memory that a copy names. A bad range is the caller's error and does not spoil the context.
    fn range(&mut self, address: u64, bytes: usize) -> Result<&mut [u8], Status> {
        self.memory.bytes(address, bytes).map_err(|fault| Status::INVALID_VALUE.because(fault))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(out: Out<u64>, bytes: usize) -> Status {
    with_context(|gpu| match bytes {
        0 => Err(Status::INVALID_VALUE),
        _ if injection::has("no-memory") => Err(Status::OUT_OF_MEMORY),
        _ => give(out, gpu.memory.allocate(bytes).ok_or(Status::OUT_OF_MEMORY)?),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    with_context(|gpu| {
        gpu.finish_all()?;
        Ok(gpu.memory.free(address)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Status {
    with_context(|gpu| give(free, gpu.memory.available()).and(give(total, GlobalMemory::CAPACITY)))
}

/// Like the driver's, this returns once the data is staged: only the default stream is sure to see it.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize) -> Status {
    with_context(|gpu| {
        gpu.finish(DEFAULT_STREAM)?;
        if bytes == 0 {
            return Ok(());
        }
        gpu.range(to, bytes)?;
        // SAFETY: the caller's buffer holds `bytes` bytes.
        let staged = unsafe { std::slice::from_raw_parts(from, bytes) }.to_vec();
        gpu.submit(
            DEFAULT_STREAM,
            Arc::new(move |gpu| gpu.memory.bytes(to, bytes).map(|to| to.copy_from_slice(&staged))),
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) -> Status {
    with_context(|gpu| {
        gpu.finish(DEFAULT_STREAM)?;
        if bytes > 0 {
            let from = gpu.range(from, bytes)?;
            // SAFETY: the caller's buffer holds `bytes` bytes, and is not device memory.
            unsafe { to.copy_from_nonoverlapping(from.as_ptr(), bytes) };
        }
        Ok(())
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
