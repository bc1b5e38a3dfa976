//! Devices and their primary contexts.

use super::{CURRENT_CONTEXT, Handle, Out, Status, give, injection, with_context, with_device, with_gpus};
use crate::GlobalMemory;

const DRIVER_VERSION: i32 = 13_000;

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(out: Out<i32>) -> Status {
    with_gpus(|_| give(out, if injection::has("old-driver") { 11_080 } else { DRIVER_VERSION }))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(out: Out<i32>) -> Status {
    with_gpus(|gpus| if gpus.is_empty() { Err(Status::NOT_INITIALIZED) } else { give(out, gpus.len() as i32) })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(out: Out<i32>, ordinal: i32) -> Status {
    with_device(ordinal, |_| give(out, ordinal))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(out: *mut u8, room: i32, ordinal: i32) -> Status {
    with_device(ordinal, |gpu| {
        if out.is_null() || room <= 0 {
            return Err(Status::INVALID_VALUE);
        }
        let mut name = format!("FlashCore emulator sm_{}", gpu.target.capability()).into_bytes();
        name.truncate(room as usize - 1);
        name.push(0);
        // SAFETY: the caller's buffer holds `room` bytes, and `name` is no longer.
        unsafe { out.copy_from(name.as_ptr(), name.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(out: Out<u32>, attribute: i32, ordinal: i32) -> Status {
    const MAX_THREADS_PER_BLOCK: i32 = 1;
    const WARP_SIZE: i32 = 10;
    const MULTIPROCESSOR_COUNT: i32 = 16;
    const L2_CACHE_SIZE: i32 = 38;
    const COMPUTE_CAPABILITY_MAJOR: i32 = 75;
    const COMPUTE_CAPABILITY_MINOR: i32 = 76;
    const MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: i32 = 81;
    const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: i32 = 97;
    const MEMORY_POOLS_SUPPORTED: i32 = 115;
    with_device(ordinal, |gpu| {
        let value = match attribute {
            MAX_THREADS_PER_BLOCK => 1024,
            WARP_SIZE => 32,
            MULTIPROCESSOR_COUNT => gpu.multiprocessors,
            // Small, so that orders meant to suit L2 take effect on small problems.
            L2_CACHE_SIZE => 1 << 20,
            COMPUTE_CAPABILITY_MAJOR if injection::has("old-gpu") => 7,
            COMPUTE_CAPABILITY_MAJOR => gpu.target.capability() / 10,
            COMPUTE_CAPABILITY_MINOR => gpu.target.capability() % 10,
            MAX_SHARED_MEMORY_PER_MULTIPROCESSOR => gpu.target.shared_bytes_per_multiprocessor(),
            MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => gpu.target.max_shared_bytes(),
            MEMORY_POOLS_SUPPORTED => (!injection::has("no-pools")).into(),
            _ => return Err(Status::NOT_SUPPORTED.because(format!("device attribute {attribute} is not implemented"))),
        };
        give(out, value)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(out: Out<usize>, ordinal: i32) -> Status {
    with_device(ordinal, |_| give(out, GlobalMemory::CAPACITY))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(out: Out<Handle>, ordinal: i32) -> Status {
    with_device(ordinal, |_| give(out, ordinal as Handle + 1))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(ordinal: i32) -> Status {
    with_device(ordinal, |_| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    with_gpus(|gpus| (context <= gpus.len()).then(|| CURRENT_CONTEXT.set(context)).ok_or(Status::INVALID_CONTEXT))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(out: Out<Handle>) -> Status {
    with_gpus(|_| give(out, CURRENT_CONTEXT.get()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    with_context(|gpu| {
        gpu.allow_context_wait()?;
        gpu.device_waits += 1;
        gpu.finish_all()
    })
}

/// NVRTC asks any driver that it finds for its private tables, and crashes unless this is there to refuse.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable(_out: Out<usize>, _id: *const u8) -> Status {
    Status::NOT_SUPPORTED
}
