//! The ways to compute a product, and what each costs.

use flashcore_runtime::Float;
use flashcore_runtime::cpu::{Isa, Packing};

use super::block_gemv::TILE_COLUMNS;
use crate::product::Product;

/// The most columns of a GEMV task. Each task reads the whole left factor.
pub(super) const MOST_GEMV_COLUMNS: usize = 8;
/// The other loops are as fast for larger blocks.
const MOST_BLOCK_GEMV_VALUES: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// The right factor's columns lie along the lanes, and a tile of rows shares each of its lines.
    Gemm(Packing),
    /// The left factor's values lie along the lanes, for a right factor of a few columns.
    Gemv,
    /// Several rows of a small block share a vector. Blocks that lie otherwise in memory go as for `Gemv`.
    BlockGemv,
    /// A row at a time, for blocks of 1×1.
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
        if product.quantized().is_some() {
            return Vec::new();
        }
        // A pair cannot span two steps.
        let fits = |packing: &&Packing| product.depth.is_multiple_of(packing.k_per_lane()) || !product.has_steps();
        let mut methods: Vec<_> =
            isa.packings(product.float).iter().filter(fits).map(|&packing| Self::Gemm(packing)).collect();
        methods.push(Self::Gemv);
        let [left, right] = product.sides;
        if left.blocked && !right.blocked {
            let lies_by_row = left.k_major || left.extent == 1 || product.depth == 1;
            let fills_vectors = product.depth <= isa.lanes() || product.depth.is_multiple_of(isa.lanes());
            if left.extent == 1 && product.depth == 1 {
                methods.push(Self::Csr);
            } else if lies_by_row && fills_vectors && left.extent * product.depth <= MOST_BLOCK_GEMV_VALUES {
                methods.extend(isa.shuffles_quickly().then_some(Self::BlockGemv));
            }
        }
        methods
    }

    /// Whether each of its panels is one column.
    pub fn is_gemv(self) -> bool {
        matches!(self, Self::Gemv | Self::BlockGemv)
    }

    pub fn suffix(self) -> &'static str {
        match self {
            Self::Gemm(packing) => packing.suffix(),
            Self::Gemv => "_thin",
            Self::BlockGemv => "_flat",
            Self::Csr => "_csr",
        }
    }

    pub fn packing(self) -> Packing {
        match self {
            Self::Gemm(packing) => packing,
            Self::Gemv | Self::BlockGemv | Self::Csr => Packing::F32,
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
        // Putting a step into an LHS panel and fetching it, and for tiles widening it by itself.
        const LISTING_CYCLES: f64 = 9.0;
        const WIDENING_CYCLES: f64 = 16.0;
        // Each column of each vector is a load, a shuffle and a multiply-add.
        const BLOCK_GEMV_CYCLES: f64 = 0.85;
        let lanes = isa.lanes() as f64;
        let [rows, columns] = product.sides.map(|side| side.extent.max(1) as f64);
        let depth = product.depth.max(1) as f64;
        let per_step = STEP_CYCLES / (depth * rows.min(CHAINS));
        let steps_per_value = if product.has_steps() { 1.0 / (rows * depth) } else { 0.0 };
        match self {
            Self::Gemm(packing) => {
                let widens = packing == Packing::F32 && product.float != Float::F32;
                let listing = steps_per_value * (LISTING_CYCLES + if widens { WIDENING_CYCLES } else { 0.0 });
                let is_preferred = packing == isa.packings(product.float)[0];
                let speed = if is_preferred { packing.k_per_lane() as f64 } else { 0.9 };
                let vectors = (columns / lanes).ceil();
                let products = vectors.max(CHAINS / rows) * (0.5 + 0.5 / rows.min(CHAINS)) / speed;
                products + per_step * (vectors / 3.0).ceil() + listing
            }
            Self::Gemv => {
                let line = if product.sides[0].k_major && depth > 1.0 { depth } else { rows };
                // With several tasks they count twice, for the further passes through memory.
                let counted = if columns > MOST_GEMV_COLUMNS as f64 { 2.0 * columns } else { columns };
                let products = counted * GEMV_CYCLES * (line / lanes).ceil() / line;
                products + per_step * (columns / 4.0).ceil() + steps_per_value * LISTING_CYCLES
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
