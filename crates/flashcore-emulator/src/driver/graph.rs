//! Graphs captured from one stream.

use super::{Handle, Out, Status, give, new_handle, with_context};

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, _mode: u32) -> Status {
    with_context(|gpu| {
        if !gpu.queues.streams.contains_key(&stream) || gpu.queues.captures.contains_key(&stream) {
            return Err(Status::STREAM_CAPTURE_UNSUPPORTED);
        }
        gpu.queues.captures.insert(stream, Vec::new());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, out: Out<Handle>) -> Status {
    with_context(|gpu| {
        let graph = new_handle();
        gpu.graphs.insert(graph, gpu.queues.captures.remove(&stream).ok_or(Status::INVALID_VALUE)?);
        give(out, graph)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, _flags: u64) -> Status {
    with_context(|gpu| {
        let instance = new_handle();
        gpu.graphs.insert(instance, gpu.graphs.get(&graph).ok_or(Status::INVALID_HANDLE)?.clone());
        give(out, instance)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(instance: Handle, stream: Handle) -> Status {
    with_context(|gpu| {
        let works = gpu.graphs.get(&instance).ok_or(Status::INVALID_HANDLE)?.clone();
        works.into_iter().try_for_each(|work| gpu.submit(stream, work))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    with_context(|gpu| gpu.graphs.remove(&graph).map(drop).ok_or(Status::INVALID_HANDLE))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(instance: Handle) -> Status {
    cuGraphDestroy(instance)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, out: Out<u32>) -> Status {
    with_context(|gpu| give(out, gpu.queues.captures.contains_key(&stream).into()))
}
