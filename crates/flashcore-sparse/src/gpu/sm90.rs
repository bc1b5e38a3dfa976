//! The configurations and the tensor maps of `matmul_sm90.cu`.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Gpu, Specs, TensorMap, tma_can_address};
use flashcore_runtime::{Half, Result, View, apply, device_struct};

use super::cost::{Fit, Step};
use super::params::Params;
use super::sources::FILES;
use super::tiling::{Tiling, orientations};
use super::variant::{Launch, Request, Variant};
use crate::product::{Access, Groups, Product};

/// The tiles that consumers share. The narrow ones serve short blocks, which a swapped product puts on their narrow
/// side, and thin dense factors.
const SHARED_TILES: [[usize; 2]; 15] = [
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
    [64, 128],
    [64, 64],
    [64, 16],
    [64, 8],
];
/// The tiles of consumers that take turns. The first is the most that one's registers hold.
const TURN_TILES: [[usize; 2]; 3] = [[128, 192], [128, 128], [64, 256]];
const WARPGROUP: usize = 128;
const STAGE_DEPTH: usize = 64;
const MAX_STAGES: usize = 8;
/// A narrower wgmma may still read this many columns of B, so the last stage is padded.
const LEAST_COLUMNS_READ: usize = 16;
/// The rows that a warp stores at once, and the bytes of each.
const STORE_ROWS: usize = 16;
const STORE_ROW_BYTES: usize = 128;
/// Of each stage, and of the consumers' turns.
const BARRIER_BYTES: usize = 16;
/// The shared memory that the system takes for each block.
const RESERVED_BYTES: usize = 1024;
/// What stores by TMA leave of the cost.
const TMA_STORE_GAIN: f64 = 0.97;

#[apply(device_struct)]
struct Sm90Params {
    factors: [TensorMap; 2],
    tails: [TensorMap; 2],
    out: TensorMap,
    common: Params,
    batched: [u32; 2],
    out_is_batched: u32,
    has_loads: u32,
    out_has_map: u32,
}

/// The type that Hopper's own kernels would multiply, if TMA can load the factors.
pub(super) fn serves(product: &Product, specs: &Specs) -> Option<Half> {
    let can_load = |side: usize| {
        let is_copied = side == 0 && product.is_gathered();
        product.sides[side].access >= if is_copied { Access::Aligned } else { Access::Tma }
    };
    // A step that ended inside a k-step of 16 would multiply rows of a dense factor that are not its own.
    let has_whole_steps = !product.has_steps() || product.depth.is_multiple_of(16);
    product.float.half().filter(|_| specs.target.has_wgmma() && can_load(0) && can_load(1) && has_whole_steps)
}

/// A tiling, and how the consumers divide it.
#[derive(Clone, Copy)]
struct Layout {
    tiling: Tiling,
    takes_turns: bool,
}

pub(super) fn variants(request: &Request) -> Vec<Variant> {
    let Some(half) = serves(&request.product, &request.specs) else { return Vec::new() };
    let mut variants = Vec::new();
    for (tiles, takes_turns) in [(&SHARED_TILES[..], false), (&TURN_TILES, true)] {
        let tiles: Vec<_> = tiles.iter().copied().filter(|&tile| suits_groups(&request.product, tile)).collect();
        for (product, tile) in orientations(&request.product, &tiles, |tile| tile) {
            // A box's rows are at least 32 bytes long, and only an unswapped product's stores are worth hiding.
            if (tile[1] < 16 && !product.sides[1].k_major) || (takes_turns && product.swapped) {
                continue;
            }
            let mut plain = Tiling::new(product, tile, 1);
            if product.has_row_groups() {
                plain = plain.with_pdl(&request.specs);
            }
            for cluster_side in [None, Some(0), Some(1)] {
                if cluster_side.is_some_and(|side| !suits_cluster(&plain, side)) {
                    continue;
                }
                for persistent in [true, false].into_iter().filter(|&persistent| persistent || !takes_turns) {
                    let tiling = Tiling { cluster_side, persistent, ..plain };
                    variants.push(Layout { tiling, takes_turns }.variant(request, half));
                }
            }
        }
    }
    variants
}

