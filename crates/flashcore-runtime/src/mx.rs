//! The scalar types of the OCP Microscaling (MX) formats: E2M1 values and E8M0 scales.

/// The value of each E2M1 code. It has no infinity and no NaN.
pub const E2M1_VALUES: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

const E8M0_NAN: u8 = 0xff;
const F32_FRACTION_BITS: u32 = 23;
/// 2⁻¹²⁷, the scale of byte 0, which is subnormal in f32.
const LEAST_E8M0: f32 = f32::MIN_POSITIVE / 2.0;

/// The two values of a byte of [`DType::E2M1x2`](crate::DType::E2M1x2), in their order along the packed axis.
#[inline(always)]
pub fn widen_e2m1x2(pair: u8) -> [f32; 2] {
    [E2M1_VALUES[usize::from(pair & 0xf)], E2M1_VALUES[usize::from(pair >> 4)]]
}

/// The value of an E8M0 scale.
#[inline(always)]
pub fn widen_e8m0(byte: u8) -> f32 {
    match byte {
        0 => LEAST_E8M0,
        E8M0_NAN => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << F32_FRACTION_BITS),
    }
}

/// The E8M0 scale nearest to the magnitude of `value`, with ties going up. It saturates at both ends.
pub fn narrow_e8m0(value: f32) -> u8 {
    if value.is_nan() {
        return E8M0_NAN;
    }
    if value.abs() < 1.5 * LEAST_E8M0 {
        return 0;
    }
    let exponent = (value.abs().to_bits() + (1 << (F32_FRACTION_BITS - 1))) >> F32_FRACTION_BITS;
    exponent.min(u32::from(E8M0_NAN) - 1) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e2m1_codes_follow_their_sign_exponent_and_fraction() {
        for code in 0..16_u8 {
            let exponent = i32::from(code >> 1 & 3);
            let fraction = f32::from(code & 1) / 2.0;
            let magnitude = if exponent == 0 { fraction } else { (1.0 + fraction) * 2_f32.powi(exponent - 1) };
            let value = if code >= 8 { -magnitude } else { magnitude };
            assert_eq!(widen_e2m1x2(code).map(f32::to_bits), [value.to_bits(), 0]);
            assert_eq!(widen_e2m1x2(code << 4).map(f32::to_bits), [0, value.to_bits()]);
        }
    }

    #[test]
    fn e8m0_scales_are_powers_of_two() {
        for byte in 0..E8M0_NAN {
            assert_eq!(f64::from(widen_e8m0(byte)), 2_f64.powi(i32::from(byte) - 127));
            assert_eq!(narrow_e8m0(widen_e8m0(byte)), byte);
        }
        assert!(widen_e8m0(E8M0_NAN).is_nan());
        assert_eq!([0.0, 1.49, 1.5, f32::INFINITY, f32::NAN].map(narrow_e8m0), [0, 127, 128, 254, E8M0_NAN]);
    }
}
