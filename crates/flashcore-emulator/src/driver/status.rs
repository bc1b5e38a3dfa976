//! `CUresult`.

use std::ffi::{CStr, c_char};

use super::{Out, give};
use crate::{Fault, FaultKind};

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub(super) struct Status(u32);

macro_rules! statuses {
    ($($name:ident = $code:literal,)*) => {
        impl Status {
            pub const SUCCESS: Self = Self(0);
            $(pub const $name: Self = Self($code);)*

            fn name(self) -> Option<&'static CStr> {
                match self.0 {
                    0 => Some(c"CUDA_SUCCESS"),
                    $($code => CStr::from_bytes_with_nul(concat!("CUDA_ERROR_", stringify!($name), "\0").as_bytes()).ok(),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    INVALID_PTX = 218,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    LAUNCH_OUT_OF_RESOURCES = 701,
    LAUNCH_TIMEOUT = 702,
    ILLEGAL_INSTRUCTION = 715,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801,
    SYSTEM_DRIVER_MISMATCH = 803,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    STREAM_CAPTURE_IMPLICIT = 906,
}

impl Status {
    /// A status has no room for a cause, so that goes to stderr.
    pub fn because(self, cause: impl std::fmt::Display) -> Self {
        eprintln!("flashcore-emulator: {cause}");
        self
    }
}

impl From<Fault> for Status {
    fn from(fault: Fault) -> Self {
        Self::from(fault.kind).because(fault)
    }
}

impl From<FaultKind> for Status {
    fn from(kind: FaultKind) -> Self {
        match kind {
            FaultKind::InvalidPtx => Self::INVALID_PTX,
            FaultKind::InvalidValue => Self::INVALID_VALUE,
            FaultKind::OutOfBounds | FaultKind::UseAfterFree => Self::ILLEGAL_ADDRESS,
            FaultKind::Misaligned => Self::MISALIGNED_ADDRESS,
            FaultKind::Undefined => Self::ILLEGAL_INSTRUCTION,
            FaultKind::Deadlock => Self::LAUNCH_TIMEOUT,
            FaultKind::Race | FaultKind::Trap => Self::LAUNCH_FAILED,
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: Status, out: Out<*const c_char>) -> Status {
    let name = status.name().ok_or(Status::INVALID_VALUE);
    name.and_then(|name| give(out, name.as_ptr())).err().unwrap_or(Status::SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: Status, out: Out<*const c_char>) -> Status {
    cuGetErrorName(status, out)
}
