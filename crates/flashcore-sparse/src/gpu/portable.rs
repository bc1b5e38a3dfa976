//! The plain kernel, `matmul_portable.cu`.

use flashcore_runtime::PORTABLE;
use flashcore_runtime::compile::Source;

use super::cost::{Estimate, StepCost};
use super::params::Params;
use super::scaling::quantized_first;
use super::sources::FILES;
use super::tiling::Tiling;
use super::variant::{Request, Variant};
use crate::product::Product;

/// A block's outputs, in the caller's rows and columns. A warp has one row of them.
const OUTPUTS: [usize; 2] = [8, 32];

/// A kernel with a thread for each output: see `own_output` in `epilogue.cuh`.
pub(super) fn elementwise(product: Product, kernel: &'static str) -> (Tiling, Source) {
    let [rows, columns] = OUTPUTS;
    let outputs = if product.swapped { [columns, rows] } else { OUTPUTS };
    (Tiling::with_outputs(product, outputs, 1), Source::new::<Params>(kernel, FILES, rows * columns, 0))
}

pub(super) fn variant(request: &Request) -> Variant {
    let product = quantized_first(&request.product).unwrap_or(request.product);
    let (tiling, source) = elementwise(product, "matmul_portable");
    let mut estimate = Estimate::best(tiling, &request.lengths, &request.specs, StepCost::new(&tiling, 1, 0.0));
    // It never splits a job, and is chosen last.
    estimate.tiling = tiling;
    estimate.cost = f64::INFINITY;
    Variant::new(PORTABLE.into(), estimate, source)
}
