//! Where work runs, and in which order.

use std::ffi::c_void;
use std::sync::Arc;

use crate::cpu::Cpu;
use crate::cuda::{Gpu, gpu_count};
use crate::error::invalid;
use crate::{Error, Mistake, Result};

/// What stands behind a [`Device`].
#[derive(Clone)]
pub enum Backend {
    /// The host's cores.
    Cpu(Cpu),
    /// A CUDA device.
    Cuda(Arc<Gpu>),
}

/// The CPU or one GPU. Clones are cheap and name the same device.
#[derive(Clone)]
pub struct Device(pub(crate) Backend);

impl Backend {
    /// The backend of `device`.
    pub fn of(device: &Device) -> &Self {
        &device.0
    }
}

impl Device {
    /// The first GPU if there is one, else the CPU. A GPU that is present but fails to start is an error.
    pub fn best() -> Result<Self> {
        match Self::cuda(0) {
            Err(Error::NoDevice { cause }) => {
                tracing::debug!(cause, "no GPU, so using the CPU");
                Ok(Self::cpu())
            }
            found => found,
        }
    }

    /// The CPU, then each GPU that can be used.
    pub fn all() -> Vec<Self> {
        [Self::cpu()].into_iter().chain((0..gpu_count().unwrap_or(0)).flat_map(Self::cuda)).collect()
    }

    /// The CPU, with one thread for each core. A run works on its caller's thread too.
    pub fn cpu() -> Self {
        Self(Backend::Cpu(Cpu::shared()))
    }

    /// The CPU, with a pool of its own of 1 to 1,024 threads.
    pub fn cpu_with_threads(threads: usize) -> Result<Self> {
        Cpu::with_threads(threads).map(|cpu| Self(Backend::Cpu(cpu)))
    }

    /// The GPU with this CUDA ordinal, through its primary context.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Gpu::open(ordinal).map(|gpu| Self(Backend::Cuda(gpu)))
    }

    /// Its CUDA ordinal, or `None` for the CPU.
    pub fn cuda_ordinal(&self) -> Option<usize> {
        self.gpu().map(|gpu| gpu.ordinal)
    }

    /// Whether it is a GPU.
    pub fn is_cuda(&self) -> bool {
        self.gpu().is_some()
    }

    #[doc(hidden)]
    pub fn is_emulated(&self) -> bool {
        self.gpu().is_some_and(Gpu::is_emulated)
    }

    /// CUDA's legacy default stream.
    pub fn default_stream(&self) -> Stream {
        Stream { device: self.clone(), handle: 0, owned: false }
    }

    /// A new stream, which does not synchronise with the default one.
    pub fn new_stream(&self) -> Result<Stream> {
        let handle = self.gpu().map(Gpu::create_stream).transpose()?;
        Ok(Stream { device: self.clone(), handle: handle.unwrap_or(0), owned: handle.is_some() })
    }

    /// Waits for the work of all streams.
    pub fn synchronize(&self) -> Result<()> {
        self.gpu().map_or(Ok(()), Gpu::synchronize)
    }

    pub(crate) fn gpu(&self) -> Option<&Gpu> {
        match &self.0 {
            Backend::Cpu(_) => None,
            Backend::Cuda(gpu) => Some(gpu),
        }
    }
}

/// CPU devices are equal if they share their threads.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Backend::Cpu(cpu), Backend::Cpu(other)) => cpu.shares_threads_with(other),
            _ => self.cuda_ordinal() == other.cuda_ordinal(),
        }
    }
}

impl Eq for Device {}

impl std::fmt::Display for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.0 {
            Backend::Cpu(cpu) => write!(f, "cpu ({}, {}, {} threads)", cpu.name(), cpu.isas()[0].name(), cpu.threads()),
            Backend::Cuda(gpu) => write!(f, "cuda:{} ({})", gpu.ordinal, gpu.name),
        }
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

/// A queue of work on a device. On a GPU a run returns once it is queued; on the CPU, once it is done.
#[derive(Debug)]
pub struct Stream {
    device: Device,
    handle: usize,
    owned: bool,
}

impl Stream {
    /// Borrows a `CUstream` that another library owns.
    ///
    /// # Safety
    /// `stream` belongs to the primary context of `device`, and outlives the result.
    pub unsafe fn from_raw(device: &Device, stream: *mut c_void) -> Self {
        device.gpu().filter(|_| !stream.is_null()).into_iter().for_each(Gpu::expect_other_streams);
        Self { device: device.clone(), handle: stream as usize, owned: false }
    }

    /// Its `CUstream`: null for the default stream, and on the CPU.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle as *mut c_void
    }

    /// The device that it feeds.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Waits for its work.
    pub fn synchronize(&self) -> Result<()> {
        self.device.gpu().map_or(Ok(()), |gpu| gpu.synchronize_stream(self))
    }

    #[doc(hidden)]
    pub fn is_capturing(&self) -> Result<bool> {
        // CUDA cannot capture the legacy default stream.
        self.device.gpu().filter(|_| self.handle != 0).map_or(Ok(false), |gpu| gpu.is_capturing(self))
    }

    #[doc(hidden)]
    pub fn expect_device(&self, device: &Device) -> Result<()> {
        match self.device.cuda_ordinal() == device.cuda_ordinal() {
            true => Ok(()),
            false => {
                Err(invalid(Mistake::Device, "stream", format!("one of {device}"), format!("one of {}", self.device)))
            }
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Some(gpu) = self.device.gpu().filter(|_| self.owned) {
            // SAFETY: `new_stream` made the handle on this GPU, and it is not used again.
            unsafe { gpu.destroy_stream(self.handle) };
        }
    }
}
