//! A vectorised power of two.

use pulp::Simd;

/// `2^x` for `x ≤ 0`, within 2 units in the last place. Below -126.5 it gives 0, and a NaN stays one.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Adding this rounds to an integer, and leaves the result's biased exponent in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // A minimax fit of (2^f - 1) / f on [-1/2, 1/2].
    const COEFFICIENTS: [f32; 6] =
        [1.5353362e-4, 1.3398875e-3, 9.618437e-3, 5.5503324e-2, 2.4022648e-1, std::f32::consts::LN_2];
    // With the operands in this order, x86 passes a NaN on as NEON does.
    let x = simd.max_f32s(simd.splat_f32s(-127.0), x);
    let rounded = simd.add_f32s(x, simd.splat_f32s(ROUNDER));
    let fraction = simd.sub_f32s(x, simd.sub_f32s(rounded, simd.splat_f32s(ROUNDER)));
    let mut series = simd.splat_f32s(COEFFICIENTS[0]);
    for coefficient in COEFFICIENTS[1..].iter().chain(&[1.0]) {
        series = simd.mul_add_e_f32s(series, fraction, simd.splat_f32s(*coefficient));
    }
    let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded), simd.splat_u32s(23));
    simd.mul_f32s(series, simd.transmute_f32s_u32s(power))
}
