//! Rules for one score, in f64. It carries a derivative of its own beside each value, to check those that kernels use.

use std::f64::consts::{LN_2, LN_10};

use flashcore_runtime::cpu::HostArray;
use flashcore_runtime::{bf16, f16};

use super::captures::Bound;
use super::node::{MAX_OPERANDS, Node, Op, SHARES_TIES};
use super::program::{Lookup, Routine};
use super::scalars::{join, of_longs, saturate, word};

/// The sequence, the head, the query and the key.
pub(crate) type Indices = [usize; 4];

/// An i32 is exact in an f64.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dual {
    pub value: f64,
    pub slope: f64,
}

impl Dual {
    fn flat(value: impl Into<f64>) -> Self {
        Self { value: value.into(), slope: 0.0 }
    }

    /// A function of it that has this value and this derivative. What does not vary has no slope, even at a pole.
    fn through(self, value: f64, derivative: f64) -> Self {
        Self { value, slope: if self.slope == 0.0 { 0.0 } else { self.slope * derivative } }
    }
}

/// All of these need the captured tensors to be host memory.
impl Bound<'_> {
    /// The score rule's value, and its derivative by the score. `round` is applied to each float that it computes.
    pub unsafe fn score(&self, at: Indices, score: f64, round: impl Fn(f64) -> f64) -> Dual {
        let Some(routine) = &self.rules.0.score else { return Dual { value: score, slope: 1.0 } };
        // SAFETY: the caller's promise.
        unsafe { self.evaluate(routine, at, Dual { value: score, slope: 1.0 }, None, round) }
    }

    pub unsafe fn shows(&self, at: Indices) -> bool {
        // SAFETY: the caller's promise.
        let value_of = |routine| unsafe { self.evaluate(routine, at, Dual::default(), None, |x| x) }.value;
        self.rules.0.mask.as_ref().is_none_or(|routine| value_of(routine) != 0.0)
    }

    /// The place in its table that a lookup reads, and the score rule's derivative by that entry.
    pub unsafe fn lookup(&self, lookup: &Lookup, at: Indices, score: f64, round: impl Fn(f64) -> f64) -> (usize, f64) {
        let routine = self.rules.0.score.as_ref().expect("only a score rule has lookups");
        // SAFETY: the caller's promise.
        unsafe {
            let place = self.evaluate(&lookup.place, at, Dual::flat(score), None, &round).value as usize;
            (place, self.evaluate(routine, at, Dual::flat(score), Some(lookup.node), &round).slope)
        }
    }

    /// Slopes are by the node `source`, if there is one.
    unsafe fn evaluate(
        &self,
        routine: &Routine,
        at: Indices,
        score: Dual,
        source: Option<usize>,
        round: impl Fn(f64) -> f64,
    ) -> Dual {
        let mut values: Vec<Dual> = Vec::with_capacity(routine.nodes.len());
        for (id, node) in routine.nodes.iter().enumerate() {
            let operands =
                node.all_operands.map(|operand| values.get(usize::from(operand)).copied().unwrap_or_default());
            let mut result = match float_function(node, operands) {
                Some(exact) if routine.is_decisive[id] => Dual { value: (exact.value as f32).into(), ..exact },
                Some(exact) => Dual { value: round(exact.value), ..exact },
                None if node.op == Op::Score => score,
                None if node.op == Op::Select => operands[if operands[0].value != 0.0 { 1 } else { 2 }],
                // SAFETY: the caller's promise.
                None => Dual::flat(unsafe { self.exact_value(node, at, operands.map(|operand| operand.value)) }),
            };
            if source == Some(id) {
                result.slope = 1.0;
            }
            values.push(result);
        }
        values[values.len() - 1]
    }

    /// That of a node which has no slope, and needs no rounding.
    unsafe fn exact_value(&self, node: &Node, at: Indices, operands: [f64; MAX_OPERANDS]) -> f64 {
        let [x, y, ..] = operands;
        let [a, b, c, d] = operands.map(|operand| operand as i32);
        let longs = [join(a as u32, b as u32), join(c as u32, d as u32)];
        let quotient = if b == 0 { 0 } else { (x / y).floor() as i64 as i32 };
        let int: i32 = match node.op {
            Op::FloatLiteral => return f32::from_bits(node.immediate).into(),
            Op::FloatWord => return f32::from_bits(self.word(node.immediate as usize)).into(),
            Op::Copy => return x,
            Op::Floor => return x.floor(),
            Op::Round => return x.round_ties_even(),
            // SAFETY: the caller's promise, and the offset comes from clamped indices.
            op if op.loads() => return unsafe { self.load(node, a as usize) },
            Op::Sequence => at[0] as i32,
            Op::Head => at[1] as i32,
            Op::Query => at[2] as i32,
            Op::Key => at[3] as i32,
            Op::IntLiteral => node.immediate as i32,
            Op::IntWord => self.word(node.immediate as usize) as i32,
            Op::ToInt => a,
            Op::ToLong => word(x as i64, node.immediate) as i32,
            Op::Saturate => saturate(longs[0]),
            Op::LongAdd | Op::LongSub | Op::LongMul | Op::LongDiv | Op::LongPow | Op::LongLess => {
                word(of_longs(node.op, longs[0], longs[1]), node.immediate) as i32
            }
            Op::IntAbs => a.wrapping_abs(),
            Op::IntAdd => a.wrapping_add(b),
            Op::IntSub => a.wrapping_sub(b),
            Op::IntMul => a.wrapping_mul(b),
            Op::IntDiv => quotient,
            Op::IntRem if b == 0 => 0,
            Op::IntRem => a.wrapping_sub(quotient.wrapping_mul(b)),
            Op::IntMin => a.min(b),
            Op::IntMax => a.max(b),
            Op::And => a & b,
            Op::Or => a | b,
            Op::Xor => a ^ b,
            Op::IntLess | Op::Less => (x < y).into(),
            Op::IntAtMost | Op::AtMost => (x <= y).into(),
            Op::IntEqual | Op::Equal => (x == y).into(),
            op => unreachable!("{op:?} is a function of floats"),
        };
        int.into()
    }

    unsafe fn load(&self, node: &Node, offset: usize) -> f64 {
        let table = self.table(node.immediate as usize).expect("the captures were checked");
        let mut value = [0.0];
        // SAFETY: the caller's promise.
        unsafe {
            if matches!(node.op, Op::LoadInt | Op::LoadLow | Op::LoadHigh) {
                let offset = offset + usize::from(node.op == Op::LoadHigh);
                return table.as_ptr().cast::<i32>().add(offset).read_unaligned().into();
            }
            if node.op == Op::LoadBool {
                return (*table.as_ptr().cast::<u8>().add(offset) != 0).into();
            }
            HostArray::of(table).read(offset, 0, &mut value);
        }
        value[0].into()
    }
}

