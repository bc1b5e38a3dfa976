//! Gathers the untyped nodes of a pair of rules, and holds them to the limits.

use std::cell::{OnceCell, RefCell};

use super::node::{Id, Node, Op};
use super::program::Draft;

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
    pub(super) draft: RefCell<Draft>,
    depths: RefCell<Vec<usize>>,
    /// What was expected and what was found, at the first mistake.
    pub(super) mistake: OnceCell<(String, String)>,
}

impl RuleBuilder {
    pub(super) fn refuse(&self, expected: impl ToString, got: impl ToString) {
        self.mistake.get_or_init(|| (expected.to_string(), got.to_string()));
    }

    pub(super) fn own(&self, value: Value) -> Id {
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
}

/// A node of one builder.
#[derive(Clone, Copy, Debug)]
pub(super) struct Value<'b> {
    pub builder: &'b RuleBuilder,
    pub id: Id,
}

impl<'b> Value<'b> {
    pub fn unary(self, op: Op) -> Self {
        self.builder.node(op, &[self], 0)
    }

    pub fn binary(self, op: Op, other: Value) -> Self {
        self.builder.node(op, &[self, other], 0)
    }
}
