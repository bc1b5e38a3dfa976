//! The ways to compute a product, and what each costs.

use flashcore_runtime::Float;
use flashcore_runtime::cpu::{Isa, PANEL_VECTORS, Packing, tile_rows};

use super::block_gemv::TILE_COLUMNS;
use super::codes::{Code, with_code};
use super::csr::MOST_SAMPLED_AREA;
use super::dequantize::Scaling;
use super::wide_gemv::{WIDE_TILE_COLUMNS, WIDE_TILE_ROWS};
use crate::product::Product;
use crate::quantization::{Codes, ScaleType};

/// How many f32 of the right factor should stay in L2, unless a tuning says otherwise.
pub(super) const CACHE_FLOATS: usize = 128 << 10;
/// The most columns of a GEMV task; twice as many with pairs. Each task reads the whole left factor.
pub(super) const MOST_GEMV_COLUMNS: usize = 8;
/// Quantized weights have few bytes, so more columns share them before tiles are faster.
pub(super) const MOST_SCALED_GEMV_COLUMNS: usize = 16;
/// The fewest terms of a row that a GEMV multiplies in pairs.
const LEAST_PAIRED_TERMS: usize = 128;
/// The fewest terms whose partial sums are worth scaling in a tile.
pub(super) const LEAST_SCALED_TERMS: usize = 32;
/// The other loops are as fast for larger blocks.
const MOST_BLOCK_GEMV_VALUES: usize = 128;
/// Deeper blocks do not fit whole in an LHS panel.
const MOST_BSR_DEPTH: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// The right factor's columns lie along the lanes, and a tile of rows shares each of its lines.
    Gemm(Packing),
    /// As `Gemm`, but a tile walks along a block row by itself, a whole block at a time.
    Bsr(Packing),
    /// The left factor's values lie along the lanes, for a right factor of a few columns.
    Gemv(Packing),
    /// As `Gemv`, for quantized weights. Those whose terms are not adjacent are packed, and go as for `Gemv`.
    ScaledGemv(Packing),
    /// Several rows of a small block share a vector. Blocks that lie otherwise in memory go as for `Gemv`.
    BlockGemv,
    /// A row at a time, for blocks of 1×1. For samples in small blocks, a dot product for each element.
    Csr,
}

/// A method, and what it runs on.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub isa: Isa,
    pub method: Method,
    /// How many f32 of the right factor are expected to stay in a core's L2.
    pub cache_floats: usize,
}

impl Method {
    /// Those that can compute `product`, whose sparse factor is on side 0.
    pub fn all(product: &Product, isa: Isa) -> Vec<Self> {
        let offered = isa.packings(product.float).iter().copied();
        let mut methods = Vec::from_iter(offered.filter(|&packing| Self::tiles_take(product, packing)).map(Self::Gemm));
        methods.push(Self::gemv(product, isa));
        let [left, right] = product.sides;
        if left.blocked && !right.blocked && left.quantization.is_none() {
            let lies_by_row = left.k_major || left.extent == 1 || product.depth == 1;
            let fills_vectors = product.depth <= isa.lanes() || product.depth.is_multiple_of(isa.lanes());
            if left.extent == 1 && product.depth == 1 {
                methods.push(Self::Csr);
            } else if lies_by_row && fills_vectors && left.extent * product.depth <= MOST_BLOCK_GEMV_VALUES {
                methods.extend(isa.shuffles_quickly().then_some(Self::BlockGemv));
            }
        }
        if product.sampled && left.extent * right.extent <= MOST_SAMPLED_AREA {
            methods.push(Self::Csr);
        }
        if left.blocked && !right.blocked && left.extent * product.depth > 1 && product.depth <= MOST_BSR_DEPTH {
            // A tile's blocks have different scales, which must therefore be in their weights.
            let fits =
                |packing| packing == Packing::F32 || (left.quantization.is_none() && lanes_fit_steps(product, packing));
            methods.extend(isa.packings(product.float).iter().copied().filter(|&packing| fits(packing)).map(Self::Bsr));
        }
        methods
    }

    /// Whether its blocks would fill most of the tiles of the [wide GEMV](super::wide_gemv).
    pub fn has_wide_blocks(product: &Product, lanes: usize) -> bool {
        let [left, right] = product.sides;
        let is_plain = left.blocked && !right.blocked && left.quantization.is_none();
        is_plain && left.k_major && 2 * left.extent >= WIDE_TILE_ROWS && 2 * product.depth > lanes
    }

