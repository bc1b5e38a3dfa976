//! How a kernel cuts a problem into tiles. All of this is compiled in.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;

use crate::gpu::DeviceBatch;
use crate::problem::Problem;

/// Packed heads must fill this much of a tile's rows, unless there are too few queries to fill one anyway.
const LEAST_FILL: f64 = 0.93;
/// A sequence of at most this many queries is decoding, with or without draft tokens.
pub(super) const DECODED_QUERIES: usize = 16;
/// With this many keys for each query, tiles are so few and so long that split-KV may pay.
const KEYS_PER_QUERY_TO_SPLIT: usize = 4;
/// Tiles of at most this many keys are never worth combining from splits.
const TOO_FEW_KEYS_TO_SPLIT: usize = 256;
/// The rows of one `wgmma`. A consumer warpgroup whose rows a tile does not reach stays idle.
const WARPGROUP_ROWS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tiling {
    pub rows: usize,
    pub keys: usize,
    /// The columns of V that one block accumulates.
    pub value_columns: usize,
    pub blocks_per_sm: usize,
    /// The neighbouring row tiles that share their loads of K and V.
    pub cluster_blocks: usize,
    /// The blocks of a cluster that each take a part of one tile's rows. The scheduler sees them as one.
    pub blocks_per_tile: usize,
    /// The warps that share 16 rows, each with a slice of a step's keys, and each with a slice of V's columns.
    pub key_slices: usize,
    pub column_slices: usize,
    /// Whether a tile has one query, and goes through the keys that this has selected.
    pub selects: bool,
    /// Whether blocks loop over tiles, which hides a tile's first loads behind the last one's epilogue.
    pub persistent: bool,
    /// The query heads that share a tile.
    pub packed_heads: usize,
    /// Whether a launch before it classes the tiles by their masks.
    pub classes_masks: bool,
    /// Whether it can take row tiles in the order of their real lengths.
    pub sorts: bool,
    /// Whether it can split tiles' keys by stream-K. Each run decides if it does.
    pub split_kv: bool,
    /// The stream-K ranges for each resident block. It is not compiled in.
    pub ranges_per_block: f64,
    /// Whether its launches may start while the one before them ends.
    pub pdl: bool,
}

impl Tiling {
    /// A plain grid, with the heads packed and all ways to balance `problem` that could pay.
    pub fn new(problem: &Problem, specs: &Specs, [rows, keys]: [usize; 2], value_columns: usize) -> Self {
        Self {
            rows,
            keys,
            value_columns,
            blocks_per_sm: 1,
            cluster_blocks: 1,
            blocks_per_tile: 1,
            key_slices: 1,
            column_slices: 1,
            selects: problem.selected_keys.is_some(),
            persistent: false,
            packed_heads: packed_heads(problem, rows),
            classes_masks: skips_by_masks(problem),
            sorts: problem.is_ragged() || skips_by_masks(problem),
            split_kv: may_split_kv(problem),
            ranges_per_block: 1.0,
            pdl: specs.has_pdl(),
        }
    }

    /// The queries of a tile.
    pub fn positions(&self) -> usize {
        if self.selects { 1 } else { self.rows / self.packed_heads }
    }

    /// The rows that the first tile of a sequence with this many queries has.
    pub fn rows_of(&self, queries: usize) -> usize {
        queries.min(self.positions()) * self.packed_heads
    }

    /// Whether a tile with fewer rows takes less time, since consumer warpgroups without rows stay idle.
    pub fn idles_warpgroups(&self) -> bool {
        self.persistent && self.rows > WARPGROUP_ROWS && self.column_slices == 1 && self.cluster_size() == 1
    }

    /// The warpgroups that hold this many queries of a tile.
    pub fn warpgroups_of(&self, queries: usize) -> usize {
        self.rows_of(queries).div_ceil(WARPGROUP_ROWS)
    }

    /// The queries of a halved tile's first half, which is zero if tiles cannot be halved.
    pub fn half_positions(&self, problem: &Problem) -> usize {
        // Which tiles are halved depends on the rest of the batch.
        if !self.idles_warpgroups() || self.selects || problem.batch_invariant {
            return 0;
        }
        let warpgroups = self.rows / WARPGROUP_ROWS;
        let first = warpgroups.div_ceil(2) * WARPGROUP_ROWS / self.packed_heads;
        let second_fits = self.warpgroups_of(self.positions() - first) <= warpgroups / 2;
        if second_fits { first } else { 0 }
    }

    pub fn head_groups(&self, problem: &Problem) -> usize {
        problem.query_heads / self.packed_heads
    }

    pub fn value_slices(&self, problem: &Problem) -> usize {
        problem.storage.value_dim.div_ceil(self.value_columns)
    }

    /// The tiles that have the same queries' positions.
    pub fn head_tiles(&self, problem: &Problem) -> usize {
        self.head_groups(problem) * self.value_slices(problem)
    }

    /// The row tiles that one sequence has room for, or all in a packed batch.
    pub fn row_tiles(&self, problem: &Problem) -> usize {
        let sizes = &problem.sizes;
        if problem.storage.packed_queries {
            return sizes.query_rows / self.positions() + sizes.sequences;
        }
        sizes.query_rows.div_ceil(self.positions()).next_multiple_of(self.cluster_blocks)
    }

