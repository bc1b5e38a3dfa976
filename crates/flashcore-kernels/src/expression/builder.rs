//! Gathers the nodes of a pair of rules, and holds them to the limits.

use std::cell::{OnceCell, RefCell};

use flashcore_runtime::check::invalid;
use flashcore_runtime::{DType, Mistake, Result};

use super::node::{Id, Node, Op};
use super::program::{
    Draft, MAX_AXES, MAX_SCALARS, MAX_TABLES, Program, Rules, SharedRules, TableType, last_index_word, stride_word,
};
use super::values::{Bool, Float, Int, Table, Value};

/// A GPU's kernel holds a copy of a rule for each of a thread's scores, so these bound the time that it takes to compile.
const MAX_OPERATIONS: usize = 256;
const MAX_DEPTH: usize = 128;

/// Writes a score rule and a mask rule as expressions of the sequence, the head, the query and the key.
///
/// Rules may have 256 distinct operations, nested 128 deep, and capture 8 tables and 32 scalars. A mistake is reported
/// by [`Self::build`].
///
/// ```
/// # use flashcore_kernels::rules::RuleBuilder;
/// # use flashcore_runtime::DType;
/// let rule = RuleBuilder::new();
/// let slopes = rule.table(DType::F32, 1);
/// let window = rule.int_scalar();
/// let distance = rule.query() - rule.key();
/// let score = rule.score() - slopes.float_at(&[rule.head()]) * distance.to_float();
/// let mask = distance.at_least(0) & distance.at_most(window);
/// let rules = rule.build(Some(score), Some(mask))?;
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct RuleBuilder {
    draft: RefCell<Draft>,
    depths: RefCell<Vec<usize>>,
    /// What was expected and what was found, at the first mistake.
    mistake: OnceCell<(String, String)>,
}

impl RuleBuilder {
    /// One with nothing in it.
    pub fn new() -> Self {
        Self::default()
    }

