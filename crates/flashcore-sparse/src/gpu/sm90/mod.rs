//! The configurations of `matmul_sm90.cu`.

mod maps;
mod shared_layout;

use flashcore_runtime::Half;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;

use self::maps::{Sm90Params, box_depth, box_lines, queue, stores_by_tma};
pub(super) use self::maps::{factor_map, is_batched};
use self::shared_layout::SharedLayout;
pub(super) use self::shared_layout::{BARRIER_PAIR_BYTES, MAX_STAGES};
use super::cost::{Estimate, StepCost};
use super::scaling::{Scaling, quantized_first};
use super::sources::FILES;
use super::tiling::{STAGE_DEPTH, Tiling, orientations};
use super::variant::{Request, Variant};
use crate::product::{Access, Groups, Product};

/// The tiles of cooperative consumers. The narrow ones serve short blocks, which a swapped product puts on their narrow
/// side, and thin dense factors.
const COOPERATIVE_TILES: [[usize; 2]; 15] = [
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
/// The tiles of ping-pong consumers. The first is the most that one's registers hold.
const PINGPONG_TILES: [[usize; 2]; 3] = [[128, 192], [128, 128], [64, 256]];
/// The tiles for quantized weights, whose consumers are cooperative. Each has one or two fragments of 64 rows.
const QUANTIZED_TILES: [[usize; 2]; 12] = [
    [256, 128],
    [128, 256],
    [256, 96],
    [128, 128],
    [256, 64],
    [128, 64],
    [256, 32],
    [128, 32],
    [256, 16],
    [128, 16],
    [64, 128],
    [64, 32],
];
/// The most sums that a thread can hold beside its widened weights. A gated epilogue leaves room for fewer tokens.
const MOST_SUMS_BESIDE_WEIGHTS: usize = 144;
const MOST_GATED_TOKENS_OF_TWO_CONSUMERS: usize = 96;
/// The most sums with which two blocks fit an SM, for one consumer and for two.
const MOST_SUMS_IN_SMALL_BLOCKS: [usize; 2] = [24, 16];
const WARPGROUP: usize = 128;
/// The rows of a wgmma.
const WGMMA_ROWS: usize = 64;
/// What stores by TMA leave of the cost.
const TMA_STORE_GAIN: f64 = 0.97;

/// The type that Hopper's own kernels would multiply, if TMA can load the factors.
pub(super) fn serves(product: &Product, specs: &Specs) -> Option<Half> {
    let can_load = |side: usize| {
        let is_gathered = side == usize::from(product.swapped) && product.is_gathered();
        product.sides[side].access >= if is_gathered { Access::Aligned } else { Access::Tma }
    };
    // A step that ended inside a k-step of 16 would multiply rows of a dense factor that are not its own.
    let has_whole_steps = !product.has_steps() || product.depth.is_multiple_of(16);
    product.float.half().filter(|_| specs.target.has_wgmma() && can_load(0) && can_load(1) && has_whole_steps)
}

/// How the consumer warpgroups divide the work. The names are CUTLASS's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Consumers {
    /// They share each tile's rows.
    Cooperative,
    /// Each of two has a whole tile, and multiplies while the other stores.
    PingPong,
}

#[derive(Clone, Copy)]
struct Config {
    tiling: Tiling,
    consumers: Consumers,
}

pub(super) fn variants(request: &Request) -> Vec<Variant> {
    let Some(half) = serves(&request.product, &request.specs) else { return Vec::new() };
    let mut variants = Vec::new();
    for consumers in [Consumers::Cooperative, Consumers::PingPong] {
        let is_pingpong = consumers == Consumers::PingPong;
        for (product, tile) in orientations(&request.product, &tiles(&request.product, consumers), |tile| tile) {
            let Some(scaling) = Scaling::on_tensor_cores(&product) else { continue };
            // A box's rows are at least 32 bytes long, and only an unswapped product's stores are worth hiding.
            if (tile[1] < 16 && !product.sides[1].k_major) || (is_pingpong && product.swapped) {
                continue;
            }
            let mut plain = Tiling { scaling, ..Tiling::new(product, tile, 1) };
            if product.has_row_groups() {
                plain = plain.with_pdl(&request.specs);
            }
            for cluster_side in [None, Some(0), Some(1)] {
                if cluster_side.is_some_and(|side| !suits_cluster(&plain, side)) {
                    continue;
                }
                for persistent in [true, false].into_iter().filter(|&persistent| persistent || !is_pingpong) {
                    let tiling = Tiling { cluster_side, persistent, ..plain };
                    variants.push(Config { tiling, consumers }.variant(request, half));
                }
            }
        }
    }
    variants
}

