//! The state of the calling thread that driver calls depend on.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUstreamCaptureMode};

use super::driver::{driver, log_failed_release};
use crate::Result;

/// A GPU's primary context, which is retained for good.
#[derive(Clone, Copy)]
pub(super) struct Context(usize);

impl Context {
    pub fn of(device: sys::CUdevice) -> Result<Self> {
        let mut context = null_mut();
        // SAFETY: `context` is writable.
        unsafe { driver!(cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        Ok(Self(context as usize))
    }

    /// Makes it current on this thread.
    #[inline]
    pub fn bind(self) -> Result<Binding> {
        let mut current = null_mut();
        // SAFETY: `current` is writable.
        unsafe { driver!(cuCtxGetCurrent(&mut current)) }?;
        if current as usize == self.0 {
            return Ok(Binding { displaced: null_mut(), capture_mode: None });
        }
        // SAFETY: the context is retained for good.
        unsafe { driver!(cuCtxSetCurrent(self.0 as sys::CUcontext)) }?;
        Ok(Binding { displaced: current, capture_mode: None })
    }

    /// As [`Self::bind`], for calls that allocate, free or wait. While any thread captures a graph, the driver refuses
    /// those and spoils the capture, unless the calling thread says that they have nothing to do with it.
    pub fn bind_beside_captures(self) -> Result<Binding> {
        let mut binding = self.bind()?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is writable.
        unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        binding.capture_mode = Some(mode);
        Ok(binding)
    }
}

/// Keeps a GPU's context current, and puts back the caller's state afterwards.
pub struct Binding {
    displaced: sys::CUcontext,
    capture_mode: Option<CUstreamCaptureMode>,
}

impl Drop for Binding {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.capture_mode {
            // SAFETY: `mode` is writable.
            log_failed_release(unsafe { driver!(cuThreadExchangeStreamCaptureMode(mode)) });
        }
        if !self.displaced.is_null() {
            // SAFETY: this context was current on this thread when the binding was made.
            log_failed_release(unsafe { driver!(cuCtxSetCurrent(self.displaced)) });
        }
    }
}
