//! The configurations and the tensor maps of `matmul_sm90.cu`.

use flashcore_runtime::compile::{Source, Target};
use flashcore_runtime::cuda::{Function, Specs, TensorMap, tma_can_address};
use flashcore_runtime::{DType, Result, Stream};

use super::tiling::orientations;
use super::{FILES, Load, Params, Tiling, Variant};
use crate::Operands;
use crate::problem::{Access, Product};

/// The narrow tiles serve short blocks, which a swapped product puts on their narrow side, and thin dense factors.
const TILES: [[usize; 2]; 14] = [
    [128, 256],
    [128, 128],
    [256, 64],
    [128, 64],
    [256, 32],
    [128, 32],
    [256, 16],
    [128, 16],
    [256, 8],
    [128, 8],
    [64, 256],
    [64, 64],
    [64, 16],
    [64, 8],
];
const MAX_STAGES: usize = 8;
/// The rows that a warp stores at once.
const STORE_ROWS: usize = 16;

#[repr(C)]
struct Sm90Params {
    factors: [TensorMap; 2],
    tails: [TensorMap; 2],
    out: TensorMap,
    common: Params,
    batched: [u32; 2],
    has_loads: u32,
    out_has_map: u32,
}

pub(super) fn variants(product: &Product, load: &Load, specs: &Specs) -> Vec<Variant> {
    // A step that ended inside a k-step of 16 would multiply rows of a dense factor that are not its own.
    let serves = specs.target == Target::HOPPER
        && product.dtype != DType::F32
        && product.sides.iter().all(|side| side.access == Access::Tma)
        && (!product.has_steps() || product.depth.is_multiple_of(16));
    let mut variants = Vec::new();
    for (product, tile) in orientations(product, &TILES, |tile| tile).into_iter().filter(|_| serves) {
        let plain = Tiling::new(product, tile, 1);
        // A cluster pays where both its blocks have a whole tile, and each can load half of the other side.
        let pairs = (0..2)
            .filter(|&side| product.sides[side].extent >= 2 * tile[side] && tile.iter().all(|&length| length >= 128));
        let clusters = pairs.map(|fast_side| Tiling { fast_side, cluster_blocks: 2, ..plain });
        for tiling in [plain].into_iter().chain(clusters).filter(|_| tile[1] >= 16 || product.sides[1].k_major) {
            variants.extend([true, false].map(|persistent| variant(Tiling { persistent, ..tiling }, load, specs)));
        }
    }
    variants
}

fn box_depth(product: &Product) -> usize {
    if product.has_steps() && product.depth <= 32 { product.depth } else { 64 }
}

/// The columns that a warp stores at once.
fn store_columns(product: &Product) -> usize {
    128 / product.out_dtype.size()
}

/// TMA clips at the tensor's edge alone, so a box must never cross from one job into the next.
fn stores_by_tma(Tiling { product, tile, .. }: &Tiling) -> bool {
    let whole_boxes =
        |side: usize, length: usize| !product.sides[side].blocked || product.sides[side].extent.is_multiple_of(length);
    !product.swapped
        && !product.reads_output
        && tile[1] >= 128
        && whole_boxes(0, STORE_ROWS)
        && whole_boxes(1, store_columns(product))
}

fn variant(tiling: Tiling, load: &Load, specs: &Specs) -> Variant {
    let (Tiling { product, tile, .. }, consumers) = (tiling, tiling.tile[0] / 64);
    let staging_bytes = if stores_by_tma(&tiling) { 4 * consumers * 2 * STORE_ROWS * 128 } else { 0 };
    let stage_bytes = 128 * (tile[0] + tile[1]) + 16;
    // Two blocks hide each other's epilogue, where the sums leave the registers for them.
    let blocks_per_sm = if consumers <= 2 && tile[1] <= 64 { 2 } else { 1 };
    let stages = (((specs.shared_bytes + 1024) / blocks_per_sm - 1024 - staging_bytes) / stage_bytes).min(MAX_STAGES);
    let trades_registers = consumers == 2 && blocks_per_sm == 1;

    // A wgmma of N columns takes N / 2 cycles, or as long as its operands take to come from shared memory.
    let arithmetic = (4 * consumers * (tile[1] / 2).max(16 + tile[1] / 4)) as f64;
    let depth = if product.has_steps() { product.depth } else { product.depth.next_multiple_of(64) };
    let (tiling, cost) = Tiling { blocks_per_sm, ..tiling }.fit(load, specs, depth, arithmetic);
    // Uneven jobs are balanced better by the hardware's scheduler than by a fixed share, and stores by TMA are faster.
    let cost = cost
        * if tiling.persistent && load.is_skewed() { 1.2 } else { 1.0 }
        * if stores_by_tma(&tiling) { 0.97 } else { 1.0 };

    let threads = 128 * consumers + if trades_registers { 128 } else { 32 };
    let source = Source::new::<Sm90Params>("matmul_sm90", FILES, threads, stages * stage_bytes + staging_bytes);
    let source = Params::configure(source, &tiling)
        .set("stages", stages)
        .set("box_depth", box_depth(&product))
        .set("stores_by_tma", stores_by_tma(&tiling))
        .set("trades_registers", trades_registers)
        .with_cluster(tiling.cluster_blocks)
        .with_wgmma(product.float.half().expect("it serves only 16-bit types"), tile[1]);
    let cluster = if tiling.cluster_blocks > 1 { ["_pair_down", "_pair_across"][tiling.fast_side] } else { "" };
    let name = format!("sm90_matmul_{}{cluster}{}", tiling.name(), if tiling.persistent { "_persistent" } else { "" });
    Variant { name, cost, tiling, source, launch }
}

unsafe fn launch(
    function: &Function,
    stream: &Stream,
    blocks: usize,
    operands: &Operands,
    tiling: &Tiling,
    common: Params,
) -> Result<()> {
    let (product, gpu) = (&tiling.product, function.gpu());
    let (mut factors, mut tails) = ([TensorMap::UNUSED; 2], [TensorMap::UNUSED; 2]);
    let (box_depth, has_loads) = (box_depth(product), operands.factors.iter().all(|factor| !factor.is_empty()));
    for (side, factor) in operands.factors.iter().enumerate().filter(|_| has_loads) {
        if product.sides[side].k_major {
            let loaders = if side == tiling.fast_side { 1 } else { tiling.cluster_blocks };
            factors[side] = TensorMap::new(gpu, factor, &[box_depth, tiling.tile[side] / loaders])?;
            continue;
        }
        let map = |depth| TensorMap::new(gpu, &factor.transpose(2, 3)?, &[tiling.tile[side].min(64), depth]);
        factors[side] = map(box_depth)?;
        if product.has_steps() && !product.depth.is_multiple_of(box_depth) {
            tails[side] = map(product.depth % box_depth)?;
        }
    }
    let out_has_map = stores_by_tma(tiling) && tma_can_address(&operands.out);
    let out = if out_has_map {
        TensorMap::new(gpu, &operands.out, &[store_columns(product), STORE_ROWS])?
    } else {
        TensorMap::UNUSED
    };
    let batched = operands.factors.map(|factor| (factor.shape()[0] > 1).into());
    // SAFETY: as for `Launch`; the maps describe the call's own tensors, and one that is unused is never read.
    unsafe {
        function.launch(
            stream,
            blocks,
            &Sm90Params {
                factors,
                tails,
                out,
                common,
                batched,
                has_loads: has_loads.into(),
                out_has_map: out_has_map.into(),
            },
        )
    }
}