fn float_function(node: &Node, [a, b, ..]: [Dual; MAX_OPERANDS]) -> Option<Dual> {
    let [x, y] = [a.value, b.value];
    let of_both = |value: f64, by_a: f64, by_b: f64| Dual {
        value,
        slope: a.through(value, by_a).slope + b.through(value, by_b).slope,
    };
    Some(match node.op {
        Op::ToFloat => Dual::flat(x),
        Op::LongToFloat => Dual::flat(join(x as i32 as u32, y as i32 as u32) as f64),
        Op::RoundToF16 => a.through(f16::from_f32(x as f32).to_f64(), 1.0),
        Op::RoundToBF16 => a.through(bf16::from_f32(x as f32).to_f64(), 1.0),
        Op::PrincipalAngle => a.through(x.sin().atan2(x.cos()), 1.0),
        Op::Abs => a.through(x.abs(), if x == 0.0 { 0.0 } else { x.signum() }),
        Op::Negate => a.through(-x, -1.0),
        Op::Sqrt => a.through(x.sqrt(), 0.5 / x.sqrt()),
        Op::Exp => a.through(x.exp(), x.exp()),
        Op::Log => a.through(x.ln(), x.recip()),
        Op::Exp2 => a.through(x.exp2(), x.exp2() * LN_2),
        Op::Log2 => a.through(x.log2(), (x * LN_2).recip()),
        Op::Log10 => a.through(x.log10(), (x * LN_10).recip()),
        Op::Tanh => a.through(x.tanh(), 1.0 - x.tanh().powi(2)),
        Op::Sigmoid => {
            let sigmoid = 1.0 / (1.0 + (-x).exp());
            a.through(sigmoid, sigmoid * (1.0 - sigmoid))
        }
        Op::Add => of_both(x + y, 1.0, 1.0),
        Op::Sub => of_both(x - y, 1.0, -1.0),
        Op::Mul => of_both(x * y, y, x),
        Op::Div => of_both(x / y, y.recip(), -x / y / y),
        Op::Fmod => of_both(x % y, 1.0, -(x / y).trunc()),
        Op::Pow => of_both(
            x.powf(y),
            if y == 0.0 { 0.0 } else { y * x.powf(y - 1.0) },
            if x == 0.0 && y >= 0.0 { 0.0 } else { x.powf(y) * x.ln() },
        ),
        Op::Min | Op::Max if x == y && node.immediate == SHARES_TIES => of_both(x, 0.5, 0.5),
        Op::Min if x <= y || x.is_nan() => a,
        Op::Max if x >= y || x.is_nan() => a,
        Op::Min | Op::Max => b,
        _ => return None,
    })
}
