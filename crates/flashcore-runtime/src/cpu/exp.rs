//! A vectorised power of two that never makes or multiplies a subnormal number. Each of those costs Intel's cores over
//! a hundred cycles.

use pulp::Simd;

use super::mul_add;

/// A minimax fit of `2^f` on [-1/2, 1/2], highest power first. It is exact at 0, and within 1.1e-7 elsewhere.
#[allow(clippy::approx_constant, reason = "the fit is not the Taylor series")]
const COEFFICIENTS: [f32; 6] = [1.326_473_5e-3, 9.671_516e-3, 5.550_733_6e-2, 0.240_222_42, 0.693_147, 1.0];
/// The same with one more term, within 1.6e-8.
const PRECISE_COEFFICIENTS: [f32; 7] =
    [1.535_336_3e-4, 1.339_887_4e-3, 9.618_437e-3, 5.550_332_4e-2, 0.240_226_48, std::f32::consts::LN_2, 1.0];
/// `1.5 · 2²³`. Adding it rounds a small number to an integer, and leaves that in the low bits.
const ROUNDER: f32 = 12_582_912.0;
const EXPONENT_BIAS: u32 = 127;
const FRACTION_BITS: u32 = 23;

/// `2^(rate · x)` for `x ≤ 0`, within 2.4e-7 of itself. A NaN stays one.
#[derive(Clone, Copy)]
pub struct Exponential<const CUTOFF: u32> {
    rate: f32,
    /// The `x` that gives `2^-CUTOFF`.
    floor: f32,
}

impl<const CUTOFF: u32> Exponential<CUTOFF> {
    /// Below this, `floor` would overflow.
    pub const LEAST_RATE: f32 = 1e-30;

    /// Results below `2^(1/2 - CUTOFF)` are 0. `CUTOFF` is at most 126, and `rate` at least [`Self::LEAST_RATE`].
    #[inline(always)]
    pub fn new(rate: f32) -> Self {
        const { assert!(CUTOFF < EXPONENT_BIAS) };
        let rate = rate.min(f32::MAX);
        Self { rate, floor: -(CUTOFF as f32) / rate }
    }

    /// Takes a step at a time for all the vectors, so that their long chains of latency overlap.
    #[inline(always)]
    pub fn of_each<S: Simd, const N: usize>(self, simd: S, x: [S::f32s; N]) -> [S::f32s; N] {
        self.by_polynomial(simd, COEFFICIENTS, x)
    }

    /// The same with half the error, for one more multiply-add.
    #[inline(always)]
    pub fn of_each_precisely<S: Simd, const N: usize>(self, simd: S, x: [S::f32s; N]) -> [S::f32s; N] {
        self.by_polynomial(simd, PRECISE_COEFFICIENTS, x)
    }

    #[inline(always)]
    fn by_polynomial<S: Simd, const TERMS: usize, const N: usize>(
        self,
        simd: S,
        coefficients: [f32; TERMS],
        x: [S::f32s; N],
    ) -> [S::f32s; N] {
        // The result is `2^n · 2^f` for an integer `n`. The exponent field of its first factor is set to `n + CUTOFF`,
        // which makes that factor exactly 0 at the floor. The polynomial is scaled up to make up the difference.
        let make_up = const { (1_u128 << (EXPONENT_BIAS - CUTOFF)) as f32 };
        let rounder = simd.splat_f32s(ROUNDER + CUTOFF as f32);
        let rate = simd.splat_f32s(self.rate);
        let mut rounded = x;
        let mut fractions = x;
        for at in 0..N {
            let clamped = at_least(simd, x[at], self.floor);
            rounded[at] = mul_add(simd, clamped, rate, rounder);
            fractions[at] = mul_add(simd, clamped, rate, simd.sub_f32s(rounder, rounded[at]));
        }
        let mut powers = [simd.splat_f32s(make_up * coefficients[0]); N];
        for coefficient in &coefficients[1..] {
            let coefficient = simd.splat_f32s(make_up * coefficient);
            for at in 0..N {
                powers[at] = mul_add(simd, powers[at], fractions[at], coefficient);
            }
        }
        for at in 0..N {
            let whole =
                simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded[at]), simd.splat_u32s(FRACTION_BITS));
            powers[at] = simd.mul_f32s(powers[at], simd.transmute_f32s_u32s(whole));
        }
        powers
    }
}

/// The larger of the two, or a NaN if `x` is one.
#[inline(always)]
fn at_least<S: Simd>(simd: S, x: S::f32s, floor: f32) -> S::f32s {
    let floor = simd.splat_f32s(floor);
    // The processors' own maximum passes on a NaN in this operand. The one in software drops it.
    if super::vector::has_fma::<S>() {
        simd.max_f32s(floor, x)
    } else {
        simd.select_f32s(simd.less_than_f32s(x, floor), floor, x)
    }
}

/// `2^x` for `x ≤ 0`, within 2.4e-7 of itself. Below -125.5 it gives 0, and a NaN stays one.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    Exponential::<126>::new(1.0).of_each(simd, [x])[0]
}

/// The hyperbolic tangent.
#[inline(always)]
pub fn tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Below this the quotient loses its digits to cancellation, and the Taylor series takes over.
    const NEAR_ZERO: f32 = 0.4;
    const SERIES: [f32; 6] =
        [21_844.0 / 6_081_075.0, -1382.0 / 155_925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0];
    let one = simd.splat_f32s(1.0);
    let magnitude = simd.abs_f32s(x);
    let decay = exp2(simd, simd.mul_f32s(magnitude, simd.splat_f32s(-2.0 * std::f32::consts::LOG2_E)));
    let quotient = simd.div_f32s(simd.sub_f32s(one, decay), simd.add_f32s(one, decay));
    let far = simd.or_f32s(quotient, simd.and_f32s(x, simd.splat_f32s(-0.0)));

    let square = simd.mul_f32s(x, x);
    let mut series = simd.splat_f32s(SERIES[0]);
    for &coefficient in &SERIES[1..] {
        series = mul_add(simd, series, square, simd.splat_f32s(coefficient));
    }
    let near = mul_add(simd, simd.mul_f32s(series, square), x, x);
    simd.select_f32s(simd.less_than_f32s(magnitude, simd.splat_f32s(NEAR_ZERO)), near, far)
}
