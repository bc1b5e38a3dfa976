//! Decodes a statement with a [`Change`] made to it.

use super::decoder::Decoder;
use super::symbols::Symbols;
use super::{Flow, Instruction, flow};
use crate::fault::Result;
use crate::mutation::Change;
use crate::ptx::{Operand, Statement};

pub(super) fn decode(statement: &Statement, symbols: &mut Symbols, change: Change) -> Result<Instruction> {
    let changed = match change {
        Change::Remove if statement.opcode.starts_with("ld.") => return satisfied_poll(statement, symbols),
        Change::Remove => removed(statement),
        Change::OneMorePending => with_one_more_pending(statement),
        Change::OtherParity => return with_altered_operand(statement, symbols, |parity| parity ^ 1),
        Change::Count(more) => {
            return with_altered_operand(statement, symbols, move |count| count.wrapping_add_signed(more));
        }
        Change::ReadsOnly => reworded(statement, &[("wait_group", "wait_group.read")]),
        Change::NoAcquire => reworded(statement, &[("acquire", "relaxed"), ("acq_rel", "release")]),
        Change::NoRelease => reworded(statement, &[("release", "relaxed"), ("acq_rel", "acquire")]),
        Change::BlockScope => reworded(statement, &[("gpu", "cta"), ("gl", "cta"), ("sys", "cta")]),
    };
    Decoder::decode(&changed, symbols)
}

/// Each pair is a modifier, and what takes its place.
fn reworded(statement: &Statement, replacements: &[(&str, &str)]) -> Statement {
    let mut words = Vec::new();
    for word in statement.opcode.split('.') {
        words.push(replacements.iter().find(|(old, _)| *old == word).map_or(word, |(_, new)| new));
    }
    Statement { opcode: words.join("."), ..statement.clone() }
}

fn removed(statement: &Statement) -> Statement {
    let has_result = statement.opcode.contains("try_wait");
    let result = if has_result { statement.operands[0].clone() } else { Operand::Name("_".into()) };
    Statement { opcode: "mov.pred".into(), operands: vec![result, Operand::Literal(1)], ..statement.clone() }
}

fn with_one_more_pending(statement: &Statement) -> Statement {
    let mut changed = statement.clone();
    if let [Operand::Literal(pending)] = &mut changed.operands[..] {
        *pending += 1;
    }
    changed
}

/// The parity or the count follows the barrier's address.
fn with_altered_operand(
    statement: &Statement,
    symbols: &mut Symbols,
    alter: impl Fn(u32) -> u32 + Send + Sync + 'static,
) -> Result<Instruction> {
    let instruction = Decoder::decode(statement, symbols)?;
    let original = instruction.action;
    let slot = instruction.reads[1];
    let action = flow(move |step| {
        let given = step.read::<u32>(slot);
        step.write(slot, given.map(&alter));
        let next = original(step);
        step.write(slot, given);
        next
    })?;
    Ok(Instruction { action, ..instruction })
}

/// Gives a count that is at least any turn. It still polls, so that a loop which wants an exact count is a deadlock.
fn satisfied_poll(statement: &Statement, symbols: &mut Symbols) -> Result<Instruction> {
    let instruction = Decoder::decode(&reworded(statement, &[("acquire", "relaxed")]), symbols)?;
    let original = instruction.action;
    let result = instruction.writes[0];
    let action = flow(move |step| {
        let next = original(step)?;
        if next != Flow::Stall {
            step.write(result, [i32::MAX; 32]);
        }
        Ok(next)
    })?;
    Ok(Instruction { action, ..instruction })
}
