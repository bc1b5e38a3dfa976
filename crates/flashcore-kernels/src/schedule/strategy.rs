//! How one run deals its tiles to blocks. It follows from the call's sizes alone, so the host never waits for a length.

use flashcore_runtime::cuda::Specs;

use super::tiling::{DECODED_QUERIES, Tiling};
use crate::problem::Problem;

/// From this many waves of full tiles on, the bytes of the parts cost more than cutting could gain.
const ENOUGH_WAVES: f64 = 0.8;
/// Beside whole tiles, a sequence goes in the stream if its queries take at most this many rows.
pub(super) const THIN_ROWS: usize = 32;
/// There the shares fill the gaps that the whole tiles leave, so each block gets several small ones.
const SHARES_PER_BLOCK_AMONG_TILES: usize = 4;
/// The launch that merges parts, as the keys that a block could have gone through instead: about two microseconds.
const MERGE_LAUNCH_KEYS: usize = 128;
/// A part is written and read again in f32, so one of its rows moves as many bytes as this many keys with their values.
const KEYS_PER_PART_ROW: usize = 2;
/// The device counts the stream's steps in 32 bits.
const MOST_STREAMED_STEPS: usize = 1 << 30;
/// With fewer steps in a sequence, a dense mask is quicker to apply than to class.
const FEWEST_STEPS_TO_CLASS: usize = 3;

/// Which sequences go in the stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Streamed {
    None,
    /// Those that are decoding, in a batch that also has prompts.
    Thin,
    All,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Strategy {
    pub streamed: Streamed,
    pub shares: usize,
    /// The most queries that a streamed sequence has.
    pub streamed_queries: usize,
    /// What cutting a tile costs, in steps.
    pub cut_steps: usize,
    /// Whether a launch before sorts the slots.
    pub is_sorted: bool,
    /// The tiles that there may be outside the stream.
    pub whole_tiles: usize,
    pub blocks: usize,
}

impl Strategy {
    pub fn new(problem: &Problem, tiling: &Tiling, specs: &Specs) -> Self {
        let resident = tiling.resident_blocks(specs);
        // With no sequence, all rows of a packed batch are padding, which one block fills.
        let has_sequences = problem.sizes.sequences > 0;
        let tiles =
            if has_sequences { tiling.total_row_tiles(problem).saturating_mul(tiling.members(problem)) } else { 0 };
        // The blocks of one tile write their rows of a part side by side.
        let block_rows = tiling.rows / tiling.blocks_per_tile;
        let split_rows = block_rows.min(problem.typical_queries().min(tiling.positions()) * tiling.packed_heads);
        let cut_steps = KEYS_PER_PART_ROW * split_rows / tiling.keys;
        let streamed = if has_sequences { streamed(problem, tiling, specs, cut_steps) } else { Streamed::None };
        let (shares, streamed_queries) = match streamed {
            Streamed::None => (0, 0),
            Streamed::Thin => (tiling.shares_among_tiles(specs), tiling.thin_queries()),
            Streamed::All => (tiling.shares_alone(specs), problem.sizes.query_rows),
        };
        let whole_tiles = if streamed == Streamed::All { 0 } else { tiles };
        // Within one wave every tile starts at once, whatever the order.
        let is_sorted = streamed == Streamed::Thin || (tiling.sorts && whole_tiles > resident);
        let units = whole_tiles.saturating_add(shares).max(1);
        let blocks = if tiling.persistent { units.min(resident) } else { units }.saturating_mul(tiling.blocks_per_tile);
        Self { streamed, shares, streamed_queries, cut_steps, is_sorted, whole_tiles, blocks }
    }

    /// Whether a dense mask that all heads share is worth classing.
    pub fn classes_dense_mask(problem: &Problem, tiling: &Tiling) -> bool {
        problem.typical_queries() > DECODED_QUERIES && problem.sizes.max_keys >= FEWEST_STEPS_TO_CLASS * tiling.keys
    }
}

impl Tiling {
    pub(super) fn shares_alone(&self, specs: &Specs) -> usize {
        ((self.resident_blocks(specs) as f64 * self.ranges_per_block) as usize).max(1)
    }

    pub(super) fn shares_among_tiles(&self, specs: &Specs) -> usize {
        SHARES_PER_BLOCK_AMONG_TILES * self.shares_alone(specs)
    }

    pub(super) fn thin_queries(&self) -> usize {
        (THIN_ROWS / self.packed_heads).max(1)
    }
}

fn streamed(problem: &Problem, tiling: &Tiling, specs: &Specs, cut_steps: usize) -> Streamed {
    let sizes = &problem.sizes;
    let members = tiling.members(problem);
    let tiles = tiling.total_row_tiles(problem).saturating_mul(members);
    let most_steps = problem.most_keys_seen().div_ceil(tiling.keys) + 1;
    if !tiling.split_kv || tiles.saturating_mul(most_steps) > MOST_STREAMED_STEPS {
        return Streamed::None;
    }
    let enough_tiles = ENOUGH_WAVES * tiling.resident_blocks(specs) as f64;
    if problem.storage.packed_queries {
        // Most is left for prompts if all other sequences have one query.
        let prompt_rows = (sizes.query_rows + 1).saturating_sub(sizes.sequences);
        let full_tiles = prompt_rows / tiling.positions() * members;
        return if (full_tiles as f64) < enough_tiles || !tiling.sorts { Streamed::All } else { Streamed::Thin };
    }
    if sizes.query_rows > DECODED_QUERIES && tiles as f64 >= enough_tiles {
        return Streamed::None;
    }
    if problem.is_ragged() {
        return Streamed::All;
    }
    // The lengths are known here, so a cut that does not pay need not cost a launch either.
    let steps = problem.most_keys_seen().div_ceil(tiling.keys);
    let places = (specs.multiprocessors / tiling.blocks_per_tile).max(1);
    let whole = tiles.div_ceil(places) * steps;
    let cut = (tiles * steps).div_ceil(places) + cut_steps + MERGE_LAUNCH_KEYS.div_ceil(tiling.keys);
    if cut < whole { Streamed::All } else { Streamed::None }
}
