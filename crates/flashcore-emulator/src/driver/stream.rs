//! Streams and events.

use super::queue::{DEFAULT_STREAM, Mark};
use super::{Gpu, Handle, Out, Status, give, new_handle, with_context};

const NON_BLOCKING: u32 = 1;

impl Gpu {
    fn event(&mut self, event: Handle) -> Result<&mut Option<Mark>, Status> {
        self.queues.events.get_mut(&event).ok_or(Status::INVALID_HANDLE)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(out: Out<Handle>, flags: u32) -> Status {
    with_context(|gpu| {
        let stream = new_handle();
        gpu.queues.streams.insert(stream, if flags & NON_BLOCKING != 0 { stream } else { DEFAULT_STREAM });
        give(out, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    with_context(|gpu| gpu.queues.streams.remove(&stream).map(drop).ok_or(Status::INVALID_HANDLE))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetId(stream: Handle, out: Out<u64>) -> Status {
    with_context(|gpu| gpu.queues.queue_of(stream).and(give(out, stream as u64)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    with_context(|gpu| gpu.finish(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> Status {
    with_context(|gpu| {
        gpu.allow_eager_use(stream)?;
        (*gpu.event(event)?).map_or(Ok(()), |mark| gpu.queues.wait_for(stream, mark))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(out: Out<Handle>, _flags: u32) -> Status {
    with_context(|gpu| {
        let event = new_handle();
        gpu.queues.events.insert(event, None);
        give(out, event)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    with_context(|gpu| gpu.queues.events.remove(&event).map(drop).ok_or(Status::INVALID_HANDLE))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    with_context(|gpu| {
        gpu.allow_eager_use(stream)?;
        *gpu.event(event)? = Some(gpu.queues.mark(stream)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    with_context(|gpu| {
        gpu.allow_unsafe_call("cuEventSynchronize")?;
        (*gpu.event(event)?).map_or(Ok(()), |mark| gpu.reach(mark))
    })
}

/// A GPU time comes from a GPU. Drivers before CUDA 12.8 have no `_v2` of this, so neither has the emulator.
#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(_out: Out<f32>, _start: Handle, _end: Handle) -> Status {
    Status::NOT_SUPPORTED
}
