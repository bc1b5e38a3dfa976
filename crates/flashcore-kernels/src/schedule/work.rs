//! The host's side of `work.cuh`, and where its arrays lie in the workspace.

use flashcore_runtime::cuda::{Divisor, Operand, Specs};
use flashcore_runtime::{Run, View, apply, device_struct};

use super::strategy::{Strategy, Streamed};
use super::tiling::Tiling;
use crate::gpu::DeviceBatch;
use crate::problem::{Call, Problem};

/// The slots that one block of `order_tiles.cu` sorts.
pub(super) const CHUNK_SLOTS: usize = 1024;
/// The share of L2 that a section's K and V may take. The rest goes to Q, the output and the section before.
const L2_SHARE: f64 = 0.6;
/// A section holds at least this many times its longest tile for each block, or that tile could start too late.
const LEAST_SECTION_DEPTH: usize = 3;

const ALIGNMENT: usize = 16;
const CHUNK_BYTES: usize = 8;
const ENTRY_BYTES: usize = 16;
const PART_BYTES: usize = 32;

#[derive(Clone, Copy)]
#[apply(device_struct)]
struct Sections {
    first_size: Divisor,
    size: Divisor,
    first_units: u32,
    units: Divisor,
}

#[derive(Clone, Copy, Default)]
#[apply(device_struct)]
pub(super) struct Order {
    tickets: u64,
    chunks: u64,
    entries: u64,
    pub chunk_count: u32,
    chunk_slots: u32,
}

#[derive(Clone, Copy)]
#[apply(device_struct)]
pub(crate) struct StreamK {
    parts: u64,
    values: u64,
    lse: u64,
    shares: u32,
    split_rows: u32,
    most_queries: i32,
    cut_steps: u32,
    cuts_alike: u32,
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
    heads_have_slots: u32,
    head_groups: Divisor,
    heads_per_kv_head: Divisor,
    whole_tiles: u32,
    sections: Sections,
    snakes: u32,
    last_section: u32,
    pub(super) order: Order,
    pub stream_k: StreamK,
}

/// Offsets in the workspace, with room for a plan's largest problem.
#[derive(Clone, Copy)]
pub(crate) struct WorkspaceLayout {
    tickets: usize,
    chunks: usize,
    entries: usize,
    classes: usize,
    parts: usize,
    part_lse: usize,
    part_values: usize,
    pub bytes: usize,
}

impl WorkspaceLayout {
    pub fn new(problem: &Problem, tiling: &Tiling, specs: &Specs) -> Self {
        let mask_heads = if problem.scoring.block_mask.is_some() { tiling.head_groups(problem) } else { 1 };
        let slots = tiling.total_row_tiles(problem).saturating_mul(mask_heads);
        let chunks = if tiling.sorts { slots.div_ceil(CHUNK_SLOTS) } else { 0 };
        let classed_slots = if tiling.classes_masks { slots } else { 0 };
        let mut shares = 0;
        let mut split_rows = 0;
        if tiling.split_kv {
            shares = tiling.shares_alone(specs);
            split_rows = 2 * shares * rows_of_part(tiling, problem.sizes.query_rows);
        }
        if tiling.split_kv && problem.storage.packed_queries {
            shares = tiling.shares_among_tiles(specs);
            split_rows = split_rows.max(2 * shares * rows_of_part(tiling, tiling.thin_queries()));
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
            part_values: place(split_rows, tiling.value_columns * size_of::<f32>()),
            part_lse: place(split_rows, size_of::<f32>()),
            parts: place(2 * shares, PART_BYTES),
            tickets: place(chunks.min(1), size_of::<u32>()),
            chunks: place(chunks, CHUNK_BYTES),
            entries: place(if tiling.sorts { slots + chunks } else { 0 }, ENTRY_BYTES),
            classes: place(classed_slots, class_stride(problem, tiling)),
            bytes,
        }
    }
}

fn rows_of_part(tiling: &Tiling, queries: usize) -> usize {
    queries.min(tiling.positions()) * tiling.packed_heads
}

/// A slot's classes are read sixteen at a time.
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

/// The slots that are classed and sorted: those of all sequences, for each group of heads if heads have their own masks.
pub(super) fn distinct_slots(call: &Call, tiling: &Tiling) -> usize {
    let heads_have_slots = call.block_mask.iter().chain(&call.full_blocks).any(differs_between_heads);
    tiling.total_row_tiles(&call.problem) * if heads_have_slots { tiling.head_groups(&call.problem) } else { 1 }
}

