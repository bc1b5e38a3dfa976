//! Products as their definition reads, in f64, and the accuracy that kernels are held to.

use flashcore_runtime::Float;
use flashcore_runtime::check::expect_device;
use flashcore_runtime::cpu::HostArray;
use flashcore_runtime::{Device, Result, View};

use crate::{Activation, Call};

pub(crate) fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Identity => x,
        Activation::Relu if x < 0.0 => 0.0,
        Activation::Relu => x,
        Activation::Gelu => 0.5 * x * libm::erfc(-x / std::f64::consts::SQRT_2),
        Activation::Silu => x / (1.0 + (-x).exp()),
    }
}

#[inline]
pub(crate) fn offset(view: &View, place: [usize; 4]) -> usize {
    let strides = view.strides();
    place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2] + place[3] * strides[3]
}

/// # Safety
/// `view` is host memory.
pub(crate) unsafe fn get(view: &View, place: [usize; 4]) -> f64 {
    assert!((0..4).all(|axis| place[axis] < view.shape()[axis] || view.strides()[axis] == 0) && !view.is_empty());
    // SAFETY: the caller's promise, and the place is inside the view.
    unsafe { HostArray::of(view).get(offset(view, place)) }.into()
}

/// How a result compares with the reference. An element may be off by `terms · 2⁻²³ · Σ|a||b|` and one unit in its last
/// place; an epilogue may add 8 units of f32 in its largest operand.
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
        let (problem, options, mut accuracy) = (&call.problem, call.options, Self::default());
        let shape = call.canonical_output(View::from_slice(out, &call.output_shape())?)?.shape().to_vec();
        let sampled: Option<Vec<_>> = problem.sampled.as_ref().map(|pattern| pattern.blocks().collect());
        let factor = |side: usize, batch: usize, outer: usize, k: usize| {
            let view = &call.factors[side];
            let place = match &problem.blocks[side] {
                None => [batch, 0, outer, k],
                Some(blocks) => {
                    let (extent, depth) = (view.shape()[2], view.shape()[3]);
                    let mut place = [outer / extent, k / depth];
                    place.rotate_left(blocks.outer_axis);
                    [batch, blocks.pattern.find(place)?, outer % extent, k % depth]
                }
            };
            // SAFETY: the call's tensors are all on one device, which is the host.
            Some(unsafe { get(view, place) })
        };
        for at in (0..out.len()).step_by(stride) {
            let place: [usize; 4] =
                std::array::from_fn(|axis| at / shape[axis + 1..].iter().product::<usize>() % shape[axis]);
            let corner = sampled.as_ref().map_or([0, 0], |blocks| blocks[place[1]]);
            let [row, column] = [0, 1].map(|side| corner[side] * shape[2 + side] + place[2 + side]);
            if row >= problem.product.sides[0].outer || column >= problem.product.sides[1].outer {
                continue;
            }
            let terms = (0..problem.product.inner)
                .filter_map(|k| Some(factor(0, place[0], row, k)? * factor(1, place[0], column, k)?));
            let (count, sum, magnitude) =
                terms.fold((0.0, 0.0, 0.0), |(count, sum, magnitude), x| (count + 1.0, sum + x, magnitude + x.abs()));
            let scaled = f64::from(options.alpha) * sum;
            let kept =
                old.filter(|_| options.beta != 0.0).map_or(0.0, |old| f64::from(options.beta) * f64::from(old[at]));
            // SAFETY: as above.
            let bias = call.bias.map_or(0.0, |bias| unsafe { get(&bias, place) });
            let exact = activate(options.activation, scaled + kept + bias);

            let product = &problem.product;
            let fused = product.scaled
                || product.reads_output
                || product.bias.is_some()
                || options.activation != Activation::Identity;
            let epilogue = if fused { 8.0 * scaled.abs().max(kept.abs()).max(bias.abs()) } else { 0.0 };
            let bound = (count * f64::from(options.alpha.abs()) * magnitude + epilogue) * f64::from(f32::EPSILON)
                + Float::expect("out_dtype", options.out_dtype)?.ulp(exact);
            let got = f64::from(out[at]);
            if got != exact && !(got.is_nan() && exact.is_nan()) {
                let or_infinite = |x: f64| if x.is_nan() { f64::INFINITY } else { x };
                accuracy.error = accuracy.error.max(or_infinite((got - exact).abs()));
                accuracy.share_of_bound = accuracy.share_of_bound.max(or_infinite((got - exact).abs() / bound));
            }
        }
        Ok(accuracy)
    }

    /// Whether every element is within its bound.
    pub fn is_within_bounds(&self) -> bool {
        self.share_of_bound <= 1.0
    }
}
