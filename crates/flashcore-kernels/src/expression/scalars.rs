//! Operations on one lane that the standard library lacks, or has in a form that the compiler cannot vectorise.

use std::f64::consts::{LN_2, SQRT_2, TAU};

use super::node::Op;

const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;
/// Adding `1.5 · 2⁵²` leaves a whole number in the low bits.
const ROUNDER: f64 = 6_755_399_441_055_744.0;

/// Rounded down. No vector divides integers, but an f64 quotient of two i32 is near enough to round rightly.
#[inline(always)]
pub(super) fn quotient(a: i32, b: i32) -> i64 {
    let whole = (f64::from(a) / f64::from(b)).floor();
    if b == 0 { 0 } else { (whole + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i64 }
}

#[inline(always)]
pub(super) fn join(low: u32, high: u32) -> i64 {
    (u64::from(high) << 32 | u64::from(low)) as i64
}

/// `which` is the immediate of a node that gives one word of an i64.
#[inline(always)]
pub(super) fn word(value: i64, which: u32) -> u32 {
    (value >> (32 * which)) as u32
}

#[inline(always)]
pub(super) fn saturate(value: i64) -> i32 {
    value.clamp(i32::MIN.into(), i32::MAX.into()) as i32
}

/// One of the operations on two i64.
#[inline(always)]
pub(super) fn of_longs(op: Op, a: i64, b: i64) -> i64 {
    match op {
        Op::LongAdd => a.wrapping_add(b),
        Op::LongSub => a.wrapping_sub(b),
        Op::LongMul => a.wrapping_mul(b),
        Op::LongDiv if b == 0 => 0,
        Op::LongDiv => a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a ^ b) < 0),
        Op::LongPow => whole_power(a, b),
        _ => (a < b).into(),
    }
}

#[inline(always)]
fn whole_power(mut base: i64, exponent: i64) -> i64 {
    if exponent < 0 && !matches!(base, -1 | 1) {
        return 0;
    }
    let mut power = 1_i64;
    let mut bits = if exponent < 0 { exponent & 1 } else { exponent };
    while bits != 0 {
        if bits & 1 == 1 {
            power = power.wrapping_mul(base);
        }
        base = base.wrapping_mul(base);
        bits >>= 1;
    }
    power
}

/// By the series of `2·atanh((m − 1) / (m + 1))`, for `x = m · 2ᵉ`. It is in f64, so nearly always rounds as the true
/// value does: rules round logarithms into buckets.
#[inline(always)]
pub(super) fn ln(x: f32) -> f64 {
    const TERMS: usize = 7;
    let bits = f64::from(x).to_bits();
    let exponent = (bits.wrapping_sub((SQRT_2 / 2.0).to_bits()) as i64 >> FRACTION_BITS) as i32;
    let fraction = f64::from_bits(bits.wrapping_sub((i64::from(exponent) << FRACTION_BITS) as u64));
    let ratio = (fraction - 1.0) / (fraction + 1.0);
    let mut series = 0.0;
    for term in (0..TERMS).rev() {
        series = series * (ratio * ratio) + 2.0 / (2 * term + 1) as f64;
    }
    let finite = f64::from(exponent) * LN_2 + ratio * series;
    let special = if x == 0.0 {
        f64::NEG_INFINITY
    } else if x < 0.0 {
        f64::NAN
    } else {
        x.into()
    };
    if x > 0.0 && x < f32::INFINITY { finite } else { special }
}

/// By the Taylor series about the nearest whole number, in f64 as for [`ln`].
#[inline(always)]
pub(super) fn exp2(x: f64) -> f32 {
    const TERMS: usize = 11;
    /// Past the range of f32, and within that of f64.
    const LIMIT: f64 = 200.0;
    let x = x.clamp(-LIMIT, LIMIT);
    let rounded = x + ROUNDER;
    let rest = (x - (rounded - ROUNDER)) * LN_2;
    let mut series = 1.0;
    for term in (1..TERMS).rev() {
        series = 1.0 + series * rest * (1.0 / term as f64);
    }
    (series * f64::from_bits((rounded.to_bits() << FRACTION_BITS).wrapping_add(1_f64.to_bits()))) as f32
}

