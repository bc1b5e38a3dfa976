//! Instructions that exchange registers within a warp.

use super::decoder::Decoder;
use super::{Action, action};
use crate::fault::Result;
use crate::machine::lanes_of;

pub(super) fn shuffle(d: &mut Decoder) -> Result<Action> {
    // The lane to read, from the reader, the operand and the mask of bits that pick the segment.
    let mode = d.require_one_of(&["up", "down", "bfly", "idx"])?;
    let pick: fn(i32, i32, i32) -> i32 = match mode {
        "up" => |lane, by, _| lane - by,
        "down" => |lane, by, _| lane + by,
        "bfly" => |lane, by, _| lane ^ by,
        _ => |lane, index, segment| lane & segment | index & !segment,
    };
    let upward = mode == "up";
    d.require(&["b32"])?;
    let ((to, valid), value, operand, bounds) = (d.destination_pair()?, d.source()?, d.source()?, d.source()?);
    d.members()?;
    action(move |step| {
        let (values, operand, bounds) = (step.read::<u32>(value), step.read::<i32>(operand), step.read::<i32>(bounds));
        let sources: [Option<usize>; 32] = std::array::from_fn(|lane| {
            let segment = bounds[lane] >> 8 & 31;
            let limit = lane as i32 & segment | bounds[lane] & 31 & !segment;
            let source = pick(lane as i32, operand[lane] & 31, segment);
            (if upward { source >= limit } else { source <= limit }).then_some(source as usize)
        });
        // A lane that takes no part gives an undefined value.
        let read = |source: usize| if step.lanes >> source & 1 == 1 { values[source] } else { u32::MAX };
        step.write(to, std::array::from_fn(|lane| read(sources[lane].unwrap_or(lane))));
        if let Some(valid) = valid {
            step.write(valid, sources.map(|source| source.is_some()));
        }
        Ok(())
    })
}

pub(super) fn vote(d: &mut Decoder) -> Result<Action> {
    let tally: fn(u32, u32) -> u32 = match d.require_one_of(&["all", "any", "ballot"])? {
        "all" => |ayes, members| (ayes == members).into(),
        "any" => |ayes, _| (ayes != 0).into(),
        _ => |ayes, _| ayes,
    };
    d.kind()?;
    let (to, (predicate, negated), members) = (d.destination()?, d.predicate()?, d.members()?);
    action(move |step| {
        let ayes = step.warp.registers.ballot(predicate) ^ if negated { u32::MAX } else { 0 };
        let voters = step.read::<u32>(members).map(|members| members & step.lanes);
        step.write(to, voters.map(|voters| tally(ayes & voters, voters)));
        Ok(())
    })
}

pub(super) fn reduce(d: &mut Decoder) -> Result<Action> {
    let combine: fn(u32, u32) -> u32 = match (d.require_one_of(&["add", "min", "max", "or"])?, d.kind()?.0) {
        ("add", "u32" | "s32") => u32::wrapping_add,
        ("min", "u32") => u32::min,
        ("max", "u32") => u32::max,
        ("or", "b32") => |a, b| a | b,
        _ => return Err(d.unknown()),
    };
    let to = d.destination()?;
    let value = d.source()?;
    d.members()?;
    action(move |step| {
        let values = step.read::<u32>(value);
        let result = lanes_of(step.lanes).map(|lane| values[lane]).reduce(combine).unwrap_or(0);
        step.write(to, [result; 32]);
        Ok(())
    })
}

pub(super) fn elect(d: &mut Decoder) -> Result<Action> {
    let (to, elected) = d.destination_pair()?;
    let elected = elected.ok_or_else(|| d.unknown())?;
    d.members()?;
    action(move |step| {
        let leader = step.lanes.trailing_zeros();
        step.write(to, [leader; 32]);
        step.write(elected, std::array::from_fn(|lane| lane as u32 == leader));
        Ok(())
    })
}
