//! Checks a product that has no groups.

use flashcore_runtime::check::{broadcast, invalid};
use flashcore_runtime::{DType, Device, Float, Mistake, Result};

use super::checked::{Call, OutputAxes};
use super::factor::{Canonical, Cuts, product_of};
use crate::operand::MatmulInputs;
use crate::options::Options;
use crate::pattern::Pattern;
use crate::problem::Problem;

impl<'a> Call<'a> {
    /// Checks all that can be checked without reading a tensor.
    pub fn new(device: &Device, options: &Options, inputs: &MatmulInputs<'a>) -> Result<Self> {
        let factors = Canonical::pair(device, &inputs.factors)?;
        let [a, b] = &factors;
        let batches = broadcast_batches(a.batches, b.batches)?;
        let depth = a.depth().or(b.depth());
        let cuts = |side: usize| Cuts { outer: inputs.sampled.map(|pattern| pattern.block()[side]), inner: depth };
        let sides = [a.side(cuts(0))?, b.side(cuts(1))?];
        let mut product = product_of(&factors, sides, batches.unwrap_or(1), options)?;

        let mut output = OutputAxes([batches, None, a.outer, b.outer]);
        if let Some(pattern) = inputs.sampled {
            let is_plain = depth.is_none() && product.quantized().is_none() && inputs.bias.is_none();
            expect_samples(pattern, sides.map(|side| side.outer), is_plain)?;
            let [rows, columns] = pattern.block();
            output = OutputAxes([batches, Some(pattern.columns().len()), Some(rows), Some(columns)]);
            product.sampled = true;
        }
        let mut bias = None;
        if let Some(given) = inputs.bias {
            let types = [DType::F32, product.float.dtype()];
            bias = Some(output.canonical(broadcast("bias", given, &types, output.padded_shape().0, device)?)?);
            product.bias = Float::of(given.dtype());
        }

        let [a, b] = factors;
        let scales = a.scales.or(b.scales);
        let problem = Problem { product, blocks: [a.blocks, b.blocks], sampled: inputs.sampled.cloned() };
        let factors = [a.view, b.view];
        Ok(Self { problem, factors, scales, bias, offsets: None, gather: None, options: *options, output })
    }
}

fn broadcast_batches(a: Option<usize>, b: Option<usize>) -> Result<Option<usize>> {
    match (a, b) {
        (None, other) | (other, None) => Ok(other),
        (Some(1), other) | (other, Some(1)) => Ok(other),
        (Some(left), Some(right)) if left == right => Ok(a),
        (Some(left), Some(right)) => {
            Err(invalid(Mistake::Shape, "b", format!("a batch of 1 or {left}, as for a"), right))
        }
    }
}

fn expect_samples(pattern: &Pattern, shape: [usize; 2], is_plain: bool) -> Result<()> {
    if !is_plain {
        return Err(invalid(
            Mistake::Value,
            "sampled_at",
            "two dense factors and no bias",
            "a sparse or quantized factor, or a bias",
        ));
    }
    if pattern.shape() != shape {
        return Err(invalid(
            Mistake::Shape,
            "sampled_at",
            format!("shape {shape:?}"),
            format!("{:?}", pattern.shape()),
        ));
    }
    Ok(())
}
