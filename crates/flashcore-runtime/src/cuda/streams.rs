//! Calls on one `CUstream`. Each needs the stream's context to be current.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureStatus};

use super::driver::{driver, log_failed_release, raw_driver, status};
use crate::Result;

/// The handle of a stream that is alive wherever it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawStream(pub usize);

impl RawStream {
    /// The legacy default stream.
    pub const DEFAULT: Self = Self(0);
    /// `CU_STREAM_PER_THREAD`, the last of the handles that are not addresses.
    const PER_THREAD: Self = Self(2);

    pub(super) fn as_sys(self) -> sys::CUstream {
        self.0 as sys::CUstream
    }

    /// Whether CUDA itself orders its work with the default stream's.
    pub(super) fn is_built_in(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }

    /// A stream that does not synchronise with the default one.
    pub(super) fn create() -> Result<Self> {
        let mut stream = null_mut();
        // SAFETY: `stream` is writable.
        unsafe { driver!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Self(stream as usize))
    }

    /// Unlike its handle, this number is never given to another stream.
    pub(super) fn id(self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the stream is alive, and `id` is writable.
        unsafe { driver!(cuStreamGetId(self.as_sys(), &mut id)) }?;
        Ok(id)
    }

    pub(super) fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { driver!(cuStreamSynchronize(self.as_sys())) }
    }

    /// Whether work on it would become part of a graph, or spoil one that is being captured.
    pub(super) fn is_caught_in_capture(self) -> Result<bool> {
        let mut state = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive, and `state` is writable.
        match unsafe { raw_driver!(cuStreamIsCapturing(self.as_sys(), &mut state)) } {
            CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => return Ok(true),
            outcome => status("cuStreamIsCapturing", outcome)?,
        }
        Ok(state != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Makes its later work wait for what `other` holds now. The host does not wait.
    pub(super) fn follow(self, other: Self) -> Result<()> {
        let mut event = null_mut();
        // SAFETY: both streams are alive. An event may be destroyed while a stream still waits for it.
        unsafe {
            driver!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            let recorded = driver!(cuEventRecord(event, other.as_sys()));
            let followed = recorded.and_then(|()| driver!(cuStreamWaitEvent(self.as_sys(), event, 0)));
            log_failed_release(driver!(cuEventDestroy_v2(event)));
            followed
        }
    }
}
