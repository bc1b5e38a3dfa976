//! Floating-point arithmetic.

use half::{bf16, f16};

use super::Action;
use super::decoder::Decoder;
use crate::fault::Result;

pub(super) fn arithmetic(d: &mut Decoder) -> Result<Action> {
    let flushes = d.take("ftz");
    let flush = move |x: f32| if flushes && x.is_subnormal() { 0_f32.copysign(x) } else { x };
    // The documented errors are 1 or 2 units in the last place, and a relative 2^-11 for tanh.
    let ulps = match d.take_one_of(&["rn", "approx", "full"]) {
        Some("approx") if d.mnemonic == "tanh" => 1 << 11,
        Some("approx" | "full") => 1,
        _ => 0,
    };
    macro_rules! lanewise {
        ($arity:ident, |$($x:ident),+| $result:expr) => {
            d.$arity(move |$($x: f32),+| {
                $(let $x = flush($x);)+
                flush(perturb($result, ulps))
            })
        };
    }
    let mnemonic = d.mnemonic;
    match mnemonic {
        "add" => lanewise!(binary, |a, b| a + b),
        "sub" => lanewise!(binary, |a, b| a - b),
        "mul" => lanewise!(binary, |a, b| a * b),
        "div" => lanewise!(binary, |a, b| a / b),
        "min" if d.take("xorsign") => {
            d.require(&["NaN", "abs"])?;
            lanewise!(binary, |a, b| least_magnitude_with_product_sign(a, b))
        }
        "min" if d.take("NaN") => lanewise!(binary, |a, b| if a.is_nan() || b.is_nan() { f32::NAN } else { a.min(b) }),
        "min" => lanewise!(binary, |a, b| a.min(b)),
        "max" if d.take("NaN") => lanewise!(binary, |a, b| if a.is_nan() || b.is_nan() { f32::NAN } else { a.max(b) }),
        "max" => lanewise!(binary, |a, b| a.max(b)),
        "copysign" => lanewise!(binary, |sign, magnitude| magnitude.copysign(sign)),
        "fma" if d.take("rm") => lanewise!(ternary, |a, b, c| round_down(f64::from(a) * f64::from(b) + f64::from(c))),
        "fma" => lanewise!(ternary, |a, b, c| a.mul_add(b, c)),
        "neg" => lanewise!(unary, |a| -a),
        "abs" => lanewise!(unary, |a| a.abs()),
        "rcp" => lanewise!(unary, |a| a.recip()),
        "sqrt" => lanewise!(unary, |a| a.sqrt()),
        "rsqrt" => lanewise!(unary, |a| f64::from(a).sqrt().recip() as f32),
        "ex2" => lanewise!(unary, |a| a.exp2()),
        "lg2" => lanewise!(unary, |a| a.log2()),
        "tanh" => lanewise!(unary, |a| a.tanh()),
        _ => Err(d.unknown()),
    }
}

/// `fma` on pairs of 16-bit values.
pub(super) fn fused_pairs(d: &mut Decoder) -> Result<Action> {
    d.require(&["rn"])?;
    let is_f16 = d.require_one_of(&["f16x2", "bf16x2"])? == "f16x2";
    let value = move |bits: u16| if is_f16 { f16::from_bits(bits).to_f64() } else { bf16::from_bits(bits).to_f64() };
    let round = move |exact: f64| if is_f16 { f16::from_f64(exact).to_bits() } else { bf16::from_f64(exact).to_bits() };
    d.ternary(move |a: u32, b: u32, c: u32| {
        let half_at = |shift: u32| {
            let [a, b, c] = [a, b, c].map(|pair| value((pair >> shift) as u16));
            u32::from(round(a * b + c)) << shift
        };
        half_at(0) | half_at(16)
    })
}

/// `min.NaN.xorsign.abs`.
fn least_magnitude_with_product_sign(a: f32, b: f32) -> f32 {
    if a.is_nan() || b.is_nan() { f32::NAN } else { a.abs().min(b.abs()) * a.signum() * b.signum() }
}

fn round_down(exact: f64) -> f32 {
    Some(exact as f32).filter(|&nearest| f64::from(nearest) <= exact).unwrap_or((exact as f32).next_down())
}

/// Moves an approximate result by up to `ulps`, so that no test leans on more accuracy than the chip promises.
/// Zero, infinity and powers of two stay as they are: the chip gives those exactly.
#[inline]
fn perturb(exact: f32, ulps: u32) -> f32 {
    let bits = exact.to_bits();
    if ulps == 0 || !exact.is_normal() || bits << 9 == 0 {
        return exact;
    }
    let error = (bits.wrapping_mul(0x9e37_79b9) >> 16) % (2 * ulps + 1);
    Some(f32::from_bits(bits + error - ulps)).filter(|moved| moved.is_normal()).unwrap_or(exact)
}
