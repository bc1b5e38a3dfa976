//! How a kernel cuts a problem into tiles. All of this is compiled in.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;

use crate::gpu::DeviceBatch;
use crate::problem::Problem;

/// Packed heads must fill this share of a tile's rows, unless there are too few queries to fill one anyway.
const LEAST_FILL: f64 = 0.93;
/// A sequence of at most this many queries is decoding, with or without draft tokens.
pub(super) const DECODED_QUERIES: usize = 16;
/// With this many keys for each query, tiles are so few and so long that cutting them may pay.
const KEYS_PER_QUERY_TO_STREAM: usize = 4;
/// Tiles of at most this many keys are never worth the launch that merges their parts.
const TOO_FEW_KEYS_TO_STREAM: usize = 256;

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
    /// Whether it can take slots in the order of their real lengths.
    pub sorts: bool,
    /// Whether it can cut tiles' keys into shares. Each run decides if it does.
    pub split_kv: bool,
    /// The shares of a stream for each resident block. It is not compiled in.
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
            split_kv: may_stream(problem),
            ranges_per_block: 1.0,
            pdl: specs.has_pdl(),
        }
    }

    /// The queries of a tile.
    pub fn positions(&self) -> usize {
        if self.selects { 1 } else { self.rows / self.packed_heads }
    }

    pub fn head_groups(&self, problem: &Problem) -> usize {
        problem.query_heads / self.packed_heads
    }

    pub fn value_slices(&self, problem: &Problem) -> usize {
        problem.storage.value_dim.div_ceil(self.value_columns)
    }

    /// The tiles of one slot.
    pub fn members(&self, problem: &Problem) -> usize {
        self.head_groups(problem) * self.value_slices(problem)
    }

    /// The slots of one sequence, or of all in a packed batch.
    pub fn row_tiles(&self, problem: &Problem) -> usize {
        let sizes = &problem.sizes;
        if problem.storage.packed_queries {
            return sizes.query_rows / self.positions() + sizes.sequences;
        }
        sizes.query_rows.div_ceil(self.positions()).next_multiple_of(self.cluster_blocks)
    }

    /// The slots of all sequences.
    pub fn total_row_tiles(&self, problem: &Problem) -> usize {
        self.row_tiles(problem).saturating_mul(problem.query_batches())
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

    /// As [`Self::configure`], for a kernel that takes its tiles from `scheduler.cuh`.
    pub fn configure_scheduler(&self, source: Source, problem: &Problem) -> Source {
        self.configure(source, problem)
            .set("persistent", self.persistent)
            .set("sorts", self.sorts)
            .set("blocks_per_tile", self.blocks_per_tile)
            .with_cluster(self.cluster_size())
    }
}

/// Whether steps are classed by their masks. Selected keys come in no order, so each is looked up on its own.
pub(super) fn skips_by_masks(problem: &Problem) -> bool {
    problem.scoring.has_masks() && problem.selected_keys.is_none()
}

/// As many as fill the tile well. It does not depend on a prompt's length, so that a model needs few kernels.
fn packed_heads(problem: &Problem, rows: usize) -> usize {
    let group = problem.group();
    let is_decoding = !problem.batch_invariant && problem.typical_queries() <= DECODED_QUERIES;
    let has_one_query = is_decoding || problem.selected_keys.is_some();
    let fills_tile = |heads: usize| (rows / heads * heads) as f64 >= LEAST_FILL * rows as f64;
    let suits = |&heads: &usize| group.is_multiple_of(heads) && (has_one_query || fills_tile(heads));
    (1..=group.min(rows)).rfind(suits).unwrap_or(1)
}

fn may_stream(problem: &Problem) -> bool {
    let sizes = &problem.sizes;
    // Where a tile is cut depends on the rest of the batch.
    if problem.batch_invariant {
        return false;
    }
    // Packed queries over a cache are a server's step, in which any sequence may be decoding.
    let is_serving = problem.storage.packed_queries && problem.storage.has_kv_lens;
    let keys = problem.selected_keys.unwrap_or(sizes.max_keys);
    let has_long_tiles = keys > TOO_FEW_KEYS_TO_STREAM && keys >= KEYS_PER_QUERY_TO_STREAM * sizes.query_rows;
    is_serving || has_long_tiles
}
