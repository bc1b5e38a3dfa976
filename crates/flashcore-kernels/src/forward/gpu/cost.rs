//! A model of what a tiling costs, in an SM's cycles. It ranks configurations, and is no prediction of a time.

use flashcore_runtime::cuda::Specs;

use crate::problem::{Problem, Sizes};
use crate::schedule::{Strategy, Streamed, Tiling};

/// What one SM can draw from L2 and memory, in bytes a cycle, when all do.
const BYTES_PER_CYCLE: f64 = 24.0;
/// Keys that another tile has read come from L2, which is this many times faster.
const L2_SPEEDUP: f64 = 2.0;
/// Loads never hide all of the arithmetic, so a tile of idle rows is not free.
const EXPOSED_ARITHMETIC: f64 = 0.25;
/// A tile's first loads and its epilogue, when nothing hides them.
const TILE_OVERHEAD: f64 = 2000.0;
/// The launch that merges parts, which starts while attention ends.
const MERGE_OVERHEAD: f64 = 3000.0;
/// Dealing unequal tiles longest first leaves the SMs about this share of a mean tile apart.
const RAGGED_END: f64 = 0.25;

/// What masking adds where a tile meets a side of its window, in steps.
const EDGE_STEPS: f64 = 0.4;
/// It is prime, so that the sample does not keep to one place in a tile of keys.
const SAMPLED_TILES: usize = 67;

/// Prompts of a usual length, enough of them to fill any GPU many times over.
pub(super) const LARGE_SIZES: Sizes = Sizes { sequences: 64, query_rows: 2048, max_queries: 2048, max_keys: 2048 };

/// What one step costs a block.
pub(super) struct StepCycles {
    /// With its SM to itself.
    pub alone: f64,
    /// As its share of an SM that holds all the blocks that it can.
    pub among_others: f64,
}

/// The cycles of the busiest SM.
pub(super) fn cycles(problem: &Problem, tiling: &Tiling, specs: &Specs, step: &StepCycles) -> f64 {
    // A batch-invariant kernel must not depend on the sizes.
    let problem = &Problem { sizes: if problem.batch_invariant { LARGE_SIZES } else { problem.sizes }, ..*problem };
    let row_tiles = problem.typical_queries().div_ceil(tiling.positions());
    let tiles = row_tiles as f64 * problem.sizes.sequences as f64 * tiling.members(problem) as f64;
    let tiles_per_sm = tiles * tiling.blocks_per_tile as f64 / specs.multiprocessors as f64;
    let [steps, longest_steps] = mean_and_longest_steps(problem, tiling, row_tiles);

    let storage = &problem.storage;
    // Only a team takes the values of a latent cache from its keys.
    let value_columns = if storage.latent && tiling.column_slices > 1 { 0 } else { tiling.value_columns };
    let step_bytes = tiling.keys * (storage.head_dim + value_columns) * storage.cache.size();
    let keys_are_reused = problem.typical_queries() * problem.group() > tiling.rows / tiling.blocks_per_tile;
    let loading = step_bytes as f64 / BYTES_PER_CYCLE / if keys_are_reused { L2_SPEEDUP } else { 1.0 };
    let with_loads = |computing: f64| computing.max(loading) + EXPOSED_ARITHMETIC * computing;
    let hiders = tiling.blocks_per_sm.max(if tiling.persistent { 2 } else { 1 });
    let overhead = TILE_OVERHEAD / hiders as f64;

    let strategy = Strategy::new(problem, tiling, specs);
    if strategy.streamed == Streamed::All {
        let steps_per_sm = (tiles_per_sm * steps).ceil() + strategy.cut_steps as f64;
        return steps_per_sm * with_loads(step.among_others) + tiles_per_sm.ceil() * overhead + MERGE_OVERHEAD;
    }
    let edges = EDGE_STEPS * problem.scoring.window.iter().flatten().count() as f64;
    let tile = (steps + edges) * with_loads(if tiles_per_sm > 1.0 { step.among_others } else { step.alone }) + overhead;
    if longest_steps == steps {
        return tiles_per_sm.ceil() * tile;
    }
    let longest = longest_steps * with_loads(step.alone) + overhead;
    longest.max((tiles_per_sm + RAGGED_END) * tile)
}

/// Of a typical sequence's tiles, from a sample of them.
fn mean_and_longest_steps(problem: &Problem, tiling: &Tiling, row_tiles: usize) -> [f64; 2] {
    let keys = problem.typical_keys();
    if tiling.selects {
        return [keys.div_ceil(tiling.keys) as f64; 2];
    }
    let queries = problem.typical_queries();
    let [before, after] = problem.scoring.window.map(|side| side.unwrap_or(keys + queries) as i64);
    let shift = if problem.scoring.bottom_right { keys as i64 - queries as i64 } else { 0 };
    let steps_of = |row_tile: usize| {
        let first_query = row_tile * tiling.positions();
        let end_query = queries.min(first_query + tiling.positions());
        let first_key = (first_query as i64 + shift - before).max(0) as usize;
        let end_key = (end_query as i64 + shift + after).clamp(0, keys as i64) as usize;
        end_key.div_ceil(tiling.keys).saturating_sub(first_key / tiling.keys) as f64
    };
    let samples = row_tiles.clamp(1, SAMPLED_TILES);
    let sampled = (0..samples).map(|sample| steps_of((2 * sample + 1) * row_tiles / (2 * samples)));
    let mean = sampled.sum::<f64>() / samples as f64;
    [mean, mean.max(steps_of(row_tiles.saturating_sub(1)))]
}
