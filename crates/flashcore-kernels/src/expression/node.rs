//! The operations of an expression, and a graph of them. Every value is 32 bits: an f32, an i32, a truth as 0 or 1,
//! or one word of an i64.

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
    LoadLow,
    LoadHigh,
    /// No slope passes through it.
    Copy,
    ToFloat,
    ToInt,
    /// The word that its immediate names.
    ToLong,
    IntAbs,
    Abs,
    Negate,
    Floor,
    Round,
    RoundToF16,
    RoundToBF16,
    Sqrt,
    Exp,
    Exp2,
    Log,
    Log2,
    Log10,
    Tanh,
    Sigmoid,
    PrincipalAngle,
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
    // These two take the words of an i64.
    LongToFloat,
    Saturate,
    Add,
    Sub,
    Mul,
    Div,
    /// C's `fmod`, whose quotient is rounded towards zero.
    Fmod,
    Pow,
    // At a tie these two have the first operand's slope, unless the immediate is `SHARES_TIES`.
    Min,
    Max,
    Less,
    AtMost,
    Equal,
    // With three.
    Select,
    // With four: the words of two i64. Each gives the word of its result that its immediate names.
    LongAdd,
    LongSub,
    LongMul,
    LongDiv,
    LongPow,
    LongLess,
}

pub(super) const MAX_OPERANDS: usize = 4;
pub(super) const LOW_WORD: u32 = 0;
pub(super) const HIGH_WORD: u32 = 1;
pub(super) const SHARES_TIES: u32 = 1;

impl Op {
    fn arity(self) -> usize {
        let firsts = [Self::LoadF16, Self::IntAdd, Self::Select, Self::LongAdd];
        firsts.into_iter().filter(|&first| self as u8 >= first as u8).count()
    }

    pub fn loads_float(self) -> bool {
        matches!(self, Self::LoadF16 | Self::LoadBF16 | Self::LoadF32)
    }

    pub fn loads(self) -> bool {
        self.loads_float() || matches!(self, Self::LoadInt | Self::LoadBool | Self::LoadLow | Self::LoadHigh)
    }

    /// Whether the last bit of a float that it is given can change its result by a whole step.
    pub fn decides(self) -> bool {
        let rounds = matches!(self, Self::Floor | Self::Round | Self::RoundToF16 | Self::RoundToBF16);
        let wraps = matches!(self, Self::Fmod | Self::PrincipalAngle);
        rounds || wraps || matches!(self, Self::ToInt | Self::ToLong | Self::Less | Self::AtMost | Self::Equal)
    }
}

/// A node's place in its graph. Its operands come before it.
pub(super) type Id = u16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Node {
    pub op: Op,
    /// Those that it does not have are 0.
    pub all_operands: [Id; MAX_OPERANDS],
    pub immediate: u32,
}

impl Node {
    pub fn new(op: Op, operands: &[Id], immediate: u32) -> Self {
        let mut all_operands = [0; MAX_OPERANDS];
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
