//! The plain kernel, `matmul_portable.cu`.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;

use super::{FILES, LAUNCH_PLAIN, Load, Params, Tiling, Variant};
use crate::problem::Product;

const TILE: [usize; 2] = [8, 32];

/// A kernel with a thread for each output.
pub(super) fn elementwise(product: Product, kernel: &'static str) -> (Tiling, Source) {
    let tiling = Tiling::new(product, TILE, 1);
    (tiling, Params::configure(Source::new::<Params>(kernel, FILES, TILE[0] * TILE[1], 0), &tiling))
}

pub(super) fn variants(product: &Product, _: &Load, _: &Specs) -> Vec<Variant> {
    let (tiling, source) = elementwise(*product, "matmul_portable");
    vec![Variant {
        name: flashcore_runtime::PORTABLE.into(),
        cost: f64::INFINITY,
        tiling,
        source,
        launch: LAUNCH_PLAIN,
    }]
}