/// The keys of one KV head that a section may have.
pub(super) fn keys_in_l2(problem: &Problem, specs: &Specs) -> usize {
    (L2_SHARE * specs.l2_bytes as f64) as usize / problem.storage.key_bytes()
}

/// The members of a slot that read the same keys.
pub(super) fn members_per_kv_head(problem: &Problem, tiling: &Tiling) -> usize {
    (tiling.members(problem) / problem.storage.kv_heads).max(1)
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
        let slots = tiling.total_row_tiles(problem);
        let distinct_slots = distinct_slots(call, tiling);
        let mut order = Order::default();
        if strategy.is_sorted {
            let chunk_count = distinct_slots.div_ceil(CHUNK_SLOTS);
            order = Order {
                tickets: address(layout.tickets),
                chunks: address(layout.chunks),
                entries: address(layout.entries),
                chunk_count: chunk_count as u32,
                chunk_slots: distinct_slots.div_ceil(chunk_count) as u32,
            };
        }
        let [left, right] = problem.scoring.window.map(|side| side.unwrap_or(0) as u32);
        // Only a window to the right makes later rows' tiles longer.
        let lengths_differ = problem.scoring.window[1].is_some() && !problem.storage.packed_queries;
        // Where slots are not sorted on the device, the members of all sequences go in one row.
        let members = (tiling.members(problem) * problem.query_batches()).max(1);
        let section_size = if lengths_differ { section_size(problem, tiling, specs, members) } else { 1 };
        let readers_of_keys =
            problem.typical_queries().div_ceil(tiling.positions()) * members_per_kv_head(problem, tiling);
        let stream_k = StreamK {
            parts: address(layout.parts),
            values: address(layout.part_values),
            lse: address(layout.part_lse),
            shares: strategy.shares as u32,
            split_rows: rows_of_part(tiling, strategy.streamed_queries) as u32,
            most_queries: if strategy.streamed == Streamed::None { -1 } else { strategy.streamed_queries as i32 },
            cut_steps: strategy.cut_steps as u32,
            cuts_alike: (strategy.streamed == Streamed::All && readers_of_keys > 1).into(),
        };
        Self {
            batch: DeviceBatch::of(&call.batch, run.fault_word),
            window: Window { left, right },
            selection: Selection {
                indices: Operand::of(call.serving.key_indices),
                slots: problem.selected_keys.unwrap_or(0) as u32,
            },
            classes: if has_classes { address(layout.classes) } else { 0 },
            class_stride: class_stride(problem, tiling) as u32,
            row_tiles: Divisor::new(tiling.row_tiles(problem)),
            total_row_tiles: Divisor::new(slots),
            heads_have_slots: (distinct_slots > slots).into(),
            head_groups: Divisor::new(tiling.head_groups(problem)),
            heads_per_kv_head: Divisor::new(problem.group()),
            whole_tiles: strategy.whole_tiles as u32,
            sections: Sections::new(members, section_size, tiling.row_tiles(problem)),
            snakes: (lengths_differ && tiling.persistent).into(),
            last_section: (members.div_ceil(section_size) - 1) as u32,
            order,
            stream_k,
        }
    }
}

/// The members of a section of causal tiles.
fn section_size(problem: &Problem, tiling: &Tiling, specs: &Specs, members: usize) -> usize {
    let fit_l2 = keys_in_l2(problem, specs) / problem.sizes.max_keys.max(1) * members_per_kv_head(problem, tiling);
    // A causal tile is half as long as the longest, on average.
    let deep_enough =
        (2 * LEAST_SECTION_DEPTH * tiling.resident_blocks(specs)).div_ceil(tiling.row_tiles(problem).max(1));
    // Sections of one size leave no small one, whose long tiles would have no short ones to go with.
    members.div_ceil((members / fit_l2.max(deep_enough)).max(1))
}

impl Sections {
    fn new(members: usize, size: usize, row_tiles: usize) -> Self {
        let first_size = members % size;
        Self {
            first_size: Divisor::new(first_size),
            size: Divisor::new(size),
            first_units: (first_size * row_tiles) as u32,
            units: Divisor::new(size * row_tiles),
        }
    }
}