fn suits_groups(product: &Product, tile: [usize; 2]) -> bool {
    // Gates and their partners are whole boxes, a gather takes more registers, and a group along k is cleared in
    // chunks.
    let unit = if product.is_gated() { 128 } else { 64 };
    let has_registers = !product.is_gathered() || tile != TURN_TILES[0];
    product.groups.is_none() || (tile[1].is_multiple_of(unit) && tile[0] <= 128 && has_registers)
}

/// A cluster pays where both its blocks have a whole tile, and each can load half of the other side.
fn suits_cluster(tiling: &Tiling, side: usize) -> bool {
    let product = &tiling.product;
    // Neighbouring tokens may be of different groups, and a gather cannot be shared.
    let can_share = !product.has_row_groups() || (side == 1 && !product.is_gathered());
    can_share && product.sides[side].extent >= 2 * tiling.outputs(side) && tiling.tile.iter().all(|&lines| lines >= 128)
}

fn box_depth(product: &Product) -> usize {
    if product.has_steps() && product.depth <= 32 { product.depth } else { STAGE_DEPTH }
}

/// The lines of a tile that one box holds.
fn box_lines(tiling: &Tiling, side: usize) -> usize {
    let loaders = if tiling.cluster_side == Some(1 - side) { tiling.cluster_blocks() } else { 1 };
    if tiling.product.sides[side].k_major {
        tiling.outputs(side).min(tiling.tile[side] / loaders)
    } else {
        tiling.tile[side].min(64)
    }
}

/// TMA clips at the tensor's edge alone, so a box must never cross from one job into the next.
fn stores_by_tma(tiling: &Tiling) -> bool {
    let product = &tiling.product;
    let box_shape = [STORE_ROWS, STORE_ROW_BYTES / product.out.size()];
    let has_whole_boxes =
        |side: usize| !product.sides[side].blocked || product.sides[side].extent.is_multiple_of(box_shape[side]);
    !product.swapped && !product.reads_output && tiling.tile[1] >= 128 && has_whole_boxes(0) && has_whole_boxes(1)
}

impl Layout {
    fn consumers(&self) -> usize {
        if self.takes_turns { 2 } else { self.tiling.tile[0] / 64 }
    }

    /// For each warp. One that takes turns has time to wait for each store.
    fn staging_buffers(&self) -> usize {
        match (stores_by_tma(&self.tiling), self.takes_turns) {
            (false, _) => 0,
            (true, true) => 1,
            (true, false) => 2,
        }
    }

    fn name(&self, request: &Request) -> String {
        let cluster = self.tiling.cluster_side.map_or("", |side| ["_pair_down", "_pair_across"][side]);
        let mut name = format!("{}_{}{cluster}", request.family("sm90"), self.tiling.name());
        if self.takes_turns {
            name += "_turns";
        } else if self.tiling.persistent {
            name += "_persistent";
        }
        name
    }

    fn fit(&self, request: &Request) -> Fit {
        let Tiling { product, tile, .. } = &self.tiling;
        // A wgmma of N columns takes N / 2 cycles, or as long as its operands take to come from shared memory.
        let wgmma_cycles = (tile[1] / 2).max(16 + tile[1] / 4);
        let arithmetic = (STAGE_DEPTH / 16 * tile[0] / 64 * wgmma_cycles) as f64;
        let depth_unit = if product.has_steps() { 16 } else { STAGE_DEPTH };
        let step = Step { hides_stores: self.takes_turns, ..Step::new(&self.tiling, depth_unit, arithmetic) };
        let mut fit = Fit::best(self.tiling, &request.load, &request.specs, step);
        if stores_by_tma(&self.tiling) {
            fit.cost *= TMA_STORE_GAIN;
        }
        fit
    }

