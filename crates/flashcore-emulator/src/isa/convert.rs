//! `cvt`.

use half::{bf16, f16};

use super::Action;
use super::decoder::{Decoder, with_integer};
use super::float8::Float8;
use crate::fault::Result;

// One body serves every width, so some of its casts change nothing at some widths.
#[allow(clippy::unnecessary_cast)]
pub(super) fn cvt(d: &mut Decoder) -> Result<Action> {
    let rounding = d.take_one_of(&["rn", "rni", "rzi", "rmi", "rpi"]);
    let ((to, to_bytes), (from, from_bytes)) = (d.kind()?, d.kind()?);
    let is_integer = |kind: &str| kind.starts_with(['s', 'u']);
    let pair = |high: u16, low: u16| u32::from(high) << 16 | u32::from(low);
    match (rounding, to, from) {
        (Some("rn"), "e4m3x2" | "e5m2x2", "f32") if d.take("satfinite") => {
            let float = Float8::named(to).ok_or_else(|| d.unknown())?;
            d.binary(move |high, low| u16::from_le_bytes([float.nearest(low), float.nearest(high)]))
        }
        (Some("rn"), "f16x2", "e4m3x2" | "e5m2x2") => {
            let values = Float8::named(from).ok_or_else(|| d.unknown())?.values();
            let widen = move |byte: u16| f16::from_f32(values[usize::from(byte)]).to_bits();
            d.unary(move |bytes: u16| pair(widen(bytes >> 8), widen(bytes & 0xff)))
        }
        (None, "bf16", "f16") => d.unary(|x| bf16::from_f32(f16::from_bits(x).to_f32()).to_bits()),
        (None, "f32", "f32") if d.take("sat") => d.unary(|x: f32| if x > 0.0 { x.min(1.0) } else { 0.0 }),
        (Some("rn"), "f16", "f32") => d.unary(|x| f16::from_f32(x).to_bits()),
        (Some("rn"), "bf16", "f32") => d.unary(|x| bf16::from_f32(x).to_bits()),
        (Some("rn"), "f16x2", "f32") => {
            d.binary(move |a, b| pair(f16::from_f32(a).to_bits(), f16::from_f32(b).to_bits()))
        }
        (Some("rn"), "bf16x2", "f32") => {
            d.binary(move |a, b| pair(bf16::from_f32(a).to_bits(), bf16::from_f32(b).to_bits()))
        }
        (None, "f32", "f16") => d.unary(|x| f16::from_bits(x).to_f32()),
        (None, "f32", "bf16") => d.unary(|x| bf16::from_bits(x).to_f32()),
        (Some("rn"), "f32", _) if is_integer(from) => with_integer!(d, from, |T, Wide| d.unary(|x: T| x as f32)),
        (Some(mode @ ("rni" | "rzi" | "rmi" | "rpi")), _, "f32") => {
            let round = match mode {
                "rni" => f32::round_ties_even,
                "rzi" => f32::trunc,
                "rmi" => f32::floor,
                _ => f32::ceil,
            };
            match to {
                "f32" => d.unary(round),
                _ => with_integer!(d, to, |T, Wide| d.unary(move |x| round(x) as T)),
            }
        }
        (None, _, _) if is_integer(to) && is_integer(from) => {
            let (to_signed, from_signed) = (to.starts_with('s'), from.starts_with('s'));
            d.unary(move |x| extend(extend(x, from_bytes, from_signed), to_bytes, to_signed))
        }
        _ => Err(d.unknown()),
    }
}

/// The low `bytes` of `bits`, extended to 64 bits.
pub(super) fn extend(bits: u64, bytes: usize, signed: bool) -> u64 {
    let spare = 64 - 8 * bytes;
    if signed { ((bits << spare) as i64 >> spare) as u64 } else { bits << spare >> spare }
}
