//! Derivatives of an expression, as more of its nodes.
//!
//! They are carried forward from one source, so the side that a selection does not take never reaches the result.

use std::f32::consts::{LN_2, LN_10};

use super::node::{Graph, Id, MAX_OPERANDS, Op, SHARES_TIES};

/// The derivative of `root` by the node `source`, unless it is zero everywhere.
pub(super) fn derivative(graph: &mut Graph, root: Id, source: Id) -> Option<Id> {
    let is_needed = graph.needed_by(root);
    let mut slopes: Vec<Option<Id>> = vec![None; is_needed.len()];
    for id in (source..=root).filter(|&id| is_needed[usize::from(id)]) {
        let node = graph.nodes[usize::from(id)];
        let mut of_operands = [None; MAX_OPERANDS];
        for (slope, operand) in of_operands.iter_mut().zip(node.operands()) {
            *slope = slopes[operand];
        }
        slopes[usize::from(id)] = if id == source { Some(graph.float(1.0)) } else { chain(graph, id, of_operands) };
    }
    slopes[usize::from(root)]
}

/// The derivative of one node, from those of its operands.
fn chain(graph: &mut Graph, id: Id, slopes: [Option<Id>; MAX_OPERANDS]) -> Option<Id> {
    if slopes == [None; MAX_OPERANDS] {
        return None;
    }
    let node = graph.nodes[usize::from(id)];
    let [a, b, ..] = node.all_operands;
    let [of_a, of_b, of_c, _] = slopes;
    let one = graph.float(1.0);
    match node.op {
        Op::Add => sum(graph, of_a, of_b),
        Op::Sub => difference(graph, of_a, of_b),
        Op::RoundToF16 | Op::RoundToBF16 | Op::PrincipalAngle => of_a,
        Op::Negate => difference(graph, None, of_a),
        Op::Mul => {
            let terms = [times(graph, of_a, b), times(graph, of_b, a)];
            sum(graph, terms[0], terms[1])
        }
        Op::Div => {
            let by_divisor = times(graph, of_b, id);
            let numerator = difference(graph, of_a, by_divisor)?;
            Some(graph.apply(Op::Div, &[numerator, b]))
        }
        Op::Fmod => {
            let quotient = graph.apply(Op::Div, &[a, b]);
            let whole = truncated(graph, quotient);
            let by_divisor = times(graph, of_b, whole);
            difference(graph, of_a, by_divisor)
        }
        Op::Pow => {
            let terms = [by_base(graph, [a, b], of_a), by_exponent(graph, id, [a, b], of_b)];
            sum(graph, terms[0], terms[1])
        }
        Op::Abs => {
            let zero = graph.float(0.0);
            let [is_positive, is_negative] = [[zero, a], [a, zero]].map(|pair| graph.apply(Op::Less, &pair));
            let negated = difference(graph, None, of_a);
            let otherwise = choice(graph, is_negative, negated, None);
            choice(graph, is_positive, of_a, otherwise)
        }
        Op::Min | Op::Max => {
            let takes_first = graph.apply(Op::AtMost, &if node.op == Op::Min { [a, b] } else { [b, a] });
            let taken = choice(graph, takes_first, of_a, of_b);
            if node.immediate != SHARES_TIES {
                return taken;
            }
            let is_tie = graph.apply(Op::Equal, &[a, b]);
            let both = sum(graph, of_a, of_b);
            let half = graph.float(0.5);
            let mean = times(graph, both, half);
            choice(graph, is_tie, mean, taken)
        }
        Op::Select => choice(graph, a, of_b, of_c),
        Op::Sqrt => {
            let twice = graph.apply(Op::Add, &[id, id]);
            let slope = graph.apply(Op::Div, &[of_a?, twice]);
            flat_at_poles(graph, of_a, Some(slope))
        }
        Op::Exp => times(graph, of_a, id),
        Op::Exp2 => {
            let rate = graph.float(LN_2);
            let slope = graph.apply(Op::Mul, &[id, rate]);
            times(graph, of_a, slope)
        }
        Op::Log | Op::Log2 | Op::Log10 => {
            let mut divisor = a;
            if node.op != Op::Log {
                let ln_base = graph.float(if node.op == Op::Log2 { LN_2 } else { LN_10 });
                divisor = graph.apply(Op::Mul, &[a, ln_base]);
            }
            let slope = graph.apply(Op::Div, &[of_a?, divisor]);
            flat_at_poles(graph, of_a, Some(slope))
        }
        Op::Tanh => {
            let square = graph.apply(Op::Mul, &[id, id]);
            let slope = graph.apply(Op::Sub, &[one, square]);
            times(graph, of_a, slope)
        }
        Op::Sigmoid => {
            let rest = graph.apply(Op::Sub, &[one, id]);
            let slope = graph.apply(Op::Mul, &[id, rest]);
            times(graph, of_a, slope)
        }
        // The others give whole numbers, which are flat, or are a copy that is meant to be.
        _ => None,
    }
}

