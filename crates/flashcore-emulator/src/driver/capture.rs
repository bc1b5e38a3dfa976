//! The rules of stream capture. A call that breaks one fails, and spoils the captures that it conflicts with.

use std::cell::Cell;
use std::thread::{self, ThreadId};

use super::{Gpu, Handle, Status};

/// `CUstreamCaptureMode`.
pub(super) const GLOBAL: u32 = 0;
pub(super) const RELAXED: u32 = 2;

thread_local! {
    pub(super) static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

/// A stream's capture.
pub(super) struct Capture {
    /// The graph that grows from it. Its handle is also the capture's id.
    pub graph: Handle,
    pub is_spoiled: bool,
    mode: u32,
    thread: ThreadId,
    /// Whether the stream synchronises with the default one.
    is_blocking: bool,
}

impl Capture {
    pub fn new(graph: Handle, mode: u32, is_blocking: bool) -> Self {
        Self { graph, is_spoiled: false, mode, thread: thread::current().id(), is_blocking }
    }
}

impl Gpu {
    fn spoil(&mut self, conflicts: impl Fn(Handle, &Capture) -> bool) -> bool {
        let mut found = false;
        for (&stream, capture) in &mut self.captures {
            if conflicts(stream, capture) {
                capture.is_spoiled = true;
                found = true;
            }
        }
        found
    }

    /// Comes before a call that allocates, frees or waits. Only a thread in the relaxed mode may always make one.
    pub(super) fn allow_unsafe_call(&mut self, call: &str) -> Result<(), Status> {
        let own_mode = THREAD_MODE.get();
        let forbids = |_, capture: &Capture| {
            if capture.thread == thread::current().id() {
                own_mode != RELAXED && capture.mode != RELAXED
            } else {
                own_mode == GLOBAL && capture.mode == GLOBAL
            }
        };
        if self.spoil(forbids) {
            return Err(Status::STREAM_CAPTURE_UNSUPPORTED.because(format!("{call} while a graph is captured")));
        }
        Ok(())
    }

    /// No mode lets a thread wait for the context during a capture.
    pub(super) fn allow_context_wait(&mut self) -> Result<(), Status> {
        if self.spoil(|_, _| true) {
            return Err(Status::STREAM_CAPTURE_UNSUPPORTED.because("cuCtxSynchronize while a graph is captured"));
        }
        Ok(())
    }

    /// Comes before any use of `stream` that is not captured.
    pub(super) fn allow_eager_use(&mut self, stream: Handle) -> Result<(), Status> {
        if self.spoil(|captured, _| captured == stream) {
            return Err(Status::STREAM_CAPTURE_UNSUPPORTED.because("this call cannot be captured here"));
        }
        if self.spoil(|_, capture| is_legacy(stream) && capture.is_blocking) {
            return Err(Status::STREAM_CAPTURE_IMPLICIT.because("the default stream would wait for a captured one"));
        }
        Ok(())
    }

    pub(super) fn captures_default_stream_implicitly(&self, stream: Handle) -> bool {
        is_legacy(stream) && self.captures.values().any(|capture| capture.is_blocking)
    }
}

fn is_legacy(stream: Handle) -> bool {
    stream <= 1
}
