//! Integer arithmetic, logic and bit fields.

use super::decoder::{Decoder, with_integer};
use super::{Action, action};
use crate::fault::Result;

// One body serves every width, so some of its casts change nothing at some widths.
#[allow(clippy::unnecessary_cast)]
pub(super) fn arithmetic(d: &mut Decoder) -> Result<Action> {
    let part = d.take_one_of(&["lo", "hi", "wide"]);
    if d.mnemonic == "min" && d.take("relu") {
        return if d.kind()?.0 == "s32" { d.binary(|a: i32, b: i32| a.min(b).max(0)) } else { Err(d.unknown()) };
    }
    with_integer!(d, d.kind()?.0, |T, Wide| {
        let product = |a: T, b: T| a as Wide * b as Wide;
        let high = move |a, b| (product(a, b) >> T::BITS) as T;
        match (d.mnemonic, part) {
            ("add", None) => d.binary(T::wrapping_add),
            ("sub", None) => d.binary(T::wrapping_sub),
            ("min", None) => d.binary(<T as Ord>::min),
            ("max", None) => d.binary(<T as Ord>::max),
            ("neg", None) => d.unary(T::wrapping_neg),
            ("abs", None) => d.unary(|a: T| a.abs_diff(0)),
            // Division by zero gives an unspecified value, and no trap.
            ("div", None) => d.binary(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_div(b) }),
            ("rem", None) => d.binary(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_rem(b) }),
            ("mul", Some("lo")) => d.binary(T::wrapping_mul),
            ("mul", Some("hi")) => d.binary(high),
            ("mul", Some("wide")) => d.binary(move |a, b| product(a, b) as u64),
            ("mad", Some("lo")) => d.ternary(|a: T, b, c| a.wrapping_mul(b).wrapping_add(c)),
            ("mad", Some("hi")) => d.ternary(move |a, b, c| high(a, b).wrapping_add(c)),
            ("mad", Some("wide")) => d.ternary(move |a, b, c| (product(a, b) as u64).wrapping_add(c)),
            _ => Err(d.unknown()),
        }
    })
}

pub(super) fn logic(d: &mut Decoder) -> Result<Action> {
    match (d.mnemonic, d.kind()?.0) {
        ("and", "pred") => d.binary(|a: bool, b: bool| a & b),
        ("or", "pred") => d.binary(|a: bool, b: bool| a | b),
        ("xor", "pred") => d.binary(|a: bool, b: bool| a ^ b),
        ("not", "pred") => d.unary(|a: bool| !a),
        (mnemonic, kind) => with_integer!(d, kind, |T, Wide| match mnemonic {
            "and" => d.binary(|a: T, b: T| a & b),
            "or" => d.binary(|a: T, b: T| a | b),
            "xor" => d.binary(|a: T, b: T| a ^ b),
            "not" => d.unary(|a: T| !a),
            "shl" => d.binary(T::unbounded_shl),
            _ => d.binary(T::unbounded_shr),
        }),
    }
}

pub(super) fn bits(d: &mut Decoder) -> Result<Action> {
    let (kind, bytes) = d.kind()?;
    let width = 8 * bytes as u32;
    match (d.mnemonic, kind) {
        ("popc", "b32") => d.unary(u32::count_ones),
        ("popc", "b64") => d.unary(u64::count_ones),
        ("clz", "b32") => d.unary(u32::leading_zeros),
        ("clz", "b64") => d.unary(u64::leading_zeros),
        ("brev", "b32") => d.unary(u32::reverse_bits),
        ("prmt", "b32") => d.ternary(permute_bytes),
        ("lop3", "b32") => {
            let (to, operands) = (d.destination()?, [d.source()?, d.source()?, d.source()?]);
            let table = d.literal()? as u8;
            action(move |step| {
                let [a, b, c] = operands.map(|slot| step.read::<u32>(slot));
                step.write(to, std::array::from_fn(|lane| look_up_bits(table, [a[lane], b[lane], c[lane]])));
                Ok(())
            })
        }
        ("shf", "b32") => {
            let left = d.require_one_of(&["l", "r"])? == "l";
            let wrap = d.require_one_of(&["wrap", "clamp"])? == "wrap";
            d.ternary(move |low: u32, high: u32, by: u32| {
                let (both, by) = (u64::from(high) << 32 | u64::from(low), if wrap { by % 32 } else { by.min(32) });
                (if left { both << by >> 32 } else { both >> by }) as u32
            })
        }
        ("bfe", "u32" | "s32" | "u64" | "s64") => {
            let signed = kind.starts_with('s');
            d.ternary(move |value: u64, start: u64, length: u32| extract(value, start as u32, length, width, signed))
        }
        ("bfi", "b32" | "b64") => {
            let (to, operands) = (d.destination()?, [d.source()?, d.source()?, d.source()?, d.source()?]);
            action(move |step| {
                let [field, base, start, length] = operands.map(|slot| step.read::<u64>(slot));
                let inserted = |lane: usize| {
                    let start = start[lane] as u32 & 0xff;
                    let mask = low_bits(length[lane] as u32 & 0xff).unbounded_shl(start);
                    base[lane] & !mask | field[lane].unbounded_shl(start) & mask
                };
                step.write(to, std::array::from_fn(inserted));
                Ok(())
            })
        }
        _ => Err(d.unknown()),
    }
}

/// Each bit of the result is bit `4a + 2b + c` of `table`.
fn look_up_bits(table: u8, [a, b, c]: [u32; 3]) -> u32 {
    let matching = |operand: u32, bit: u8| if bit == 0 { !operand } else { operand };
    let rows = (0..8).filter(|row| table >> row & 1 == 1);
    rows.fold(0, |result, row| result | matching(a, row & 4) & matching(b, row & 2) & matching(c, row & 1))
}

fn low_bits(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

fn extract(value: u64, start: u32, length: u32, width: u32, signed: bool) -> u64 {
    let (start, length) = (start & 0xff, length & 0xff);
    let mask = low_bits(length.min(width.saturating_sub(start)));
    let negative = signed && length > 0 && value >> (start + length - 1).min(width - 1) & 1 == 1;
    value.unbounded_shr(start) & mask | if negative { !mask } else { 0 }
}

fn permute_bytes(low: u32, high: u32, selectors: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes(std::array::from_fn(|at| {
        let selector = selectors >> (4 * at);
        let byte = bytes[selector as usize & 7];
        if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    }))
}
