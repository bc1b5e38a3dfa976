//! The types that kernels compute on.
//!
//! [`DType`] is open to new types, so other crates cannot match it exhaustively. They match these instead, and a new
//! type then fails to compile wherever it is not handled.

use half::{bf16, f16};

use crate::error::invalid;
use crate::{DType, Mistake, Result};

/// A floating-point type of a kernel's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Float {
    F16,
    BF16,
    F32,
}

/// A 16-bit [`Float`], which tensor cores multiply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Half {
    F16,
    BF16,
}

impl Float {
    /// `dtype`, if it is one of them.
    #[inline]
    pub const fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::BF16),
            DType::F32 => Some(Self::F32),
            DType::I32 | DType::Bool | DType::E4M3 | DType::E5M2 | DType::E2M1x2 | DType::E8M0 => None,
        }
    }

    /// The type of the argument `name`, which must be one of them.
    #[inline]
    pub fn expect(name: &'static str, dtype: DType) -> Result<Self> {
        Self::of(dtype).ok_or_else(|| invalid(Mistake::DType, name, "type f16, bf16 or f32", dtype))
    }

    /// As callers name it.
    #[inline]
    pub const fn dtype(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::F32 => DType::F32,
        }
    }

    /// The size of a value in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        self.dtype().size()
    }

    /// Itself, if tensor cores multiply it.
    #[inline]
    pub const fn half(self) -> Option<Half> {
        match self {
            Self::F16 => Some(Half::F16),
            Self::BF16 => Some(Half::BF16),
            Self::F32 => None,
        }
    }

    /// Its nearest value, ties to even.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::BF16 => bf16::from_f32(value).to_f32(),
            Self::F32 => value,
        }
    }

    /// The gap between its values around `value`.
    pub fn ulp(self, value: f64) -> f64 {
        let (fraction_bits, least_exponent) = match self {
            Self::F16 => (10.0, -14.0),
            Self::BF16 => (7.0, -126.0),
            Self::F32 => (23.0, -126.0),
        };
        (value.abs().log2().floor().max(least_exponent) - fraction_bits).exp2()
    }

    /// How far two right kernels' results may differ, as a share of the largest. Wrong ones differ by far more.
    pub const fn agreement(self) -> f32 {
        match self {
            Self::F16 | Self::BF16 => 1.0 / 32.0,
            Self::F32 => 1.0 / 1024.0,
        }
    }
}

impl From<Half> for Float {
    fn from(half: Half) -> Self {
        match half {
            Half::F16 => Self::F16,
            Half::BF16 => Self::BF16,
        }
    }
}

impl std::fmt::Display for Float {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.dtype().fmt(f)
    }
}

impl std::fmt::Display for Half {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        Float::from(*self).fmt(f)
    }
}
