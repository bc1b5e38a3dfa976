//! One GPU: its sizes, its context and its streams.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::context::{Binding, Context};
use super::driver::{driver, gpu_count, log_failed_release};
use super::faults::Faults;
use super::memory::Memory;
use super::streams::RawStream;
use crate::compile::{Source, Target};
use crate::{Error, Result};

/// Ampere.
const OLDEST_TARGET: Target = Target(80);

static OPEN: Mutex<BTreeMap<usize, Arc<Gpu>>> = Mutex::new(BTreeMap::new());

/// What kernels and their cost models need to know about a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Specs {
    /// What its kernels are compiled for.
    pub target: Target,
    /// Its streaming multiprocessors.
    pub multiprocessors: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    /// The size of its L2 cache.
    pub l2_bytes: usize,
}

impl Specs {
    /// Whether a launch may set itself up while the one before it ends.
    pub fn has_pdl(&self) -> bool {
        self.target.capabilities().has_pdl
    }

    /// How many blocks with this much shared memory an SM has room for.
    pub fn blocks_that_fit(&self, shared_bytes: usize) -> usize {
        // The driver keeps this much of an SM's shared memory for each block.
        const RESERVED: usize = 1024;
        (self.shared_bytes + RESERVED) / (shared_bytes + RESERVED)
    }
}

/// A `CUmodule`, and the `CUfunction` in it.
pub(super) struct Module {
    pub module: usize,
    pub function: usize,
}

/// A GPU. Its context lasts as long as the process.
pub struct Gpu {
    /// Its CUDA ordinal.
    pub ordinal: usize,
    /// The driver's name for it.
    pub name: String,
    /// Its sizes.
    pub specs: Specs,
    pub(super) context: Context,
    pub(super) memory: Memory,
    pub(crate) faults: Faults,
    pub(super) kernels: Mutex<HashMap<Source, Arc<Module>>>,
}

impl Gpu {
    pub(crate) fn open(ordinal: usize) -> Result<Arc<Self>> {
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu.clone());
        }
        let gpu = Arc::new(Self::query(ordinal)?);
        open.insert(ordinal, gpu.clone());
        Ok(gpu)
    }

    fn query(ordinal: usize) -> Result<Self> {
        let count = gpu_count()?;
        if ordinal >= count {
            return Err(Error::NoDevice { cause: format!("cuda:{ordinal} was asked for, and there are {count} GPUs") });
        }
        let mut device = 0;
        // SAFETY: the driver has started, and `device` is writable.
        unsafe { driver!(cuDeviceGet(&mut device, ordinal as i32)) }?;
        let name = name_of(device)?;
        let major = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let target = Target((10 * major + minor) as u32);
        if target.0 < OLDEST_TARGET.0 {
            let cause = format!("{name} has compute capability {major}.{minor}, below 8.0");
            tracing::warn!(cause, "the GPU cannot be used");
            return Err(Error::NoDevice { cause });
        }
        let specs = Specs {
            target,
            multiprocessors: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            l2_bytes: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
        };
        let has_pools = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
        let context = Context::of(device)?;
        let memory = Memory::new(context, device, has_pools)?;
        let faults = Faults::new(context)?;
        Ok(Self { ordinal, name, specs, context, memory, faults, kernels: Mutex::default() })
    }

    /// Whether the driver is `flashcore-emulator`, whose runs say nothing about speed.
    pub fn is_emulated(&self) -> bool {
        self.name.starts_with("FlashCore emulator")
    }

    /// Makes its context current on this thread.
    #[inline]
    pub fn bind(&self) -> Result<Binding> {
        self.context.bind()
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.memory.wait_for_work()
    }

    /// Waits for it, and reports once a fault that any queued run has found.
    pub(crate) fn check(&self) -> Result<()> {
        self.synchronize()?;
        self.faults.take()
    }

    /// Waits for each GPU on which a queued run could find a fault, and reports the first of those that they found.
    pub fn check_all() -> Result<()> {
        let open: Vec<Arc<Self>> = OPEN.lock().unwrap_or_else(PoisonError::into_inner).values().cloned().collect();
        let outcomes: Vec<_> = open.iter().filter(|gpu| gpu.faults.are_in_use()).map(|gpu| gpu.check()).collect();
        outcomes.into_iter().collect()
    }

    pub(crate) fn create_stream(&self) -> Result<RawStream> {
        let _bound = self.context.bind_beside_captures()?;
        let stream = RawStream::create()?;
        self.borrow_stream(stream);
        Ok(stream)
    }

    /// `stream` stays alive until [`Self::return_stream`].
    pub(crate) fn borrow_stream(&self, stream: RawStream) {
        self.memory.watch(stream);
    }

    pub(crate) fn return_stream(&self, stream: RawStream, uses_plan_memory: bool) {
        log_failed_release(self.memory.unwatch(stream, uses_plan_memory));
    }

    /// # Safety
    /// `stream` came from [`Self::create_stream`], has been returned, and is not used again.
    pub(crate) unsafe fn destroy_stream(&self, stream: RawStream) {
        // SAFETY: the caller's promise. Work still queued on the stream runs to its end.
        let destroy = |_bound| unsafe { driver!(cuStreamDestroy_v2(stream.as_sys())) };
        log_failed_release(self.context.bind_beside_captures().and_then(destroy));
    }

    pub(crate) fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        let _bound = self.context.bind_beside_captures()?;
        stream.synchronize()
    }

    /// Makes the later work of `stream` wait for what `other` holds now.
    pub(crate) fn follow_stream(&self, stream: RawStream, other: RawStream) -> Result<()> {
        let _bound = self.bind()?;
        stream.follow(other)
    }

    /// Queues a copy of `bytes` bytes between any two of host and device memory. Host memory that is not pinned has
    /// been read when it returns.
    ///
    /// # Safety
    /// Both ranges are live, and stay so until the stream has done the copy.
    pub(crate) unsafe fn copy(&self, stream: RawStream, from: u64, to: u64, bytes: usize) -> Result<()> {
        let _bound = self.context.bind_beside_captures()?;
        // SAFETY: the caller's promise. With unified addressing the driver tells the host's memory from its own.
        unsafe { driver!(cuMemcpyAsync(to, from, bytes, stream.as_sys())) }
    }

    /// Queues the zeroing of `bytes` bytes.
    ///
    /// # Safety
    /// The range is this GPU's memory until the stream has done it.
    pub(crate) unsafe fn zero(&self, stream: RawStream, address: u64, bytes: usize) -> Result<()> {
        let _bound = self.bind()?;
        // SAFETY: the caller's promise.
        unsafe { driver!(cuMemsetD8Async(address, 0, bytes, stream.as_sys())) }
    }
}

fn name_of(device: sys::CUdevice) -> Result<String> {
    let mut name = [0_u8; 256];
    // SAFETY: the driver writes at most this many bytes.
    unsafe { driver!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device)) }?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
}

fn attribute(device: sys::CUdevice, attribute: Attribute) -> Result<usize> {
    let mut value = 0;
    // SAFETY: `value` is writable.
    unsafe { driver!(cuDeviceGetAttribute(&mut value, attribute, device)) }?;
    Ok(value as usize)
}
