//! How the CPU takes a routine through its registers. Each node is worked out only as often as it varies: once in a
//! call, once for a vector of rows, once for a tile's keys, or for every score.

use super::node::{BY_KEY, BY_ROW, Node, Op, variations};

/// Where a value lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Register {
    /// One vector.
    Single(usize),
    /// A value for each key of a tile.
    Keys(usize),
    /// A value for each score.
    Full(usize),
    /// The caller's scores, and where it wants the result.
    Input,
    Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Step {
    pub op: Op,
    pub immediate: u32,
    pub result: Register,
    /// Those that it does not have repeat its result.
    pub operands: [Register; 3],
}

/// Its stages, in order. A node's single vector has the node's own number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Schedule {
    pub once: Vec<Step>,
    /// The results of those that later stages read.
    pub constants: Vec<usize>,
    /// Those for the rows and for the keys.
    pub outer: Vec<Step>,
    /// Each copies a register of keys to a full one.
    pub spreads: Vec<[usize; 2]>,
    pub inner: Vec<Step>,
    pub singles: usize,
    pub key_registers: usize,
    pub full_registers: usize,
}

impl Schedule {
    /// The last node is the result.
    pub fn new(nodes: &[Node]) -> Self {
        let mut nodes = nodes.to_vec();
        let mut varies = variations(&nodes);
        let last = nodes.len() - 1;
        let is_inner = |varies: u8| varies & (BY_ROW | BY_KEY) == BY_ROW | BY_KEY;
        if !is_inner(varies[last]) || nodes[last].op == Op::Score {
            nodes.push(Node::new(Op::Copy, &[last as u16], 0));
            varies.push(BY_ROW | BY_KEY);
        }

        let mut schedule = Self { singles: nodes.len(), ..Self::default() };
        let mut registers = vec![Register::Input; nodes.len()];
        let mut last_inner_use = vec![None; nodes.len()];
        for (id, node) in nodes.iter().enumerate() {
            for operand in node.operands() {
                if varies[operand] == 0 && varies[id] != 0 && !schedule.constants.contains(&operand) {
                    schedule.constants.push(operand);
                }
                if is_inner(varies[id]) {
                    last_inner_use[operand] = Some(id);
                }
            }
            if is_inner(varies[id]) {
                continue;
            }
            registers[id] = Register::Single(id);
            if varies[id] == BY_KEY {
                registers[id] = Register::Keys(schedule.key_registers);
                schedule.key_registers += 1;
            }
            let stage = if varies[id] == 0 { &mut schedule.once } else { &mut schedule.outer };
            stage.push(step(node, registers[id], &registers));
        }

        for (register, _) in registers.iter_mut().zip(&last_inner_use).filter(|(_, last_use)| last_use.is_some()) {
            if let Register::Keys(keys) = *register {
                schedule.spreads.push([keys, schedule.full_registers]);
                *register = Register::Full(schedule.full_registers);
                schedule.full_registers += 1;
            }
        }
        // A full register is taken again after its last use, so that they stay in L1.
        let mut free = Vec::new();
        for (id, node) in nodes.iter().enumerate().filter(|&(id, node)| is_inner(varies[id]) && node.op != Op::Score) {
            for operand in node.operands().filter(|&operand| last_inner_use[operand] == Some(id)) {
                if matches!(registers[operand], Register::Full(_)) && !free.contains(&registers[operand]) {
                    free.push(registers[operand]);
                }
            }
            registers[id] = if id + 1 == nodes.len() { Register::Output } else { schedule.full_register(&mut free) };
            schedule.inner.push(step(node, registers[id], &registers));
        }
        schedule
    }

    fn full_register(&mut self, free: &mut Vec<Register>) -> Register {
        free.pop().unwrap_or_else(|| {
            self.full_registers += 1;
            Register::Full(self.full_registers - 1)
        })
    }
}

fn step(node: &Node, result: Register, registers: &[Register]) -> Step {
    let mut operands = [result; 3];
    for (register, operand) in operands.iter_mut().zip(node.operands()) {
        *register = registers[operand];
    }
    Step { op: node.op, immediate: node.immediate, result, operands }
}
