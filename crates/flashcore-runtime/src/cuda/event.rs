//! Events, which give a kernel's time without the host's share.

use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys;

use super::driver::{Driver, driver, log_failed_release, status};
use super::gpu::Gpu;
use super::streams::RawStream;
use crate::{Result, Stream};

/// A point in a stream.
pub struct Event<'a> {
    gpu: &'a Gpu,
    stream: RawStream,
    handle: sys::CUevent,
}

impl<'a> Event<'a> {
    /// An event that has not been recorded.
    pub fn new(stream: &'a Stream) -> Result<Self> {
        let gpu = stream.expect_gpu()?;
        let _bound = gpu.bind()?;
        let mut handle = null_mut();
        // SAFETY: the context is current and `handle` is writable.
        unsafe { driver!(cuEventCreate(&mut handle, 0)) }?;
        Ok(Self { gpu, stream: stream.raw(), handle })
    }

    /// Moves it to the end of the work queued so far.
    pub fn record(&self) -> Result<()> {
        let _bound = self.gpu.bind()?;
        // SAFETY: both handles are live.
        unsafe { driver!(cuEventRecord(self.handle, self.stream.as_sys())) }
    }

    /// Waits for it, and returns the device's time since `start`.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        let _bound = self.gpu.context.bind_beside_captures()?;
        let elapsed_time = Driver::get()?.elapsed_time;
        let mut milliseconds = 0.0;
        // SAFETY: both handles are live, and `milliseconds` is writable.
        unsafe {
            driver!(cuEventSynchronize(self.handle))?;
            status("cuEventElapsedTime", elapsed_time(&mut milliseconds, start.handle, self.handle))?;
        }
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is live and is not used again.
        log_failed_release(self.gpu.bind().and_then(|_bound| unsafe { driver!(cuEventDestroy_v2(self.handle)) }));
    }
}
