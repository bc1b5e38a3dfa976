//! The operations of an expression, and a graph of them. Every value is 32 bits: an f32, an i32, or a truth as 0 or 1.

use std::collections::HashMap;

/// Numbered as in `evaluate.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub(super) enum Op {
    // With no operand. The last four take their bits, or their place among the captured words, from the immediate.
    Score,
    Sequence,
    Head,
    Query,
    Key,
    IntLiteral,
    FloatLiteral,
    IntWord,
    FloatWord,
    // With one. A load takes an offset, and its table from the immediate.
    LoadF16,
    LoadBF16,
    LoadF32,
    LoadInt,
    LoadBool,
    Copy,
    ToFloat,
    ToInt,
    IntAbs,
    Abs,
    Negate,
    Floor,
    Sqrt,
    Exp,
    Log,
    Tanh,
    Sigmoid,
    // With two.
    IntAdd,
    IntSub,
    IntMul,
    IntDiv,
    IntRem,
    IntMin,
    IntMax,
    And,
    Or,
    Xor,
    IntLess,
    IntAtMost,
    IntEqual,
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
    Less,
    AtMost,
    Equal,
    // With three.
    Select,
}

impl Op {
    fn arity(self) -> usize {
        [Self::LoadF16, Self::IntAdd, Self::Select].into_iter().filter(|&first| self as u8 >= first as u8).count()
    }

    pub fn loads_float(self) -> bool {
        matches!(self, Self::LoadF16 | Self::LoadBF16 | Self::LoadF32)
    }

    pub fn loads(self) -> bool {
        self.loads_float() || matches!(self, Self::LoadInt | Self::LoadBool)
    }

    /// Whether the last bit of a float that it is given can change its result by a whole step.
    pub fn decides(self) -> bool {
        matches!(self, Self::ToInt | Self::Floor | Self::Less | Self::AtMost | Self::Equal)
    }
}

/// A node's place in its graph. Its operands come before it.
pub(super) type Id = u16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Node {
    pub op: Op,
    /// Those that it does not have are 0.
    pub all_operands: [Id; 3],
    pub immediate: u32,
}

impl Node {
    pub fn new(op: Op, operands: &[Id], immediate: u32) -> Self {
        let mut all_operands = [0; 3];
        all_operands[..op.arity()].copy_from_slice(operands);
        Self { op, all_operands, immediate }
    }

    pub fn operands(&self) -> impl Iterator<Item = usize> {
        self.all_operands[..self.op.arity()].iter().map(|&operand| usize::from(operand))
    }
}

/// What a value varies with, as a set of bits. With none it is the same throughout a call.
pub(super) type Varies = u8;
pub(super) const BY_ROW: Varies = 1;
pub(super) const BY_KEY: Varies = 2;
pub(super) const BY_SCORE: Varies = 4;

pub(super) fn variations(nodes: &[Node]) -> Vec<Varies> {
    let mut found: Vec<Varies> = Vec::with_capacity(nodes.len());
    for node in nodes {
        found.push(match node.op {
            Op::Score => BY_ROW | BY_KEY | BY_SCORE,
            Op::Sequence | Op::Head | Op::Query => BY_ROW,
            Op::Key => BY_KEY,
            _ => node.operands().fold(0, |all, operand| all | found[operand]),
        });
    }
    found
}

/// It holds each distinct node once.
#[derive(Clone, Debug, Default)]
pub(super) struct Graph {
    pub nodes: Vec<Node>,
    ids: HashMap<Node, Id>,
}

impl Graph {
    pub fn add(&mut self, node: Node) -> Id {
        *self.ids.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            Id::try_from(self.nodes.len() - 1).expect("the limits keep a graph and its derivatives this small")
        })
    }

    pub fn apply(&mut self, op: Op, operands: &[Id]) -> Id {
        self.add(Node::new(op, operands, 0))
    }

    pub fn float(&mut self, value: f32) -> Id {
        self.add(Node::new(Op::FloatLiteral, &[], value.to_bits()))
    }

    /// Whether each node up to `root` goes into it.
    pub fn needed_by(&self, root: Id) -> Vec<bool> {
        let mut is_needed = vec![false; usize::from(root) + 1];
        is_needed[usize::from(root)] = true;
        for id in (0..is_needed.len()).rev() {
            if is_needed[id] {
                self.nodes[id].operands().for_each(|operand| is_needed[operand] = true);
            }
        }
        is_needed
    }
}
