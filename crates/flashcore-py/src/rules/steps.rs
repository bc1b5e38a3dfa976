//! Builds rules from the text that `_rules/trace.py` writes.
//!
//! The text is steps that are parted by semicolons. Each is a name and some numbers, which are mostly those of earlier
//! steps. Exported programs hold it, so its first word is its version.

use flashcore_api::DType;
use flashcore_api::rules::{Bool, Float, Long, RuleBuilder, SharedRules, Table};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::to_python;

const VERSION: &str = "rules1";
/// By their numbers in the text. The next number is for i64.
const TABLE_TYPES: [DType; 5] = [DType::F16, DType::BF16, DType::F32, DType::I32, DType::Bool];
const LONG_TABLE: i64 = TABLE_TYPES.len() as i64;
const ALL_INTS: [i32; 2] = [i32::MIN, i32::MAX];

/// What a text captures.
pub struct Declarations {
    pub scalars_are_ints: Vec<bool>,
    pub tables_are_long: Vec<bool>,
}

impl Declarations {
    pub fn of(text: &str) -> Self {
        let mut found = Self { scalars_are_ints: Vec::new(), tables_are_long: Vec::new() };
        for step in text.split(';') {
            found.scalars_are_ints.extend(step.strip_suffix("_scalar").map(|kind| kind == "int"));
            found
                .tables_are_long
                .extend(step.strip_prefix("table ").map(|rest| rest.starts_with(&format!("{LONG_TABLE} "))));
        }
        found
    }
}

/// The greatest magnitudes that rules are built for. They decide which integers need 64 bits.
#[derive(PartialEq)]
pub struct Bounds {
    /// Of the sequence, the head, the query and the key.
    pub places: i32,
    /// Of each scalar. That of a float is 0.
    pub scalars: Vec<i32>,
}

#[derive(Clone, Copy)]
enum Value<'b> {
    Bool(Bool<'b>),
    Int(Long<'b>),
    Float(Float<'b>),
    /// With no type if it is of i64.
    Table(Table<'b>, Option<DType>),
}

pub fn build(text: &str, bounds: &Bounds) -> PyResult<SharedRules> {
    let malformed = |step: &str| PyValueError::new_err(format!("rules: expected traced steps, got {step:?}"));
    let mut steps = text.split(';');
    steps.next().filter(|&first| first == VERSION).ok_or_else(|| malformed("another version"))?;
    let builder = RuleBuilder::new();
    let mut reader = Reader { builder: &builder, bounds, values: Vec::new(), scalars: 0 };
    let mut score = None;
    let mut mask = None;
    for step in steps {
        let mut words = step.split(' ');
        let name = words.next().unwrap_or_default();
        let numbers: Vec<i64> = words.map(str::parse).collect::<Result<_, _>>().map_err(|_| malformed(step))?;
        let operands: Option<Vec<Value>> = numbers.iter().map(|&at| reader.value(at)).collect();
        match (name, operands.as_deref()) {
            ("new_score", Some(&[Value::Float(value)])) => score = Some(value),
            ("is_seen", Some(&[Value::Bool(value)])) => mask = Some(value),
            (_, operands) => {
                let value = reader.leaf(name, &numbers).or_else(|| operation(name, operands?));
                reader.values.push(value.ok_or_else(|| malformed(step))?);
            }
        }
    }
    builder.build_shared(score, mask).map_err(|error| to_python(&[], error))
}

struct Reader<'b> {
    builder: &'b RuleBuilder,
    bounds: &'b Bounds,
    values: Vec<Value<'b>>,
    /// How many have been declared.
    scalars: usize,
}

impl<'b> Reader<'b> {
    fn value(&self, step: i64) -> Option<Value<'b>> {
        self.values.get(step as usize).copied()
    }

    /// A step whose numbers are not all those of other steps.
    fn leaf(&mut self, name: &str, numbers: &[i64]) -> Option<Value<'b>> {
        let builder = self.builder;
        let place = |value| Value::Int(Long::within(value, [0, self.bounds.places]));
        Some(match (name, numbers) {
            ("score", []) => Value::Float(builder.score()),
            ("sequence", []) => place(builder.sequence()),
            ("head", []) => place(builder.head()),
            ("query", []) => place(builder.query()),
            ("key", []) => place(builder.key()),
            ("int_scalar", []) => {
                let most = *self.bounds.scalars.get(self.scalars)?;
                self.scalars += 1;
                Value::Int(Long::within(builder.int_scalar(), [!most, most]))
            }
            ("float_scalar", []) => {
                self.scalars += 1;
                Value::Float(builder.float_scalar())
            }
            ("bool", &[value]) => Value::Bool(builder.bool(value != 0)),
            ("int", &[value]) => Value::Int(Long::literal(builder, value)),
            ("float", &[bits]) => Value::Float(builder.float(f32::from_bits(bits.try_into().ok()?))),
            ("table", &[LONG_TABLE, axes]) => Value::Table(builder.long_table(axes as usize), None),
            ("table", &[dtype, axes]) => {
                let dtype = *TABLE_TYPES.get(dtype as usize)?;
                Value::Table(builder.table(dtype, axes as usize), Some(dtype))
            }
            ("extent", &[table, axis]) => {
                let Value::Table(table, _) = self.value(table)? else { return None };
                Value::Int(Long::within(table.extent(axis as usize), [1, i32::MAX]))
            }
            ("from_end", &[table, index, axis]) => {
                let (Value::Table(table, _), Value::Int(index)) = (self.value(table)?, self.value(index)?) else {
                    return None;
                };
                Value::Int(index.counted_from_end(|| table.extent(axis as usize)))
            }
            ("wrap", &[value, least, most]) => {
                let Value::Int(value) = self.value(value)? else { return None };
                Value::Int(value.wrapped([least.try_into().ok()?, most.try_into().ok()?]))
            }
            _ => return None,
        })
    }
}

