//! The ways to compute a product, and what each costs.

use flashcore_runtime::cpu::{Isa, Word};

use crate::product::Product;

/// The most columns of a thin task. Each task reads the whole left factor.
pub(super) const MOST_THIN_COLUMNS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// The right factor's columns lie along the lanes, and a tile of rows shares each of its lines.
    Tiles(Word),
    /// The left factor's values lie along the lanes, for a right factor of a few columns.
    Thin,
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
        // A pair cannot span two steps.
        let fits = |word: &&Word| product.depth.is_multiple_of(word.terms()) || !product.has_steps();
        let mut methods: Vec<_> = isa.words(product.float).iter().filter(fits).map(|&word| Self::Tiles(word)).collect();
        methods.push(Self::Thin);
        let [left, right] = product.sides;
        if left.blocked && !right.blocked && left.extent == 1 && product.depth == 1 {
            methods.push(Self::Csr);
        }
        methods
    }

    pub fn suffix(self) -> &'static str {
        match self {
            Self::Tiles(word) => word.suffix(),
            Self::Thin => "_thin",
            Self::Csr => "_csr",
        }
    }

    pub fn word(self) -> Word {
        match self {
            Self::Tiles(word) => word,
            Self::Thin | Self::Csr => Word::Single,
        }
    }

    /// About the cycles that one value of the left factor takes. A core starts two multiply-adds in each.
    pub fn cost(self, product: &Product, isa: Isa) -> f64 {
        // Finding a step's block and lines.
        const STEP_CYCLES: f64 = 2.0;
        // The chains of multiply-adds that hide their latency.
        const CHAINS: f64 = 8.0;
        // Each column loads the left factor's values again for every few.
        const THIN_CYCLES: f64 = 0.6;
        let lanes = isa.lanes() as f64;
        let [rows, columns] = product.sides.map(|side| side.extent.max(1) as f64);
        let depth = product.depth.max(1) as f64;
        let per_step = STEP_CYCLES / (depth * rows.min(CHAINS));
        match self {
            Self::Tiles(word) => {
                let is_preferred = word == isa.words(product.float)[0];
                let speed = if is_preferred { word.terms() as f64 } else { 0.9 };
                let vectors = (columns / lanes).ceil();
                vectors.max(CHAINS / rows) * (0.5 + 0.5 / rows.min(CHAINS)) / speed + per_step * (vectors / 3.0).ceil()
            }
            Self::Thin => {
                let line = if product.sides[0].k_major && depth > 1.0 { depth } else { rows };
                // Columns of further tasks count twice, for their passes through memory.
                let counted = columns + (columns - MOST_THIN_COLUMNS as f64).max(0.0);
                counted * THIN_CYCLES * (line / lanes).ceil() / line + per_step * (columns / 4.0).ceil()
            }
            Self::Csr => 0.0,
        }
    }
}
