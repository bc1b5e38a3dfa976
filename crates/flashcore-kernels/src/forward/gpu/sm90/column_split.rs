//! What the latent and the wide kernel share: two consumers that split the columns of 64 rows (`column_split.cuh`).

use flashcore_runtime::Rank;
use flashcore_runtime::cuda::Specs;

use super::cost::{MULTIPLY_ADDS_PER_CYCLE, STEP_LATENCY};
use super::feed::{Feed, LoadingWarps, with_plain_loads};
use super::layout::{HANDOVER_STAGES, SharedLayout};
use super::resources::WARPGROUP;
use super::tunings::CONSUMER_ROWS;
use crate::forward::gpu::cost::{StepCycles, cycles};
use crate::forward::gpu::factors::Factors;
use crate::forward::gpu::params::Params;
use crate::forward::gpu::variant::Variant;
use crate::problem::Problem;
use crate::schedule::Tiling;

pub(super) const KEYS: usize = 64;
/// A block has the rows alone, or shares a tile of twice as many with the other block of its cluster.
pub(super) const BLOCKS_PER_TILE: [usize; 2] = [1, 2];
const CONSUMERS: usize = 2;
/// Half of them fill a consumer's registers.
const MOST_VALUE_COLUMNS: usize = 512;
/// Each consumer's half of the columns is whole chunks.
const VALUE_COLUMNS_MULTIPLE: usize = 128;

/// `None` if the values are too wide, or the problem does not suit a pair of blocks.
pub(super) fn tiling(problem: &Problem, specs: &Specs, blocks_per_tile: usize) -> Option<Tiling> {
    let value_columns = problem.storage.value_dim.next_multiple_of(VALUE_COLUMNS_MULTIPLE);
    if value_columns > MOST_VALUE_COLUMNS {
        return None;
    }
    let mut tiling = Tiling::new(problem, specs, [blocks_per_tile * CONSUMER_ROWS, KEYS], value_columns);
    tiling.persistent = true;
    tiling.column_slices = CONSUMERS;
    tiling.blocks_per_tile = blocks_per_tile;
    if blocks_per_tile > 1 {
        // Each block's rows must be one box of Q.
        let boxes_fit = CONSUMER_ROWS.is_multiple_of(tiling.packed_heads) || tiling.packed_heads == tiling.rows;
        let positions = if tiling.selects { 1 } else { problem.sizes.query_rows };
        let has_rows = positions * problem.group() > CONSUMER_ROWS;
        if !boxes_fit || !has_rows || problem.scoring.has_masks() || problem.batch_invariant {
            return None;
        }
        // Both blocks must find the same tiles, which a shared tile counter would not give them.
        tiling.sorts = false;
    }
    Some(tiling)
}

/// Adds the tables through which the consumers exchange their rows' maxima and sums.
pub(super) fn with_row_tables(layout: SharedLayout) -> SharedLayout {
    let table_bytes = CONSUMERS * CONSUMER_ROWS * size_of::<f32>();
    layout.buffer("row_maxes", table_bytes).buffer("row_sums", HANDOVER_STAGES * table_bytes)
}

/// One of the two kernels, fitted to a problem.
pub(super) struct Configuration {
    /// "latent" or "wide", and the kernel's entry.
    pub names: [&'static str; 2],
    pub tiling: Tiling,
    pub feed: Feed,
    pub factors: Factors,
    pub layout: SharedLayout,
    /// For each of the producer's threads, and each of the consumers'.
    pub registers: [usize; 2],
    /// What the cost model's figure is multiplied by.
    pub preference: f64,
}

impl Configuration {
    pub fn variant(self, problem: &Problem, specs: &Specs) -> Option<Variant> {
        let Self { names: [kind, entry], tiling, feed, factors, layout, registers, preference } = self;
        if layout.bytes() > specs.shared_bytes {
            return None;
        }
        let columns = problem.storage.head_dim.next_multiple_of(16) + tiling.value_columns;
        let computing = (CONSUMER_ROWS * KEYS * columns) as f64 / MULTIPLY_ADDS_PER_CYCLE + STEP_LATENCY;
        let step = feed.cycles(problem, &tiling, factors, 2, computing);
        let cost = preference * cycles(problem, &tiling, specs, &StepCycles { alone: step, among_others: step });

        let source = layout.source(entry, WARPGROUP * (CONSUMERS + 1));
        let source = Params::configure(source, problem, &tiling, factors, 0);
        let source = with_plain_loads(feed.configure(source, &tiling, LoadingWarps::Two))
            .with_register_split(registers[0], registers[1])
            .with_wgmma(factors.key, KEYS)
            .with_wgmma(factors.value, tiling.value_columns / CONSUMERS);
        let name = format!("sm90_attention_{kind}_{}x{KEYS}{}", tiling.rows, feed.suffix());
        Some(Variant { name, rank: Rank::preferred(cost), tiling, source, launch: feed.launch() })
    }
}
