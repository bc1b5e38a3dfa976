//! Element types.

use half::{bf16, f16};

/// The type of a tensor's elements.
///
/// ```
/// # use flashcore_runtime::DType;
/// assert_eq!(DType::BF16.size(), 2);
/// assert_eq!(DType::BF16.to_string(), "bf16");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// IEEE single precision.
    F32,
    /// A 32-bit integer, for lengths and indices.
    I32,
    /// A byte that is true unless it is zero, for masks.
    Bool,
    /// 8 bits, up to 448, for caches, queries and weights: PyTorch's `float8_e4m3fn`. Rounding to it saturates.
    E4M3,
    /// 8 bits with a wider range, up to 57,344: PyTorch's `float8_e5m2`. Rounding to it saturates.
    E5M2,
    /// A byte that holds two 4-bit weights, the first in its low half: PyTorch's `float4_e2m1fn_x2`. Shapes and strides
    /// count these bytes, and a tensor of them is made and read as bytes.
    E2M1x2,
    /// A block scale of `2^(byte − 127)`, where 255 is NaN: PyTorch's `float8_e8m0fnu`.
    E8M0,
}

impl DType {
    /// The size of an element in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::Bool | Self::E4M3 | Self::E5M2 | Self::E2M1x2 | Self::E8M0 => 1,
        }
    }

    /// Whether it is a floating-point type.
    pub const fn is_float(self) -> bool {
        match self {
            Self::F16 | Self::BF16 | Self::F32 | Self::E4M3 | Self::E5M2 | Self::E2M1x2 | Self::E8M0 => true,
            Self::I32 | Self::Bool => false,
        }
    }
}

impl std::fmt::Display for DType {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(match self {
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F32 => "f32",
            Self::I32 => "i32",
            Self::Bool => "bool",
            Self::E4M3 => "e4m3",
            Self::E5M2 => "e5m2",
            Self::E2M1x2 => "e2m1x2",
            Self::E8M0 => "e8m0",
        })
    }
}

mod sealed {
    pub trait Sealed: bytemuck::NoUninit + bytemuck::CheckedBitPattern + Send + Sync {}
}

/// A Rust type that a tensor can hold.
pub trait Element: sealed::Sealed {
    /// Its [`DType`].
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}

        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f16 => F16, bf16 => BF16, f32 => F32, i32 => I32, bool => Bool);
