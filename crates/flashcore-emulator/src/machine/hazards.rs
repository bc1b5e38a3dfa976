//! The rules for registers that `wgmma` uses.
//!
//! A `wgmma` is computed when it is issued, but its registers count as in flight until a wait finishes its group.
//! A `mov` only renames, since ptxas coalesces it: its destination takes on the state of its source.

use super::Slot;
use crate::fault::{Result, ensure};
use crate::isa::{Instruction, RegisterUse};

#[derive(Clone, Copy, Default)]
struct State {
    /// The last group that accumulates into the register.
    written_by: u32,
    /// The last group that reads it as its A operand.
    read_by: u32,
    /// The number of the fence that must come before a `wgmma` may use it.
    fence_due: u32,
}

pub(crate) struct Hazards {
    rows: Vec<State>,
    fences: u32,
}

impl Hazards {
    /// With no rows nothing is tracked, which suits kernels without `wgmma`.
    pub fn new(rows: usize) -> Self {
        Self { rows: vec![State::default(); rows], fences: 0 }
    }

    pub fn fence(&mut self) {
        self.fences += 1;
    }

    pub fn check(&mut self, instruction: &Instruction, finished: u32) -> Result<()> {
        match instruction.register_use {
            _ if self.rows.is_empty() => {}
            RegisterUse::Wgmma => {}
            RegisterUse::Rename => {
                self.rows[instruction.writes[0].row as usize] = self.rows[instruction.reads[0].row as usize];
            }
            RegisterUse::Ordinary => {
                for slot in &instruction.reads {
                    let settled = self.rows[slot.row as usize].written_by <= finished;
                    ensure!(settled, Undefined, "an accumulator is read while its wgmma is in flight");
                }
                for slot in &instruction.writes {
                    let state = &mut self.rows[slot.row as usize];
                    let settled = state.written_by.max(state.read_by) <= finished;
                    ensure!(settled, Undefined, "a register is written while a wgmma that uses it is in flight");
                    state.fence_due = self.fences + 1;
                }
            }
        }
        Ok(())
    }

    pub fn issue(&mut self, accumulators: &[Slot], operands: &[Slot], group: u32, finished: u32) -> Result<()> {
        for slot in accumulators.iter().chain(operands) {
            let fenced = self.fences >= self.rows[slot.row as usize].fence_due.max(1);
            ensure!(fenced, Undefined, "no wgmma.fence between a write to a register and the wgmma that uses it");
        }
        for slot in operands {
            let state = &mut self.rows[slot.row as usize];
            ensure!(state.written_by <= finished, Undefined, "an accumulator in flight is used as operand A");
            state.read_by = group;
        }
        accumulators.iter().for_each(|slot| self.rows[slot.row as usize].written_by = group);
        Ok(())
    }
}
