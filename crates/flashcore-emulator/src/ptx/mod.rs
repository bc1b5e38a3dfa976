//! PTX text as a syntax tree. What instructions mean is `isa`'s job.

mod lexer;
mod parser;

use std::collections::HashMap;

pub(crate) use parser::parse;

#[derive(Default)]
pub(crate) struct Source {
    pub target: String,
    pub shared: Vec<Variable>,
    /// The name of each global variable, and its bytes as text.
    pub globals: Vec<(String, String)>,
    pub entries: Vec<Entry>,
    pub files: HashMap<i64, String>,
}

#[derive(Default)]
pub(crate) struct Entry {
    pub name: String,
    pub parameters: Vec<Variable>,
    pub shared: Vec<Variable>,
    pub local: Vec<Variable>,
    /// Performance directives such as `.maxntid`, with their numbers.
    pub directives: HashMap<String, Vec<u32>>,
    pub scopes: Vec<Scope>,
    pub statements: Vec<Statement>,
}

#[derive(Clone)]
pub(crate) struct Variable {
    pub name: String,
    pub align: u32,
    /// `None` for an array without a size: dynamic shared memory.
    pub bytes: Option<u32>,
}

/// The names that one pair of braces declares.
#[derive(Default)]
pub(crate) struct Scope {
    pub parent: Option<usize>,
    /// The width in bytes of each register.
    pub registers: HashMap<String, u32>,
    pub labels: HashMap<String, usize>,
}

#[derive(Clone)]
pub(crate) struct Statement {
    pub guard: Option<Operand>,
    pub opcode: String,
    pub operands: Vec<Operand>,
    pub scope: usize,
    pub line: u32,
    /// File and line in the CUDA source, then those of each call that it was inlined into.
    pub origin: Vec<(i64, i64)>,
}

#[derive(Clone, Debug)]
pub(crate) enum Operand {
    Name(String),
    /// An integer, or the bits of a floating-point literal.
    Literal(i64),
    Not(Box<Operand>),
    Sum(Box<Operand>, i64),
    Pair(Box<Operand>, Box<Operand>),
    Vector(Vec<Operand>),
    /// The items between square brackets.
    Address(Vec<Operand>),
}

pub(crate) fn type_bytes(name: &str) -> Option<u32> {
    match name {
        "pred" | "b8" | "u8" | "s8" | "e4m3" | "e5m2" => Some(1),
        "b16" | "u16" | "s16" | "f16" | "bf16" | "e4m3x2" | "e5m2x2" => Some(2),
        "b32" | "u32" | "s32" | "f32" | "f16x2" | "bf16x2" => Some(4),
        "b64" | "u64" | "s64" | "f64" => Some(8),
        _ => None,
    }
}
