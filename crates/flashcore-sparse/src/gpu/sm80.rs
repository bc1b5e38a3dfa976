//! The configurations of `matmul_sm80.cu`.

use flashcore_runtime::compile::Source;

use super::cost::{Fit, Step};
use super::params::Params;
use super::sources::FILES;
use super::tiling::{Tiling, orientations};
use super::variant::{Request, Variant};
use crate::product::{Access, Product};

#[derive(Clone, Copy)]
struct Shape {
    tile: [usize; 2],
    /// Down and across the tile.
    warps: [usize; 2],
}

const SHAPES: [Shape; 8] = [
    Shape { tile: [128, 256], warps: [2, 4] },
    Shape { tile: [128, 128], warps: [2, 2] },
    Shape { tile: [128, 64], warps: [2, 2] },
    Shape { tile: [128, 32], warps: [4, 1] },
    Shape { tile: [128, 16], warps: [4, 1] },
    Shape { tile: [64, 128], warps: [2, 2] },
    Shape { tile: [64, 64], warps: [2, 2] },
    Shape { tile: [64, 16], warps: [4, 1] },
];
/// With fewer elements in a stored block than this, most of what the tensor cores did would be padding.
const MIN_BLOCK_AREA: usize = 32;
const MAX_STAGES: usize = 4;
/// The shared memory that the system takes for each block.
const RESERVED_BYTES: usize = 1024;
/// The cycles of a stage's barrier.
const BARRIER: f64 = 100.0;

pub(super) fn variants(request: &Request) -> Vec<Variant> {
    let product = &request.product;
    let has_tiny_blocks = product.sides.iter().any(|side| side.blocked && side.extent * product.depth < MIN_BLOCK_AREA);
    if product.float.half().is_none() || has_tiny_blocks {
        return Vec::new();
    }
    // A warp reads 16 gates at a time.
    let has_room = |shape: &Shape| !product.is_gated() || shape.tile[1] / shape.warps[1] >= 32;
    let shapes: Vec<Shape> = SHAPES.into_iter().filter(has_room).collect();
    let oriented = orientations(product, &shapes, |shape| shape.tile);
    oriented.into_iter().filter_map(|(product, shape)| variant(request, product, shape)).collect()
}

fn variant(request: &Request, product: Product, Shape { tile, warps }: Shape) -> Option<Variant> {
    let rows = |side: usize| if product.sides[side].k_major { tile[side] } else { tile[side].next_multiple_of(64) };
    let stage_bytes = 128 * (rows(0) + rows(1));
    let threads = 32 * warps[0] * warps[1];
    let stages_for = |blocks: usize| {
        let bytes = (request.specs.shared_bytes + RESERVED_BYTES) / blocks - RESERVED_BYTES;
        (bytes / stage_bytes).min(MAX_STAGES)
    };
    // A second block hides the first one's barriers and its epilogue.
    let blocks_per_sm = if threads <= 128 && stages_for(2) >= 2 { 2 } else { 1 };
    let stages = stages_for(blocks_per_sm);
    if stages < 2 {
        return None;
    }

    // An SM does 2,048 FLOPs a cycle, and ldmatrix moves 128 bytes. Copying by elements takes 8 loads a piece.
    let multiplying = (tile[0] * tile[1]) as f64 / 16.0;
    let reading = (tile[0] * warps[1] + tile[1] * warps[0]) as f64 / 2.0;
    let unaligned = (0..2).filter(|&side| product.sides[side].access == Access::Elements);
    let copying = unaligned.map(|side| 8.0 * tile[side] as f64).sum::<f64>();
    let tiling = Tiling::new(product, tile, blocks_per_sm);
    let step = Step::new(&tiling, 8, multiplying + reading + copying + BARRIER);
    let source = Source::new::<Params>("matmul_sm80", FILES, threads, stages * stage_bytes)
        .set("stages", stages)
        .set("warps_down", warps[0]);
    let name = format!("{}_{}", request.family("sm80"), tiling.name());
    Some(Variant::new(name, Fit::best(tiling, &request.load, &request.specs, step), source))
}
