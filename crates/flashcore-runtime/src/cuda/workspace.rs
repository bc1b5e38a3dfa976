//! Device memory that a plan's runs use between their launches.

use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::CUstreamCaptureStatus as Capture;

use super::{Allocation, Gpu, driver};
use crate::{Result, Stream};

/// Scratch memory that one run uses at a time.
pub struct Workspace {
    memory: Allocation,
    last_stream: Mutex<Option<usize>>,
}

impl Workspace {
    /// A workspace with arbitrary contents.
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        Ok(Self { memory: Allocation::new(gpu, bytes)?, last_stream: Mutex::new(None) })
    }

    /// Lends its address to `queue`, which launches on `stream`. A stream orders its own runs; after a change of
    /// stream this first waits for the device, unless a graph is being captured.
    pub fn lend(&self, stream: &Stream, queue: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        let mut last_stream = self.last_stream.lock().unwrap_or_else(PoisonError::into_inner);
        if last_stream.is_some_and(|last| last != stream.as_raw() as usize) {
            let (_bound, mut capture) = (self.memory.gpu.bind()?, Capture::CU_STREAM_CAPTURE_STATUS_NONE);
            // SAFETY: the stream is live and `capture` is writable.
            unsafe { driver!(cuStreamIsCapturing(stream.as_raw().cast(), &mut capture)) }?;
            if capture == Capture::CU_STREAM_CAPTURE_STATUS_NONE {
                self.memory.gpu.synchronize()?;
            }
        }
        *last_stream = Some(stream.as_raw() as usize);
        queue(self.memory.address())
    }
}
