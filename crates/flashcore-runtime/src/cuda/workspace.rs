//! Device memory that a plan's runs use between their launches.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use super::{Allocation, Gpu, rows_are_aligned};
use crate::check::{expect_device, expect_rank, invalid};
use crate::{Mistake, Result, Stream, ViewMut};

/// `CU_STREAM_PER_THREAD`: one handle that stands for another stream in each thread.
const PER_THREAD_STREAM: usize = 2;

/// Scratch memory that one run uses at a time.
pub struct Workspace {
    memory: Allocation,
    bytes: usize,
    last_stream: Mutex<Option<(usize, Option<ThreadId>)>>,
}

impl Workspace {
    /// A workspace with arbitrary contents.
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        Ok(Self { memory: Allocation::new(gpu, bytes)?, bytes, last_stream: Mutex::new(None) })
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Lends its address to `queue`, which launches on `stream`, unless the caller has a `substitute`. A stream orders
    /// its own runs; after a change of stream this first waits for the device, unless a graph is being captured.
    pub fn lend(
        &self,
        stream: &Stream,
        substitute: Option<&ViewMut>,
        queue: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        if let Some(view) = substitute.map(ViewMut::as_view) {
            expect_device("workspace", &view, stream.device())?;
            let [length] = expect_rank("workspace", &view, "of any type")?;
            if length * view.dtype().size() < self.bytes || !rows_are_aligned(&view) {
                let expected = format!("{} contiguous bytes at a multiple of 16", self.bytes);
                let got =
                    format!("{} with stride {:?} at {:p}", length * view.dtype().size(), view.strides(), view.as_ptr());
                return Err(invalid(Mistake::Shape, "workspace", expected, got));
            }
            return queue(view.as_ptr() as u64);
        }
        let mut last_stream = self.last_stream.lock().unwrap_or_else(PoisonError::into_inner);
        let handle = stream.as_raw().addr();
        let this_stream = (handle, (handle == PER_THREAD_STREAM).then(|| thread::current().id()));
        if last_stream.is_some_and(|last| last != this_stream) && !stream.is_capturing()? {
            self.memory.gpu.synchronize()?;
        }
        *last_stream = Some(this_stream);
        queue(self.memory.address())
    }
}
