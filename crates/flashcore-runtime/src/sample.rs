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

/// Whether a kernel's result is near enough to another's to be the same computation: each element within 1/32 of the
/// largest, or 1/1024 in f32. It catches wrong kernels where the f64 reference would take too long.
pub fn agrees(got: &[f32], wanted: &[f32], dtype: DType) -> bool {
    let largest = wanted.iter().filter(|value| value.is_finite()).fold(0.0, |largest, value| value.abs().max(largest));
    let bound = largest / if dtype == DType::F32 { 1024.0 } else { 32.0 };
    let near = |(a, b): (&f32, &f32)| a == b || (a - b).abs() <= bound || (a.is_nan() && b.is_nan());
    got.len() == wanted.len() && got.iter().zip(wanted).all(near)
}

/// A step that visits about `wanted` of `count` items. It is prime, so it does not keep to a few rows or columns.
pub fn stride(count: usize, wanted: usize) -> usize {
    let is_prime = |number: &usize| (2..=number.isqrt()).all(|factor| !number.is_multiple_of(factor));
    (count.div_ceil(wanted).max(1)..usize::MAX).find(is_prime).unwrap_or(1)
}

/// `most`, then each power of two below it.
pub fn sizes_up_to(most: usize) -> impl Iterator<Item = usize> + Clone {
    [most].into_iter().chain((0..usize::BITS).map(|power| 1 << power).take_while(move |&size| size < most))
}
