//! Sums that any thread may add to in any order, and that come out the same. `fixed_point.cuh` is the GPU's.
//!
//! A captured table's entry may be read by any score, so no thread owns its gradient. Each sum is two integers, which
//! count 2⁻²⁴ and 2⁻⁵⁶. A value that is not finite, or is above 2³⁰, makes all of a table's sums NaN.

use std::sync::atomic::{AtomicI64, Ordering};

const HIGH_UNITS: f64 = (1_u64 << 24) as f64;
const LOW_UNITS: f64 = (1_u64 << 32) as f64;
const LARGEST: f64 = (1_u64 << 30) as f64;

/// Whether any value was out of range, and then two words for each sum.
#[derive(Clone, Copy)]
pub(super) struct FixedPoint<'a>(&'a [AtomicI64]);

impl<'a> FixedPoint<'a> {
    pub const fn words(sums: usize) -> usize {
        1 + 2 * sums
    }

    pub fn cleared(words: &'a mut [i64]) -> Self {
        words.fill(0);
        assert!(words.as_ptr().cast::<AtomicI64>().is_aligned());
        // SAFETY: the words are borrowed exclusively and are aligned, and an atomic has the size of a plain integer.
        Self(unsafe { &*(std::ptr::from_mut(words) as *const [AtomicI64]) })
    }

    pub fn add(self, place: usize, value: f64) {
        if value.is_nan() || value.abs() > LARGEST {
            return self.0[0].store(1, Ordering::Relaxed);
        }
        let high = (value * HIGH_UNITS).round_ties_even();
        let low = ((value * HIGH_UNITS - high) * LOW_UNITS).round_ties_even();
        for (word, part) in self.0[Self::words(place)..].iter().zip([high, low]) {
            if part != 0.0 {
                word.fetch_add(part as i64, Ordering::Relaxed);
            }
        }
    }

    pub fn total(self, place: usize) -> f32 {
        let word = |at: usize| self.0[at].load(Ordering::Relaxed) as f64;
        let total = (word(Self::words(place)) + word(Self::words(place) + 1) / LOW_UNITS) / HIGH_UNITS;
        if word(0) == 0.0 { total as f32 } else { f32::NAN }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_values_survive_large_ones_and_a_bad_one_shows() {
        let mut words = [0; FixedPoint::words(2)];
        let sums = FixedPoint::cleared(&mut words);
        for value in [1e6, 3e-12, -1e6] {
            sums.add(1, value);
        }
        assert_eq!(sums.total(0), 0.0);
        assert!((sums.total(1) - 3e-12).abs() < 1e-16);
        sums.add(0, f64::INFINITY);
        assert!(sums.total(1).is_nan());
    }
}
