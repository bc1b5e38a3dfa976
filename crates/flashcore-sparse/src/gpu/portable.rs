//! The plain kernel, `matmul_portable.cu`.

use flashcore_runtime::compile::{File, Source};
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::cuda_file;

use super::{HEADERS, LAUNCH_PLAIN, Load, Params, Tiling, Variant};
use crate::Candidate;
use crate::problem::Product;

const TILE: [usize; 2] = [8, 32];

/// A kernel with a thread for each output.
pub(super) fn elementwise(product: Product, file: File) -> (Tiling, Source) {
    let tiling = Tiling::new(product, TILE, 1);
    (tiling, Params::configure(Source::new::<Params>(file, HEADERS, TILE[0] * TILE[1], 0), &tiling))
}

pub(super) fn variants(product: &Product, _: &Load, _: &Specs) -> Vec<Variant> {
    let (tiling, source) = elementwise(*product, cuda_file!("matmul_portable.cu"));
    vec![Variant { name: Candidate::PORTABLE.into(), cost: f64::INFINITY, tiling, source, launch: LAUNCH_PLAIN }]
}
