//! Graphs captured from one stream, and the user objects that they own.

use std::sync::Arc;

use super::capture::{Capture, THREAD_MODE};
use super::queue::{DEFAULT_STREAM, Work};
use super::{Gpu, Handle, Out, Status, give, new_handle, with_context, with_gpus};

#[derive(Clone, Default)]
pub(super) struct Graph {
    pub works: Vec<Work>,
    objects: Vec<Arc<UserObject>>,
}

/// Its destructor runs when the last graph, instance or queued launch lets go of it.
pub(super) struct UserObject {
    data: usize,
    destroy: extern "C" fn(usize),
}

impl Drop for UserObject {
    fn drop(&mut self) {
        (self.destroy)(self.data);
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status {
    with_gpus(|_| {
        *mode = THREAD_MODE.replace(*mode);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    with_context(|gpu| {
        let queue = gpu.queues.streams.get(&stream).filter(|_| !gpu.captures.contains_key(&stream));
        let is_blocking = *queue.ok_or(Status::STREAM_CAPTURE_UNSUPPORTED)? == DEFAULT_STREAM;
        let graph = new_handle();
        gpu.graphs.insert(graph, Graph::default());
        gpu.captures.insert(stream, Capture::new(graph, mode, is_blocking));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, out: Out<Handle>) -> Status {
    with_context(|gpu| {
        let capture = gpu.captures.remove(&stream).ok_or(Status::INVALID_VALUE)?;
        if capture.is_spoiled {
            gpu.graphs.remove(&capture.graph);
            return Err(Status::STREAM_CAPTURE_INVALIDATED);
        }
        give(out, capture.graph)
    })
}

impl Gpu {
    /// `CUstreamCaptureStatus`.
    fn capture_status(&self, stream: Handle) -> Result<u32, Status> {
        if self.captures_default_stream_implicitly(stream) {
            return Err(Status::STREAM_CAPTURE_IMPLICIT);
        }
        self.queues.queue_of(stream)?;
        Ok(self.captures.get(&stream).map_or(0, |capture| 1 + u32::from(capture.is_spoiled)))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, out: Out<u32>) -> Status {
    with_context(|gpu| give(out, gpu.capture_status(stream)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v2(
    stream: Handle,
    status: Out<u32>,
    id: Out<u64>,
    graph: Out<Handle>,
    _dependencies: Out<usize>,
    _dependency_count: Out<usize>,
) -> Status {
    with_context(|gpu| {
        if let Some(capture) = gpu.captures.get(&stream) {
            // Both are optional.
            give(id, capture.graph as u64).ok();
            give(graph, capture.graph).ok();
        }
        give(status, gpu.capture_status(stream)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectCreate(
    out: Out<Handle>,
    data: usize,
    destroy: extern "C" fn(usize),
    references: u32,
    _flags: u32,
) -> Status {
    with_context(|gpu| {
        if references != 1 {
            return Err(Status::NOT_SUPPORTED.because("a user object with several references is not implemented"));
        }
        let object = new_handle();
        gpu.user_objects.insert(object, Arc::new(UserObject { data, destroy }));
        give(out, object)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphRetainUserObject(graph: Handle, object: Handle, _count: u32, flags: u32) -> Status {
    const MOVE: u32 = 1;
    with_context(|gpu| {
        let object =
            if flags & MOVE != 0 { gpu.user_objects.remove(&object) } else { gpu.user_objects.get(&object).cloned() };
        gpu.graphs.get_mut(&graph).ok_or(Status::INVALID_HANDLE)?.objects.push(object.ok_or(Status::INVALID_HANDLE)?);
        Ok(())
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
        let graph = gpu.graphs.get(&instance).ok_or(Status::INVALID_HANDLE)?.clone();
        let run = move |gpu: &mut Gpu| {
            // Naming all of it makes the launch keep the user objects too.
            let Graph { works, objects: _kept } = &graph;
            works.iter().try_for_each(|work| work(gpu))
        };
        gpu.submit(stream, Arc::new(run))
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
