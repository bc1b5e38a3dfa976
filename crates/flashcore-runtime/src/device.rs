//! Where work runs.

use std::sync::Arc;

use crate::cpu::{Broadcast, Cpu};
use crate::cuda::{Gpu, gpu_count};
use crate::{Error, Result};

/// What stands behind a [`Device`].
#[derive(Clone)]
pub enum Backend {
    /// The host's cores.
    Cpu(Cpu),
    /// A CUDA device.
    Cuda(Arc<Gpu>),
}

/// The CPU or one GPU. Clones are cheap and name the same device.
///
/// ```
/// # use flashcore_runtime::Device;
/// let device = Device::best()?;
/// println!("running on {device}");
/// assert!(!Device::cpu_with_threads(2)?.is_cuda());
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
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
        let mut devices = vec![Self::cpu()];
        // Where the driver does not start, opening the first GPU says why.
        for ordinal in 0..gpu_count().unwrap_or(1) {
            match Self::cuda(ordinal) {
                Ok(gpu) => devices.push(gpu),
                Err(Error::NoDevice { .. }) => {}
                Err(error) => tracing::warn!(%error, ordinal, "a GPU does not start"),
            }
        }
        devices
    }

    /// The CPU, with one thread for each core. A run works on its caller's thread too.
    pub fn cpu() -> Self {
        Self(Backend::Cpu(Cpu::shared()))
    }

    /// The CPU, with a pool of its own of 1 to 1,024 threads.
    pub fn cpu_with_threads(threads: usize) -> Result<Self> {
        Cpu::with_threads(threads).map(|cpu| Self(Backend::Cpu(cpu)))
    }

    /// The CPU, on the threads of a host framework.
    #[doc(hidden)]
    pub fn cpu_on_lent_threads(threads: usize, broadcast: Broadcast) -> Result<Self> {
        Cpu::on_lent_threads(threads, broadcast).map(|cpu| Self(Backend::Cpu(cpu)))
    }

    /// The GPU with this CUDA ordinal, through its primary context.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Gpu::open(ordinal).map(|gpu| Self(Backend::Cuda(gpu)))
    }

    /// Its CUDA ordinal, or `None` for the CPU.
    #[inline]
    pub fn cuda_ordinal(&self) -> Option<usize> {
        self.gpu().map(|gpu| gpu.ordinal)
    }

    /// Whether it is a GPU.
    pub fn is_cuda(&self) -> bool {
        self.gpu().is_some()
    }

    #[doc(hidden)]
    pub fn is_emulated(&self) -> bool {
        self.gpu().is_some_and(|gpu| gpu.is_emulated())
    }

    /// Waits for the work of all streams. One that is being captured is left alone.
    pub fn synchronize(&self) -> Result<()> {
        match self.gpu() {
            Some(gpu) => gpu.synchronize(),
            None => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn gpu(&self) -> Option<&Arc<Gpu>> {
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
