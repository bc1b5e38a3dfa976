//! A model of what a tiling costs, in an SM's cycles. It ranks configurations, and is no prediction of a time.
//!
//! Its constants are fitted to times that others have published for an H100 SXM, counted at the 1.83 GHz to which
//! FlashAttention-3's benchmarks fix its clock (arXiv 2407.08608, appendix C.1). `sm90/cost.rs` has the fit of a step, and the
//! schedule audit holds both to that paper's table.

use flashcore_runtime::cuda::Specs;

use crate::problem::{Problem, Sizes};
use crate::schedule::{SplitKv, Strategy, Tiling};

/// What one of 132 SMs draws from memory when all do, in bytes a cycle: the 3.0 TB/s of FlashMLA's decoding.
const MEMORY_BYTES_PER_CYCLE: f64 = 12.4;
/// The same for keys that another tile has brought into L2. FlashAttention-3 draws 25.4 at D=256 and is not bound by it.
const L2_BYTES_PER_CYCLE: f64 = 32.0;
/// Where loads bound a step they still do not hide all of its arithmetic, so idle rows are not free. This is an estimate.
const EXPOSED_ARITHMETIC: f64 = 0.15;
/// A tile's prologue and epilogue take a latency, which other blocks or a persistent block's next loads help to hide.
const TILE_LATENCY: f64 = 1000.0;
/// Combining the splits: by the last block to arrive, or by a launch that starts while attention ends. Both are estimates.
const COMBINE_IN_KERNEL: f64 = 1500.0;
const COMBINE_LAUNCH: f64 = 3000.0;
/// LPT order leaves the SMs about this much of a mean tile apart.
const RAGGED_END: f64 = 0.25;
/// Tiles end in whole waves if their mean has this much of the longest one's steps, as in a chunk of a long prompt.
const EVEN_STEPS: f64 = 0.9;
/// The time of a halved tile's longer half, as a fraction of the tile's. A lone warpgroup hides less of its softmax.
const HALVED_TILE: f64 = 0.68;

/// Only the device sees a block mask. Its mean row tile is taken to have this much of the steps of its longest, and its open
/// blocks to lie in runs of at least so many queries and keys.
const BLOCK_MASK_DENSITY: f64 = 0.5;
const OPEN_RUN: usize = 256;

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
    let tiles = row_tiles as f64 * problem.sizes.sequences as f64 * tiling.head_tiles(problem) as f64;
    let waves = tiles * tiling.blocks_per_tile as f64 / specs.multiprocessors as f64;
    let [steps, longest_steps] = under_block_mask(problem, tiling, mean_and_longest_steps(problem, tiling, row_tiles));
    let loading = loading_cycles(problem, tiling);
    let with_loads = |computing: f64| computing.max(loading + EXPOSED_ARITHMETIC * computing);
    let overhead = tile_overhead(problem, tiling, steps, with_loads(step.among_others));

    let strategy = Strategy::new(problem, tiling, specs);
    if strategy.split_kv == SplitKv::All {
        let steps_per_sm = (waves * steps).ceil() + strategy.split_cost as f64;
        let combine = if strategy.combines_in_kernel(problem, tiling) { COMBINE_IN_KERNEL } else { COMBINE_LAUNCH };
        return steps_per_sm * with_loads(step.among_others) + waves.ceil() * overhead + combine;
    }
    let edges = EDGE_STEPS * problem.scoring.window.iter().flatten().count() as f64;
    let tile = (steps + edges) * with_loads(if waves > 1.0 { step.among_others } else { step.alone }) + overhead;
    let halved = f64::from(strategy.halving.count) / tiles.max(1.0);
    if steps >= EVEN_STEPS * longest_steps {
        let whole_waves = if halved > 0.0 { waves.floor() + HALVED_TILE } else { waves.ceil() };
        // With enough waves, each block gets its share of the short last row tiles.
        let fill = if whole_waves >= row_tiles as f64 { busy_warpgroups(problem, tiling, row_tiles) } else { 1.0 };
        // Blocks share an SM in rounds, and one that is left for a round of its own has nothing to hide its waits.
        let ends_alone = halved == 0.0 && waves > 1.0 && whole_waves % tiling.blocks_per_sm as f64 == 1.0;
        let lone_waits =
            if ends_alone { steps * (with_loads(step.alone) - with_loads(step.among_others)) } else { 0.0 };
        return whole_waves * fill * tile + lone_waits;
    }
    let longest = (longest_steps * with_loads(step.alone) + overhead) * (1.0 - halved).max(HALVED_TILE);
    longest.max((waves * (1.0 + halved * (2.0 * HALVED_TILE - 1.0)) + RAGGED_END) * tile)
}

