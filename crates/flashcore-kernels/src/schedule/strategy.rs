//! How one run schedules its tiles. It follows from the call's sizes alone, so the host never waits for a length.

use flashcore_runtime::cuda::{MOST_TAGGED_ARRIVALS, Specs};
use flashcore_runtime::{apply, device_struct};

use super::tiling::{DECODED_QUERIES, Tiling};
use crate::problem::Problem;

/// From this many waves of full tiles on, the bytes of partial results cost more than split-KV could gain.
const ENOUGH_WAVES: f64 = 0.8;
/// Beside whole tiles, a sequence goes to stream-K if its queries take at most this many rows.
const DECODING_ROWS: usize = 32;
/// There the ranges fill the gaps that the whole tiles leave, so each block gets several small ones.
const RANGES_PER_BLOCK_AMONG_TILES: usize = 4;
/// The combine, as the keys that a block could have gone through instead: about two microseconds.
const COMBINE_KEYS: usize = 128;
/// A partial result is written and read again in f32, so one of its rows moves as many bytes as this many keys and values.
const KEYS_PER_PARTIAL_ROW: usize = 2;
/// The device counts stream-K's steps in 32 bits.
const MOST_STREAM_K_STEPS: usize = 1 << 30;
/// With fewer steps in a sequence, a dense mask is quicker to apply than to class.
const FEWEST_STEPS_TO_CLASS: usize = 3;
/// Lengths count as even if the middle tile's is at least this much of the last one's.
const EVEN_LENGTHS: f64 = 0.75;

/// Only kernels with tiles of at most this many rows can combine splits themselves. `combine.cuh` has the same two numbers.
const MOST_ROWS_TO_COMBINE: usize = 64;
pub(super) const SEMAPHORES_PER_RANGE: usize = 16;
/// One block reads this much of a tile's partial results in about the time that a launch costs.
const MOST_BYTES_TO_COMBINE: usize = 256 << 10;

/// Which sequences are scheduled by stream-K, and so may have their keys split.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SplitKv {
    None,
    /// Those that are decoding, in a batch that also has prompts.
    Decoding,
    All,
}

/// The run of tiles that are each divided between two blocks by their rows. A half takes about two thirds of a
/// tile's time, so that pays only where blocks would otherwise idle.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[apply(device_struct)]
pub(crate) struct Halving {
    pub first: u32,
    pub count: u32,
}

impl Halving {
    fn new(problem: &Problem, tiling: &Tiling, blocks: usize) -> Self {
        let half_positions = tiling.half_positions(problem);
        if half_positions == 0 || problem.storage.packed_queries {
            return Self::default();
        }
        let tiles = tiling.tiles(problem);
        let last = tiling.row_tiles(problem) - 1;
        let [middle, longest] = [last / 2, last].map(|row_tile| tiling.typical_steps(problem, row_tile) as f64);
        if middle >= EVEN_LENGTHS * longest {
            return Self::of_last_wave(tiles, blocks);
        }
        let last_is_short = problem.sizes.query_rows - last * tiling.positions() <= half_positions;
        Self::of_longest(tiles, blocks, if last_is_short { tiles / (last + 1) } else { 0 })
    }

    /// For tiles of even lengths: a last wave that is at most half full. `order_tiles.cu` has the same rule.
    fn of_last_wave(tiles: usize, blocks: usize) -> Self {
        let last_wave = tiles % blocks;
        Self { first: (tiles - last_wave) as u32, count: if 2 * last_wave <= blocks { last_wave as u32 } else { 0 } }
    }