fn tiles(product: &Product, consumers: Consumers) -> Vec<[usize; 2]> {
    let for_groups = |tiles: &[[usize; 2]]| tiles.iter().copied().filter(|&tile| suits_groups(product, tile)).collect();
    match (quantized_first(product), consumers) {
        (None, Consumers::Cooperative) => for_groups(&COOPERATIVE_TILES),
        (None, Consumers::PingPong) => for_groups(&PINGPONG_TILES),
        (Some(product), Consumers::Cooperative) => {
            QUANTIZED_TILES.into_iter().filter(|&tile| suits_quantized(&product, tile)).collect()
        }
        (Some(_), Consumers::PingPong) => Vec::new(),
    }
}

/// The fragments of 64 rows that each consumer of quantized weights has. Gates and their partners are one each.
fn quantized_fragments(product: &Product, tile: [usize; 2]) -> usize {
    if product.is_gated() || tile[0] > 2 * WGMMA_ROWS { 2 } else { 1 }
}

/// The sums that a thread of such a consumer holds, with its partial ones.
fn quantized_sums(product: &Product, tile: [usize; 2]) -> usize {
    let has_partial_sums = Scaling::on_tensor_cores(product) == Some(Scaling::PartialSums);
    (quantized_fragments(product, tile) + usize::from(has_partial_sums)) * tile[1] / 2
}

/// Stored blocks must fill whole stages and a wgmma's rows. The `mma.sync` kernel serves smaller ones.
fn suits_quantized(product: &Product, tile: [usize; 2]) -> bool {
    let [weights, tokens] = product.sides;
    let has_large_blocks = product.depth.is_multiple_of(STAGE_DEPTH) && weights.extent >= WGMMA_ROWS;
    let has_rows = tile[0] >= WGMMA_ROWS * quantized_fragments(product, tile);
    let has_whole_boxes = tokens.k_major || tile[1].is_power_of_two();
    // The producer keeps the row of each token that it gathers in a register.
    let has_registers = quantized_sums(product, tile) <= MOST_SUMS_BESIDE_WEIGHTS
        && (!product.is_gathered() || tile[1] <= 128)
        && (!product.is_gated() || tile[0] <= 2 * WGMMA_ROWS || tile[1] <= MOST_GATED_TOKENS_OF_TWO_CONSUMERS);
    (!weights.blocked || has_large_blocks) && has_rows && has_whole_boxes && has_registers
}

fn suits_groups(product: &Product, tile: [usize; 2]) -> bool {
    // Gates and their partners are whole boxes, a gather takes more registers, and a group along k is cleared in
    // chunks.
    let unit = if product.is_gated() { 128 } else { 64 };
    let has_registers = !product.is_gathered() || tile != PINGPONG_TILES[0];
    product.groups.is_none() || (tile[1].is_multiple_of(unit) && tile[0] <= 128 && has_registers)
}

/// A cluster pays where both its blocks have a whole tile, and each can multicast half of the other side.
fn suits_cluster(tiling: &Tiling, side: usize) -> bool {
    let product = &tiling.product;
    // Only TMA multicasts, and it cannot gather.
    let can_multicast = !product.is_gathered() || side == tiling.token_side();
    let has_two_tiles = product.sides[side].extent >= 2 * tiling.outputs(side);
    can_multicast && has_two_tiles && tiling.tile.iter().all(|&lines| lines >= 128)
}

impl Config {
    fn consumer_warpgroups(&self) -> usize {
        let Tiling { product, tile, .. } = &self.tiling;
        match self.consumers {
            Consumers::Cooperative if product.quantized().is_some() => {
                tile[0] / (WGMMA_ROWS * quantized_fragments(product, *tile))
            }
            Consumers::Cooperative => tile[0] / WGMMA_ROWS,
            Consumers::PingPong => 2,
        }
    }

