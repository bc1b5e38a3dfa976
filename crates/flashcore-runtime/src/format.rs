//! The types that attention's inputs may be stored in, 8-bit ones included.

use crate::error::invalid;
use crate::{DType, Float, Mistake, Result};

/// An 8-bit floating-point type. Its values stand for larger or smaller ones, by way of a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float8 {
    /// Up to 448, with one NaN of each sign and no infinity.
    E4M3,
    /// The high byte of an f16.
    E5M2,
}

const SIGN: u8 = 0x80;
/// It is a NaN in both types.
const NAN: u8 = 0x7f;
const E5M2_INFINITY: u8 = 0x7c;
const F32_FRACTION_BITS: u32 = 23;
const F32_BIAS: u32 = 127;

impl Float8 {
    const fn fraction_bits(self) -> u32 {
        match self {
            Self::E4M3 => 3,
            Self::E5M2 => 2,
        }
    }

    const fn bias(self) -> u32 {
        match self {
            Self::E4M3 => 7,
            Self::E5M2 => 15,
        }
    }

    /// Its largest finite value.
    pub const fn largest(self) -> f32 {
        match self {
            Self::E4M3 => 448.0,
            Self::E5M2 => 57344.0,
        }
    }

    const fn least_normal(self) -> f32 {
        f32::from_bits((F32_BIAS + 1 - self.bias()) << F32_FRACTION_BITS)
    }

    /// The difference of f32's bias and its own, in f32's exponent field.
    const fn rebias(self) -> u32 {
        (F32_BIAS - self.bias()) << F32_FRACTION_BITS
    }

    /// The value of a byte.
    #[inline(always)]
    pub fn widen(self, byte: u8) -> f32 {
        let magnitude = byte & !SIGN;
        let normal = (u32::from(magnitude) << (F32_FRACTION_BITS - self.fraction_bits())) + self.rebias();
        let value = if magnitude >> self.fraction_bits() == 0 {
            // A subnormal is read as if it had a leading 1, which is then taken away.
            f32::from_bits(normal + (1 << F32_FRACTION_BITS)) - self.least_normal()
        } else if f32::from_bits(normal) <= self.largest() {
            f32::from_bits(normal)
        } else if self == Self::E5M2 && magnitude == E5M2_INFINITY {
            f32::INFINITY
        } else {
            f32::NAN
        };
        f32::from_bits(value.to_bits() | u32::from(byte & SIGN) << 24)
    }

    /// The byte nearest to `value`, ties to even. Beyond the largest finite value it is that, as on a GPU.
    #[inline(always)]
    pub fn narrow(self, value: f32) -> u8 {
        let dropped_bits = F32_FRACTION_BITS - self.fraction_bits();
        let magnitude = value.abs().min(self.largest());
        let code = if magnitude < self.least_normal() {
            // Its last place is that of a subnormal, so adding it rounds one.
            let aligner = self.least_normal() * (1 << dropped_bits) as f32;
            (magnitude + aligner).to_bits() - aligner.to_bits()
        } else {
            let bits = magnitude.to_bits();
            let half_place = (1 << (dropped_bits - 1)) - 1 + (bits >> dropped_bits & 1);
            (bits - self.rebias() + half_place) >> dropped_bits
        };
        if value.is_nan() { NAN } else { code as u8 | (value.to_bits() >> 24) as u8 & SIGN }
    }
}

/// How queries or a cache are stored. Unlike a [`Float`], it may be a type that no result is computed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Format {
    Float(Float),
    Float8(Float8),
}

impl Format {
    /// `dtype`, if it is one of them.
    #[inline]
    pub const fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F16 => Some(Self::Float(Float::F16)),
            DType::BF16 => Some(Self::Float(Float::BF16)),
            DType::F32 => Some(Self::Float(Float::F32)),
            DType::E4M3 => Some(Self::Float8(Float8::E4M3)),
            DType::E5M2 => Some(Self::Float8(Float8::E5M2)),
            DType::I32 | DType::Bool | DType::E2M1x2 | DType::E8M0 => None,
        }
    }

    /// The type of the argument `name`, which must be one of them.
    #[inline]
    pub fn expect(name: &'static str, dtype: DType) -> Result<Self> {
        Self::of(dtype).ok_or_else(|| invalid(Mistake::DType, name, "type f16, bf16, f32, e4m3 or e5m2", dtype))
    }

    /// As callers name it.
    #[inline]
    pub const fn dtype(self) -> DType {
        match self {
            Self::Float(float) => float.dtype(),
            Self::Float8(Float8::E4M3) => DType::E4M3,
            Self::Float8(Float8::E5M2) => DType::E5M2,
        }
    }

    /// The size of a value in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        self.dtype().size()
    }

    /// Whether its values have scales.
    #[inline]
    pub const fn is_8_bit(self) -> bool {
        matches!(self, Self::Float8(_))
    }

    /// Its nearest value, ties to even.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::Float(float) => float.round(value),
            Self::Float8(float) => float.widen(float.narrow(value)),
        }
    }
}

impl From<Float> for Format {
    fn from(float: Float) -> Self {
        Self::Float(float)
    }
}

impl From<crate::Half> for Format {
    fn from(half: crate::Half) -> Self {
        Self::Float(half.into())
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.dtype().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn bytes_have_their_published_values() {
        for (byte, value) in [(0x01, 0.001953125), (0x07, 0.013671875), (0x08, 0.015625), (0x38, 1.0), (0xfe, -448.0)] {
            assert_eq!(Float8::E4M3.widen(byte), value);
        }
        assert!(Float8::E4M3.widen(0x7f).is_nan() && Float8::E4M3.widen(0xff).is_nan());
        for byte in 0..=u8::MAX {
            let got = Float8::E5M2.widen(byte);
            let wanted = f16::from_bits(u16::from(byte) << 8).to_f32();
            assert!(got.to_bits() == wanted.to_bits() || (got.is_nan() && wanted.is_nan()), "{byte:#x}");
        }
    }

    #[test]
    fn rounding_is_to_nearest_even_and_saturates() {
        for float in [Float8::E4M3, Float8::E5M2] {
            let last = float.narrow(float.largest());
            for lower in 0..last {
                let middle = (float.widen(lower) + float.widen(lower + 1)) / 2.0;
                assert_eq!(float.narrow(float.widen(lower)), lower);
                assert_eq!(float.narrow(middle.next_down()), lower);
                assert_eq!(float.narrow(middle), lower.next_multiple_of(2));
                assert_eq!(float.narrow(-middle.next_up()), (lower + 1) | SIGN);
            }
            assert_eq!(float.widen(float.narrow(f32::NEG_INFINITY)), -float.largest());
            assert!(float.widen(float.narrow(f32::NAN)).is_nan());
        }
    }
}
