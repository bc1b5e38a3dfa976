//! Follows the backward pass's schedule for a shape: its order, its splits, and each step's wait for its tile of dQ.
//!
//! The yardstick is a kernel that gives each query head's key tiles a block, takes them longest first, and adds to dQ, dK
//! and dV in any order, so that it never waits. Grouped heads then add up their dK and dV in f32, as splits do.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};

use anyhow::Result;
use flashcore_api::Device;
use flashcore_kernels::{BackwardTrace, trace_backward_schedule};
use flashcore_runtime::cuda::Specs;

use super::attention::Tensors;
use super::balance::{Balance, busiest_longest_first};
use super::shapes::Shape;

/// Work is counted in quarters of a step. The others are assumed: no GPU has measured them.
const STEP: u64 = 4;
/// From the start of one key tile's addition to dQ until the next may start: the sums' way to L2, and the semaphore's.
/// There is a quick guess and a slow one.
const HANDOVERS: [u64; 2] = [3, 5];
/// A work tile's first loads and its stores.
const WORK_TILE: u64 = 4;
/// A split's f32 values, written and read again.
const SPLIT: u64 = 4;

/// When the last block ends; or the rule that the order of additions breaks.
fn follow(trace: &BackwardTrace, handover: u64) -> Result<u64, String> {
    let mut blocks = BinaryHeap::from(vec![Reverse(0); trace.resident_blocks]);
    // For each record: the additions that it has had, and when the next may start.
    let mut records: HashMap<u32, (u32, u64)> = HashMap::new();
    for work_tile in &trace.work_tiles {
        let mut block = blocks.peek_mut().expect("there is a block");
        let mut now = block.0;
        // When each of the block's buffers is free again. A step cannot end before it has one for its dQ.
        let mut buffers = VecDeque::from(vec![now; trace.sum_buffers]);
        for &[record, order] in &work_tile.steps {
            let (additions, is_ready) = records.entry(record).or_default();
            if order != *additions {
                return Err(format!("record {record} gets addition {order} after {additions} in the list"));
            }
            now = (now + STEP).max(buffers.pop_front().expect("there is a buffer"));
            let start = now.max(*is_ready);
            buffers.push_back(start);
            *additions += 1;
            *is_ready = start + handover;
        }
        let stored = now + WORK_TILE + if work_tile.splits > 1 { SPLIT } else { 0 };
        block.0 = buffers.into_iter().fold(stored, u64::max);
    }
    // A second accumulator is written and read again like a split, which has two rows for each key.
    let [rows, keys] = trace.tile;
    let second_accumulators =
        records.keys().filter(|&&record| !(record as usize).is_multiple_of(trace.accumulators)).count();
    let adding_up = (SPLIT * (second_accumulators * rows) as u64).div_ceil((2 * keys * trace.resident_blocks) as u64);
    Ok(blocks.into_iter().map(|Reverse(end)| end).max().unwrap_or(0) + adding_up)
}

fn yardstick(trace: &BackwardTrace, heads: usize) -> u64 {
    // A key tile's splits are neighbours in the list.
    let mut pieces = Vec::new();
    let mut work_tiles = trace.work_tiles.as_slice();
    while let Some(first) = work_tiles.first() {
        let (splits, rest) = work_tiles.split_at(first.splits as usize);
        let steps: usize = splits.iter().map(|split| split.steps.len()).sum();
        pieces.extend(vec![STEP * steps.div_ceil(heads) as u64 + WORK_TILE + if heads > 1 { SPLIT } else { 0 }; heads]);
        work_tiles = rest;
    }
    busiest_longest_first(pieces, trace.resident_blocks)
}

/// With each of the [`HANDOVERS`].
pub(super) fn balances(device: &Device, specs: Specs, shape: &Shape) -> Result<[Balance; 2]> {
    let tensors = Tensors::new(device, shape)?;
    let trace = trace_backward_schedule(device, specs, &tensors.backward_call(device, shape)?)?;
    let ideal = yardstick(&trace, shape.model.heads / shape.model.kv_heads);
    Ok(HANDOVERS.map(|handover| {
        let followed = follow(&trace, handover);
        Balance {
            name: shape.to_string(),
            kernel: trace.kernel.clone(),
            busiest: followed.clone().unwrap_or(0),
            ideal,
            perfect: None,
            broken_rule: followed.err(),
        }
    }))
}
