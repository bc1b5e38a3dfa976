//! Follows the backward pass's schedule for a shape: its tickets, its cuts, and each step's wait for its turn.
//!
//! The yardstick is a kernel that gives each query head's key tiles a block, deals them longest first, and adds to dQ, dK
//! and dV in any order, so that it never waits. Grouped heads then add up their dK and dV in f32, as parts do.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use anyhow::Result;
use flashcore_api::Device;
use flashcore_kernels::{BackwardWalk, walk_backward_schedule};
use flashcore_runtime::cuda::Specs;

use super::attention::Tensors;
use super::balance::{Balance, busiest_longest_first};
use super::shapes::Shape;

/// Work is counted in quarters of a step. The others are assumed: no GPU has measured them.
const STEP: u64 = 4;
/// From a step's turn to the next key tile's: the sums' way to L2, and the count's.
const HANDOVER: u64 = 3;
/// A unit's first loads and its stores.
const UNIT: u64 = 4;
/// A part's f32 values, written and read again.
const PART: u64 = 4;

/// When the last block ends; or the rule that the turns break.
fn follow(walk: &BackwardWalk) -> Result<u64, String> {
    let mut blocks = BinaryHeap::from(vec![Reverse(0); walk.resident_blocks]);
    // For each record: the turns that it has had, and when the next may start.
    let mut records: HashMap<u32, (u32, u64)> = HashMap::new();
    for unit in &walk.work_list {
        let mut block = blocks.peek_mut().expect("there is a block");
        let mut now = block.0;
        // A block has one buffer for its sums, so it can be one step ahead of its turn.
        let mut buffer_is_free = now;
        for &[record, turn] in &unit.steps {
            let (turns, is_ready) = records.entry(record).or_default();
            if turn != *turns {
                return Err(format!("record {record} gets turn {turn} after {turns} tickets"));
            }
            now = (now + STEP).max(buffer_is_free);
            buffer_is_free = now.max(*is_ready);
            *turns += 1;
            *is_ready = buffer_is_free + HANDOVER;
        }
        block.0 = (now + UNIT + if unit.parts > 1 { PART } else { 0 }).max(buffer_is_free);
    }
    Ok(blocks.into_iter().map(|Reverse(end)| end).max().unwrap_or(0))
}

fn yardstick(walk: &BackwardWalk, heads: usize) -> u64 {
    // A tile's parts are neighbours in the list.
    let mut pieces = Vec::new();
    let mut units = walk.work_list.as_slice();
    while let Some(first) = units.first() {
        let (tile, rest) = units.split_at(first.parts as usize);
        let steps: usize = tile.iter().map(|part| part.steps.len()).sum();
        pieces.extend(vec![STEP * steps.div_ceil(heads) as u64 + UNIT + if heads > 1 { PART } else { 0 }; heads]);
        units = rest;
    }
    busiest_longest_first(pieces, walk.resident_blocks)
}

pub(super) fn balance(device: &Device, specs: Specs, shape: &Shape) -> Result<Balance> {
    let tensors = Tensors::new(device, shape)?;
    let walk = walk_backward_schedule(device, specs, &tensors.backward_call(device, shape)?)?;
    let followed = follow(&walk);
    Ok(Balance {
        name: shape.to_string(),
        busiest: followed.clone().unwrap_or(0),
        ideal: yardstick(&walk, shape.model.heads / shape.model.kv_heads),
        perfect: None,
        kernel: walk.kernel,
        broken_rule: followed.err(),
    })
}
