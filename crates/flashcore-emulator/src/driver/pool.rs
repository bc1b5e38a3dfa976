//! Memory pools. A block is freed when its stream gets there, so work that the free does not follow then faults.

use std::sync::Arc;

use super::{Handle, Out, Status, give, new_handle, with_context};

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolCreate(out: Out<Handle>, _properties: *const u8) -> Status {
    with_context(|_| give(out, new_handle()))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolSetAttribute(_pool: Handle, _attribute: u32, _value: *const u8) -> Status {
    with_context(|_| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolTrimTo(_pool: Handle, _kept_bytes: usize) -> Status {
    with_context(|gpu| gpu.allow_unsafe_call("cuMemPoolTrimTo"))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocFromPoolAsync(out: Out<u64>, bytes: usize, _pool: Handle, stream: Handle) -> Status {
    with_context(|gpu| {
        gpu.allow_eager_use(stream)?;
        gpu.queues.queue_of(stream)?;
        give(out, gpu.allocate(bytes)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Status {
    with_context(|gpu| {
        gpu.allow_unsafe_call("cuMemFreeAsync")?;
        gpu.allow_eager_use(stream)?;
        gpu.submit(stream, Arc::new(move |gpu| gpu.memory.free(address)))
    })
}
