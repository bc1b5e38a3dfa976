//! The host's side of `work.cuh`, and where its arrays lie in the workspace.

use flashcore_runtime::cuda::{Divisor, Operand, Specs, semaphore_tag};
use flashcore_runtime::{Run, View, apply, device_struct};

use super::strategy::{Halving, SEMAPHORES_PER_RANGE, SplitKv, Strategy};
use super::tiling::Tiling;
use super::zigzag::{FirstBand, Tiles};
use crate::gpu::DeviceBatch;
use crate::problem::{Call, Problem};

/// The row tiles that one block of `order_tiles.cu` sorts.
pub(super) const CHUNK_CAPACITY: usize = 1024;
/// How much of L2 a swizzle group's K and V may take. The rest goes to Q, the output and the group before.
const L2_FRACTION: f64 = 0.6;
/// A swizzle group holds at least this many times its longest tile for each block, or that tile could start too late.
const LEAST_GROUP_DEPTH: usize = 3;

const ALIGNMENT: usize = 16;
const CHUNK_BYTES: usize = 16;
const ENTRY_BYTES: usize = 16;
const SPLIT_INFO_BYTES: usize = 32;

#[derive(Clone, Copy)]
#[apply(device_struct)]
struct L2Swizzle {
    first_size: Divisor,
    size: Divisor,
    first_tiles: u32,
    tiles: Divisor,
}

#[derive(Clone, Copy, Default)]
#[apply(device_struct)]
pub(super) struct LptOrder {
    tile_counter: u64,
    chunks: u64,
    entries: u64,
    pub chunk_count: u32,
    chunk_capacity: u32,
}

#[derive(Clone, Copy)]
#[apply(device_struct)]
pub(crate) struct StreamK {
    values: u64,
    lse: u64,
    semaphores: u64,
    split_infos: u64,
    row_splits: u64,
    semaphore_tag: u64,
    ranges: u32,
    split_rows: u32,
    most_queries: i32,
    split_cost: u32,
    aligns_splits: u32,
}

/// `Partials` in `partials.cuh`.
#[derive(Clone, Copy)]
#[apply(device_struct)]
pub(crate) struct Partials {
    values: u64,
    lse: u64,
    rows: u32,
    columns: u32,
}

impl StreamK {
    /// The blocks of `combine_splits.cu` that must follow the attention kernel. There may be none.
    pub fn combining_blocks(&self) -> usize {
        if self.split_infos == 0 { 0 } else { 2 * self.ranges as usize }
    }

    /// Leaves the splits to the caller, who finds each row's in the table of `RowSplits` at `row_splits`.
    pub fn defer_combine(&mut self, tiling: &Tiling, row_splits: u64) -> Partials {
        *self = Self { semaphores: 0, split_infos: 0, row_splits, ..*self };
        Partials { values: self.values, lse: self.lse, rows: self.split_rows, columns: tiling.value_columns as u32 }
    }
}

#[derive(Clone, Copy)]
#[apply(device_struct)]
struct Window {
    left: u32,
    right: u32,
}

#[derive(Clone, Copy)]
#[apply(device_struct)]
struct Selection {
    indices: Operand,
    slots: u32,
}

#[derive(Clone, Copy)]
#[apply(device_struct)]
pub(crate) struct Work {
    batch: DeviceBatch,
    window: Window,
    selection: Selection,
    pub(super) classes: u64,
    pub(super) class_stride: u32,
    row_tiles: Divisor,
    total_row_tiles: Divisor,
    classes_differ_by_head: u32,
    head_groups: Divisor,
    heads_per_kv_head: Divisor,
    static_items: u32,
    swizzle: L2Swizzle,
    halving: Halving,
    rotation: u32,
    first_band: FirstBand,
    zigzags: u32,
    last_group: u32,
    pub(super) order: LptOrder,
    pub stream_k: StreamK,
}

/// Offsets in the workspace, with room for a plan's largest problem.
#[derive(Clone, Copy)]
pub(crate) struct WorkspaceLayout {
    tile_counter: usize,
    chunks: usize,
    entries: usize,
    classes: usize,
    semaphores: usize,
    split_infos: usize,
    partial_lse: usize,
    partial_values: usize,
    pub bytes: usize,
}

