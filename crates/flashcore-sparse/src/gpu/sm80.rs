//! The configurations of `matmul_sm80.cu`.

use flashcore_runtime::compile::Source;

use super::cost::{Estimate, StepCost};
use super::params::Params;
use super::scaling::Scaling;
use super::sources::FILES;
use super::tiling::{STAGE_DEPTH, Tiling, orientations};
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
/// Those for quantized weights. Wide, flat warps widen each weight the fewest times, and 96 columns are the most
/// that their registers hold.
const QUANTIZED_SHAPES: [Shape; 9] = [
    Shape { tile: [128, 96], warps: [4, 1] },
    Shape { tile: [128, 64], warps: [4, 1] },
    Shape { tile: [128, 32], warps: [4, 1] },
    Shape { tile: [128, 16], warps: [4, 1] },
    Shape { tile: [64, 128], warps: [4, 1] },
    Shape { tile: [64, 32], warps: [4, 1] },
    Shape { tile: [32, 128], warps: [2, 2] },
    Shape { tile: [32, 32], warps: [2, 2] },
    Shape { tile: [16, 128], warps: [1, 4] },
];
/// With fewer elements in a stored block than this, most of what the tensor cores did would be padding.
const MIN_BLOCK_AREA: usize = 32;
const MAX_STAGES: usize = 4;
/// The cycles of a stage's barrier.
const BARRIER: f64 = 100.0;
/// What a fragment of 8-bit weights takes more to widen where no instruction converts them.
const WIDENING_BY_BITS: usize = 24;

pub(super) fn variants(request: &Request) -> Vec<Variant> {
    let product = &request.product;
    let has_tiny_blocks = product.sides.iter().any(|side| side.blocked && side.extent * product.depth < MIN_BLOCK_AREA);
    if product.float.half().is_none() || has_tiny_blocks {
        return Vec::new();
    }
    let (shapes, gate_side) = if product.quantized().is_some() { (&QUANTIZED_SHAPES[..], 0) } else { (&SHAPES[..], 1) };
    // A warp reads 16 gates at a time, and a tile of codes that lie across the lines starts at a whole piece of 16 bytes.
    let least_lines = product.quantized().map_or(0, |(_, format)| 128 / format.codes.bits());
    // Activations that lie across k are copied in chunks of 64 lines.
    let has_any_width = product.quantized().is_some_and(|(side, _)| product.sides[1 - side].k_major);
    let has_room = |shape: &Shape| {
        let has_gates = !product.is_gated() || shape.tile[gate_side] / shape.warps[gate_side] >= 32;
        has_gates && shape.tile[0] >= least_lines && (has_any_width || shape.tile[1].is_power_of_two())
    };
    let shapes: Vec<Shape> = shapes.iter().copied().filter(has_room).collect();
    let oriented = orientations(product, &shapes, |shape| shape.tile);
    oriented.into_iter().filter_map(|(product, shape)| variant(request, product, shape)).collect()
}

fn variant(request: &Request, product: Product, Shape { tile, warps }: Shape) -> Option<Variant> {
    let mut tiling = Tiling { scaling: Scaling::on_tensor_cores(&product)?, ..Tiling::new(product, tile, 1) };
    let is_quantized = product.quantized().is_some();
    let rows = |side: usize| if product.sides[side].k_major { tile[side] } else { tile[side].next_multiple_of(64) };
    let stage_bytes: usize = (0..2).map(|side| tiling.bytes_of(side, STAGE_DEPTH * rows(side))).sum();
    let threads = 32 * warps[0] * warps[1];
    let stages_for =
        |blocks_per_sm| (Tiling { blocks_per_sm, ..tiling }.shared_bytes(&request.specs) / stage_bytes).min(MAX_STAGES);
    // A second block hides the first one's barriers and its epilogue. Narrow tiles of codes are mostly widening, which
    // takes more warps to keep busy.
    let most_blocks = match threads {
        ..=128 if is_quantized && tile[1] <= 32 => 3,
        ..=128 => 2,
        _ => 1,
    };
    let blocks_per_sm = (1..=most_blocks).rev().find(|&blocks| stages_for(blocks) >= 2)?;
    let stages = stages_for(blocks_per_sm);
    tiling.blocks_per_sm = blocks_per_sm;

    // An SM does 2,048 FLOPs a cycle, and ldmatrix moves 128 bytes. Copying by elements takes 8 loads a piece.
    let multiplying = tile[0] * tile[1] / 16;
    let reading = (tile[0] * warps[1] + tile[1] * warps[0]) as f64 / 2.0;
    let unaligned = (0..2).filter(|&side| product.sides[side].access == Access::Elements);
    let copying = unaligned.map(|side| 8.0 * tile[side] as f64).sum::<f64>();
    // A stage has four k-steps, and an SM four schedulers.
    let fragments = tile[0] / 16 * warps[1];
    let issuing = fragments * tiling.scaling.issue_cycles(&product, tile[1] / warps[1]);
    let step = StepCost::new(&tiling, 8, multiplying.max(issuing) as f64 + reading + copying + BARRIER);
    let source = Source::new::<Params>("matmul_sm80", FILES, threads, stages * stage_bytes)
        .set("stages", stages)
        .set("warps_down", warps[0]);
    let name = format!("{}_{}", request.family("sm80"), tiling.name());
    let variant = Variant::new(name, Estimate::best(tiling, &request.lengths, &request.specs, step), source);
    let has_bytes = product.quantized().is_some_and(|(_, format)| format.codes.bits() == 8);
    let by_bits = if has_bytes && !request.specs.target.capabilities().has_fp8 { WIDENING_BY_BITS } else { 0 };
    Some(variant.with_widening(fragments * (tiling.scaling.widening_cycles() + by_bits), multiplying))
}
