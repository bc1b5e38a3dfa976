//! Pinned host memory, which kernels address as the host does. The host sees a kernel's writes once something has
//! waited for that kernel, since no work runs before then.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Out, Status, give, with_context, with_gpus};

const PAGE_BYTES: usize = 4096;
/// The driver does not clear what it allocates.
const POISON: u8 = 0xff;
const PORTABLE: u32 = 1;

/// By their addresses.
fn allocations() -> MutexGuard<'static, BTreeMap<usize, Layout>> {
    static ALLOCATIONS: Mutex<BTreeMap<usize, Layout>> = Mutex::new(BTreeMap::new());
    ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(out: Out<*mut u8>, bytes: usize, flags: u32) -> Status {
    let allowed = with_context(|gpu| gpu.allow_unsafe_call("cuMemHostAlloc"));
    if allowed != Status::SUCCESS {
        return allowed;
    }
    with_gpus(|gpus| {
        let layout =
            Layout::from_size_align(bytes, PAGE_BYTES).ok().filter(|_| bytes > 0).ok_or(Status::INVALID_VALUE)?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { std::alloc::alloc(layout) }).ok_or(Status::OUT_OF_MEMORY)?;
        // SAFETY: it has that many bytes.
        unsafe { start.write_bytes(POISON, bytes) };
        allocations().insert(start.addr().get(), layout);
        for (ordinal, gpu) in gpus.iter_mut().enumerate() {
            if flags & PORTABLE != 0 || ordinal + 1 == super::CURRENT_CONTEXT.get() {
                // SAFETY: `cuMemFreeHost` unmaps it first.
                unsafe { gpu.memory.map_host(NonNull::slice_from_raw_parts(start, bytes)) };
            }
        }
        give(out, start.as_ptr())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(out: Out<u64>, host: u64, _flags: u32) -> Status {
    with_context(|gpu| {
        if gpu.memory.is_device_address(host) || gpu.memory.bytes(host, 1).is_err() {
            return Err(Status::INVALID_VALUE);
        }
        give(out, host)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(host: *mut u8) -> Status {
    with_gpus(|gpus| {
        let layout = allocations().remove(&host.addr()).ok_or(Status::INVALID_VALUE)?;
        for gpu in gpus {
            gpu.memory.unmap(host.addr() as u64);
        }
        // SAFETY: it was allocated with this layout, and no device has it mapped.
        unsafe { std::alloc::dealloc(host, layout) };
        Ok(())
    })
}
