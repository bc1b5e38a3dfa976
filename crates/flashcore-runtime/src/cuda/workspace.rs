//! Device memory that runs use between their launches.
//!
//! A stream orders its own runs, so they can share a workspace. Each other stream, and each captured graph, gets its own.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::allocation::Allocation;
use super::capture::Capture;
use super::gpu::Gpu;
use super::streams::RawStream;
use crate::Result;

/// A program that makes a stream for each request should not gather a workspace for each.
const MOST_STREAMS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum User {
    /// Made ahead, for whichever stream comes first.
    Nobody,
    DefaultStream,
    Stream(u64),
}

struct Eager {
    user: User,
    memory: Allocation,
}

struct Captured {
    capture: u64,
    stream: RawStream,
    /// The graph owns it.
    memory: Weak<Allocation>,
}

#[derive(Default)]
struct State {
    /// The most recently made is last.
    eager: Vec<Eager>,
    captured: Vec<Captured>,
}

/// The workspaces of one plan, or of all plans in one cache. Their contents are arbitrary.
#[derive(Default)]
pub(crate) struct Workspaces(Mutex<State>);

impl Workspaces {
    /// Allocates ahead, so that runs on one stream never have to.
    pub fn reserve(&self, gpu: &Arc<Gpu>, bytes: usize) -> Result<()> {
        let reserved = Eager { user: User::Nobody, memory: Allocation::new(gpu, bytes)? };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).eager.push(reserved);
        Ok(())
    }

    /// Calls `queue`, which launches on `stream`, with the address of at least `bytes` bytes.
    pub fn lend(
        &self,
        gpu: &Arc<Gpu>,
        stream: RawStream,
        bytes: usize,
        queue: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        // The lock also keeps two threads' runs on one stream from interleaving their launches.
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let address = match Capture::of(gpu, stream)? {
            Some(capture) => state.for_capture(gpu, &capture, stream, bytes)?,
            None => state.for_stream(gpu, stream, bytes)?,
        };
        queue(address)
    }
}

impl State {
    fn for_stream(&mut self, gpu: &Arc<Gpu>, stream: RawStream, bytes: usize) -> Result<u64> {
        let user = if stream == RawStream::DEFAULT {
            User::DefaultStream
        } else {
            let _bound = gpu.bind()?;
            User::Stream(stream.id()?)
        };
        let Some(own) = self.eager.iter_mut().find(|eager| eager.user == user || eager.user == User::Nobody) else {
            if self.eager.len() == MOST_STREAMS {
                self.eager.remove(0);
            }
            let memory = Allocation::new(gpu, bytes)?;
            let address = memory.address();
            self.eager.push(Eager { user, memory });
            return Ok(address);
        };
        own.user = user;
        if own.memory.bytes() < bytes {
            own.memory = Allocation::new(gpu, bytes.max(2 * own.memory.bytes()))?;
        }
        Ok(own.memory.address())
    }

    fn for_capture(&mut self, gpu: &Arc<Gpu>, capture: &Capture, stream: RawStream, bytes: usize) -> Result<u64> {
        self.captured.retain(|captured| captured.memory.strong_count() > 0);
        for captured in &self.captured {
            if captured.capture == capture.id
                && captured.stream == stream
                && let Some(memory) = captured.memory.upgrade()
                && memory.bytes() >= bytes
            {
                return Ok(memory.address());
            }
        }
        let memory = Arc::new(Allocation::new(gpu, bytes)?);
        capture.keep(gpu, memory.clone())?;
        self.captured.push(Captured { capture: capture.id, stream, memory: Arc::downgrade(&memory) });
        Ok(memory.address())
    }
}
