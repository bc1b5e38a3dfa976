//! Derivatives of an expression, as more of its nodes.
//!
//! They are carried forward from one source, so the side that a selection does not take never reaches the result.

use super::node::{Graph, Id, Op};

/// The derivative of `root` by the node `source`, unless it is zero everywhere.
pub(super) fn derivative(graph: &mut Graph, root: Id, source: Id) -> Option<Id> {
    let is_needed = graph.needed_by(root);
    let mut slopes: Vec<Option<Id>> = vec![None; is_needed.len()];
    for id in (source..=root).filter(|&id| is_needed[usize::from(id)]) {
        let node = graph.nodes[usize::from(id)];
        let mut of_operands = [None; 3];
        for (slope, operand) in of_operands.iter_mut().zip(node.operands()) {
            *slope = slopes[operand];
        }
        slopes[usize::from(id)] = if id == source { Some(graph.float(1.0)) } else { chain(graph, id, of_operands) };
    }
    slopes[usize::from(root)]
}

/// The derivative of one node, from those of its operands.
fn chain(graph: &mut Graph, id: Id, slopes: [Option<Id>; 3]) -> Option<Id> {
    if slopes == [None; 3] {
        return None;
    }
    let node = graph.nodes[usize::from(id)];
    let [a, b, _] = node.all_operands;
    let [of_a, of_b, of_c] = slopes;
    let one = graph.float(1.0);
    match node.op {
        Op::Add => sum(graph, of_a, of_b),
        Op::Sub => difference(graph, of_a, of_b),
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
        Op::Abs => {
            let zero = graph.float(0.0);
            let [is_positive, is_negative] = [[zero, a], [a, zero]].map(|pair| graph.apply(Op::Less, &pair));
            let negated = difference(graph, None, of_a);
            let otherwise = choice(graph, is_negative, negated, None);
            choice(graph, is_positive, of_a, otherwise)
        }
        Op::Min | Op::Max => {
            let takes_first = graph.apply(Op::AtMost, &if node.op == Op::Min { [a, b] } else { [b, a] });
            choice(graph, takes_first, of_a, of_b)
        }
        Op::Select => choice(graph, a, of_b, of_c),
        Op::Sqrt => {
            let twice = graph.apply(Op::Add, &[id, id]);
            Some(graph.apply(Op::Div, &[of_a?, twice]))
        }
        Op::Exp => times(graph, of_a, id),
        Op::Log => Some(graph.apply(Op::Div, &[of_a?, a])),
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
        // The others give whole numbers, which are flat.
        _ => None,
    }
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
