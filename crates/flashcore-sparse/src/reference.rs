//! Products as their definition reads, in f64, and the accuracy that kernels are held to.

use std::ops::Range;

use flashcore_runtime::check::expect_device;
use flashcore_runtime::{Device, Result, View};

use crate::call::Call;
use crate::definition::{activate, code_at, get, indices, scale_at};
use crate::product::Groups;

/// The units of f32, in its largest operand, that an epilogue may add to the error.
const EPILOGUE_UNITS: f64 = 8.0;
/// A block scale and a global scale each round once more, so they count as terms of the sum.
const SCALE_TERMS: f64 = 2.0;
/// No activation is steeper than this, so a gate's error grows by no more.
const STEEPEST_ACTIVATION: f64 = 1.13;

/// How a result compares with the reference. An element may be off by `terms · 2⁻²³ · Σ|a||b|` and one unit in its last
/// place; an epilogue may add 8 units of f32 in its largest operand. A quantized factor counts with its exact
/// weights, and its scales as two more terms.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy {
    /// The largest error.
    pub error: f64,
    /// The largest error as a share of its element's bound.
    pub share_of_bound: f64,
}

impl Accuracy {
    /// Compares every `stride`th element of a row-major result with the reference for `call`, which is on the host.
    /// `old` is what the output held before, if the call reads that.
    pub fn of(call: &Call, out: &[f32], old: Option<&[f32]>, stride: usize) -> Result<Self> {
        expect_device("a", &call.factors[0], &Device::cpu())?;
        let result = call.output.canonical(View::from_slice(out, &call.output_shape())?)?;
        let shape = result.shape();
        let sides = call.problem.product.sides;
        let sampled: Option<Vec<_>> = call.problem.sampled.as_ref().map(|pattern| pattern.blocks().collect());
        let mut accuracy = Self::default();
        for at in (0..out.len()).step_by(stride) {
            let along = |axis: usize| at / shape[axis + 1..].iter().product::<usize>() % shape[axis];
            let corner = sampled.as_ref().map_or([0, 0], |blocks| blocks[along(1)]);
            let [row, column] = [0, 1].map(|side| corner[side] * shape[2 + side] + along(2 + side));
            if row < sides[0].outer && column < sides[1].outer {
                let old = old.filter(|_| call.problem.product.reads_output).map_or(0.0, |old| old[at].into());
                let exact = Reference(call).output(along(0), row, column, old);
                let last_place = call.problem.product.out.ulp(exact.value);
                accuracy.note(out[at].into(), exact.value, exact.bound + last_place);
            }
        }
        Ok(accuracy)
    }

    fn note(&mut self, got: f64, exact: f64, bound: f64) {
        if got == exact || (got.is_nan() && exact.is_nan()) {
            return;
        }
        let or_infinite = |x: f64| if x.is_nan() { f64::INFINITY } else { x };
        let error = (got - exact).abs();
        self.error = self.error.max(or_infinite(error));
        self.share_of_bound = self.share_of_bound.max(or_infinite(error / bound));
    }

    /// Whether every element is within its bound.
    pub fn is_within_bounds(&self) -> bool {
        self.share_of_bound <= 1.0
    }
}

/// A value, and how far f32 arithmetic may be from it.
#[derive(Clone, Copy, Default)]
struct Exact {
    value: f64,
    bound: f64,
}

/// A call whose tensors are all host memory.
struct Reference<'a>(&'a Call<'a>);

impl Reference<'_> {
    fn output(&self, mut batch: usize, mut row: usize, column: usize, old: f64) -> Exact {
        let product = &self.0.problem.product;
        // SAFETY: the call checked these lists, and they are on the host.
        let [ends, gather] = [self.0.offsets, self.0.gather].map(|list| list.map(|list| unsafe { indices(&list) }));
        let ends = ends.unwrap_or_default();
        let mut terms = 0..product.inner;
        match product.groups {
            None => {}
            Some(Groups::Inner) => terms = ends[..batch].last().map_or(0, |&end| end as usize)..ends[batch] as usize,
            Some(Groups::Rows { .. }) => {
                let Some(group) = ends.iter().position(|&end| row < end as usize) else { return Exact::default() };
                batch = group;
                row = gather.map_or(row, |rows| rows[row] as usize);
            }
        }

        let linear = self.before_activation(batch, row, column, terms.clone(), old);
        let activated = Exact { value: activate(product.activation, linear.value), ..linear };
        if !product.is_gated() {
            return activated;
        }
        let scaled = self.before_activation(batch, row, product.sides[1].outer + column, terms, 0.0);
        let gate_bound = STEEPEST_ACTIVATION * activated.bound;
        Exact {
            value: activated.value * scaled.value,
            bound: gate_bound * (scaled.value.abs() + scaled.bound) + activated.value.abs() * scaled.bound,
        }
    }

    fn before_activation(&self, batch: usize, row: usize, column: usize, terms: Range<usize>, old: f64) -> Exact {
        let mut count = if self.0.scales.is_some() { SCALE_TERMS } else { 0.0 };
        let mut sum = 0.0;
        let mut magnitude = 0.0;
        for k in terms {
            if let Some(a) = self.factor(0, batch, row, k)
                && let Some(b) = self.factor(1, batch, column, k)
            {
                count += 1.0;
                sum += a * b;
                magnitude += (a * b).abs();
            }
        }
        let alpha = f64::from(self.0.options.alpha);
        let scaled = alpha * sum;
        let kept = f64::from(self.0.options.beta) * old;
        // SAFETY: it is host memory.
        let bias = self.0.bias.map_or(0.0, |bias| unsafe { get(&bias, [batch, 0, row, column]) });
        let mut units = count * alpha.abs() * magnitude;
        if self.0.problem.product.has_epilogue() {
            units += EPILOGUE_UNITS * scaled.abs().max(kept.abs()).max(bias.abs());
        }
        Exact { value: scaled + kept + bias, bound: units * f64::from(f32::EPSILON) }
    }

    /// An element of a factor, if it is stored.
    fn factor(&self, side: usize, batch: usize, outer: usize, k: usize) -> Option<f64> {
        let view = &self.0.factors[side];
        let mut place = [batch, 0, outer, k];
        if let Some(blocks) = &self.0.problem.blocks[side] {
            let extent = view.shape()[2];
            let depth = view.shape()[3];
            let mut block = [outer / extent, k / depth];
            block.rotate_left(blocks.outer_axis);
            place = [batch, blocks.pattern.find(block)?, outer % extent, k % depth];
        }
        // SAFETY: it is all host memory.
        Some(unsafe {
            match self.0.problem.product.sides[side].quantization.zip(self.0.scales) {
                Some((format, scales)) => code_at(view, format.codes, place) * scale_at(&scales, format, place),
                None => get(view, place),
            }
        })
    }
}
