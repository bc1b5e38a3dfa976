//! The host's side of `Divisor` in `common.cuh`.

use crate::{apply, device_struct};
/// A divisor from 1 to 2³¹, prepared so that a kernel divides by multiplying.
#[derive(Clone, Copy)]
#[apply(device_struct)]
pub struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    /// Prepares `value`. Zero counts as one, since nothing is then divided.
    pub fn new(value: usize) -> Self {
        let value = value.max(1) as u64;
        let shift = value.next_power_of_two().ilog2();
        Self { value: value as u32, multiplier: ((((1 << shift) - value) << 32) / value + 1) as u32, shift }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_formula_divides_exactly() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            let value = (random.u32(..=1 << 31) >> random.u32(..32)).max(1);
            let Divisor { multiplier, shift, .. } = Divisor::new(value as usize);
            for number in [0, value - 1, random.u32(..1 << 31), i32::MAX as u32] {
                let high = ((u64::from(number) * u64::from(multiplier)) >> 32) as u32;
                assert_eq!((high + number) >> shift, number / value);
            }
        }
    }
}