    fn tiles_take(product: &Product, packing: Packing) -> bool {
        let scales_suit = product.sides[0].quantization.is_none_or(|format| {
            let is_deep = format.block[1].is_multiple_of(LEAST_SCALED_TERMS)
                || format.block[1] >= product.depth.max(LEAST_SCALED_TERMS);
            is_deep || Self::Gemm(packing).scaling(format.codes, format.scale) == Scaling::Weights
        });
        scales_suit && lanes_fit_steps(product, packing)
    }

    /// The method for a right factor of a few columns.
    pub fn gemv(product: &Product, isa: Isa) -> Self {
        let [left, right] = product.sides;
        let best = isa.packings(product.float)[0];
        let Some(format) = left.quantization.filter(|_| left.k_major) else {
            // Memory alone bounds a column or two, and short rows would leave half of the lanes empty.
            let has_long_rows =
                left.k_major && !product.has_steps() && !product.sampled && product.depth >= LEAST_PAIRED_TERMS;
            return Self::Gemv(if has_long_rows && right.extent > 2 { best } else { Packing::F32 });
        };
        let depth = format.block[1];
        let has_one_block = depth >= product.depth;
        let interleave = with_code!(format.codes, C => C::INTERLEAVE);
        if interleave > 1 && !has_one_block && !(depth.is_power_of_two() && depth >= interleave) {
            return Self::Gemv(Packing::F32);
        }
        let fits = lanes_fit_steps(product, best) && (has_one_block || depth.is_multiple_of(best.k_per_lane()));
        Self::ScaledGemv(if fits { best } else { Packing::F32 })
    }

    /// When it applies such scales to such codes.
    pub fn scaling(self, codes: Codes, scale: ScaleType) -> Scaling {
        // An E2M1 value has two significant bits and an E4M3 scale four, so bf16's eight hold their product.
        let fits_bf16 = matches!(codes, Codes::E2M1(_)) && scale != ScaleType::F32;
        match self {
            Self::ScaledGemv(_) => Scaling::Sums,
            Self::Gemm(Packing::Bf16Pairs) if !fits_bf16 => Scaling::Sums,
            _ => Scaling::Weights,
        }
    }

    /// Whether each of its panels is one column.
    pub fn is_gemv(self) -> bool {
        matches!(self, Self::Gemv(_) | Self::ScaledGemv(_) | Self::BlockGemv)
    }

