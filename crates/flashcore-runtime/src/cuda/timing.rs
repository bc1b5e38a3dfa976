//! Events and graphs, which give a kernel's time without the host's share.

use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys;

use super::gpu::Binding;
use super::{driver, log_failed_release};
use crate::check::invalid;
use crate::{Error, Mistake, Result, Stream};

fn bind(stream: &Stream) -> Result<Binding> {
    stream.device().gpu().ok_or_else(|| invalid(Mistake::Device, "stream", "a GPU's", "the CPU's"))?.bind()
}

/// A point in a stream.
pub struct Event<'a> {
    stream: &'a Stream,
    handle: sys::CUevent,
}

impl<'a> Event<'a> {
    /// An event that has not been recorded.
    pub fn new(stream: &'a Stream) -> Result<Self> {
        let (_bound, mut handle) = (bind(stream)?, null_mut());
        // SAFETY: the context is current and `handle` is writable.
        unsafe { driver!(cuEventCreate(&mut handle, 0)) }?;
        Ok(Self { stream, handle })
    }

    /// Moves it to the end of the work queued so far.
    pub fn record(&self) -> Result<()> {
        let _bound = bind(self.stream)?;
        // SAFETY: both handles are live.
        unsafe { driver!(cuEventRecord(self.handle, self.stream.as_raw().cast())) }
    }

    /// Waits for it, and returns the device's time since `start`.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        let _bound = bind(self.stream)?;
        // SAFETY: both handles are live. cudarc's wrapper picks the symbol that its CUDA feature has.
        let milliseconds = unsafe {
            driver!(cuEventSynchronize(self.handle))?;
            cudarc::driver::result::event::elapsed(start.handle, self.handle)
        };
        let milliseconds = milliseconds.or_else(|error| super::status("cuEventElapsedTime", error.0).map(|()| 0.0))?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is live and is not used again.
        log_failed_release(bind(self.stream).and_then(|_bound| unsafe { driver!(cuEventDestroy_v2(self.handle)) }));
    }
}

/// Captured launches, ready to replay.
pub struct Graph<'a> {
    stream: &'a Stream,
    handle: sys::CUgraphExec,
}

impl<'a> Graph<'a> {
    /// Captures what `work` queues on `stream`, which cannot be the default stream.
    pub fn capture<E: From<Error>>(stream: &'a Stream, work: impl FnOnce() -> Result<(), E>) -> Result<Self, E> {
        let (_bound, mut graph, mut handle) = (bind(stream)?, null_mut(), null_mut());
        let (raw, mode) = (stream.as_raw().cast(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
        // SAFETY: the stream is live, the results go to locals, and `graph` is destroyed once it is instantiated.
        unsafe {
            driver!(cuStreamBeginCapture_v2(raw, mode))?;
            let worked = work();
            let ended = driver!(cuStreamEndCapture(raw, &mut graph));
            let made = ended.and_then(|()| driver!(cuGraphInstantiateWithFlags(&mut handle, graph, 0)));
            log_failed_release(driver!(cuGraphDestroy(graph)));
            let made = made.map(|()| Self { stream, handle });
            Ok(worked.map(|()| made)??)
        }
    }

    /// Queues the captured work again.
    ///
    /// # Safety
    /// All memory that the captured work uses is still allocated.
    pub unsafe fn launch(&self) -> Result<()> {
        let _bound = bind(self.stream)?;
        // SAFETY: both handles are live, and the rest is the caller's promise.
        unsafe { driver!(cuGraphLaunch(self.handle, self.stream.as_raw().cast())) }
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is live and is not used again.
        log_failed_release(bind(self.stream).and_then(|_bound| unsafe { driver!(cuGraphExecDestroy(self.handle)) }));
    }
}
