//! Moves, comparisons and selection.

use super::convert::extend;
use super::decoder::{Decoder, with_integer};
use super::{Action, RegisterUse, action};
use crate::fault::Result;
use crate::machine::Value;
use crate::ptx::Operand;

pub(super) fn mov(d: &mut Decoder) -> Result<Action> {
    let (_, bytes) = d.kind()?;
    match (d.peek(0), d.peek(1)) {
        (Some(Operand::Vector(parts)), _) => {
            let (parts, whole) = (d.destinations(parts.len())?, d.source()?);
            let size = bytes / parts.len();
            action(move |step| {
                let whole = step.read::<u64>(whole);
                for (at, &part) in parts.iter().enumerate() {
                    step.write(part, whole.map(|bits| extend(bits >> (8 * size * at), size, false)));
                }
                Ok(())
            })
        }
        (_, Some(Operand::Vector(parts))) => {
            let (whole, parts) = (d.destination()?, d.sources(parts.len())?);
            let size = bytes / parts.len();
            action(move |step| {
                let mut joined = [0_u64; 32];
                for (at, &part) in parts.iter().enumerate() {
                    for (joined, bits) in joined.iter_mut().zip(step.read(part)) {
                        *joined |= extend(bits, size, false) << (8 * size * at);
                    }
                }
                step.write(whole, joined);
                Ok(())
            })
        }
        (_, Some(Operand::Name(name))) if name == "%globaltimer" => {
            let (to, _) = (d.destination()?, d.name()?);
            action(move |step| {
                step.write(to, [step.grid.patience.nanoseconds(); 32]);
                Ok(())
            })
        }
        _ => {
            d.register_use = RegisterUse::Rename;
            if bytes == 8 { d.unary(|bits: u64| bits) } else { d.unary(|bits: u32| bits) }
        }
    }
}

pub(super) fn selp(d: &mut Decoder) -> Result<Action> {
    match d.kind()?.1 {
        8 => d.ternary(|a: u64, b, first: bool| if first { a } else { b }),
        _ => d.ternary(|a: u32, b, first: bool| if first { a } else { b }),
    }
}

pub(super) fn setp(d: &mut Decoder) -> Result<Action> {
    // The outcomes that make each test true: less, equal, greater, unordered.
    let outcomes = d.take_with(|test| match test {
        "lt" | "lo" => Some(0b1000),
        "le" | "ls" => Some(0b1100),
        "eq" => Some(0b0100),
        "ne" => Some(0b1010),
        "ge" | "hs" => Some(0b0110),
        "gt" | "hi" => Some(0b0010),
        "ltu" => Some(0b1001),
        "leu" => Some(0b1101),
        "equ" => Some(0b0101),
        "neu" => Some(0b1011),
        "geu" => Some(0b0111),
        "gtu" => Some(0b0011),
        "num" => Some(0b1110),
        "nan" => Some(0b0001),
        _ => None,
    });
    let outcomes = outcomes.ok_or_else(|| d.unknown())?;
    match d.kind()?.0 {
        "f32" => compare::<f32>(d, outcomes),
        kind => with_integer!(d, kind, |T, Wide| compare::<T>(d, outcomes)),
    }
}

fn compare<T: Value + PartialOrd>(d: &mut Decoder, outcomes: u8) -> Result<Action> {
    d.binary(move |a: T, b: T| outcomes & a.partial_cmp(&b).map_or(1, |order| 8 >> (order as i8 + 1)) != 0)
}
