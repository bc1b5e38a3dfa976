//! The configurations of `matmul_sm80.cu`.

use flashcore_runtime::DType;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;

use super::tiling::orientations;
use super::{FILES, LAUNCH_PLAIN, Load, Params, Tiling, Variant};
use crate::problem::{Access, Product};

/// A tile, and the warps down and across it.
type Shape = ([usize; 2], [usize; 2]);

const SHAPES: [Shape; 7] = [
    ([128, 256], [2, 4]),
    ([128, 128], [2, 2]),
    ([128, 64], [2, 2]),
    ([128, 32], [4, 1]),
    ([128, 16], [4, 1]),
    ([64, 64], [2, 2]),
    ([64, 16], [4, 1]),
];
/// With fewer elements in a stored block than this, most of what the tensor cores did would be padding.
const MIN_BLOCK_AREA: usize = 32;

pub(super) fn variants(product: &Product, load: &Load, specs: &Specs) -> Vec<Variant> {
    let tiny = product.sides.iter().any(|side| side.blocked && side.extent * product.depth < MIN_BLOCK_AREA);
    if product.dtype == DType::F32 || tiny {
        return Vec::new();
    }
    let shapes = orientations(product, &SHAPES, |(tile, _)| tile);
    shapes.into_iter().filter_map(|(product, shape)| variant(product, load, specs, shape)).collect()
}

fn variant(product: Product, load: &Load, specs: &Specs, (tile, warps): Shape) -> Option<Variant> {
    let rows = |side: usize| if product.sides[side].k_major { tile[side] } else { tile[side].next_multiple_of(64) };
    let (stage_bytes, threads) = (128 * (rows(0) + rows(1)), 32 * warps[0] * warps[1]);
    let stages_for = |blocks: usize| (((specs.shared_bytes + 1024) / blocks - 1024) / stage_bytes).min(4);
    // A second block hides the first one's barriers and its epilogue.
    let blocks_per_sm = if threads <= 128 && stages_for(2) >= 2 { 2 } else { 1 };
    let stages = Some(stages_for(blocks_per_sm)).filter(|&stages| stages >= 2)?;

    // An SM does 2,048 FLOPs a cycle, and ldmatrix moves 128 bytes. Copying by elements takes 8 loads a piece.
    let fragments = (tile[0] * warps[1] + tile[1] * warps[0]) as f64;
    let unaligned = (0..2).filter(|&side| product.sides[side].access == Access::Elements).map(|side| 8 * tile[side]);
    let arithmetic = (tile[0] * tile[1]) as f64 / 16.0 + fragments / 2.0 + unaligned.sum::<usize>() as f64 + 100.0;
    let tiling = Tiling::new(product, tile, blocks_per_sm);
    let (tiling, cost) = tiling.fit(load, specs, product.depth.next_multiple_of(8), arithmetic);
    let source = Source::new::<Params>("matmul_sm80", FILES, threads, stages * stage_bytes);
    let source = Params::configure(source, &tiling).set("stages", stages).set("warps_down", warps[0]);
    Some(Variant { name: format!("sm80_matmul_{}", tiling.name()), cost, tiling, source, launch: LAUNCH_PLAIN })
}