/// A step's K and V.
fn step_bytes(problem: &Problem, tiling: &Tiling) -> f64 {
    let storage = &problem.storage;
    // Only warps that divide the columns take the values of a latent cache from its keys.
    let value_columns = if storage.latent && tiling.column_slices > 1 { 0 } else { tiling.value_columns };
    (tiling.keys * (storage.head_dim + value_columns) * storage.cache.size()) as f64
}

/// The blocks that read a key. The first takes it from memory.
fn readers(problem: &Problem, tiling: &Tiling) -> f64 {
    (problem.typical_queries() * problem.group()).div_ceil(tiling.rows / tiling.blocks_per_tile).max(1) as f64
}

/// The time that a step's K and V take to arrive.
fn loading_cycles(problem: &Problem, tiling: &Tiling) -> f64 {
    step_bytes(problem, tiling) / L2_BYTES_PER_CYCLE.min(MEMORY_BYTES_PER_CYCLE * readers(problem, tiling))
}

/// A tile's Q and output move while other SMs compute, so they cost time only as far as memory is busy anyway. At D=128,
/// FlashAttention-3's times leave about 4,800 cycles beyond a tile's steps at 512 tokens, and 1,500 at 2,048.
fn tile_overhead(problem: &Problem, tiling: &Tiling, steps: f64, step_cycles: f64) -> f64 {
    let storage = &problem.storage;
    let rows = tiling.rows_of(problem.typical_queries()).div_ceil(tiling.blocks_per_tile);
    let row_bytes = storage.head_dim * storage.query.size() + tiling.value_columns * storage.float.size();
    let moving_rows = (rows * row_bytes) as f64 / MEMORY_BYTES_PER_CYCLE;
    let moving_keys = steps * step_bytes(problem, tiling) / readers(problem, tiling) / MEMORY_BYTES_PER_CYCLE;
    let memory_is_busy = ((moving_rows + moving_keys) / (steps * step_cycles).max(1.0)).min(1.0);
    let hiders = tiling.blocks_per_sm.max(if tiling.persistent { 2 } else { 1 });
    TILE_LATENCY / hiders as f64 + memory_is_busy * moving_rows
}

/// The mean and the longest tile's steps that a block mask leaves. A tile that straddles blocks is computed if any is open.
fn under_block_mask(problem: &Problem, tiling: &Tiling, [mean, longest]: [f64; 2]) -> [f64; 2] {
    let Some([block_rows, block_keys]) = problem.scoring.block_mask.filter(|_| !tiling.selects) else {
        return [mean, longest];
    };
    let widening = |block: usize, tile: usize| {
        let common_factor = (1..=tile).rfind(|&size| tile.is_multiple_of(size) && block.is_multiple_of(size));
        1.0 + (tile - common_factor.unwrap_or(0)) as f64 / block.max(OPEN_RUN) as f64
    };
    let positions = tiling.positions().min(problem.typical_queries());
    let along_rows = if positions < tiling.positions() { 1.0 } else { widening(block_rows, positions) };
    [mean * (BLOCK_MASK_DENSITY * along_rows * widening(block_keys, tiling.keys)).min(1.0), longest]
}

/// The fraction of warpgroups that have rows, over the row tiles of a typical sequence.
fn busy_warpgroups(problem: &Problem, tiling: &Tiling, row_tiles: usize) -> f64 {
    if !tiling.idles_warpgroups() || row_tiles < 2 {
        return 1.0;
    }
    let in_last_tile = tiling.warpgroups_of(problem.typical_queries() - (row_tiles - 1) * tiling.positions());
    let last_tile = (in_last_tile as f64 / tiling.warpgroups_of(tiling.positions()) as f64).max(HALVED_TILE);
    ((row_tiles - 1) as f64 + last_tile) / row_tiles as f64
}

/// Of a typical sequence's tiles, from a sample of them.
fn mean_and_longest_steps(problem: &Problem, tiling: &Tiling, row_tiles: usize) -> [f64; 2] {
    let steps_of = |row_tile: usize| tiling.typical_steps(problem, row_tile) as f64;
    let samples = row_tiles.clamp(1, SAMPLED_TILES);
    let sampled = (0..samples).map(|sample| steps_of((2 * sample + 1) * row_tiles / (2 * samples)));
    let mean = sampled.sum::<f64>() / samples as f64;
    [mean, mean.max(steps_of(row_tiles.saturating_sub(1)))]
}
