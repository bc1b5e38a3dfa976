//! The order in which a device does its work.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::cuda::{Capture, Gpu, RawStream};
use crate::error::invalid;
use crate::{Allocator, Device, Error, Mistake, Result};

/// A queue of work on a device. On a GPU a run returns once it is queued; on the CPU, once it is done.
///
/// ```
/// # use flashcore_runtime::{Device, Tensor};
/// let device = Device::best()?;
/// let stream = device.new_stream()?;
/// let mut lengths = Tensor::from_slice(&device, &[0, 0], &[2])?;
/// lengths.write(&stream, &[5, 9])?;
/// stream.synchronize()?;
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Debug)]
pub struct Stream {
    device: Device,
    raw: RawStream,
    is_owned: bool,
    allocator: Option<&'static dyn Allocator>,
    /// Whether work on it, outside any graph, uses memory that a plan owns.
    uses_plan_memory: AtomicBool,
}

impl Device {
    /// CUDA's legacy default stream.
    pub fn default_stream(&self) -> Stream {
        Stream::new(self, RawStream::DEFAULT, false)
    }

    /// A new stream, which does not synchronise with the default one.
    pub fn new_stream(&self) -> Result<Stream> {
        match self.gpu() {
            Some(gpu) => Ok(Stream::new(self, gpu.create_stream()?, true)),
            None => Ok(self.default_stream()),
        }
    }
}

impl Stream {
    fn new(device: &Device, raw: RawStream, is_owned: bool) -> Self {
        Self { device: device.clone(), raw, is_owned, allocator: None, uses_plan_memory: false.into() }
    }

    /// Borrows a `CUstream` that another library owns.
    ///
    /// # Safety
    /// `stream` belongs to the primary context of `device`, and outlives the result.
    pub unsafe fn from_raw(device: &Device, stream: *mut c_void) -> Self {
        let raw = RawStream(stream as usize);
        if let Some(gpu) = device.gpu() {
            gpu.borrow_stream(raw);
        }
        Self::new(device, raw, false)
    }

    /// Takes the workspaces of its runs from a framework's allocator.
    ///
    /// # Safety
    /// It is that framework's current stream for as long as it is used.
    #[doc(hidden)]
    pub unsafe fn with_allocator(mut self, allocator: &'static dyn Allocator) -> Self {
        self.allocator = Some(allocator);
        self
    }

    /// Its `CUstream`: null for the default stream, and on the CPU.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.0 as *mut c_void
    }

    /// The device that it feeds.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Waits for its work.
    pub fn synchronize(&self) -> Result<()> {
        match self.device.gpu() {
            Some(gpu) => gpu.synchronize_stream(self.raw),
            None => Ok(()),
        }
    }

    /// Makes its later work wait for all that `other`, of the same device, holds now. The host does not wait.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        other.expect_device(&self.device)?;
        match self.device.gpu() {
            Some(gpu) => gpu.follow_stream(self.raw, other.raw),
            None => Ok(()),
        }
    }

    #[doc(hidden)]
    pub fn is_capturing(&self) -> Result<bool> {
        Ok(self.capture()?.is_some())
    }

    /// If a graph is being captured from it, makes that graph keep `kept` alive.
    #[doc(hidden)]
    #[inline]
    pub fn keep_in_graph<T: Send + Sync + 'static>(&self, kept: &Arc<T>) -> Result<()> {
        match self.capture()? {
            Some(capture) => capture.keep(self.expect_gpu()?, kept.clone()),
            None => Ok(()),
        }
    }

    #[doc(hidden)]
    #[inline]
    pub fn expect_device(&self, device: &Device) -> Result<()> {
        if self.device.cuda_ordinal() == device.cuda_ordinal() {
            return Ok(());
        }
        Err(invalid(Mistake::Device, "stream", format!("one of {device}"), format!("one of {}", self.device)))
    }

    /// Reports, once, a fault that its GPU has found so far. It neither waits nor calls the driver.
    #[doc(hidden)]
    #[inline]
    pub fn expect_no_fault(&self) -> Result<()> {
        let Some(gpu) = self.device.gpu() else { return Ok(()) };
        gpu.faults.take().map_err(|cause| Error::EarlierCall(cause.into()))
    }

    pub(crate) fn allocator(&self) -> Option<&'static dyn Allocator> {
        self.allocator
    }

    /// Makes the freeing of plans' memory follow its work, even after it is dropped. A graph keeps what it uses instead.
    #[inline]
    pub(crate) fn note_plan_memory(&self) -> Result<()> {
        if !self.uses_plan_memory.load(Relaxed) && !self.is_capturing()? {
            self.uses_plan_memory.store(true, Relaxed);
        }
        Ok(())
    }

    pub(crate) fn raw(&self) -> RawStream {
        self.raw
    }

    pub(crate) fn expect_gpu(&self) -> Result<&Arc<Gpu>> {
        self.device.gpu().ok_or_else(|| invalid(Mistake::Device, "stream", "a GPU's", "the CPU's"))
    }

    #[inline]
    pub(crate) fn capture(&self) -> Result<Option<Capture>> {
        match self.device.gpu() {
            Some(gpu) => Capture::of(gpu, self.raw),
            None => Ok(None),
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let Some(gpu) = self.device.gpu() else { return };
        if self.raw != RawStream::DEFAULT {
            gpu.return_stream(self.raw, *self.uses_plan_memory.get_mut());
        }
        if self.is_owned {
            // SAFETY: `new_stream` made the handle on this GPU, and it is not used again.
            unsafe { gpu.destroy_stream(self.raw) };
        }
    }
}