fn truncated(graph: &mut Graph, x: Id) -> Id {
    let zero = graph.float(0.0);
    let magnitude = graph.apply(Op::Abs, &[x]);
    let whole = graph.apply(Op::Floor, &[magnitude]);
    let [is_negative, negated] = [graph.apply(Op::Less, &[x, zero]), graph.apply(Op::Negate, &[whole])];
    graph.apply(Op::Select, &[is_negative, negated, whole])
}

/// A power of 0 is constant, even at a base of 0.
fn by_base(graph: &mut Graph, [base, exponent]: [Id; 2], of_base: Option<Id>) -> Option<Id> {
    let [zero, one] = [0.0, 1.0].map(|value| graph.float(value));
    let lower = graph.apply(Op::Sub, &[exponent, one]);
    let power = graph.apply(Op::Pow, &[base, lower]);
    let slope = graph.apply(Op::Mul, &[exponent, power]);
    let slope = times(graph, of_base, slope);
    let is_constant = graph.apply(Op::Equal, &[exponent, zero]);
    let slope = choice(graph, is_constant, None, slope);
    flat_at_poles(graph, of_base, slope)
}

/// A base of 0 gives 0 for all positive exponents, so its logarithm has no part in the slope.
fn by_exponent(graph: &mut Graph, power: Id, [base, exponent]: [Id; 2], of_exponent: Option<Id>) -> Option<Id> {
    let zero = graph.float(0.0);
    let logarithm = graph.apply(Op::Log, &[base]);
    let slope = graph.apply(Op::Mul, &[power, logarithm]);
    let slope = times(graph, of_exponent, slope);
    let conditions = [graph.apply(Op::Equal, &[base, zero]), graph.apply(Op::AtMost, &[zero, exponent])];
    let is_constant = graph.apply(Op::And, &conditions);
    choice(graph, is_constant, None, slope)
}

/// `slope`, but 0 where the operand has none: the root of a value that was clamped to 0 is flat, not NaN.
fn flat_at_poles(graph: &mut Graph, of_operand: Option<Id>, slope: Option<Id>) -> Option<Id> {
    let of_operand = of_operand?;
    if of_operand == graph.float(1.0) {
        return slope;
    }
    let zero = graph.float(0.0);
    let is_flat = graph.apply(Op::Equal, &[of_operand, zero]);
    choice(graph, is_flat, None, slope)
}

fn sum(graph: &mut Graph, first: Option<Id>, second: Option<Id>) -> Option<Id> {
    match (first, second) {
        (Some(first), Some(second)) => Some(graph.apply(Op::Add, &[first, second])),
        _ => first.or(second),
    }
}

fn difference(graph: &mut Graph, first: Option<Id>, second: Option<Id>) -> Option<Id> {
    match (first, second) {
        (Some(first), Some(second)) => Some(graph.apply(Op::Sub, &[first, second])),
        (None, Some(second)) => Some(graph.apply(Op::Negate, &[second])),
        (_, None) => first,
    }
}

fn times(graph: &mut Graph, slope: Option<Id>, factor: Id) -> Option<Id> {
    let slope = slope?;
    Some(if slope == graph.float(1.0) { factor } else { graph.apply(Op::Mul, &[slope, factor]) })
}

fn choice(graph: &mut Graph, condition: Id, if_true: Option<Id>, if_false: Option<Id>) -> Option<Id> {
    if if_true == if_false {
        return if_true;
    }
    let zero = graph.float(0.0);
    Some(graph.apply(Op::Select, &[condition, if_true.unwrap_or(zero), if_false.unwrap_or(zero)]))
}
