//! A vectorised power of two.

use pulp::Simd;

/// `2^x` for `x ≤ 0`, within 2 units in the last place. Below -126.5 it gives 0, and a NaN stays one.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    exp2_each(simd, [x])[0]
}

/// [`exp2`] of several vectors, a step at a time for all of them, so that their long chains of latency overlap.
#[inline(always)]
pub fn exp2_each<S: Simd, const N: usize>(simd: S, mut x: [S::f32s; N]) -> [S::f32s; N] {
    // Adding this rounds to an integer, and leaves the result's biased exponent in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // A minimax fit of 2^f on [-1/2, 1/2].
    const COEFFICIENTS: [f32; 7] =
        [1.5353362e-4, 1.3398875e-3, 9.618437e-3, 5.5503324e-2, 2.4022648e-1, std::f32::consts::LN_2, 1.0];
    let (rounder, mut rounded, mut series) = (simd.splat_f32s(ROUNDER), x, [simd.splat_f32s(COEFFICIENTS[0]); N]);
    for at in 0..N {
        // With the operands in this order, x86 passes a NaN on as NEON does.
        let clamped = simd.max_f32s(simd.splat_f32s(-127.0), x[at]);
        rounded[at] = simd.add_f32s(clamped, rounder);
        x[at] = simd.sub_f32s(clamped, simd.sub_f32s(rounded[at], rounder));
    }
    for &coefficient in &COEFFICIENTS[1..] {
        for at in 0..N {
            series[at] = simd.mul_add_e_f32s(series[at], x[at], simd.splat_f32s(coefficient));
        }
    }
    for at in 0..N {
        let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded[at]), simd.splat_u32s(23));
        series[at] = simd.mul_f32s(series[at], simd.transmute_f32s_u32s(power));
    }
    series
}