    pub fn suffix(self) -> &'static str {
        match self {
            Self::Gemm(packing) => packing.suffix(),
            Self::Bsr(Packing::F32) => "_bsr",
            Self::Bsr(Packing::Bf16Pairs) => "_bsr_pairs",
            Self::Gemv(_) | Self::ScaledGemv(_) => "_thin",
            Self::BlockGemv => "_flat",
            Self::Csr => "_csr",
        }
    }

    pub fn packing(self) -> Packing {
        match self {
            Self::Gemm(packing) | Self::Bsr(packing) | Self::Gemv(packing) | Self::ScaledGemv(packing) => packing,
            Self::BlockGemv | Self::Csr => Packing::F32,
        }
    }

    /// About the cycles that one value of the left factor takes. A core starts two multiply-adds in each.
    pub fn cost(self, product: &Product, isa: Isa) -> f64 {
        // Finding a step's block and lines.
        const STEP_CYCLES: f64 = 2.0;
        // The chains of multiply-adds that hide their latency.
        const CHAINS: f64 = 8.0;
        // Each column loads the left factor's values again for every few.
        const GEMV_CYCLES: f64 = 0.6;
        // Putting a step into an LHS panel and prefetching it, and for tiles widening it by itself.
        const LISTING_CYCLES: f64 = 9.0;
        const WIDENING_CYCLES: f64 = 16.0;
        // Each column of each vector is a load, a shuffle and a multiply-add.
        const BLOCK_GEMV_CYCLES: f64 = 0.85;
        // Widening a vector of codes into an LHS panel.
        const DEQUANTIZING_CYCLES: f64 = 2.0;
        // Each column of each vector is a multiply-add, and a share of the scaling.
        const SCALED_GEMV_CYCLES: f64 = 0.7;
        // Bringing a vector of a panel from L2, where few rows share it.
        const LINE_CYCLES: f64 = 1.5;
        // Tiles overlap the reading of the left factor from memory less well than a GEMV does.
        const READING_CYCLES: f64 = 0.25;
        // Packing a block that is listed or quantized, or a line of pairs from one that lies across k.
        const GATHERING_CYCLES: f64 = 5.0;
        const PAIRING_CYCLES: f64 = 12.0;
        let lanes = isa.lanes() as f64;
        let dequantizing = if product.sides[0].quantization.is_some() { DEQUANTIZING_CYCLES / lanes } else { 0.0 };
        let [rows, columns] = product.sides.map(|side| side.extent.max(1) as f64);
        let depth = product.depth.max(1) as f64;
        let per_step = STEP_CYCLES / (depth * rows.min(CHAINS));
        let steps_per_value = if product.has_steps() { 1.0 / (rows * depth) } else { 0.0 };
        let vectors = (columns / lanes).ceil();
        let speed = |packing: Packing| {
            if packing == isa.packings(product.float)[0] { packing.k_per_lane() as f64 } else { 0.9 }
        };
        match self {
            Self::Gemm(packing) => {
                let widens = packing == Packing::F32 && product.float != Float::F32;
                let listing = steps_per_value * (LISTING_CYCLES + if widens { WIDENING_CYCLES } else { 0.0 });
                let products = vectors.max(CHAINS / rows) * (0.5 + 0.5 / rows.min(CHAINS)) / speed(packing);
                let loading = LINE_CYCLES * vectors / (rows * speed(packing));
                products.max(loading) + per_step * (vectors / 3.0).ceil() + listing + dequantizing + READING_CYCLES
            }
            Self::Bsr(packing) => {
                let panels = (vectors / PANEL_VECTORS as f64).ceil();
                let tiles = (rows / tile_rows(isa.lanes()) as f64).ceil();
                let loads = rows * panels + tiles * vectors;
                let line = (0.5 * loads.max(rows * vectors)).max(LINE_CYCLES * vectors);
                let packs = match packing {
                    _ if product.sides[0].k_major && product.sides[0].quantization.is_none() => 0.0,
                    Packing::F32 => GATHERING_CYCLES + rows * depth / lanes,
                    Packing::Bf16Pairs => GATHERING_CYCLES + PAIRING_CYCLES * depth / 2.0,
                };
                line / (rows * speed(packing)) + steps_per_value * panels * (tiles + packs) + READING_CYCLES
            }
            Self::Gemv(Packing::F32) if Self::has_wide_blocks(product, isa.lanes()) => {
                let tiles = (rows / WIDE_TILE_ROWS as f64).ceil();
                let vectors = tiles * WIDE_TILE_ROWS as f64 * (depth / lanes).ceil();
                let passes = (columns / WIDE_TILE_COLUMNS as f64).ceil();
                steps_per_value * (vectors * (columns * GEMV_CYCLES + passes * 0.5) + tiles * passes * STEP_CYCLES)
            }
            Self::Gemv(packing) => {
                let line = if product.sides[0].k_major && depth > 1.0 { depth } else { rows };
                // With several tasks they count twice, for the further passes through memory.
                let counted =
                    if columns > (MOST_GEMV_COLUMNS * packing.k_per_lane()) as f64 { 2.0 * columns } else { columns };
                let products = counted * GEMV_CYCLES * (line / (lanes * packing.k_per_lane() as f64)).ceil() / line;
                products + per_step * (columns / 4.0).ceil() + steps_per_value * LISTING_CYCLES + dequantizing
            }
            Self::ScaledGemv(packing) => {
                let vectors = (depth / (lanes * packing.k_per_lane() as f64)).ceil() / depth;
                let passes = (columns / 4.0).ceil();
                let widening =
                    product.sides[0].quantization.map_or(0.0, |format| with_code!(format.codes, C => C::CYCLES));
                vectors * (columns * SCALED_GEMV_CYCLES + passes * widening)
                    + passes * (per_step + columns.min(4.0) * 0.5 / depth)
            }
            Self::BlockGemv => {
                let parts = (depth / lanes).ceil();
                let vectors = parts * (rows / (parts * lanes / depth).floor()).ceil();
                let passes = parts * (columns / TILE_COLUMNS as f64).ceil();
                steps_per_value * (passes * STEP_CYCLES + columns * vectors * BLOCK_GEMV_CYCLES)
            }
            Self::Csr => 0.0,
        }
    }
}

/// A pair of terms cannot span two steps.
fn lanes_fit_steps(product: &Product, packing: Packing) -> bool {
    product.depth.is_multiple_of(packing.k_per_lane()) || !product.has_steps()
}
