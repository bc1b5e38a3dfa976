//! One GPU and its primary context.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::allocation::Spares;
use super::{Function, driver, log_failed_release};
use crate::compile::{Source, Target};
use crate::{Error, Result, Stream};

/// The first driver with tensor maps. cudarc panics on a function that the driver lacks, so older ones are refused.
const OLDEST_DRIVER: u32 = 12_000;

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

/// A GPU. Its context and loaded kernels last as long as the process.
pub struct Gpu {
    /// Its CUDA ordinal.
    pub ordinal: usize,
    /// The driver's name for it.
    pub name: String,
    /// Its sizes.
    pub specs: Specs,
    context: usize,
    pub(super) spares: Spares,
    /// Whether any stream but the default one has been in use.
    pub(super) has_other_streams: AtomicBool,
    /// Loaded kernels, by their name and configuration.
    pub(super) kernels: Mutex<HashMap<Source, usize>>,
}

/// Keeps a GPU's context current, and puts back the caller's afterwards.
pub struct Binding {
    displaced: sys::CUcontext,
}

impl Drop for Binding {
    fn drop(&mut self) {
        if !self.displaced.is_null() {
            // SAFETY: this context was current on this thread when the binding was made.
            log_failed_release(unsafe { driver!(cuCtxSetCurrent(self.displaced)) });
        }
    }
}

/// The CUDA version that the driver supports, as 1000 · major + 10 · minor. It also starts the driver.
pub fn driver_version() -> Result<u32> {
    static STARTED: OnceLock<Result<u32, String>> = OnceLock::new();
    STARTED.get_or_init(start_driver).clone().map_err(|cause| Error::NoDevice { cause })
}

/// The GPUs that the driver sees, usable or not.
pub fn gpu_count() -> Result<usize> {
    let (_, mut count) = (driver_version()?, 0);
    // SAFETY: the driver has started, and `count` is writable.
    unsafe { driver!(cuDeviceGetCount(&mut count)) }.map(|()| count as usize)
}

fn start_driver() -> Result<u32, String> {
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    let mut version = 0;
    // SAFETY: a library of this name is a CUDA driver, which cudarc will find too; `version` is writable.
    unsafe {
        let library = libloading::Library::new(name);
        std::mem::forget(library.map_err(|_| format!("{name} was not found; it comes with the NVIDIA driver"))?);
        driver!(cuInit(0))
            .and_then(|()| driver!(cuDriverGetVersion(&mut version)))
            .map_err(|error| error.to_string())?;
    }
    match version as u32 {
        version @ OLDEST_DRIVER.. => Ok(version),
        old => Err(format!(
            "the NVIDIA driver supports CUDA {}.{}; update it to 12.0 or later",
            old / 1000,
            old % 1000 / 10
        )),
    }
}

impl Gpu {
    pub(crate) fn open(ordinal: usize) -> Result<Arc<Self>> {
        static OPEN: Mutex<BTreeMap<usize, Arc<Gpu>>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu.clone());
        }
        Ok(open.entry(ordinal).or_insert(Arc::new(Self::query(ordinal)?)).clone())
    }

    fn query(ordinal: usize) -> Result<Self> {
        let count = gpu_count()?;
        if ordinal >= count {
            return Err(Error::NoDevice { cause: format!("cuda:{ordinal} was asked for, and there are {count} GPUs") });
        }
        let (mut device, mut context, mut name) = (0, null_mut(), [0_u8; 256]);
        // SAFETY: the driver has started, and each pointer is to a local of the size that the call writes.
        unsafe {
            driver!(cuDeviceGet(&mut device, ordinal as i32))?;
            driver!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            driver!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: `value` is writable.
            unsafe { driver!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as usize)
        };
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        if major < 8 {
            return Err(Error::NoDevice { cause: format!("{name} has compute capability {major}.{minor}, below 8.0") });
        }
        let specs = Specs {
            target: Target((10 * major + minor) as u32),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            l2_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
        };
        let (spares, has_other_streams, kernels) = Default::default();
        Ok(Self { ordinal, name, specs, context: context as usize, spares, has_other_streams, kernels })
    }

    /// Whether the driver is `flashcore-emulator`, whose runs say nothing about speed.
    pub fn is_emulated(&self) -> bool {
        self.name.starts_with("FlashCore emulator")
    }

    /// Makes its context current on this thread.
    #[inline]
    pub fn bind(&self) -> Result<Binding> {
        let mut current = null_mut();
        // SAFETY: `current` is writable, and the context is retained for good.
        unsafe {
            driver!(cuCtxGetCurrent(&mut current))?;
            if current as usize == self.context {
                return Ok(Binding { displaced: null_mut() });
            }
            driver!(cuCtxSetCurrent(self.context as sys::CUcontext))?;
        }
        Ok(Binding { displaced: current })
    }

    /// The kernel of `source`: from memory, the disk cache or NVRTC, in that order.
    pub fn function(self: &Arc<Self>, source: &Source) -> Result<Function> {
        Function::load(self, source)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        let _bound = self.bind()?;
        // SAFETY: the context is current.
        unsafe { driver!(cuCtxSynchronize()) }
    }

    /// Comes before any use of a stream other than the default one, which may still be using spare memory.
    pub(crate) fn expect_other_streams(&self) {
        static FIRST: Mutex<()> = Mutex::new(());
        let _alone = FIRST.lock();
        if !self.has_other_streams.swap(true, Ordering::AcqRel) && self.spares.has_been_used() {
            log_failed_release(self.synchronize());
        }
    }

    pub(crate) fn create_stream(&self) -> Result<usize> {
        self.expect_other_streams();
        let (_bound, mut stream) = (self.bind()?, null_mut());
        // SAFETY: the context is current and `stream` is writable.
        unsafe { driver!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(stream as usize)
    }

    pub(crate) fn synchronize_stream(&self, stream: &Stream) -> Result<()> {
        let _bound = self.bind()?;
        // SAFETY: a `Stream` holds a live handle.
        unsafe { driver!(cuStreamSynchronize(stream.as_raw().cast())) }
    }

    pub(crate) fn is_capturing(&self, stream: &Stream) -> Result<bool> {
        const NONE: sys::CUstreamCaptureStatus = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (_bound, mut status) = (self.bind()?, NONE);
        // SAFETY: a `Stream` holds a live handle, and `status` is writable.
        unsafe { driver!(cuStreamIsCapturing(stream.as_raw().cast(), &mut status)) }?;
        Ok(status != NONE)
    }

    /// # Safety
    /// `stream` came from `create_stream` and is not used again.
    pub(crate) unsafe fn destroy_stream(&self, stream: usize) {
        // SAFETY: the caller's promise. Work still queued on the stream runs to its end.
        log_failed_release(
            self.bind().and_then(|_bound| unsafe { driver!(cuStreamDestroy_v2(stream as sys::CUstream)) }),
        );
    }
}
