//! Loads, stores, atomics, address conversion and `cp.async`.

use super::convert::extend;
use super::decoder::Decoder;
use super::sync::{commit_group, wait_group};
use super::{Action, action};
use crate::fault::{Result, ensure};
use crate::machine::{Access, Queue, RANK_SHIFT, Space, lanes_of};

/// The space, the elements in the vector, their type and their size.
fn transfer<'a>(d: &mut Decoder<'a, '_>) -> Result<(Space, usize, &'a str, usize)> {
    d.ignore_scope_and_hints();
    d.take_one_of(&["volatile", "weak"]);
    let count = [("v2", 2), ("v4", 4)].into_iter().find(|(word, _)| d.take(word)).map_or(1, |(_, count)| count);
    let (kind, size) = d.kind()?;
    ensure!(count * size <= 16, InvalidPtx, "a vector of more than 16 bytes");
    Ok((d.space(), count, kind, size))
}

/// Takes the cache policy that ends an instruction with `.L2::cache_hint`.
pub(super) fn ignore_cache_policy(d: &mut Decoder) -> Result<()> {
    if d.take("L2::cache_hint") {
        d.source()?;
    }
    Ok(())
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

pub(super) fn load(d: &mut Decoder) -> Result<Action> {
    let (space, count, kind, size) = transfer(d)?;
    let (to, address, signed) = (d.destinations(count)?, d.address()?, kind.starts_with('s'));
    ignore_cache_policy(d)?;
    action(move |step| {
        let (addresses, mut loaded) = (address.in_lanes(step), [[0; 16]; 32]);
        for lane in lanes_of(step.lanes) {
            step.load(space, addresses[lane], lane, &mut loaded[lane][..count * size])?;
        }
        for (at, &slot) in to.iter().enumerate() {
            step.write(
                slot,
                loaded.map(|bytes| extend((u128::from_le_bytes(bytes) >> (8 * size * at)) as u64, size, signed)),
            );
        }
        Ok(())
    })
}

pub(super) fn store(d: &mut Decoder) -> Result<Action> {
    let (space, count, _, size) = transfer(d)?;
    let (address, from) = (d.address()?, d.sources(count)?);
    ignore_cache_policy(d)?;
    action(move |step| {
        let (addresses, mut vectors) = (address.in_lanes(step), [0_u128; 32]);
        for (at, &slot) in from.iter().enumerate() {
            for (vector, bits) in vectors.iter_mut().zip(step.read(slot)) {
                *vector |= u128::from(extend(bits, size, false)) << (8 * size * at);
            }
        }
        for lane in lanes_of(step.lanes) {
            let bytes = step.bytes(space, addresses[lane], count * size, lane, Access::Write)?;
            bytes.copy_from_slice(&vectors[lane].to_le_bytes()[..count * size]);
        }
        Ok(())
    })
}

pub(super) fn atomic(d: &mut Decoder) -> Result<Action> {
    d.take("relaxed");
    let operation = d.require_one_of(&["add", "and", "or", "xor", "exch", "min", "max"])?;
    let (space, _, kind, size) = transfer(d)?;
    let update: fn(u64, u64) -> u64 = match (operation, kind) {
        ("add", "f32") => |a, b| (f32::from_bits(a as u32) + f32::from_bits(b as u32)).to_bits().into(),
        ("add", "u32" | "s32" | "u64") => u64::wrapping_add,
        ("and", _) => |a, b| a & b,
        ("or", _) => |a, b| a | b,
        ("xor", _) => |a, b| a ^ b,
        ("exch", _) => |_, b| b,
        ("min", "u32" | "s32" | "s64") => |a, b| (a as i64).min(b as i64) as u64,
        ("max", "u32" | "s32" | "s64") => |a, b| (a as i64).max(b as i64) as u64,
        _ => return Err(d.unknown()),
    };
    let to = if d.mnemonic == "atom" { Some(d.destination()?) } else { None };
    let (address, operand, signed) = (d.address()?, d.source()?, kind.starts_with('s'));
    action(move |step| {
        let (addresses, operands, mut old) = (address.in_lanes(step), step.read(operand), [0; 32]);
        for lane in lanes_of(step.lanes) {
            let bytes = step.bytes(space, addresses[lane], size, lane, Access::Atomic)?;
            old[lane] = extend(little_endian(bytes), size, signed);
            bytes.copy_from_slice(&update(old[lane], extend(operands[lane], size, signed)).to_le_bytes()[..size]);
        }
        if let Some(to) = to {
            step.write(to, old);
        }
        Ok(())
    })
}

pub(super) fn cvta(d: &mut Decoder) -> Result<Action> {
    d.require(&["u64"])?;
    let window = d.space().window();
    let shift = if d.take("to") { window.wrapping_neg() } else { window };
    d.unary(move |address: u64| address.wrapping_add(shift))
}

pub(super) fn mapa(d: &mut Decoder) -> Result<Action> {
    d.take("shared::cluster");
    d.kind()?;
    d.binary(|address: u64, rank: u32| address & !(0xff << RANK_SHIFT) | u64::from(rank) << RANK_SHIFT)
}

/// The bytes move at once, but count as being written until a wait finishes their group.
pub(super) fn copy_async(d: &mut Decoder) -> Result<Action> {
    if d.take("commit_group") {
        return commit_group(Queue::Copy);
    }
    if d.take("wait_group") {
        return wait_group(d, Queue::Copy);
    }
    if d.take("wait_all") {
        return action(|step| {
            step.warp.timeline.commit(Queue::Copy);
            step.warp.timeline.wait(Queue::Copy, 0);
            Ok(())
        });
    }
    d.ignore_scope_and_hints();
    d.require_space(Space::Shared)?;
    d.require_space(Space::Global)?;
    let (to, from, size) = (d.address()?, d.address()?, d.literal()?);
    ensure!([4, 8, 16].contains(&size), InvalidPtx, "cp.async of {size} bytes");
    let (present, size) = (d.source_or(size)?, size as usize);
    action(move |step| {
        let (to, from, present) = (to.in_lanes(step), from.in_lanes(step), step.read::<u32>(present));
        let group = step.warp.timeline.enqueue(Queue::Copy);
        for lane in lanes_of(step.lanes) {
            let (present, mut bytes) = (present[lane] as usize, [0; 16]);
            ensure!(present <= size, Undefined, "cp.async reads {present} of {size} bytes");
            let aligned =
                to[lane].is_multiple_of(size as u64) && (present == 0 || from[lane].is_multiple_of(size as u64));
            ensure!(aligned, Misaligned, "{size} bytes from {:#x} to {:#x} in lane {lane}", from[lane], to[lane]);
            if present > 0 {
                bytes[..present].copy_from_slice(step.global(from[lane], present, false)?);
            }
            step.shared(to[lane] as u32, size, Access::Write, group, 1 << lane)?.copy_from_slice(&bytes[..size]);
        }
        Ok(())
    })
}
