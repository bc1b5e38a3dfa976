//! Seeded inputs and samples of sizes, for tests and benchmarks.

use crate::{DType, Float, Format};

/// `count` values from the standard normal distribution, each exact in `dtype` if that is a floating-point type.
pub fn normal(seed: u64, count: usize, dtype: DType) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    // The sum of four uniform draws is close enough to normal, and the same on every platform.
    let mut draw =
        || (bytemuck::cast::<u64, [i16; 4]>(random.u64(..)).iter().map(|&x| f32::from(x)).sum::<f32>()) / 37_837.2;
    let format = Format::of(dtype).unwrap_or(Float::F32.into());
    (0..count).map(|_| format.round(draw())).collect()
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
