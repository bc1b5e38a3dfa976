//! The one error type.

use std::fmt::Display;
use std::path::PathBuf;

/// The result of a FlashCore call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What is wrong with an argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mistake {
    /// Its rank or an extent.
    Shape,
    /// Its element type.
    DType,
    /// Its strides or its alignment.
    Stride,
    /// An index or offset that it holds.
    Index,
    /// Its value.
    Value,
    /// The device that it is on.
    Device,
}

/// Why a FlashCore call failed.
///
/// ```
/// # use flashcore_runtime::{Device, Error, Mistake, Tensor};
/// let error = Tensor::from_slice(&Device::cpu(), &[1, 2, 3], &[2, 2]).unwrap_err();
/// assert!(matches!(error, Error::InvalidArgument { mistake: Mistake::Shape, argument: "data", .. }));
/// assert_eq!(error.to_string(), "data: expected 4 elements for shape [2, 2], got 3");
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong.
    #[error("{argument}: expected {expected}, got {got}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The kind of mistake.
        mistake: Mistake,
        /// The argument's name.
        argument: &'static str,
        /// What would have been right.
        expected: String,
        /// What came.
        got: String,
    },
    /// A GPU has found a bad length or index in a call that had returned already. The call that reports it has queued
    /// nothing, and can be made again.
    #[error("{0}, in an earlier call on this GPU")]
    EarlierCall(Box<Error>),
    /// No usable GPU was found.
    #[error("no CUDA device: {cause}")]
    #[non_exhaustive]
    NoDevice {
        /// What is missing.
        cause: String,
    },
    /// A kernel had to be compiled, and NVRTC was not found.
    #[error(
        "NVRTC is needed to compile GPU kernels: {cause}. Run `flashcore setup`, or `cargo xtask setup` in a FlashCore \
         checkout; or install a CUDA toolkit or `pip install nvidia-cuda-nvrtc`, and set FLASHCORE_NVRTC to the folder \
         of libnvrtc"
    )]
    #[non_exhaustive]
    NoNvrtc {
        /// Where it was looked for.
        cause: String,
    },
    /// NVRTC rejected a kernel.
    #[error("kernel {kernel} did not compile:\n{log}")]
    #[non_exhaustive]
    Compile {
        /// The kernel's name.
        kernel: String,
        /// The compiler's messages.
        log: String,
    },
    /// A call into the CUDA driver failed.
    #[error("{call} failed with {name} ({code})")]
    #[non_exhaustive]
    Driver {
        /// The driver's function.
        call: &'static str,
        /// The name of its `CUresult`.
        name: String,
        /// Its `CUresult`.
        code: u32,
    },
    /// An allocation failed.
    #[error("out of memory: cannot allocate {bytes} bytes on the {place}")]
    #[non_exhaustive]
    OutOfMemory {
        /// The size asked for.
        bytes: u128,
        /// `host` or `GPU`.
        place: &'static str,
    },
    /// A file cannot be read or written, or is malformed.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong, and where in the file.
        cause: String,
    },
}

impl Error {
    #[doc(hidden)]
    pub fn out_of_gpu_memory(bytes: usize) -> Self {
        Self::OutOfMemory { bytes: bytes as u128, place: "GPU" }
    }

    #[doc(hidden)]
    pub fn is_out_of_gpu_memory(&self) -> bool {
        const DRIVERS_CODE: u32 = cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
        matches!(self, Self::OutOfMemory { place: "GPU", .. } | Self::Driver { code: DRIVERS_CODE, .. })
    }

    #[doc(hidden)]
    pub fn file(path: impl Into<PathBuf>, cause: impl Display) -> Self {
        Self::File { path: path.into(), cause: cause.to_string() }
    }
}

/// An [`Error::InvalidArgument`].
#[cold]
pub fn invalid(mistake: Mistake, argument: &'static str, expected: impl Display, got: impl Display) -> Error {
    Error::InvalidArgument { mistake, argument, expected: expected.to_string(), got: got.to_string() }
}

/// As many zeros as the product of `extents`, or an error where `vec!` would abort.
pub fn try_zeroed<T: bytemuck::Zeroable>(extents: &[usize]) -> Result<Vec<T>> {
    let count = extents.iter().fold(1_u128, |count, &extent| count.saturating_mul(extent as u128));
    (usize::try_from(count).ok())
        .and_then(|count| bytemuck::try_zeroed_vec(count).ok())
        .ok_or(Error::OutOfMemory { bytes: count.saturating_mul(size_of::<T>() as u128), place: "host" })
}

/// An empty vector with room for `count` items, or an error where `Vec::with_capacity` would abort.
pub fn try_with_capacity<T>(count: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let bytes = count as u128 * size_of::<T>() as u128;
    items.try_reserve_exact(count).map_err(|_| Error::OutOfMemory { bytes, place: "host" })?;
    Ok(items)
}
