//! The plain kernel, `matmul_portable.cu`.

use flashcore_runtime::PORTABLE;
use flashcore_runtime::compile::Source;

use super::cost::{Fit, Step};
use super::params::Params;
use super::sources::FILES;
use super::tiling::Tiling;
use super::variant::{Request, Variant};
use crate::product::Product;

const OUTPUTS: [usize; 2] = [8, 32];

/// A kernel with a thread for each output.
pub(super) fn elementwise(product: Product, kernel: &'static str) -> (Tiling, Source) {
    let lines = if product.is_gated() { 2 * OUTPUTS[1] } else { OUTPUTS[1] };
    (Tiling::new(product, [OUTPUTS[0], lines], 1), Source::new::<Params>(kernel, FILES, OUTPUTS[0] * OUTPUTS[1], 0))
}

pub(super) fn variant(request: &Request) -> Variant {
    let (tiling, source) = elementwise(request.product, "matmul_portable");
    let mut fit = Fit::best(tiling, &request.load, &request.specs, Step::new(&tiling, 1, 0.0));
    // It never splits a job, and is chosen last.
    fit.tiling = tiling;
    fit.cost = f64::INFINITY;
    Variant::new(PORTABLE.into(), fit, source)
}
