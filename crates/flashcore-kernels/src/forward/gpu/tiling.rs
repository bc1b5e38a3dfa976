//! How a problem is cut into blocks, and a model of what that costs.

use flashcore_runtime::cuda::Specs;

use crate::Problem;
use crate::problem::Sizes;

/// What one SM can draw from L2 and memory, in bytes a cycle, when all do.
const BYTES_PER_CYCLE: f64 = 24.0;
/// A block's first loads and its epilogue, in cycles.
const TILE_OVERHEAD: f64 = 2000.0;
/// The launch that merges splits, in cycles.
const MERGE_OVERHEAD: f64 = 5000.0;
const MAX_SPLITS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tiling {
    pub rows: usize,
    pub keys: usize,
    /// The columns of V that one block accumulates.
    pub value_columns: usize,
    pub blocks_per_sm: usize,
    /// The neighbouring row tiles that share their loads of K and V.
    pub cluster_blocks: usize,
    /// Whether blocks loop over tiles, which hides a tile's first loads behind the last one's epilogue.
    pub persistent: bool,
    /// The query heads that share a tile.
    pub packed_heads: usize,
    pub splits: usize,
    /// Of each eight pairs of exponentials, those that a polynomial computes.
    pub polynomial_pairs: usize,
}

/// The grid for one call, as `scheduler.cuh` walks it.
pub(super) struct Work {
    pub row_tiles: usize,
    pub slots: usize,
    pub paired: bool,
    pub units: usize,
    pub blocks: usize,
}

impl Tiling {
    /// A plain grid with one head in a tile and no splits.
    pub fn new(rows: usize, keys: usize, value_columns: usize, blocks_per_sm: usize) -> Self {
        Self {
            rows,
            keys,
            value_columns,
            blocks_per_sm,
            cluster_blocks: 1,
            persistent: false,
            packed_heads: 1,
            splits: 1,
            polynomial_pairs: 0,
        }
    }

    pub fn with_splits_scaled(self, problem: &Problem, factor: f64) -> Self {
        let most = if problem.batch_invariant || self.splits == 1 {
            1
        } else {
            problem.sizes.max_keys.div_ceil(self.keys).clamp(1, MAX_SPLITS)
        };
        Self { splits: ((self.splits as f64 * factor) as usize).clamp(1, most), ..self }
    }

    pub fn value_slices(&self, problem: &Problem) -> usize {
        problem.storage.value_dim.div_ceil(self.value_columns)
    }

    pub fn work(&self, problem: &Problem, specs: &Specs) -> Work {
        let (positions, sizes) = (self.rows / self.packed_heads, problem.sizes);
        let row_tiles = match problem.storage.packed_queries {
            true => sizes.query_rows / positions + sizes.sequences,
            false => sizes.query_rows.div_ceil(positions).next_multiple_of(self.cluster_blocks),
        };
        let others =
            [problem.query_heads / self.packed_heads, self.value_slices(problem), self.splits, problem.query_batches()];
        let others = others.into_iter().fold(1, usize::saturating_mul);
        let resident = (specs.multiprocessors * self.blocks_per_sm / self.cluster_blocks).max(1) * self.cluster_blocks;
        let causal = matches!(problem.scoring.window, [None, Some(_)]);
        let paired = self.persistent && causal && row_tiles > 1 && row_tiles.saturating_mul(others) > resident;
        let slots = if paired { row_tiles.div_ceil(2) } else { row_tiles };
        let units = slots.saturating_mul(others);
        Work { row_tiles, slots, paired, units, blocks: if self.persistent { units.min(resident) } else { units } }
    }

    /// Picks the packing of heads and the number of splits, and returns the estimated cycles. `cycles` is what a
    /// tile of keys takes a block that has its SM to itself, and what it takes of a full SM.
    pub fn fit(self, problem: &Problem, specs: &Specs, cycles: [f64; 2]) -> (Self, f64) {
        // A batch-invariant plan must not depend on the sizes, so it is fitted to fixed ones.
        let fixed = Sizes { sequences: 8, query_rows: 2048, max_queries: 2048, max_keys: 2048 };
        let problem = &Problem { sizes: if problem.batch_invariant { fixed } else { problem.sizes }, ..*problem };
        let packings =
            (1..=problem.group().min(self.rows)).rev().filter(|&heads| problem.group().is_multiple_of(heads));
        let packed = packings.map(|packed_heads| Self { packed_heads, ..self });
        let packed = packed.min_by_key(|tiling| tiling.busy_tiles(problem)).unwrap_or(self);
        let key_tiles = visible_keys(problem, packed.rows / packed.packed_heads).div_ceil(self.keys);
        let fills_the_gpu = packed.busy_tiles(problem) >= 8 * specs.multiprocessors * self.blocks_per_sm;
        let most_splits = if problem.batch_invariant || problem.storage.query_counts || fills_the_gpu {
            1
        } else {
            (key_tiles / 2).clamp(1, MAX_SPLITS)
        };
        (1..=most_splits)
            .map(|splits| Self { splits, ..packed })
            .map(|tiling| (tiling, tiling.cycles(problem, specs, key_tiles, cycles)))
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .expect("there is at least one split")
    }

    /// The tiles that have rows, if packed sequences are all equally long.
    fn busy_tiles(&self, problem: &Problem) -> usize {
        let row_tiles = typical_queries(problem).div_ceil(self.rows / self.packed_heads);
        let factors =
            [problem.sizes.sequences, problem.query_heads / self.packed_heads, self.value_slices(problem), self.splits];
        factors.into_iter().fold(row_tiles, usize::saturating_mul)
    }

    fn cycles(&self, problem: &Problem, specs: &Specs, key_tiles: usize, [alone, shared]: [f64; 2]) -> f64 {
        let tiles_per_sm = self.busy_tiles(problem).div_ceil(specs.multiprocessors) as f64;
        let loading = (2 * self.keys * (problem.storage.head_dim + self.value_columns)) as f64 / BYTES_PER_CYCLE;
        let reused = typical_queries(problem) * problem.group() > self.rows;
        let computing = if tiles_per_sm > 1.0 { shared } else { alone };
        // Loads never hide all of the arithmetic, so a tile of idle rows is not free.
        let step = computing.max(if reused { loading / 2.0 } else { loading }) + computing / 4.0;
        let overhead = TILE_OVERHEAD / if self.persistent || self.blocks_per_sm > 1 { 2.0 } else { 1.0 };
        let merge = if self.splits > 1 { MERGE_OVERHEAD + 100.0 * self.splits as f64 } else { 0.0 };
        tiles_per_sm * (key_tiles.div_ceil(self.splits) as f64 * step + overhead) + merge
    }
}

fn typical_queries(problem: &Problem) -> usize {
    problem.sizes.query_rows.div_ceil(if problem.storage.packed_queries { problem.sizes.sequences.max(1) } else { 1 })
}

/// The keys that an average tile of `positions` queries visits.
fn visible_keys(problem: &Problem, positions: usize) -> usize {
    let keys =
        problem.sizes.max_keys.div_ceil(if problem.storage.packed_keys { problem.sizes.sequences.max(1) } else { 1 });
    let queries = typical_queries(problem);
    let middle = if problem.scoring.bottom_right { keys.saturating_sub(queries / 2) } else { queries / 2 };
    let [before, after] = problem.scoring.window.map(|side| side.unwrap_or(keys) + positions.min(queries).div_ceil(2));
    keys.min(middle + after).saturating_sub(middle.saturating_sub(before))
}
