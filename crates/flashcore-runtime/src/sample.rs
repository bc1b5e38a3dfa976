//! Seeded inputs and rounding, for tests and benchmarks.

use crate::{DType, bf16, f16};

/// `count` values from the standard normal distribution, each exact in `dtype`.
pub fn normal(seed: u64, count: usize, dtype: DType) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    // The sum of four uniform draws is close enough to normal, and the same on every platform.
    let mut draw =
        || (bytemuck::cast::<u64, [i16; 4]>(random.u64(..)).iter().map(|&x| f32::from(x)).sum::<f32>()) / 37_837.2;
    (0..count).map(|_| round(draw(), dtype)).collect()
}

/// The nearest value of `dtype`, ties to even.
pub fn round(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::BF16 => bf16::from_f32(value).to_f32(),
        _ => value,
    }
}

/// The gap between the values of `dtype` around `value`.
pub fn ulp(value: f64, dtype: DType) -> f64 {
    let (digits, least_exponent) = match dtype {
        DType::F16 => (10, -14),
        DType::BF16 => (7, -126),
        _ => (23, -126),
    };
    (value.abs().log2().floor().max(least_exponent.into()) - f64::from(digits)).exp2()
}