impl WorkspaceLayout {
    pub fn new(problem: &Problem, tiling: &Tiling, specs: &Specs) -> Self {
        let mask_heads = if problem.scoring.block_mask.is_some() { tiling.head_groups(problem) } else { 1 };
        let class_rows = tiling.total_row_tiles(problem).saturating_mul(mask_heads);
        let chunks = if tiling.sorts { class_rows.div_ceil(CHUNK_CAPACITY) } else { 0 };
        let mut ranges = 0;
        let mut partial_rows = 0;
        if tiling.split_kv {
            ranges = tiling.ranges_alone(specs);
            partial_rows = 2 * ranges * tiling.rows_of(problem.sizes.query_rows);
        }
        if tiling.split_kv && problem.storage.packed_queries {
            ranges = tiling.ranges_among_tiles(specs);
            partial_rows = partial_rows.max(2 * ranges * tiling.rows_of(tiling.decoding_queries()));
        }

        let mut bytes = 0_usize;
        let mut place = |count: usize, item_bytes: usize| {
            let start = bytes;
            bytes =
                bytes.saturating_add(count.saturating_mul(item_bytes).div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT));
            start
        };
        Self {
            // First, so that their lines are whole.
            partial_values: place(partial_rows, tiling.value_columns * size_of::<f32>()),
            partial_lse: place(partial_rows, size_of::<f32>()),
            split_infos: place(2 * ranges, SPLIT_INFO_BYTES),
            semaphores: place(ranges * SEMAPHORES_PER_RANGE, size_of::<u64>()),
            tile_counter: place(chunks.min(1), size_of::<u32>()),
            chunks: place(chunks, CHUNK_BYTES),
            entries: place(if tiling.sorts { class_rows + chunks } else { 0 }, ENTRY_BYTES),
            classes: place(if tiling.classes_masks { class_rows } else { 0 }, class_stride(problem, tiling)),
            bytes,
        }
    }
}

/// A row tile's classes are read sixteen at a time.
fn class_stride(problem: &Problem, tiling: &Tiling) -> usize {
    problem.sizes.max_keys.div_ceil(tiling.keys).max(1).next_multiple_of(ALIGNMENT)
}

fn differs_between_heads(mask: &View) -> bool {
    mask.strides()[1] != 0
}

/// Whether this run classes its dense mask.
pub(super) fn classes_dense_mask(call: &Call, tiling: &Tiling) -> bool {
    call.mask.is_some_and(|mask| !differs_between_heads(&mask)) && Strategy::classes_dense_mask(&call.problem, tiling)
}

/// The row tiles that are classed and sorted: those of all sequences, for each group of heads if heads have their own masks.
pub(super) fn class_rows(call: &Call, tiling: &Tiling) -> usize {
    let differ_by_head = call.block_mask.iter().chain(&call.full_blocks).any(differs_between_heads);
    tiling.total_row_tiles(&call.problem) * if differ_by_head { tiling.head_groups(&call.problem) } else { 1 }
}

/// The keys of one KV head that a swizzle group may have.
pub(super) fn keys_in_l2(problem: &Problem, specs: &Specs) -> usize {
    (L2_FRACTION * specs.l2_bytes as f64) as usize / problem.storage.key_bytes()
}

/// The head tiles that read the same keys.
pub(super) fn head_tiles_per_kv_head(problem: &Problem, tiling: &Tiling) -> usize {
    (tiling.head_tiles(problem) / problem.storage.kv_heads).max(1)
}

impl Work {
    pub fn new(
        call: &Call,
        tiling: &Tiling,
        strategy: &Strategy,
        specs: &Specs,
        layout: &WorkspaceLayout,
        run: &Run,
    ) -> Self {
        let problem = &call.problem;
        let address = |offset: usize| run.workspace + offset as u64;
        let has_classes = call.block_mask.is_some() || classes_dense_mask(call, tiling);
        let row_tiles = tiling.row_tiles(problem);
        let total_row_tiles = tiling.total_row_tiles(problem);
        let class_rows = class_rows(call, tiling);
        let mut order = LptOrder::default();
        if strategy.is_sorted {
            let chunk_count = class_rows.div_ceil(CHUNK_CAPACITY);
            order = LptOrder {
                tile_counter: address(layout.tile_counter),
                chunks: address(layout.chunks),
                entries: address(layout.entries),
                chunk_count: chunk_count as u32,
                chunk_capacity: class_rows.div_ceil(chunk_count) as u32,
            };
        }
        let [left, right] = problem.scoring.window.map(|side| side.unwrap_or(0) as u32);
        // Only a window to the right makes later rows' tiles longer.
        let lengths_differ = problem.scoring.window[1].is_some() && !problem.storage.packed_queries;
        // A static schedule swizzles the head tiles of all sequences together.
        let head_tiles = (tiling.head_tiles(problem) * problem.query_batches()).max(1);
        let swizzle_size = if lengths_differ { swizzle_size(problem, tiling, specs, head_tiles) } else { 1 };
        let zigzags = lengths_differ && tiling.persistent;
        let is_one_group = zigzags && swizzle_size == head_tiles;
        Self {
            batch: DeviceBatch::of(&call.batch, run.fault_word),
            window: Window { left, right },
            selection: Selection {
                indices: Operand::of(call.serving.key_indices),
                slots: problem.selected_keys.unwrap_or(0) as u32,
            },
            classes: if has_classes { address(layout.classes) } else { 0 },
            class_stride: class_stride(problem, tiling) as u32,
            row_tiles: Divisor::new(row_tiles),
            total_row_tiles: Divisor::new(total_row_tiles),
            classes_differ_by_head: (class_rows > total_row_tiles).into(),
            head_groups: Divisor::new(tiling.head_groups(problem)),
            heads_per_kv_head: Divisor::new(problem.group()),
            static_items: strategy.whole_tiles as u32 + strategy.halving.count,
            swizzle: L2Swizzle::new(head_tiles, swizzle_size, row_tiles),
            halving: strategy.halving,
            rotation: rotation(problem, tiling, strategy) as u32,
            first_band: if is_one_group { first_band(problem, tiling, strategy) } else { FirstBand::default() },
            zigzags: zigzags.into(),
            last_group: (head_tiles.div_ceil(swizzle_size) - 1) as u32,
            order,
            stream_k: StreamK::new(problem, tiling, strategy, layout, run.workspace),
        }
    }
}

