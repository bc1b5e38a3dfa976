//! How the CPU takes a routine through its registers. Each node is worked out only as often as it varies: once in a
//! call, once for a vector of rows, once for a tile's keys, once for each diagonal, or for every score.

use super::diagonals::follow_distance;
use super::node::{BY_KEY, BY_ROW, MAX_OPERANDS, Node, Op, variations};

/// What the first registers of diagonals hold.
const PLACES: [Op; 3] = [Op::Head, Op::Query, Op::Key];

/// Where a value lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Register {
    /// One vector.
    Single(usize),
    /// A value for each key of a tile.
    Keys(usize),
    /// A value for each diagonal. The first three are those of the head, the query and the key.
    Diagonals(usize),
    /// The same, as each score sees it.
    Sliding(usize),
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
    pub operands: [Register; MAX_OPERANDS],
}

/// Its stages, in order. A node's single vector has the node's own number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Schedule {
    pub once: Vec<Step>,
    /// The results of those that later stages read.
    pub constants: Vec<usize>,
    /// Those for the diagonals, the rows and the keys.
    pub outer: Vec<Step>,
    /// Each copies a register of keys to a full one.
    pub spreads: Vec<[usize; 2]>,
    pub inner: Vec<Step>,
    pub singles: usize,
    pub key_registers: usize,
    pub diagonal_registers: usize,
    pub full_registers: usize,
}

impl Schedule {
    /// The last node is the result.
    pub fn new(nodes: &[Node]) -> Self {
        Self::with_diagonals(nodes, vec![false; nodes.len()])
    }

    pub fn by_diagonals(nodes: &[Node]) -> Option<Self> {
        let follows_distance = follow_distance(nodes);
        if follows_distance.contains(&true) { Some(Self::with_diagonals(nodes, follows_distance)) } else { None }
    }

    fn with_diagonals(nodes: &[Node], mut is_diagonal: Vec<bool>) -> Self {
        let mut nodes = nodes.to_vec();
        let mut varies = variations(&nodes);
        let last = nodes.len() - 1;
        let is_for_each_score = |varies: u8| varies & (BY_ROW | BY_KEY) == BY_ROW | BY_KEY;
        if !is_for_each_score(varies[last]) || is_diagonal[last] || nodes[last].op == Op::Score {
            nodes.push(Node::new(Op::Copy, &[last as u16], 0));
            varies.push(BY_ROW | BY_KEY);
            is_diagonal.push(false);
        }
        let is_inner = |id: usize| is_for_each_score(varies[id]) && !is_diagonal[id];

        let mut schedule = Self { singles: nodes.len(), ..Self::default() };
        let mut registers = schedule.add_diagonal_steps(&nodes, &varies, &is_diagonal);
        let mut last_inner_use = vec![None; nodes.len()];
        for (id, node) in nodes.iter().enumerate() {
            for operand in node.operands() {
                if varies[operand] == 0 && varies[id] != 0 && !schedule.constants.contains(&operand) {
                    schedule.constants.push(operand);
                }
                if is_inner(id) {
                    last_inner_use[operand] = Some(id);
                }
            }
            if is_for_each_score(varies[id]) {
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
        for (id, node) in nodes.iter().enumerate().filter(|&(id, node)| is_inner(id) && node.op != Op::Score) {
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

    /// Returns the registers in which scores find the diagonal nodes. All other nodes are left as the input.
    fn add_diagonal_steps(&mut self, nodes: &[Node], varies: &[u8], is_diagonal: &[bool]) -> Vec<Register> {
        let mut for_scores = vec![Register::Input; nodes.len()];
        if !is_diagonal.contains(&true) {
            return for_scores;
        }
        let mut is_needed = is_diagonal.to_vec();
        for (id, node) in nodes.iter().enumerate().rev() {
            if is_needed[id] {
                node.operands().for_each(|operand| is_needed[operand] = true);
            }
        }
        self.diagonal_registers = PLACES.len();
        let mut registers: Vec<Register> = (0..nodes.len()).map(Register::Single).collect();
        for (id, node) in nodes.iter().enumerate().filter(|&(id, _)| is_needed[id] && varies[id] != 0) {
            if let Some(given) = PLACES.iter().position(|&place| place == node.op) {
                registers[id] = Register::Diagonals(given);
                continue;
            }
            registers[id] = Register::Diagonals(self.diagonal_registers);
            if is_diagonal[id] {
                for_scores[id] = Register::Sliding(self.diagonal_registers);
            }
            self.diagonal_registers += 1;
            self.outer.push(step(node, registers[id], &registers));
        }
        for_scores
    }

    fn full_register(&mut self, free: &mut Vec<Register>) -> Register {
        free.pop().unwrap_or_else(|| {
            self.full_registers += 1;
            Register::Full(self.full_registers - 1)
        })
    }
}

fn step(node: &Node, result: Register, registers: &[Register]) -> Step {
    let mut operands = [result; MAX_OPERANDS];
    for (register, operand) in operands.iter_mut().zip(node.operands()) {
        *register = registers[operand];
    }
    Step { op: node.op, immediate: node.immediate, result, operands }
}
