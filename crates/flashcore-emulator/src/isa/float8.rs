//! The 8-bit types, from their definitions and not from the product's code, and how tensor cores add their products.

use std::sync::LazyLock;

use half::f16;

/// An 8-bit floating-point type.
#[derive(Clone, Copy)]
pub(super) enum Float8 {
    E4M3,
    E5M2,
}

const SIGN: u8 = 0x80;
const NAN: u8 = 0x7f;

fn e4m3_value(byte: u8) -> f32 {
    let exponent = i32::from(byte >> 3 & 15);
    let fraction = f32::from(byte & 7) / 8.0;
    let magnitude = match (byte & !SIGN, exponent) {
        (NAN, _) => f32::NAN,
        (_, 0) => fraction * 2_f32.powi(-6),
        _ => (1.0 + fraction) * 2_f32.powi(exponent - 7),
    };
    if byte & SIGN == 0 { magnitude } else { -magnitude }
}

impl Float8 {
    /// From the name of the type, or of a pair of them.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "e4m3" | "e4m3x2" => Some(Self::E4M3),
            "e5m2" | "e5m2x2" => Some(Self::E5M2),
            _ => None,
        }
    }

    /// The value of each byte.
    pub fn values(self) -> &'static [f32; 256] {
        static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| std::array::from_fn(|byte| e4m3_value(byte as u8)));
        static E5M2: LazyLock<[f32; 256]> =
            LazyLock::new(|| std::array::from_fn(|byte| f16::from_bits((byte as u16) << 8).to_f32()));
        match self {
            Self::E4M3 => &E4M3,
            Self::E5M2 => &E5M2,
        }
    }

    /// `cvt.rn.satfinite`.
    pub fn nearest(self, value: f32) -> u8 {
        if value.is_nan() {
            return NAN;
        }
        let finite_codes = match self {
            Self::E4M3 => 0x7f,
            Self::E5M2 => 0x7c,
        };
        let values = &self.values()[..finite_codes];
        let magnitude = value.abs();
        let above = values.partition_point(|&known| known < magnitude).clamp(1, finite_codes - 1);
        let middle = (values[above - 1] + values[above]) / 2.0;
        let goes_up = magnitude > middle || (magnitude == middle && above % 2 == 0);
        let code = if goes_up { above } else { above - 1 };
        code as u8 | if value.is_sign_negative() { SIGN } else { 0 }
    }
}

/// The bits that a sum of 8-bit products keeps below its largest term's leading one: 14 in all, as DeepSeek measured.
const KEPT_FRACTION_BITS: u32 = 13;
const F32_EXPONENT: u32 = 0x7f80_0000;

/// For each of eight columns, `sum + Σ a[k] · b[k]` as Ada and Hopper add it. Every term is cut off, toward zero, at the
/// last kept bit of the largest one. So is the result at its own.
pub(super) fn add_coarsely(sums: [f32; 8], a: &[f32; 32], b: &[[f32; 8]; 32]) -> [f32; 8] {
    let mut terms = [sums; 33];
    for ((terms, a), b) in terms.iter_mut().zip(a).zip(b) {
        *terms = b.map(|b| a * b);
    }
    let mut exponents = [f32::MIN_POSITIVE.to_bits(); 8];
    for terms in &terms {
        for (exponent, term) in exponents.iter_mut().zip(terms) {
            *exponent = (*exponent).max(term.to_bits() & F32_EXPONENT);
        }
    }
    std::array::from_fn(|column| {
        let terms = terms.iter().map(|terms| terms[column]);
        if exponents[column] == F32_EXPONENT {
            return terms.sum();
        }
        let units_in_one = f64::from(1 << KEPT_FRACTION_BITS) / f64::from(f32::from_bits(exponents[column]));
        let units: i32 = terms.map(|term| (f64::from(term) * units_in_one) as i32).sum();
        let dropped_bits = f32::MANTISSA_DIGITS - 1 - KEPT_FRACTION_BITS;
        f32::from_bits(((f64::from(units) / units_in_one) as f32).to_bits() >> dropped_bits << dropped_bits)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_product_far_below_the_sum_is_lost() {
        let sum_with_ones = |sum: f32| add_coarsely([sum; 8], &[1.0; 32], &[[1.0; 8]; 32])[0];
        assert_eq!(sum_with_ones(8192.0), 8224.0);
        assert_eq!(sum_with_ones(16384.0), 16384.0);
        assert_eq!(sum_with_ones(16383.0), 16414.0);
        assert!(sum_with_ones(f32::NAN).is_nan());
    }

    #[test]
    fn conversion_rounds_to_even_and_saturates() {
        for (value, byte) in [(0.0, 0), (-1.0, 0xb8), (1.0625, 0x38), (1.1875, 0x3a), (0.001, 1), (1e9, 0x7e)] {
            assert_eq!(Float8::E4M3.nearest(value), byte, "{value}");
        }
        assert_eq!(Float8::E5M2.nearest(f32::INFINITY), 0x7b);
    }
}
