//! The builder's public methods: the values that a rule starts from, and the finished rules.

use flashcore_runtime::check::invalid;
use flashcore_runtime::{DType, Mistake, Result};

use super::node::Op;
use super::program::{MAX_AXES, MAX_SCALARS, MAX_TABLES, Program, Rules, SharedRules, TableType};
use super::recorder::{RuleBuilder, Value};
use super::table::Table;
use super::values::{Bool, Float, Int, Operand};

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
        value.in_rule(self)
    }

    /// As [`Self::int`].
    pub fn float(&self, value: f32) -> Float<'_> {
        value.in_rule(self)
    }

    /// As [`Self::int`].
    pub fn bool(&self, value: bool) -> Bool<'_> {
        value.in_rule(self)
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

    fn scalar(&self, op: Op, dtype: DType) -> Value<'_> {
        let slot = self.draft.borrow().scalars.len();
        if slot == MAX_SCALARS {
            self.refuse(format!("at most {MAX_SCALARS} captured scalars"), "more");
        } else {
            self.draft.borrow_mut().scalars.push(dtype);
        }
        self.node(op, &[], slot as u32)
    }
}