    /// The row tiles of all sequences.
    pub fn total_row_tiles(&self, problem: &Problem) -> usize {
        self.row_tiles(problem).saturating_mul(problem.query_batches())
    }

    /// The work tiles that the call has room for.
    pub fn tiles(&self, problem: &Problem) -> usize {
        self.total_row_tiles(problem).saturating_mul(self.head_tiles(problem))
    }

    /// The steps of one row tile of a typical sequence.
    pub fn typical_steps(&self, problem: &Problem, row_tile: usize) -> usize {
        let keys = problem.typical_keys();
        if self.selects {
            return keys.div_ceil(self.keys);
        }
        let queries = problem.typical_queries();
        let [before, after] = problem.scoring.window.map(|side| side.unwrap_or(keys + queries) as i64);
        let shift = if problem.scoring.bottom_right { keys as i64 - queries as i64 } else { 0 };
        let first_query = row_tile * self.positions();
        let end_query = queries.min(first_query + self.positions());
        let first_key = (first_query as i64 + shift - before).max(0) as usize;
        let end_key = (end_query as i64 + shift + after).clamp(0, keys as i64) as usize;
        end_key.div_ceil(self.keys).saturating_sub(first_key / self.keys)
    }

    /// The blocks that share their loads, for either reason.
    pub fn cluster_size(&self) -> usize {
        self.cluster_blocks * self.blocks_per_tile
    }

    /// The blocks that the GPU holds at once, with those of one tile as one.
    pub fn resident_blocks(&self, specs: &Specs) -> usize {
        let clusters = specs.multiprocessors * self.blocks_per_sm / self.cluster_size();
        clusters.max(1) * self.cluster_blocks
    }

    /// Adds the settings that `cuda/schedule` reads. No length and no batch size is among them.
    pub fn configure(&self, source: Source, problem: &Problem) -> Source {
        let scoring = &problem.scoring;
        let is_positional = scoring.window != [None; 2] || scoring.alibi;
        DeviceBatch::configure(source, &problem.storage, scoring.bottom_right && is_positional)
            .set("window_left", scoring.window[0].is_some())
            .set("window_right", scoring.window[1].is_some())
            .set("has_masks", skips_by_masks(problem))
            .set("mask_rule", scoring.mask_rule().is_some())
            .set("selects", self.selects)
            .set("tile_rows", self.rows)
            .set("tile_keys", self.keys)
            .set("packed_heads", self.packed_heads)
            .set("value_slices", self.value_slices(problem))
            .set("split_kv", self.split_kv)
            .with_pdl(self.pdl)
    }

    /// As [`Self::configure`], for a kernel that takes its tiles from `tile_scheduler.cuh`.
    pub fn configure_scheduler(&self, source: Source, problem: &Problem) -> Source {
        self.configure(source, problem)
            .set("persistent", self.persistent)
            .set("sorts", self.sorts)
            .set("half_positions", self.half_positions(problem))
            .set("blocks_per_tile", self.blocks_per_tile)
            .with_cluster(self.cluster_size())
    }
}

/// Whether steps are classed by their masks. Selected keys come in no order, so each is looked up on its own.
pub(super) fn skips_by_masks(problem: &Problem) -> bool {
    problem.scoring.has_masks() && problem.selected_keys.is_none()
}

/// As many as fill the tile well. Without a block mask it does not depend on a prompt's length, so that a model needs few kernels.
fn packed_heads(problem: &Problem, rows: usize) -> usize {
    let group = problem.group();
    let is_decoding = !problem.batch_invariant && problem.typical_queries() <= DECODED_QUERIES;
    let has_one_query = is_decoding || problem.selected_keys.is_some();
    let fills_tile = |heads: usize| (rows / heads * heads) as f64 >= LEAST_FILL * rows as f64;
    let suits = |&heads: &usize| group.is_multiple_of(heads) && (has_one_query || fills_tile(heads));
    // Heads may have their own block masks, and a tile takes every step that one of them needs. Where a block's rows fill
    // the tile, packing gains nothing for that.
    let is_prompt = problem.selected_keys.is_none() && (problem.batch_invariant || problem.typical_queries() >= rows);
    let block_rows = problem.scoring.block_mask.filter(|_| is_prompt).map_or(1, |[block_rows, _]| block_rows);
    (1..=group.min(rows / block_rows)).rfind(suits).unwrap_or(1)
}

fn may_split_kv(problem: &Problem) -> bool {
    let sizes = &problem.sizes;
    // Where a tile is split depends on the rest of the batch.
    if problem.batch_invariant {
        return false;
    }
    // Packed queries over a cache are a server's step, in which any sequence may be decoding.
    let is_serving = problem.storage.packed_queries && problem.storage.has_kv_lens;
    let keys = problem.selected_keys.unwrap_or(sizes.max_keys);
    let has_long_tiles = keys > TOO_FEW_KEYS_TO_SPLIT && keys >= KEYS_PER_QUERY_TO_SPLIT * sizes.query_rows;
    is_serving || has_long_tiles
}
