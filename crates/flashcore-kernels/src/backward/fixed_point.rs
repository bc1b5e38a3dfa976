//! Exact sums of f32 that any thread may add to in any order. `fixed_point.cuh` is the GPU's.
//!
//! A captured table's entry may be read by any score, so no thread owns its gradient. Each sum is one long integer that
//! spans all of f32's range, in signed digits of 64 bits, the lowest first. An addition carries only when a digit
//! overflows, so it mostly touches one or two. No finite term reaches the lowest two bits, which note the others.

use std::ops::Range;
use std::sync::atomic::{AtomicI64, Ordering};

/// The 279 bits of f32's range and of the notes, and room for 2⁴⁰ of its largest value.
const WORDS_IN_SUM: usize = 5;
const UNIT_EXPONENT: i32 = -151;
/// Both infinities together make a NaN.
const PLUS_INFINITY: i64 = 1;
const MINUS_INFINITY: i64 = 2;
const NOT_A_NUMBER: i64 = PLUS_INFINITY | MINUS_INFINITY;

#[derive(Clone, Copy)]
pub(super) struct FixedPoint<'a>(&'a [[AtomicI64; WORDS_IN_SUM]]);

impl<'a> FixedPoint<'a> {
    pub const fn words(sums: usize) -> usize {
        WORDS_IN_SUM * sums
    }

    pub fn cleared(words: &'a mut [i64]) -> Self {
        words.fill(0);
        Self::uncleared(words)
    }

    /// Each sum is to be cleared before it is added to.
    pub fn uncleared(words: &'a mut [i64]) -> Self {
        assert!(words.as_ptr().cast::<AtomicI64>().is_aligned());
        // SAFETY: the words are borrowed exclusively and are aligned, and an atomic has the size of a plain integer.
        Self(unsafe { &*(std::ptr::from_mut(words) as *const [AtomicI64]) }.as_chunks().0)
    }

    pub fn len(self) -> usize {
        self.0.len()
    }

    pub fn clear(self, places: Range<usize>) {
        for word in self.0[places].as_flattened() {
            word.store(0, Ordering::Relaxed);
        }
    }

    /// Adds each of `other`'s sums to its own, as exactly as if their terms had come here.
    pub fn add_all(self, other: FixedPoint) {
        for (sum, other) in self.0.iter().zip(other.0) {
            let mut digits = other.each_ref().map(|word| word.load(Ordering::Relaxed));
            if digits[0] & NOT_A_NUMBER != 0 {
                sum[0].fetch_or(digits[0] & NOT_A_NUMBER, Ordering::Relaxed);
                digits[0] &= !NOT_A_NUMBER;
            }
            for (at, digit) in digits.into_iter().enumerate().filter(|&(_, digit)| digit != 0) {
                add_to_digits(&sum[at..], digit.into());
            }
        }
    }

    pub fn add(self, place: usize, value: f32) {
        if value == 0.0 {
            return;
        }
        let sum = &self.0[place];
        if !value.is_finite() {
            let note = match value {
                f32::INFINITY => PLUS_INFINITY,
                f32::NEG_INFINITY => MINUS_INFINITY,
                _ => NOT_A_NUMBER,
            };
            sum[0].fetch_or(note, Ordering::Relaxed);
            return;
        }
        let bits = value.abs().to_bits();
        let exponent = (bits >> 23) as i32;
        let magnitude = i128::from(bits & 0x7f_ffff | if exponent > 0 { 0x80_0000 } else { 0 });
        // Its last bit stands for 2^(exponent − 150).
        let shift = (exponent.max(1) - 150 - UNIT_EXPONENT) as usize;
        add_to_digits(&sum[shift / 64..], (if value < 0.0 { -magnitude } else { magnitude }) << (shift % 64));
    }

    pub fn total(self, place: usize) -> f32 {
        const RADIX: f64 = (1_u128 << 64) as f64;
        let digits = self.0[place].each_ref().map(|word| word.load(Ordering::Relaxed));
        match digits[0] & NOT_A_NUMBER {
            PLUS_INFINITY => f32::INFINITY,
            MINUS_INFINITY => f32::NEG_INFINITY,
            NOT_A_NUMBER => f32::NAN,
            _ => {
                let units = digits.iter().rev().fold(0.0, |higher, &digit| higher * RADIX + digit as f64);
                (units * 2_f64.powi(UNIT_EXPONENT)) as f32
            }
        }
    }
}

#[inline]
fn add_to_digits(words: &[AtomicI64], mut rest: i128) {
    for word in words {
        let digit = rest as i64;
        let before = if digit == 0 { 0 } else { word.fetch_add(digit, Ordering::Relaxed) };
        rest = (rest + i128::from(before) - i128::from(before.wrapping_add(digit))) >> 64;
        if rest == 0 {
            break;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Half of the values come by way of a sum of their own.
    fn sum(values: &[f32]) -> f32 {
        let mut words = [[0; FixedPoint::words(2)]; 2];
        let [sums, other] = words.each_mut().map(|words| FixedPoint::cleared(words));
        for (at, &value) in values.iter().enumerate() {
            [sums, other][at % 2].add(1, value);
        }
        sums.add_all(other);
        assert_eq!(sums.total(0), 0.0);
        sums.total(1)
    }

    #[test]
    fn any_value_survives_all_others_in_any_order() {
        let mut random = fastrand::Rng::with_seed(0);
        let finite = |bits: u32| Some(f32::from_bits(bits)).filter(|value| value.is_finite());
        let values: Vec<f32> = (0..3000).filter_map(|_| finite(random.u32(..))).collect();
        for survivor in [f32::MAX, -1.5, 3e-12, f32::MIN_POSITIVE, -f32::from_bits(1)] {
            let mut terms: Vec<f32> = values.iter().flat_map(|&value| [value, -value]).chain([survivor]).collect();
            random.shuffle(&mut terms);
            assert_eq!(sum(&terms), survivor);
        }
    }

    #[test]
    fn digits_carry_at_every_magnitude() {
        for exponent in -120..110 {
            let value = -1.75 * 2_f32.powi(exponent);
            assert_eq!(sum(&[value; 1000]), 1000.0 * value);
        }
    }

    #[test]
    fn infinities_and_nan_come_through() {
        assert_eq!(sum(&[f32::MAX, f32::MAX]), f32::INFINITY);
        assert_eq!(sum(&[1.0, f32::NEG_INFINITY, -1e-45]), f32::NEG_INFINITY);
        assert!(sum(&[f32::INFINITY, f32::NEG_INFINITY]).is_nan());
        assert!(sum(&[f32::NAN, 1.0]).is_nan());
    }
}
