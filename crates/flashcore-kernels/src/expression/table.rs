//! Lookups in a captured tensor.

use flashcore_runtime::DType;

use super::node::Op;
use super::program::{TableType, last_index_word, stride_word};
use super::recorder::{RuleBuilder, Value};
use super::values::{Bool, Float, Int, Operand};

/// A captured tensor. An index out of range reads the nearest entry along its axis.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Table<'b> {
    pub(super) builder: &'b RuleBuilder,
    pub(super) index: usize,
}

impl<'b> Table<'b> {
    /// An entry of a table of f16, bf16 or f32.
    pub fn float_at(self, indices: &[Int]) -> Float<'b> {
        Float(
            self.look_up(indices, &[(DType::F16, Op::LoadF16), (DType::BF16, Op::LoadBF16), (DType::F32, Op::LoadF32)]),
        )
    }

    /// An entry of a table of i32.
    pub fn int_at(self, indices: &[Int]) -> Int<'b> {
        Int(self.look_up(indices, &[(DType::I32, Op::LoadInt)]))
    }

    /// An entry of a table of bool.
    pub fn bool_at(self, indices: &[Int]) -> Bool<'b> {
        Bool(self.look_up(indices, &[(DType::Bool, Op::LoadBool)]))
    }

    /// The extent of one of its axes, in the tensor that a call gives.
    pub fn extent(self, axis: usize) -> Int<'b> {
        let Self { builder, index: table } = self;
        let axes = builder.draft.borrow().tables.get(table).map_or(0, |table| table.axes);
        if axis >= axes {
            builder.refuse(format!("one of table {table}'s {axes} axes"), format!("axis {axis}"));
        }
        Int(builder.node(Op::IntWord, &[], last_index_word(table, axis.min(axes)) as u32)) + 1
    }

    /// The low and the high word of an entry.
    pub(super) fn look_up_long(self, indices: &[Int]) -> [Value<'b>; 2] {
        let Self { builder, index: table } = self;
        if builder.draft.borrow().tables.get(table).is_some_and(|table| !table.is_long) {
            builder.refuse("a table of i64 for this lookup", "another");
        }
        [Op::LoadLow, Op::LoadHigh].map(|op| self.look_up(indices, &[(DType::I32, op)]))
    }

    /// `loads` has the operation for each type that the table may be of.
    fn look_up(self, indices: &[Int], loads: &[(DType, Op)]) -> Value<'b> {
        let Self { builder, index: table } = self;
        let nothing = Value { builder, id: 0 };
        let Some(TableType { dtype, axes, .. }) = builder.draft.borrow().tables.get(table).copied() else {
            return nothing;
        };
        let Some(&(_, op)) = loads.iter().find(|(known, _)| *known == dtype) else {
            let types: Vec<String> = loads.iter().map(|(dtype, _)| dtype.to_string()).collect();
            builder.refuse(format!("a table of {} for this lookup", types.join(" or ")), dtype);
            return nothing;
        };
        if indices.len() != axes {
            builder.refuse(format!("an index for each of table {table}'s {axes} axes"), indices.len());
            return nothing;
        }

        let word = |slot: usize| Int(builder.node(Op::IntWord, &[], slot as u32));
        let mut offset = None;
        let mut clamped_indices = Vec::new();
        for (axis, index) in indices.iter().enumerate() {
            let clamped = word(last_index_word(table, axis)).min(index.max(0));
            let along = clamped * word(stride_word(table, axis));
            offset = Some(offset.map_or(along, |offset| offset + along));
            clamped_indices.push(clamped.0.id);
        }
        let value = builder.node(op, &[offset.unwrap_or_else(|| 0.in_rule(builder)).0], table as u32);
        let lookups = &mut builder.draft.borrow_mut().lookups;
        if op.loads_float() && lookups.iter().all(|(load, _)| *load != value.id) {
            lookups.push((value.id, clamped_indices));
        }
        value
    }
}
