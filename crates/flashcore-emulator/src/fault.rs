//! What the emulator reports when a module or a kernel is wrong.

/// The class of a [`Fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum FaultKind {
    /// PTX that is malformed, or that the emulator does not implement.
    InvalidPtx,
    /// An argument or a launch that the driver refuses.
    InvalidValue,
    /// An access outside every allocation.
    OutOfBounds,
    /// An access to an allocation that has been freed.
    UseAfterFree,
    /// An address that is not a multiple of what the instruction needs.
    Misaligned,
    /// Two accesses to memory that nothing orders.
    Race,
    /// A use of an instruction that the PTX ISA leaves undefined.
    Undefined,
    /// No thread can go on.
    Deadlock,
    /// The kernel ran `trap`.
    Trap,
}

/// A fault, with a message that says where it happened.
#[derive(Clone, Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{kind:?}: {message}")]
pub struct Fault {
    /// Its class.
    pub kind: FaultKind,
    /// Its cause and place.
    pub message: String,
}

impl Fault {
    pub(crate) fn at(mut self, place: impl std::fmt::Display) -> Self {
        self.message = format!("{}\n    at {place}", self.message);
        self
    }
}

pub(crate) type Result<T> = std::result::Result<T, Fault>;

macro_rules! fault {
    ($kind:ident, $($message:tt)+) => {
        $crate::Fault { kind: $crate::FaultKind::$kind, message: format!($($message)+) }
    };
}

macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::fault::fault!($kind, $($message)+));
        }
    };
}

pub(crate) use {ensure, fault};
