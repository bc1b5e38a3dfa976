//! Split-KV: a block with too large a share of a call's work has its keys cut into splits. A task is one split of one
//! block.

use std::ops::Range;

use flashcore_runtime::cpu::Arena;

use super::decode::MAX_ROWS_PER_HEAD;
use super::schedule::Schedule;
use super::task::Context;
use crate::cpu::TILE_KEYS;

/// Which part of which block a task is.
#[derive(Clone, Copy)]
pub(super) struct Split {
    pub block: usize,
    pub index: usize,
    /// The splits of its block.
    pub count: usize,
    /// Each split of a block that has several leaves its partial outputs in a slot. This is its block's first.
    pub first_slot: usize,
}

impl Split {
    /// Its share of the tiles that hold its block's `keys`.
    pub fn share_of(self, keys: Range<usize>) -> Range<usize> {
        if keys.is_empty() {
            return 0..0;
        }
        let first_tile = keys.start / TILE_KEYS;
        if self.count == 1 {
            return first_tile * TILE_KEYS..keys.end;
        }
        let tiles = keys.end.div_ceil(TILE_KEYS) - first_tile;
        let start = |split: usize| keys.end.min((first_tile + tiles * split / self.count) * TILE_KEYS);
        start(self.index)..start(self.index + 1)
    }
}

pub(super) struct Splits<'a> {
    pub tasks: usize,
    pub slots: usize,
    /// The first task and the first slot of each block, and then their counts. It is empty if no block is split.
    firsts: &'a [[usize; 2]],
}

impl<'a> Splits<'a> {
    /// The memory that it needs.
    pub fn bytes(schedule: &Schedule) -> usize {
        if schedule.least_split.is_some() { (schedule.blocks + 1) * size_of::<[usize; 2]>() } else { 0 }
    }

    /// Gives each block splits in proportion to its work, so that the tasks of an uneven batch are even.
    pub fn new(schedule: &Schedule, context: &Context, arena: &mut Arena<'a>) -> Self {
        let whole = Self { tasks: schedule.blocks, slots: 0, firsts: &[] };
        let Some(least_split) = schedule.least_split else { return whole };
        let firsts = arena.take::<[usize; 2]>(schedule.blocks + 1);
        let mut total_work = 0.0;
        for (index, entry) in firsts.iter_mut().enumerate() {
            *entry = schedule.place(index).map_or([0; 2], |place| {
                let block = &place.block(context.inputs);
                // Reading a key takes as long as multiplying it by a few rows.
                let rows = block.kv_heads().len() * block.rows_per_kv_head().max(MAX_ROWS_PER_HEAD);
                [rows, context.visibility.window(block, &(0..block.sequence.keys.len())).len()]
            });
            total_work += entry[0] as f64 * entry[1] as f64;
        }
        let mut tasks = 0;
        let mut slots = 0;
        for entry in firsts.iter_mut() {
            let [rows, keys] = std::mem::replace(entry, [tasks, slots]);
            let wanted = (rows as f64 * keys as f64 * schedule.wanted_tasks as f64 / total_work).ceil() as usize;
            let count = wanted.min(keys / least_split).max(1);
            tasks += count;
            slots += if count > 1 { count } else { 0 };
        }
        if slots == 0 { whole } else { Self { tasks: firsts[schedule.blocks][0], slots, firsts } }
    }

    pub fn of_task(&self, task: usize) -> Option<Split> {
        if task >= self.tasks {
            return None;
        }
        if self.firsts.is_empty() {
            return Some(Split { block: task, index: 0, count: 1, first_slot: 0 });
        }
        let block = self.firsts.partition_point(|&[first_task, _]| first_task <= task) - 1;
        let [first_task, first_slot] = self.firsts[block];
        Some(Split { block, index: task - first_task, count: self.firsts[block + 1][0] - first_task, first_slot })
    }
}