    fn variant(mut self, request: &Request, half: Half) -> Variant {
        let Tiling { product, tile, .. } = self.tiling;
        let consumers = self.consumers();
        // Two blocks hide each other's epilogue, where the sums leave the registers for them.
        let blocks_per_sm = if consumers <= 2 && tile[1] <= 64 && !product.is_gathered() { 2 } else { 1 };
        self.tiling.blocks_per_sm = blocks_per_sm;
        let staging_bytes = 4 * consumers * self.staging_buffers() * STORE_ROWS * STORE_ROW_BYTES;
        let padding_bytes = 2 * STAGE_DEPTH * LEAST_COLUMNS_READ.saturating_sub(tile[1]);
        let fixed_bytes = padding_bytes + staging_bytes + BARRIER_BYTES;
        let stage_bytes = 2 * STAGE_DEPTH * (tile[0] + tile[1]) + BARRIER_BYTES;
        let block_bytes = (request.specs.shared_bytes + RESERVED_BYTES) / blocks_per_sm - RESERVED_BYTES;
        let stages = ((block_bytes - fixed_bytes) / stage_bytes).min(MAX_STAGES);

        let trades_registers = consumers == 2 && blocks_per_sm == 1;
        let producer_threads = if trades_registers || product.is_gathered() { WARPGROUP } else { 32 };
        let [producer_registers, consumer_registers] = match (trades_registers, product.is_gathered()) {
            (false, _) => [0, 0],
            (true, true) => [72, 216],
            (true, false) => [40, 232],
        };
        let threads = WARPGROUP * consumers + producer_threads;
        let source = Source::new::<Sm90Params>("matmul_sm90", FILES, threads, stages * stage_bytes + fixed_bytes)
            .set("stages", stages)
            .set("takes_turns", self.takes_turns)
            .set("box_depth", box_depth(&product))
            .set("left_box_lines", box_lines(&self.tiling, 0))
            .set("right_box_lines", box_lines(&self.tiling, 1))
            .set("staging_buffers", self.staging_buffers())
            .set("trades_registers", trades_registers)
            .with_register_split(producer_registers, consumer_registers)
            .with_wgmma(half, tile[1]);
        debug_assert!(product.groups != Some(Groups::Inner) || product.sides.iter().all(|side| !side.k_major));
        Variant { queue, ..Variant::new(self.name(request), self.fit(request), source) }
    }
}

/// Boxes of `lines` by `depth` of a factor.
pub(super) fn factor_map(gpu: &Gpu, factor: &View, k_major: bool, lines: usize, depth: usize) -> Result<TensorMap> {
    if k_major {
        TensorMap::new(gpu, factor, &[depth, lines])
    } else {
        TensorMap::new(gpu, &factor.transpose(2, 3)?, &[lines, depth])
    }
}

/// The factor of the batch coordinate: 0 for a tensor that all batches share.
pub(super) fn is_batched(view: View) -> u32 {
    (view.shape()[0] > 1).into()
}

unsafe fn queue(launch: &Launch) -> Result<()> {
    let Launch { function, operands, tiling, .. } = *launch;
    let product = &tiling.product;
    let gpu = function.gpu();
    let depth = box_depth(product);
    let has_loads = operands.factors.iter().all(|factor| !factor.is_empty());
    let mut params = Sm90Params {
        factors: [TensorMap::UNUSED; 2],
        tails: [TensorMap::UNUSED; 2],
        out: TensorMap::UNUSED,
        common: launch.params,
        batched: operands.factors.map(is_batched),
        out_is_batched: is_batched(operands.out),
        has_loads: has_loads.into(),
        out_has_map: 0,
    };
    for (side, factor) in operands.factors.iter().enumerate() {
        if !has_loads || (side == 0 && product.is_gathered()) {
            continue;
        }
        let k_major = product.sides[side].k_major;
        params.factors[side] = factor_map(gpu, factor, k_major, box_lines(tiling, side), depth)?;
        if !k_major && product.has_steps() && !product.depth.is_multiple_of(depth) {
            params.tails[side] = factor_map(gpu, factor, k_major, box_lines(tiling, side), product.depth % depth)?;
        }
    }
    if stores_by_tma(tiling) && tma_can_address(&operands.out) {
        params.out = TensorMap::new(gpu, &operands.out, &[STORE_ROW_BYTES / product.out.size(), STORE_ROWS])?;
        params.out_has_map = 1;
    }
    // SAFETY: as for `Queue`; the maps describe the call's own tensors, and one that is unused is never read.
    unsafe { function.launch(launch.stream, launch.blocks, &params) }
}