impl StreamK {
    fn new(problem: &Problem, tiling: &Tiling, strategy: &Strategy, layout: &WorkspaceLayout, workspace: u64) -> Self {
        let address = |offset: usize| workspace + offset as u64;
        let in_kernel = strategy.combines_in_kernel(problem, tiling);
        let readers_of_keys =
            problem.typical_queries().div_ceil(tiling.positions()) * head_tiles_per_kv_head(problem, tiling);
        Self {
            values: address(layout.partial_values),
            lse: address(layout.partial_lse),
            semaphores: if in_kernel { address(layout.semaphores) } else { 0 },
            split_infos: if in_kernel { 0 } else { address(layout.split_infos) },
            row_splits: 0,
            semaphore_tag: if in_kernel { semaphore_tag() } else { 0 },
            ranges: strategy.ranges as u32,
            split_rows: tiling.rows_of(strategy.split_queries) as u32,
            most_queries: if strategy.split_kv == SplitKv::None { -1 } else { strategy.split_queries as i32 },
            split_cost: strategy.split_cost as u32,
            aligns_splits: (strategy.split_kv == SplitKv::All && readers_of_keys > 1).into(),
        }
    }
}

/// How far each wave of a static schedule is rotated against the one before. A block's row tile then advances by one with
/// each wave. Without that, if the row tiles divide the blocks, the same blocks would get the short last one every time.
fn rotation(problem: &Problem, tiling: &Tiling, strategy: &Strategy) -> usize {
    let row_tiles = tiling.row_tiles(problem);
    if !tiling.idles_warpgroups() || !(2..strategy.blocks).contains(&row_tiles) {
        return 0;
    }
    (row_tiles + 1 - strategy.blocks % row_tiles) % row_tiles
}

/// For causal tiles that are all in one swizzle group.
fn first_band(problem: &Problem, tiling: &Tiling, strategy: &Strategy) -> FirstBand {
    if strategy.is_sorted || strategy.whole_tiles == 0 || strategy.halving.count > 0 || tiling.cluster_size() > 1 {
        return FirstBand::default();
    }
    let row_tiles = tiling.row_tiles(problem);
    let last_queries = problem.sizes.query_rows - (row_tiles - 1) * tiling.positions();
    let tiles = Tiles {
        row_tiles,
        head_tiles: strategy.whole_tiles / row_tiles,
        steps_of_rank: |rank| tiling.typical_steps(problem, row_tiles - 1 - rank),
        longest_is_short: tiling.warpgroups_of(last_queries) < tiling.warpgroups_of(tiling.positions()),
    };
    FirstBand::new(&tiles, strategy.blocks)
}

/// The head tiles in a swizzle group of causal tiles.
fn swizzle_size(problem: &Problem, tiling: &Tiling, specs: &Specs, head_tiles: usize) -> usize {
    let fit_l2 = keys_in_l2(problem, specs) / problem.sizes.max_keys.max(1) * head_tiles_per_kv_head(problem, tiling);
    // A causal tile is half as long as the longest, on average.
    let deep_enough =
        (2 * LEAST_GROUP_DEPTH * tiling.resident_blocks(specs)).div_ceil(tiling.row_tiles(problem).max(1));
    // Groups of one size leave no small one, whose long tiles would have no short ones to go with.
    head_tiles.div_ceil((head_tiles / fit_l2.max(deep_enough)).max(1))
}

impl L2Swizzle {
    fn new(head_tiles: usize, size: usize, row_tiles: usize) -> Self {
        let first_size = head_tiles % size;
        Self {
            first_size: Divisor::new(first_size),
            size: Divisor::new(size),
            first_tiles: (first_size * row_tiles) as u32,
            tiles: Divisor::new(size * row_tiles),
        }
    }
}