#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    exp2(f64::from(x) * std::f64::consts::LOG2_E)
}

/// NaN for a negative base, unless the exponent is 0.
#[inline(always)]
pub(super) fn pow(base: f32, exponent: f32) -> f32 {
    let power = exp2(f64::from(exponent) * ln(base) / LN_2);
    if (exponent == 0.0) | (base == 1.0) { 1.0 } else { power }
}

/// `1 / 2π` in pieces of 24 bits, as `evaluate.cuh` has it. Each one's product with an f32 is exact in an f64.
const TURNS_IN_A_RADIAN: [f32; 4] = [1.591_549_4e-1, 6.420_638_2e-9, 7.342_739e-17, 1.518_506_7e-24];

/// The same angle from `-π` to `π`, for magnitudes up to 2⁷⁰.
#[inline(always)]
pub(super) fn principal_angle(x: f32) -> f32 {
    let fraction = |turns: f64| turns - turns.round_ties_even();
    let mut turns = 0.0;
    for piece in TURNS_IN_A_RADIAN {
        turns += fraction(f64::from(x) * f64::from(piece));
    }
    (fraction(turns) * TAU) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_same(found: f32, exact: f32) -> bool {
        found == exact || (found.is_nan() && exact.is_nan())
    }

    #[test]
    fn the_logarithm_rounds_as_f64s_does() {
        let mut random = fastrand::Rng::with_seed(0);
        let special = [0.0, -0.0, -1.0, 1.0, 2.0, 16.0, f32::INFINITY, f32::NAN, f32::MAX, 1e-45];
        for x in special.into_iter().chain((0..20_000).map(|_| f32::from_bits(random.u32(..0x7f80_0000)))) {
            assert!(is_same(ln(x) as f32, f64::from(x).ln() as f32), "{x}");
        }
    }

    #[test]
    fn the_exponential_rounds_as_f64s_does() {
        for x in [0.0, -0.3, 1.0, -20.0, 80.0, 88.5, 89.0, -100.0, f32::NEG_INFINITY, f32::NAN] {
            assert!(is_same(exp(x), f64::from(x).exp() as f32), "{x}");
        }
    }

    #[test]
    fn powers_round_as_f64s_do() {
        let values = [0.0, 0.5, 1.0, 2.0, 3.0, 7.0, 10.0, 27.0, 1.0 / 3.0, 1e30, f32::INFINITY, f32::NAN];
        for base in values {
            for exponent in values.into_iter().flat_map(|value| [value, -value]) {
                let exact = f64::from(base).powf(exponent.into()) as f32;
                assert!(is_same(pow(base, exponent), exact), "{base} ^ {exponent}");
            }
        }
    }

    #[test]
    fn large_angles_keep_their_sine() {
        // MinGW's sine is wrong for the largest of these, so it cannot be the reference.
        let sines = [
            (0.0, 0.0),
            (1e-20, 1e-20),
            (-3.0, -0.141_120_008),
            (1e4, -0.305_614_389),
            (123_456_790.0, -0.960_412_728),
            (-7e12, 0.838_314_585),
            (1e20, 0.656_576_678),
        ];
        for (x, sine) in sines {
            assert!((f64::from(principal_angle(x)).sin() - sine).abs() < 2e-7, "{x}");
        }
    }

    #[test]
    fn quotients_round_down_at_the_extremes() {
        let values = [i32::MIN, i32::MIN + 1, -7, -2, -1, 1, 2, 7, i32::MAX - 1, i32::MAX];
        for a in values {
            assert_eq!(quotient(a, 0), 0);
            for b in values {
                let exact = (i64::from(a) * i64::from(b.signum())).div_euclid(i64::from(b).abs());
                assert_eq!(quotient(a, b), exact, "{a} / {b}");
                assert_eq!(of_longs(Op::LongDiv, a.into(), b.into()), exact, "{a} / {b}");
            }
        }
    }
}
