//! Decodes a statement with a [`Change`] made to it.

use super::decoder::Decoder;
use super::symbols::Symbols;
use super::{Instruction, flow};
use crate::fault::Result;
use crate::mutation::Change;
use crate::ptx::{Operand, Statement};

pub(super) fn decode(statement: &Statement, symbols: &mut Symbols, change: Change) -> Result<Instruction> {
    let mut changed = statement.clone();
    let alter: Box<dyn Fn(u32) -> u32 + Send + Sync> = match (change, &statement.operands[..]) {
        (Change::OtherParity, _) => Box::new(|parity| parity ^ 1),
        (Change::Count(more), _) => Box::new(move |count| count.wrapping_add_signed(more)),
        (Change::OneMorePending, [Operand::Literal(pending)]) => {
            changed.operands = vec![Operand::Literal(pending + 1)];
            return Decoder::decode(&changed, symbols);
        }
        (_, operands) => {
            let result =
                if statement.opcode.contains("try_wait") { operands[0].clone() } else { Operand::Name("_".into()) };
            (changed.opcode, changed.operands) = ("mov.pred".into(), vec![result, Operand::Literal(1)]);
            return Decoder::decode(&changed, symbols);
        }
    };
    // The parity or the count follows the barrier's address.
    let instruction = Decoder::decode(statement, symbols)?;
    let (action, slot) = (instruction.action, instruction.reads[1]);
    let action = flow(move |step| {
        let given = step.read::<u32>(slot);
        step.write(slot, given.map(&alter));
        let flow = action(step);
        step.write(slot, given);
        flow
    })?;
    Ok(Instruction { action, ..instruction })
}