    /// The scaled dot product, after any soft cap and ALiBi. Only a score rule may use it.
    pub fn score(&self) -> Float<'_> {
        Float(self.node(Op::Score, &[], 0))
    }

    /// The sequence's number in the batch.
    pub fn sequence(&self) -> Int<'_> {
        Int(self.node(Op::Sequence, &[], 0))
    }

    /// The query's head.
    pub fn head(&self) -> Int<'_> {
        Int(self.node(Op::Head, &[], 0))
    }

    /// The query's number among those of its sequence in this call, as a mask's rows count. Beside a cache, add each
    /// sequence's offset from a table.
    pub fn query(&self) -> Int<'_> {
        Int(self.node(Op::Query, &[], 0))
    }

    /// The key's number in its sequence, as a mask's columns count.
    pub fn key(&self) -> Int<'_> {
        Int(self.node(Op::Key, &[], 0))
    }

    /// A constant, which is compiled in. Operators also take plain numbers.
    pub fn int(&self, value: i32) -> Int<'_> {
        Int(self.node(Op::IntLiteral, &[], value as u32))
    }

    /// As [`Self::int`].
    pub fn float(&self, value: f32) -> Float<'_> {
        Float(self.node(Op::FloatLiteral, &[], value.to_bits()))
    }

    /// As [`Self::int`].
    pub fn bool(&self, value: bool) -> Bool<'_> {
        Bool(self.int(value.into()).0)
    }

    /// The next of the scalars that each call gives in its [`Captures`](super::Captures).
    pub fn int_scalar(&self) -> Int<'_> {
        Int(self.scalar(Op::IntWord, DType::I32))
    }

    /// As [`Self::int_scalar`].
    pub fn float_scalar(&self) -> Float<'_> {
        Float(self.scalar(Op::FloatWord, DType::F32))
    }

    /// The next of the tensors that each call gives in its [`Captures`](super::Captures). It has up to four axes, of
    /// f16, bf16, f32, i32 or bool.
    pub fn table(&self, dtype: DType, axes: usize) -> Table<'_> {
        self.declare(TableType { dtype, axes, is_long: false })
    }

    /// As [`Self::table`], for [`Captures::long_table`](super::Captures::long_table).
    #[doc(hidden)]
    pub fn long_table(&self, axes: usize) -> Table<'_> {
        self.declare(TableType { dtype: DType::I32, axes, is_long: true })
    }

    fn declare(&self, table: TableType) -> Table<'_> {
        let tables = &mut self.draft.borrow_mut().tables;
        if tables.len() == MAX_TABLES {
            self.refuse(format!("at most {MAX_TABLES} captured tensors"), "more");
        } else if table.axes > MAX_AXES {
            self.refuse(format!("captured tensors of at most {MAX_AXES} axes"), table.axes);
        } else {
            tables.push(table);
        }
        Table { builder: self, index: tables.len().saturating_sub(1) }
    }

    /// The rules: `score` gives each score's new value, and `mask` whether the query sees the key.
    pub fn build(&self, score: Option<Float>, mask: Option<Bool>) -> Result<Rules> {
        self.finish(score, mask).map(Rules::new)
    }

    /// As [`Self::build`], for a face that may meet new rules in every call.
    #[doc(hidden)]
    pub fn build_shared(&self, score: Option<Float>, mask: Option<Bool>) -> Result<SharedRules> {
        self.finish(score, mask).map(SharedRules::new)
    }

    fn finish(&self, score: Option<Float>, mask: Option<Bool>) -> Result<Program> {
        let score = score.map(|score| self.own(score.0));
        let mask = mask.map(|mask| self.own(mask.0));
        if let Some((expected, got)) = self.mistake.get() {
            return Err(invalid(Mistake::Value, "rules", expected.clone(), got));
        }
        let program = self.draft.borrow().clone().finish(score, mask);
        if program.mask.as_ref().is_some_and(|mask| mask.nodes.iter().any(|node| node.op == Op::Score)) {
            return Err(invalid(Mistake::Value, "rules", "a mask that does not depend on the score", "one that does"));
        }
        Ok(program)
    }

    fn refuse(&self, expected: impl ToString, got: impl ToString) {
        self.mistake.get_or_init(|| (expected.to_string(), got.to_string()));
    }

    fn own(&self, value: Value) -> Id {
        if !std::ptr::eq(value.builder, self) {
            self.refuse("values of one builder", "one of another");
        }
        value.id
    }

    /// After a mistake it adds nothing, and its result means nothing.
    pub(super) fn node(&self, op: Op, operands: &[Value], immediate: u32) -> Value<'_> {
        let operands: Vec<Id> = operands.iter().map(|&operand| self.own(operand)).collect();
        if self.mistake.get().is_some() {
            return Value { builder: self, id: 0 };
        }
        let id = self.draft.borrow_mut().graph.add(Node::new(op, &operands, immediate));
        let mut depths = self.depths.borrow_mut();
        if usize::from(id) == depths.len() {
            let depth = 1 + operands.iter().map(|&operand| depths[usize::from(operand)]).max().unwrap_or(0);
            depths.push(depth);
            if depths.len() > MAX_OPERATIONS {
                self.refuse(format!("at most {MAX_OPERATIONS} operations"), "more");
            } else if depth > MAX_DEPTH {
                self.refuse(format!("operations nested at most {MAX_DEPTH} deep"), "deeper ones");
            }
        }
        Value { builder: self, id }
    }

    fn scalar(&self, op: Op, dtype: DType) -> Value<'_> {
        let slot = self.draft.borrow().scalars.len();
        if slot == MAX_SCALARS {
            self.refuse(format!("at most {MAX_SCALARS} captured scalars"), "more");
        } else {
            self.draft.borrow_mut().scalars.push(dtype);
        }
        self.node(op, &[], slot as u32)
    }

    pub(super) fn extent(&self, table: usize, axis: usize) -> Int<'_> {
        let axes = self.draft.borrow().tables.get(table).map_or(0, |table| table.axes);
        if axis >= axes {
            self.refuse(format!("one of table {table}'s {axes} axes"), format!("axis {axis}"));
        }
        Int(self.node(Op::IntWord, &[], last_index_word(table, axis.min(axes)) as u32)) + 1
    }

    /// The low and the high word of an entry.
    pub(super) fn look_up_long(&self, table: usize, indices: &[Int]) -> [Value<'_>; 2] {
        if self.draft.borrow().tables.get(table).is_some_and(|table| !table.is_long) {
            self.refuse("a table of i64 for this lookup", "another");
        }
        [Op::LoadLow, Op::LoadHigh].map(|op| self.look_up(table, indices, &[(DType::I32, op)]))
    }

    /// `loads` has the operation for each type that the table may be of.
    pub(super) fn look_up(&self, table: usize, indices: &[Int], loads: &[(DType, Op)]) -> Value<'_> {
        let nothing = Value { builder: self, id: 0 };
        let Some(TableType { dtype, axes, .. }) = self.draft.borrow().tables.get(table).copied() else {
            return nothing;
        };
        let Some(&(_, op)) = loads.iter().find(|(known, _)| *known == dtype) else {
            let types: Vec<String> = loads.iter().map(|(dtype, _)| dtype.to_string()).collect();
            self.refuse(format!("a table of {} for this lookup", types.join(" or ")), dtype);
            return nothing;
        };
        if indices.len() != axes {
            self.refuse(format!("an index for each of table {table}'s {axes} axes"), indices.len());
            return nothing;
        }

        let word = |slot: usize| Int(self.node(Op::IntWord, &[], slot as u32));
        let mut offset = None;
        let mut clamped_indices = Vec::new();
        for (axis, index) in indices.iter().enumerate() {
            let clamped = word(last_index_word(table, axis)).min(index.max(0));
            let along = clamped * word(stride_word(table, axis));
            offset = Some(offset.map_or(along, |offset| offset + along));
            clamped_indices.push(clamped.0.id);
        }
        let value = self.node(op, &[offset.unwrap_or_else(|| self.int(0)).0], table as u32);
        let lookups = &mut self.draft.borrow_mut().lookups;
        if op.loads_float() && lookups.iter().all(|(load, _)| *load != value.id) {
            lookups.push((value.id, clamped_indices));
        }
        value
    }
}
