//! Users' rules, from the text that `_rules/trace.py` writes, and the classing of blocks by them.
//!
//! The text is steps that are parted by semicolons. Each is a name and some numbers, which are mostly those of earlier
//! steps. Exported programs hold it, so its first word is its version.

use std::cell::RefCell;
use std::collections::HashMap;

use flashcore_api::DType;
use flashcore_api::rules::{BlockClasses, Bool, Captures, Float, Int, RuleBuilder, Rules, Table};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::attention::PLANS;
use crate::error::to_python;
use crate::tensors::{Site, Tensor};

const VERSION: &str = "rules1";
const TABLE_TYPES: [DType; 5] = [DType::F16, DType::BF16, DType::F32, DType::I32, DType::Bool];

#[derive(Clone)]
pub struct Parsed {
    pub rules: Rules,
    /// Whether each scalar is an int.
    scalars_are_ints: Vec<bool>,
}

#[derive(Clone, Copy)]
enum Value<'b> {
    Bool(Bool<'b>),
    Int(Int<'b>),
    Float(Float<'b>),
    Table(Table<'b>, DType),
}

impl Parsed {
    pub fn of(text: &str) -> PyResult<Self> {
        thread_local! {
            static KNOWN: RefCell<HashMap<String, Parsed>> = RefCell::default();
        }
        if let Some(known) = KNOWN.with_borrow(|known| known.get(text).cloned()) {
            return Ok(known);
        }
        let parsed = Self::parse(text)?;
        KNOWN.with_borrow_mut(|known| known.insert(text.into(), parsed.clone()));
        Ok(parsed)
    }

    fn parse(text: &str) -> PyResult<Self> {
        let malformed = |step: &str| PyValueError::new_err(format!("rules: expected traced steps, got {step:?}"));
        let mut steps = text.split(';');
        steps.next().filter(|&first| first == VERSION).ok_or_else(|| malformed("another version"))?;
        let builder = RuleBuilder::new();
        let mut values = Vec::new();
        let mut scalars_are_ints = Vec::new();
        let mut score = None;
        let mut mask = None;
        for step in steps {
            let mut words = step.split(' ');
            let name = words.next().unwrap_or_default();
            let numbers: Vec<i64> = words.map(str::parse).collect::<Result<_, _>>().map_err(|_| malformed(step))?;
            let operands: Option<Vec<Value>> = numbers.iter().map(|&at| values.get(at as usize).copied()).collect();
            match (name, operands.as_deref()) {
                ("new_score", Some(&[Value::Float(value)])) => score = Some(value),
                ("is_seen", Some(&[Value::Bool(value)])) => mask = Some(value),
                (_, operands) => {
                    let value = leaf(&builder, name, &numbers, &values).or_else(|| operation(name, operands?));
                    values.push(value.ok_or_else(|| malformed(step))?);
                    scalars_are_ints.extend(name.strip_suffix("_scalar").map(|kind| kind == "int"));
                }
            }
        }
        Ok(Self { rules: builder.build(score, mask).map_err(|error| to_python(&[], error))?, scalars_are_ints })
    }

    pub fn captures<'a>(&self, site: &Site, tables: &[Tensor<'a, '_>], scalars: &[f64]) -> PyResult<Captures<'a>> {
        let mut captures = Captures::new();
        for table in tables.iter().filter(|table| !table.is_none()) {
            captures = captures.table(site.read("captures", table)?);
        }
        for (at, &scalar) in scalars.iter().enumerate() {
            let is_int = self.scalars_are_ints.get(at) == Some(&true);
            captures = if is_int { captures.int(scalar as i32) } else { captures.float(scalar as f32) };
        }
        Ok(captures)
    }
}

/// A step whose numbers are not all those of other steps.
fn leaf<'b>(builder: &'b RuleBuilder, name: &str, numbers: &[i64], values: &[Value<'b>]) -> Option<Value<'b>> {
    Some(match (name, numbers) {
        ("score", []) => Value::Float(builder.score()),
        ("sequence", []) => Value::Int(builder.sequence()),
        ("head", []) => Value::Int(builder.head()),
        ("query", []) => Value::Int(builder.query()),
        ("key", []) => Value::Int(builder.key()),
        ("int_scalar", []) => Value::Int(builder.int_scalar()),
        ("float_scalar", []) => Value::Float(builder.float_scalar()),
        ("bool", &[value]) => Value::Bool(builder.bool(value != 0)),
        ("int", &[value]) => Value::Int(builder.int(value.try_into().ok()?)),
        ("float", &[bits]) => Value::Float(builder.float(f32::from_bits(bits.try_into().ok()?))),
        ("table", &[dtype, axes]) => {
            let dtype = *TABLE_TYPES.get(dtype as usize)?;
            Value::Table(builder.table(dtype, axes as usize), dtype)
        }
        ("extent", &[table, axis]) => {
            let Value::Table(table, _) = values.get(table as usize)? else { return None };
            Value::Int(table.extent(axis as usize))
        }
        _ => return None,
    })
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
            let as_int = |index: &Value<'b>| if let Int(index) = index { Some(*index) } else { None };
            let indices: Vec<_> = indices.iter().map(as_int).collect::<Option<_>>()?;
            match dtype {
                DType::Bool => Bool(table.bool_at(&indices)),
                DType::I32 => Int(table.int_at(&indices)),
                _ => Float(table.float_at(&indices)),
            }
        }
        ("where", &[Bool(condition), Bool(a), Bool(b)]) => Bool(a.when(condition, b)),
        ("where", &[Bool(condition), Int(a), Int(b)]) => Int(a.when(condition, b)),
        ("where", &[Bool(condition), Float(a), Float(b)]) => Float(a.when(condition, b)),
        ("to_int", &[Bool(a)]) => Int(a.to_int()),
        ("to_int", &[Float(a)]) => Int(a.to_int()),
        ("to_float", &[Int(a)]) => Float(a.to_float()),
        ("abs", &[Int(a)]) => Int(a.abs()),
        ("abs", &[Float(a)]) => Float(a.abs()),
        ("neg", &[Int(a)]) => Int(-a),
        ("neg", &[Float(a)]) => Float(-a),
        ("floor", &[Float(a)]) => Float(a.floor()),
        ("sqrt", &[Float(a)]) => Float(a.sqrt()),
        ("exp", &[Float(a)]) => Float(a.exp()),
        ("ln", &[Float(a)]) => Float(a.ln()),
        ("tanh", &[Float(a)]) => Float(a.tanh()),
        ("sigmoid", &[Float(a)]) => Float(a.sigmoid()),
        ("sin", &[Float(a)]) => Float(a.sin()),
        ("cos", &[Float(a)]) => Float(a.cos()),
        ("and", &[Bool(a), Bool(b)]) => Bool(a & b),
        ("or", &[Bool(a), Bool(b)]) => Bool(a | b),
        ("xor", &[Bool(a), Bool(b)]) => Bool(a ^ b),
        ("and", &[Int(a), Int(b)]) => Int(a & b),
        ("or", &[Int(a), Int(b)]) => Int(a | b),
        ("xor", &[Int(a), Int(b)]) => Int(a ^ b),
        ("rem", &[Int(a), Int(b)]) => Int(a % b),
        (_, &[Int(a), Int(b)]) => of_numbers!(Int, a, b),
        (_, &[Float(a), Float(b)]) => of_numbers!(Float, a, b),
        _ => return None,
    })
}

/// Fills two new bool tensors with whether the mask shows any score of each block, and all. `allocate` makes each from
/// its shape, on the device of `like`.
#[pyfunction]
#[pyo3(signature = (threads, like, traced, scores, block, allocate, /))]
pub fn classify<'py>(
    threads: usize,
    like: &Bound<'py, PyAny>,
    traced: (String, Vec<Bound<'py, PyAny>>, Vec<f64>),
    scores: [usize; 4],
    block: [usize; 2],
    allocate: &Bound<'py, PyAny>,
) -> PyResult<[Bound<'py, PyAny>; 2]> {
    let py = like.py();
    let (text, tables, scalars) = &traced;
    let site = Site::of("device", like, threads, &[])?;
    let parsed = Parsed::of(text)?;
    let captures = parsed.captures(&site, &Vec::from_iter(tables), scalars)?;
    let shape = site.run(py, |stream| BlockClasses::shape(stream.device(), parsed.rules, &captures, scores, block))?;
    let [open, full] = [allocate.call1((shape,))?, allocate.call1((shape,))?];
    let views = (site.write("open", &open)?, site.write("full", &full)?);
    site.run(py, |stream| PLANS.with(|plans| plans.classify(stream, parsed.rules, &captures, scores, block, views)))?;
    Ok([open, full])
}
