//! Where the arrays of `backward/params.cuh` and `backward/work_tile.cuh` lie in the workspace.

use flashcore_runtime::check::invalid;
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Mistake, Result, apply, device_struct};

use super::scheme::Scheme;
use super::tables;
use crate::backward::problem::{Backward, has_offsets};
use crate::problem::Problem;

/// `summing_warps` and the size of a `WorkTile`, in `work_tile.cuh`.
const SUMMING_WARPS: usize = 8;
const WORK_TILE_BYTES: usize = 64;
/// A call whose key tiles have no more steps than this gets no room for splits.
const TOO_FEW_STEPS_TO_SPLIT: usize = 8;
/// With so few heads in all sequences, so many key tiles of one head run at once that they would queue for each tile of dQ.
const MOST_HEADS_THAT_QUEUE: usize = 16;
const FEWEST_KEY_TILES_THAT_QUEUE: usize = 6;
/// The partial results that there is room for, for each resident block. More would seldom help the balance.
const PARTIALS_PER_BLOCK: usize = 4;
/// How much of L2 a swizzle group's queries may take.
const L2_FRACTION: f64 = 0.5;
/// A line of L2.
const ALIGNMENT: usize = 128;
/// The device numbers rows, tiles and a work tile's steps in 31 bits.
const MOST_ROWS: usize = 1 << 30;

/// `WorkList` in `work_tile.cuh`.
#[derive(Clone, Copy)]
#[apply(device_struct)]
pub(super) struct WorkList {
    pub list: u64,
    count: u64,
    tile_counter: u64,
    partials: u64,
    split_semaphores: u64,
    pub capacity: u32,
    partial_capacity: u32,
    resident_blocks: u32,
    steps_in_l2: u32,
}

/// The addresses of all that the launches pass to each other.
#[derive(Clone, Copy)]
pub(super) struct Arrays {
    pub work_list: WorkList,
    pub stats: u64,
    pub sums: u64,
    pub dq_semaphores: u64,
    /// The sums and semaphores of each record: one or two.
    pub accumulators: usize,
    pub coarse_marks: u64,
    pub table_sums: u64,
}

pub(super) fn stats_bytes(problem: &Problem, rows: usize) -> usize {
    let scoring = &problem.scoring;
    let optional = [has_offsets(problem), scoring.dropout.is_some(), scoring.sinks];
    let planes = 2 + optional.into_iter().filter(|&is_there| is_there).count();
    planes * rows * size_of::<f32>()
}

/// The portable kernel has one more plane.
pub(super) fn record_stats_bytes(problem: &Problem, scheme: &Scheme) -> usize {
    let rows = scheme.tiling.rows;
    stats_bytes(problem, rows) + if scheme.is_exact { rows * size_of::<f32>() } else { 0 }
}

/// The records of a call: one for each head of each row tile.
pub(super) fn records(problem: &Problem, scheme: &Scheme) -> usize {
    if problem.sizes.sequences == 0 { 0 } else { scheme.tiling.total_row_tiles(problem) * problem.query_heads }
}

/// The most key tiles that a KV head can have in all sequences.
fn key_tiles(problem: &Backward, tile_keys: usize) -> usize {
    let sizes = &problem.forward.sizes;
    let if_all_are_longest = sizes.sequences * sizes.max_keys.div_ceil(tile_keys);
    if problem.forward.storage.packed_keys {
        return if_all_are_longest.min(problem.key_rows / tile_keys + sizes.sequences);
    }
    if_all_are_longest
}

/// Whether a second accumulator for each tile of dQ would spare the key tiles more waiting than it costs.
fn key_tiles_queue(problem: &Problem, scheme: &Scheme) -> bool {
    let sizes = &problem.sizes;
    // The planner starts causal key tiles at their diagonals, which are then more than a step apart.
    let is_triangular = matches!(problem.scoring.window, [None, Some(_)]) && !problem.scoring.has_masks();
    let are_spaced_out = is_triangular && scheme.tiling.keys > scheme.tiling.rows;
    sizes.sequences * problem.query_heads <= MOST_HEADS_THAT_QUEUE
        && sizes.max_keys.div_ceil(scheme.tiling.keys) >= FEWEST_KEY_TILES_THAT_QUEUE
        && !are_spaced_out
}