fn operation<'b>(name: &str, operands: &[Value<'b>]) -> Option<Value<'b>> {
    use Value::{Bool, Float, Int, Table};
    macro_rules! of_numbers {
        ($kind:ident, $a:ident, $b:ident) => {
            match name {
                "add" => $kind($a + $b),
                "sub" => $kind($a - $b),
                "mul" => $kind($a * $b),
                "div" => $kind($a / $b),
                "pow" => $kind($a.pow($b)),
                "min" => $kind($a.min($b)),
                "max" => $kind($a.max($b)),
                "less" => Bool($a.less_than($b)),
                "at_most" => Bool($a.at_most($b)),
                "equal" => Bool($a.equals($b)),
                _ => return None,
            }
        };
    }
    Some(match (name, operands) {
        ("at", &[Table(table, dtype), ref indices @ ..]) => {
            let as_int = |index: &Value<'b>| if let Int(index) = index { Some(index.saturated()) } else { None };
            let indices: Vec<_> = indices.iter().map(as_int).collect::<Option<_>>()?;
            match dtype {
                None => Int(Long::at(table, &indices)),
                Some(DType::Bool) => Bool(table.bool_at(&indices)),
                Some(DType::I32) => Int(Long::within(table.int_at(&indices), ALL_INTS)),
                Some(_) => Float(table.float_at(&indices)),
            }
        }
        ("where", &[Bool(condition), Bool(a), Bool(b)]) => Bool(a.when(condition, b)),
        ("where", &[Bool(condition), Int(a), Int(b)]) => Int(a.when(condition, b)),
        ("where", &[Bool(condition), Float(a), Float(b)]) => Float(a.when(condition, b)),
        ("to_int", &[Bool(a)]) => Int(Long::within(a.to_int(), [0, 1])),
        ("to_int", &[Float(a)]) => Int(Long::of_float(a)),
        ("to_float", &[Int(a)]) => Float(a.to_float()),
        ("abs", &[Int(a)]) => Int(a.abs()),
        ("neg", &[Int(a)]) => Int(-a),
        ("and", &[Bool(a), Bool(b)]) => Bool(a & b),
        ("or", &[Bool(a), Bool(b)]) => Bool(a | b),
        ("xor", &[Bool(a), Bool(b)]) => Bool(a ^ b),
        ("and", &[Int(a), Int(b)]) => Int(a & b),
        ("or", &[Int(a), Int(b)]) => Int(a | b),
        ("xor", &[Int(a), Int(b)]) => Int(a ^ b),
        ("rem", &[Int(a), Int(b)]) => Int(a % b),
        ("fmod", &[Float(a), Float(b)]) => Float(a.fmod(b)),
        ("min_sharing_ties", &[Float(a), Float(b)]) => Float(a.min_sharing_ties(b)),
        ("max_sharing_ties", &[Float(a), Float(b)]) => Float(a.max_sharing_ties(b)),
        (_, &[Float(a)]) => Float(of_a_float(name, a)?),
        (_, &[Int(a), Int(b)]) => of_numbers!(Int, a, b),
        (_, &[Float(a), Float(b)]) => of_numbers!(Float, a, b),
        _ => return None,
    })
}

fn of_a_float<'b>(name: &str, x: Float<'b>) -> Option<Float<'b>> {
    Some(match name {
        "abs" => x.abs(),
        "neg" => -x,
        "detach" => x.detach(),
        "floor" => x.floor(),
        "round" => x.round(),
        "round_to_f16" => x.round_to_f16(),
        "round_to_bf16" => x.round_to_bf16(),
        "sqrt" => x.sqrt(),
        "exp" => x.exp(),
        "exp2" => x.exp2(),
        "ln" => x.ln(),
        "log2" => x.log2(),
        "log10" => x.log10(),
        "tanh" => x.tanh(),
        "sigmoid" => x.sigmoid(),
        "sin" => x.sin(),
        "cos" => x.cos(),
        _ => return None,
    })
}