    /// For each warp. A ping-pong consumer has time to wait for each store.
    fn staging_buffers(&self) -> usize {
        match (stores_by_tma(&self.tiling), self.consumers) {
            (false, _) => 0,
            (true, Consumers::PingPong) => 1,
            (true, Consumers::Cooperative) => 2,
        }
    }

    fn name(&self, request: &Request) -> String {
        let cluster = self.tiling.cluster_side.map_or("", |side| ["_multicast_2x1", "_multicast_1x2"][side]);
        let schedule = match (self.consumers, self.tiling.persistent) {
            (Consumers::PingPong, _) => "_pingpong",
            (Consumers::Cooperative, true) => "_persistent",
            (Consumers::Cooperative, false) => "",
        };
        format!("{}_{}{cluster}{schedule}", request.family("sm90"), self.tiling.name())
    }

    fn stage_wgmmas(&self) -> usize {
        STAGE_DEPTH / 16 * self.tiling.tile[0] / WGMMA_ROWS
    }

    fn estimate(&self, request: &Request) -> Estimate {
        let Tiling { product, tile, .. } = &self.tiling;
        // A wgmma of N columns takes N / 2 cycles, or as long as its operands take to come from shared memory.
        let mut wgmma_cycles = (tile[1] / 2).max(16 + tile[1] / 4);
        if product.quantized().is_some() {
            // A lone consumer has no other to hide its widening.
            let issuing = self.tiling.scaling.issue_cycles(product, tile[1]);
            let is_alone = self.consumer_warpgroups() * self.tiling.blocks_per_sm == 1;
            wgmma_cycles = if is_alone { wgmma_cycles + issuing } else { wgmma_cycles.max(issuing) };
        }
        let arithmetic = (self.stage_wgmmas() * wgmma_cycles) as f64;
        let depth_unit = if product.has_steps() { 16 } else { STAGE_DEPTH };
        let hides_stores = self.consumers == Consumers::PingPong;
        let step = StepCost { hides_stores, ..StepCost::new(&self.tiling, depth_unit, arithmetic) };
        let mut estimate = Estimate::best(self.tiling, &request.lengths, &request.specs, step);
        if stores_by_tma(&self.tiling) {
            estimate.cost *= TMA_STORE_GAIN;
        }
        estimate
    }

    fn variant(mut self, request: &Request, half: Half) -> Variant {
        let Tiling { product, tile, .. } = self.tiling;
        let consumers = self.consumer_warpgroups();
        // Two blocks hide each other's epilogue, where the sums leave the registers for them.
        let has_few_sums = match product.quantized() {
            Some(_) => quantized_sums(&product, tile) <= MOST_SUMS_IN_SMALL_BLOCKS[consumers - 1],
            None => consumers <= 2 && tile[1] <= 64,
        };
        self.tiling.blocks_per_sm = if has_few_sums && !product.is_gathered() { 2 } else { 1 };
        let layout = SharedLayout::new(&self.tiling, 4 * consumers * self.staging_buffers(), &request.specs);

        let trades_registers = consumers == 2 && self.tiling.blocks_per_sm == 1;
        let producer_threads = if trades_registers || product.is_gathered() { WARPGROUP } else { 32 };
        let [producer_registers, consumer_registers] = match (trades_registers, product.is_gathered()) {
            (false, _) => [0, 0],
            (true, true) => [72, 216],
            (true, false) => [40, 232],
        };
        let threads = WARPGROUP * consumers + producer_threads;
        let source = layout
            .configure(Source::new::<Sm90Params>("matmul_sm90", FILES, threads, layout.bytes))
            .set("consumers", consumers)
            .set("pingpong", self.consumers == Consumers::PingPong)
            .set("box_depth", box_depth(&product))
            .set("left_box_lines", box_lines(&self.tiling, 0))
            .set("right_box_lines", box_lines(&self.tiling, 1))
            .set("staging_buffers", self.staging_buffers())
            .set("trades_registers", trades_registers)
            .with_register_split(producer_registers, consumer_registers)
            .with_wgmma(half, tile[1]);
        debug_assert!(product.groups != Some(Groups::Inner) || product.sides.iter().all(|side| !side.k_major));
        let wgmmas = self.stage_wgmmas();
        Variant { queue, ..Variant::new(self.name(request), self.estimate(request), source) }
            .with_widening(wgmmas * self.tiling.scaling.widening_cycles(), wgmmas * tile[1] / 2)
    }
}