    /// For causal tiles: under two waves, the longest would end last. Halving a quarter as many as are missing from two waves
    /// shortens them about as far as the zigzag can use. The first `short` tiles have only half their rows anyway.
    fn of_longest(tiles: usize, blocks: usize, short: usize) -> Self {
        let for_zigzag = ((2 * blocks).saturating_sub(tiles) / 4).saturating_sub(short / 2);
        let count = blocks.saturating_sub(tiles).max(for_zigzag).min(tiles - short);
        Self { first: short as u32, count: count as u32 }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Strategy {
    pub split_kv: SplitKv,
    /// The stream-K ranges, and the most queries that a sequence in them has.
    pub ranges: usize,
    pub split_queries: usize,
    /// What splitting a tile costs, in steps.
    pub split_cost: usize,
    /// Whether a launch before sorts the row tiles.
    pub is_sorted: bool,
    /// The tiles that there may be outside stream-K.
    pub whole_tiles: usize,
    /// Of a static schedule. Sorting makes its own choice.
    pub halving: Halving,
    pub blocks: usize,
}

impl Strategy {
    pub fn new(problem: &Problem, tiling: &Tiling, specs: &Specs) -> Self {
        let resident = tiling.resident_blocks(specs);
        // With no sequence, all rows of a packed batch are padding, which one block fills.
        let has_sequences = problem.sizes.sequences > 0;
        let tiles = if has_sequences { tiling.tiles(problem) } else { 0 };
        // The blocks of one tile write their rows of a partial result side by side.
        let block_rows = tiling.rows / tiling.blocks_per_tile;
        let split_rows = block_rows.min(tiling.rows_of(problem.typical_queries()));
        let split_cost = KEYS_PER_PARTIAL_ROW * split_rows / tiling.keys;
        let split_kv = if has_sequences { split_kv(problem, tiling, specs, split_cost) } else { SplitKv::None };
        let (ranges, split_queries) = match split_kv {
            SplitKv::None => (0, 0),
            SplitKv::Decoding => (tiling.ranges_among_tiles(specs), tiling.decoding_queries()),
            SplitKv::All => (tiling.ranges_alone(specs), problem.sizes.query_rows),
        };
        let whole_tiles = if split_kv == SplitKv::All { 0 } else { tiles };
        // Within one wave every tile starts at once, whatever the order.
        let is_sorted = split_kv == SplitKv::Decoding || (tiling.sorts && whole_tiles > resident);
        let is_static = whole_tiles > 0 && !is_sorted;
        let halving = if is_static { Halving::new(problem, tiling, resident) } else { Halving::default() };
        let items = whole_tiles.saturating_add(halving.count as usize + ranges).max(1);
        let blocks = if tiling.persistent { items.min(resident) } else { items }.saturating_mul(tiling.blocks_per_tile);
        Self { split_kv, ranges, split_queries, split_cost, is_sorted, whole_tiles, halving, blocks }
    }

    /// Whether the last block to arrive combines a tile's splits. Otherwise a launch of its own does, on all SMs.
    pub fn combines_in_kernel(&self, problem: &Problem, tiling: &Tiling) -> bool {
        if self.ranges == 0 || tiling.rows > MOST_ROWS_TO_COMBINE || tiling.blocks_per_tile > 1 {
            return false;
        }
        // Tiles that are sure to be equally long get equally many ranges, and each may reach into two more.
        let equal_sequences = if problem.is_ragged() { 1 } else { problem.sizes.sequences };
        let by_ranges = self.ranges / (tiling.head_tiles(problem) * equal_sequences).max(1) + 2;
        let splits = by_ranges.min(most_steps(problem, tiling));
        let rows = tiling.rows_of(self.split_queries.min(longest_prompt(problem)));
        splits <= MOST_TAGGED_ARRIVALS
            && splits * rows * tiling.value_columns * size_of::<f32>() <= MOST_BYTES_TO_COMBINE
    }

    /// Whether a dense mask that all heads share is worth classing.
    pub fn classes_dense_mask(problem: &Problem, tiling: &Tiling) -> bool {
        problem.typical_queries() > DECODED_QUERIES && problem.sizes.max_keys >= FEWEST_STEPS_TO_CLASS * tiling.keys
    }
}

impl Tiling {
    pub(super) fn ranges_alone(&self, specs: &Specs) -> usize {
        ((self.resident_blocks(specs) as f64 * self.ranges_per_block) as usize).max(1)
    }

    pub(super) fn ranges_among_tiles(&self, specs: &Specs) -> usize {
        RANGES_PER_BLOCK_AMONG_TILES * self.ranges_alone(specs)
    }

    pub(super) fn decoding_queries(&self) -> usize {
        (DECODING_ROWS / self.packed_heads).max(1)
    }
}

/// The most steps that a tile can have, wherever its window starts.
fn most_steps(problem: &Problem, tiling: &Tiling) -> usize {
    problem.most_keys_seen().div_ceil(tiling.keys) + 1
}

/// The queries of the longest sequence, if all others of a packed batch have one. Only speed depends on that.
fn longest_prompt(problem: &Problem) -> usize {
    let sizes = &problem.sizes;
    let others = if problem.storage.packed_queries { sizes.sequences.saturating_sub(1) } else { 0 };
    sizes.query_rows.saturating_sub(others).max(1)
}

fn split_kv(problem: &Problem, tiling: &Tiling, specs: &Specs, split_cost: usize) -> SplitKv {
    let tiles = tiling.tiles(problem);
    if !tiling.split_kv || tiles.saturating_mul(most_steps(problem, tiling)) > MOST_STREAM_K_STEPS {
        return SplitKv::None;
    }
    let enough_tiles = ENOUGH_WAVES * tiling.resident_blocks(specs) as f64;
    if problem.storage.packed_queries {
        let full_tiles = longest_prompt(problem) / tiling.positions() * tiling.head_tiles(problem);
        return if (full_tiles as f64) < enough_tiles || !tiling.sorts { SplitKv::All } else { SplitKv::Decoding };
    }
    if problem.sizes.query_rows > DECODED_QUERIES && tiles as f64 >= enough_tiles {
        return SplitKv::None;
    }
    if problem.is_ragged() {
        return SplitKv::All;
    }
    // The lengths are known here, so a split that does not pay is not even prepared for.
    let steps = problem.most_keys_seen().div_ceil(tiling.keys);
    let blocks = (specs.multiprocessors / tiling.blocks_per_tile).max(1);
    let whole = tiles.div_ceil(blocks) * steps;
    let split = (tiles * steps).div_ceil(blocks) + split_cost + COMBINE_KEYS.div_ceil(tiling.keys);
    if split < whole { SplitKv::All } else { SplitKv::None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tiles_that_would_leave_blocks_idle_are_halved() {
        let tiles_of = |Halving { first, count }| first..first + count;
        let of_last_wave = |tiles| tiles_of(Halving::of_last_wave(tiles, 132));
        let of_longest = |tiles, short| tiles_of(Halving::of_longest(tiles, 132, short));
        assert_eq!(of_last_wave(192), 132..192);
        assert!(of_last_wave(200).is_empty() && of_last_wave(264).is_empty());
        assert_eq!([of_longest(40, 0), of_longest(40, 8), of_longest(144, 0)], [0..40, 8..40, 0..30]);
        assert!(of_longest(264, 0).is_empty());
    }
}
