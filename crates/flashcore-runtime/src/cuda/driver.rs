//! Starts the CUDA driver, and turns its statuses into errors.

use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};
use libloading::Library;

use crate::{Error, Result};

/// The first driver with tensor maps.
const OLDEST_DRIVER: u32 = 12_000;

const LIBRARY_NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// Calls a driver function, and gives its status.
///
/// cudarc only declares its type. Its own loader tries `libcuda.so` first, which may be a toolkit's stub.
macro_rules! raw_driver {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        match *ADDRESS.get_or_init(|| $crate::cuda::driver::address_of(stringify!($function))) {
            Some(address) => {
                let declared: unsafe fn($($crate::cuda::driver::inferred!($argument)),*) -> _ = cudarc::driver::sys::$function;
                $crate::cuda::driver::Declaration::at(declared, address)($($argument),*)
            }
            None => cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_FOUND,
        }
    }};
}

/// Calls a driver function and turns its status into a `Result`.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::status(stringify!($function), $crate::cuda::driver::raw_driver!($function($($argument),*)))
    };
}

/// One `_` for each argument.
macro_rules! inferred {
    ($argument:expr) => {
        _
    };
}

pub(super) use {driver, inferred, raw_driver};

/// The type of one of cudarc's wrappers, which has the parameters of the C function.
pub(super) trait Declaration {
    type Function;

    /// # Safety
    /// `address` is that of the C function.
    unsafe fn at(self, address: usize) -> Self::Function;
}

/// Implements [`Declaration`] for this many parameters, and for fewer.
macro_rules! declare {
    ($($first:ident $($rest:ident)*)?) => {
        impl<$($first, $($rest),*)?> Declaration for unsafe fn($($first, $($rest),*)?) -> CUresult {
            type Function = unsafe extern "C" fn($($first, $($rest),*)?) -> CUresult;

            #[inline]
            unsafe fn at(self, address: usize) -> Self::Function {
                // SAFETY: the caller's promise.
                unsafe { std::mem::transmute::<usize, Self::Function>(address) }
            }
        }
        $(declare!($($rest)*);)?
    };
}

declare!(A B C D E F G H I J K L);

/// The driver's library, which stays loaded.
fn library() -> Option<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: a library of this name is a CUDA driver.
    LIBRARY.get_or_init(|| unsafe { Library::new(LIBRARY_NAME) }.ok()).as_ref()
}

pub(super) fn address_of(name: &'static str) -> Option<usize> {
    // SAFETY: any function's address is a `usize`.
    unsafe { function(library()?, name) }.ok()
}

#[inline]
pub(super) fn status(call: &'static str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::Driver { call, name: format!("{status:?}"), code: status as u32 }),
    }
}

/// A destructor cannot return its error, and after a kernel's fault every call has one.
pub(super) fn log_failed_release(result: Result<()>) {
    if let Err(error) = result {
        tracing::debug!(%error, "could not release a GPU resource");
    }
}

type ElapsedTime = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
type CaptureInfo = unsafe extern "C" fn(
    sys::CUstream,
    *mut sys::CUstreamCaptureStatus,
    *mut u64,
    *mut sys::CUgraph,
    *mut *const sys::CUgraphNode,
    *mut usize,
) -> CUresult;

/// The started driver. cudarc binds only the newest form of these two functions, which CUDA 12.0 lacks.
pub(super) struct Driver {
    version: u32,
    pub elapsed_time: ElapsedTime,
    pub capture_info: CaptureInfo,
}

enum StartFailure {
    /// There is nothing here that FlashCore could use.
    Absent(String),
    /// There is a driver, and it does not work.
    Broken(&'static str, CUresult),
}

impl Driver {
    pub fn get() -> Result<&'static Self> {
        static STARTED: OnceLock<Result<Driver, StartFailure>> = OnceLock::new();
        match STARTED.get_or_init(Self::start) {
            Ok(driver) => Ok(driver),
            Err(StartFailure::Absent(cause)) => Err(Error::NoDevice { cause: cause.clone() }),
            Err(StartFailure::Broken(call, code)) => {
                Err(Error::Driver { call, name: format!("{code:?}"), code: *code as u32 })
            }
        }
    }

    fn start() -> Result<Self, StartFailure> {
        let Some(library) = library() else {
            return Err(StartFailure::Absent(format!("{LIBRARY_NAME} was not found; it comes with the NVIDIA driver")));
        };
        // SAFETY: the driver is loaded.
        match unsafe { raw_driver!(cuInit(0)) } {
            CUresult::CUDA_SUCCESS => {}
            absent @ (CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY) => {
                return Err(StartFailure::Absent(format!("cuInit gave {absent:?}")));
            }
            failure => return Err(StartFailure::Broken("cuInit", failure)),
        }
        let mut version = 0;
        // SAFETY: `version` is writable.
        match unsafe { raw_driver!(cuDriverGetVersion(&mut version)) } {
            CUresult::CUDA_SUCCESS => {}
            failure => return Err(StartFailure::Broken("cuDriverGetVersion", failure)),
        }
        let version = version as u32;
        if version < OLDEST_DRIVER {
            let supported = format!("{}.{}", version / 1000, version % 1000 / 10);
            let cause = format!("the NVIDIA driver supports CUDA {supported}; update it to 12.0 or later");
            tracing::warn!(cause, "the GPU cannot be used");
            return Err(StartFailure::Absent(cause));
        }
        Ok(Self {
            version,
            // SAFETY: this is the function's type in `cuda.h`, and the library stays loaded.
            elapsed_time: unsafe { function(library, "cuEventElapsedTime") }?,
            // SAFETY: as above.
            capture_info: unsafe { function(library, "cuStreamGetCaptureInfo_v2") }?,
        })
    }
}

/// # Safety
/// `Function` is the type of the function, and it is not called after the library is dropped.
unsafe fn function<Function: Copy>(library: &Library, name: &'static str) -> Result<Function, StartFailure> {
    // SAFETY: the caller's promise.
    match unsafe { library.get::<Function>(name) } {
        Ok(symbol) => Ok(*symbol),
        Err(_) => Err(StartFailure::Broken(name, CUresult::CUDA_ERROR_NOT_FOUND)),
    }
}

/// The CUDA version that the driver supports, as 1000 · major + 10 · minor. It also starts the driver.
pub fn driver_version() -> Result<u32> {
    Ok(Driver::get()?.version)
}

/// The GPUs that the driver sees, usable or not.
pub fn gpu_count() -> Result<usize> {
    Driver::get()?;
    let mut count = 0;
    // SAFETY: the driver has started, and `count` is writable.
    unsafe { driver!(cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
}
