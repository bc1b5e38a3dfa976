//! A checked layer over the CUDA driver, through cudarc's raw bindings.
//!
//! cudarc's safe layer is not used: it has no tensor maps and no view of a borrowed pointer, and it records events
//! on every launch.

mod allocation;
mod divisor;
mod function;
mod gpu;
mod operand;
mod tensor_map;
mod timing;
mod workspace;

pub use allocation::Allocation;
pub use divisor::Divisor;
pub use function::Function;
pub use gpu::{Gpu, Specs, driver_version, gpu_count};
pub use operand::{Operand, rows_are_aligned};
pub use tensor_map::{TensorMap, tma_can_address};
pub use timing::{Event, Graph};
pub use workspace::Workspace;

use cudarc::driver::sys;

use crate::{Error, Result};

/// Calls a driver function and turns its status into a `Result`.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::status(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}

use driver;

#[inline]
fn status(call: &'static str, status: sys::CUresult) -> Result<()> {
    match status {
        sys::CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::Driver { call, name: format!("{status:?}"), code: status as u32 }),
    }
}

/// A destructor cannot return its error, and after a kernel's fault every call has one.
fn log_failed_release(result: Result<()>) {
    if let Err(error) = result {
        tracing::debug!(%error, "could not release a GPU resource");
    }
}