pub(super) fn expect_countable(backward: &Backward) -> Result<()> {
    let problem = &backward.forward;
    let sizes = &problem.sizes;
    let key_batches = if problem.storage.packed_keys { 1 } else { sizes.sequences };
    for (name, heads, rows) in [
        ("q", problem.query_heads, problem.query_batches() * sizes.query_rows),
        ("k", problem.storage.kv_heads, key_batches * backward.key_rows),
    ] {
        let all_rows = heads.saturating_mul(rows.max(sizes.sequences));
        if all_rows > MOST_ROWS {
            return Err(invalid(Mistake::Shape, name, "at most 2^30 rows in all heads of a backward pass", all_rows));
        }
    }
    Ok(())
}

impl Arrays {
    /// Lays them out from `start` on, and gives their end too. That grows with each of the problem's sizes, so a plan's
    /// workspace has room for all that it admits.
    pub fn lay_out(backward: &Backward, scheme: &Scheme, specs: &Specs, start: u64) -> (Self, u64) {
        let problem = &backward.forward;
        let storage = &problem.storage;
        let tiling = &scheme.tiling;
        let records = records(problem, scheme);
        let summed_records = if scheme.is_exact { 0 } else { records };
        let tiles = if scheme.is_exact { 0 } else { key_tiles(backward, tiling.keys) * storage.kv_heads };
        let resident_blocks = tiling.resident_blocks(specs);
        let most_steps = problem.group() * problem.sizes.query_rows.div_ceil(tiling.rows);
        let may_split = scheme.cuts && most_steps > TOO_FEW_STEPS_TO_SPLIT;
        let partials = if may_split { (PARTIALS_PER_BLOCK * resident_blocks).min(tiles * most_steps) } else { 0 };
        let sums_bytes = tiling.rows * storage.head_dim.next_multiple_of(16) * size_of::<f32>();
        let step_bytes = sums_bytes + tiling.rows * (storage.head_dim + storage.value_dim) * storage.float.size();
        // A second accumulator pays only while all stay in L2. Whether they do depends on the rest of the batch.
        let l2_bytes = (L2_FRACTION * specs.l2_bytes as f64) as usize;
        let most_doubled = if problem.batch_invariant { 0 } else { l2_bytes / sums_bytes };
        let is_doubled = 2 * summed_records <= most_doubled && key_tiles_queue(problem, scheme);
        let all_accumulators = summed_records.max(most_doubled.min(2 * summed_records));

        let mut end = start;
        let mut place = |count: usize, item_bytes: usize| {
            let address = end;
            end += (count * item_bytes).next_multiple_of(ALIGNMENT) as u64;
            address
        };
        let sums = place(all_accumulators, sums_bytes);
        let work_list = WorkList {
            list: place(tiles + partials, WORK_TILE_BYTES),
            count: place(1, size_of::<u32>()),
            tile_counter: place(1, size_of::<u32>()),
            partials: place(partials, SUMMING_WARPS * 32 * scheme.place_values * size_of::<f32>()),
            split_semaphores: place(partials * SUMMING_WARPS, size_of::<u32>()),
            capacity: (tiles + partials) as u32,
            partial_capacity: partials as u32,
            resident_blocks: resident_blocks as u32,
            steps_in_l2: (l2_bytes / step_bytes).max(1) as u32,
        };
        let arrays = Self {
            work_list,
            sums,
            stats: place(records, record_stats_bytes(problem, scheme)),
            dq_semaphores: place(all_accumulators, size_of::<u32>()),
            accumulators: if is_doubled { 2 } else { 1 },
            coarse_marks: place(if has_offsets(problem) { records } else { 0 }, size_of::<u64>()),
            table_sums: place(tables::words(backward), size_of::<u64>()),
        };
        (arrays, end)
    }
}
