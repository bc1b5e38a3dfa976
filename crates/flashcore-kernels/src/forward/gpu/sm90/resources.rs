//! Whether a configuration of `attention_sm90.cu` fits an SM's registers and shared memory, and how many times.

use flashcore_runtime::cuda::Specs;

use super::feed::{Feed, LoadingWarps};
use super::layout::{ROW_BYTES, SharedLayout, tile_bytes};
use super::tunings::{CONSUMER_ROWS, K_STEP, Shape, Tuning};
use crate::forward::gpu::factors::Factors;
use crate::problem::{MaskType, Problem};
use crate::schedule::Tiling;

pub(super) const WARPGROUP: usize = 128;
/// The widest head whose output fits one consumer's registers.
pub(super) const MAX_HEAD_DIM: usize = 256;
const WARP: usize = 32;

/// How `setmaxnreg` divides an SM's registers between a thread of the producer and a thread of each consumer. All but the
/// last are for two consumers.
const LIGHT_PRODUCER_REGISTERS: [usize; 2] = [40, 232];
const BUSY_PRODUCER_REGISTERS: [usize; 2] = [56, 224];
pub(super) const GATHERING_REGISTERS: [usize; 2] = [72, 216];
const THREE_CONSUMER_REGISTERS: [usize; 2] = [32, 160];
/// A widening warp holds two passes over a row. Beyond this width they need a gathering warp's registers.
const LIGHTLY_WIDENED_COLUMNS: usize = 128;
/// Each quarter of an SM has this many registers for each lane, and gives them to its warps in eights.
const REGISTERS_PER_LANE: usize = 512;
const MOST_REGISTERS: usize = 255;

/// What a consumer needs beside its accumulators: for the softmax and the pipelines alone, with a cap or ALiBi, and with
/// masks. The audit finds any spill that these let through.
const BASE_REGISTERS: usize = 32;
const ELABORATE_REGISTERS: usize = 44;
const MASK_REGISTERS: usize = 56;
/// A single pass packs its weights while most of its scores are still live.
const SINGLE_PASS_REGISTERS: usize = 16;
/// Behind a gathering producer, a kernel of three stages spills unless it has this many more.
const THIRD_STAGE_REGISTERS: usize = 16;
/// One k-step of Q as the A operand of `wgmma`.
const QUERY_STEP_REGISTERS: usize = 4;
/// What is left free beside those, for an 8-bit cache's scales, ragged lengths and stream-K.
const SERVING_REGISTERS: usize = 8;

/// The stages of 8-bit values that wait to be widened. With three, both a K and a V are in flight while a third is widened.
const LEAST_LOADED_STAGES: usize = 2;
const ENOUGH_LOADED_STAGES: usize = 3;
const MOST_LOADED_STAGES: usize = 6;
/// A row of a staged boolean mask has eight words of bits.
const MASK_BITS_ROW_BYTES: usize = 32;

/// The registers of a producer that only issues TMA copies, and of its two consumers. Stream-K and pages take more.
pub(super) fn tma_registers(problem: &Problem, tiling: &Tiling) -> [usize; 2] {
    if tiling.split_kv || problem.storage.page_size.is_some() {
        BUSY_PRODUCER_REGISTERS
    } else {
        LIGHT_PRODUCER_REGISTERS
    }
}

/// What a consumer needs beside its accumulators.
pub(super) fn other_registers(problem: &Problem) -> usize {
    if problem.scoring.has_masks() || problem.scoring.score_rule().is_some_and(|rule| rule.loads()) {
        MASK_REGISTERS
    } else if problem.scoring.is_elaborate() {
        ELABORATE_REGISTERS
    } else {
        BASE_REGISTERS
    }
}

/// The memory through which the consumers write their output: a swizzled row for each of their rows.
pub(super) fn staging_bytes(rows: usize) -> usize {
    rows * ROW_BYTES
}

/// What is asked of a block.
#[derive(Clone, Copy)]
pub(super) struct Demand<'a> {
    pub problem: &'a Problem,
    pub shape: Shape,
    pub tuning: &'a Tuning,
    pub tiling: Tiling,
    pub feed: Feed,
    /// Whether the producer stages the dense mask: `staged_mask.cuh`.
    pub stages_mask: bool,
}

/// The choices that trade shared memory for overlap.
#[derive(Clone, Copy)]
pub(super) struct Buffers {
    /// A second stage lets the next tile's Q arrive during this tile.
    pub query_stages: usize,
    /// Whether the output goes through Q's stage, which is then held until the tile's end.
    pub output_in_queries: bool,
    loaded_stages: usize,
}

pub(super) struct Resources {
    pub threads: usize,
    pub loading_warps: LoadingWarps,
    /// For each of the producer's threads, and each of the consumers'.
    pub registers: [usize; 2],
    /// The k-steps of Q that a consumer holds in registers.
    pub held_query_steps: usize,
    pub blocks_per_sm: usize,
    pub buffers: Buffers,
    pub layout: SharedLayout,
}

impl Demand<'_> {
    /// `None` if it does not fit.
    pub fn resources(&self, specs: &Specs) -> Option<Resources> {
        let registers = self.registers()?;
        let needed = self.needed_registers();
        if needed > registers[1] {
            return None;
        }
        let threads = self.threads();
        let registers_with = |blocks: usize| REGISTERS_PER_LANE / (blocks * threads / WARP).div_ceil(4) / 8 * 8;
        let fits = |buffers: Buffers, blocks: usize| {
            let bytes = self.layout(buffers).bytes();
            bytes <= specs.shared_bytes && specs.blocks_that_fit(bytes) >= blocks
        };
        let (blocks_per_sm, mut buffers) = (1..=self.useful_blocks())
            .rev()
            .filter(|&blocks| blocks == 1 || needed <= registers_with(blocks))
            .find_map(|blocks| Some((blocks, self.buffers().find(|&buffers| fits(buffers, blocks))?)))?;
        // Decoding gains from every further byte in flight.
        while (ENOUGH_LOADED_STAGES..MOST_LOADED_STAGES).contains(&buffers.loaded_stages)
            && fits(Buffers { loaded_stages: buffers.loaded_stages + 1, ..buffers }, blocks_per_sm)
        {
            buffers.loaded_stages += 1;
        }
        let loading_warps = self.loading_warps();
        let held_query_steps = self.held_query_steps(registers[1] - needed);
        let layout = self.layout(buffers);
        Some(Resources { threads, loading_warps, registers, held_query_steps, blocks_per_sm, buffers, layout })
    }

    /// Two consumers that read Q from shared memory at every step leave too little of its bandwidth for widening.
    fn held_query_steps(&self, spare_registers: usize) -> usize {
        if !matches!(self.feed, Feed::Widened(_)) || self.shape.consumers == 1 {
            return 0;
        }
        let with_room = spare_registers.saturating_sub(SERVING_REGISTERS) / QUERY_STEP_REGISTERS;
        with_room.min(self.query_steps())
    }

    fn query_steps(&self) -> usize {
        self.problem.storage.head_dim.div_ceil(K_STEP)
    }

    fn registers(&self) -> Option<[usize; 2]> {
        let of_tma = tma_registers(self.problem, &self.tiling);
        let widest = self.problem.storage.head_dim.max(self.tiling.value_columns);
        // A widening producer is at the edge of its smaller budget, so it gets the larger where that costs nothing.
        let holding_queries = SERVING_REGISTERS + QUERY_STEP_REGISTERS * self.query_steps();
        let has_registers_to_spare = self.needed_registers() + holding_queries <= GATHERING_REGISTERS[1];
        match (self.shape.consumers, self.feed) {
            (1, _) => Some([MOST_REGISTERS; 2]),
            (2, Feed::Tma(_)) => Some(of_tma),
            (2, Feed::Widened(_)) if widest <= LIGHTLY_WIDENED_COLUMNS && !has_registers_to_spare => {
                Some(BUSY_PRODUCER_REGISTERS)
            }
            (2, Feed::Widened(_) | Feed::Gathered) => Some(GATHERING_REGISTERS),
            (_, Feed::Tma(_)) if of_tma == LIGHT_PRODUCER_REGISTERS && !self.tiling.sorts => {
                Some(THREE_CONSUMER_REGISTERS)
            }
            _ => None,
        }
    }

    fn needed_registers(&self) -> usize {
        let scores = self.shape.keys / 2;
        let weights = self.shape.keys / 4;
        let output = self.tiling.value_columns / 2;
        let accumulators = if self.tuning.single_pass {
            scores.max(weights + output) + SINGLE_PASS_REGISTERS
        } else if self.tuning.overlap_softmax {
            scores + weights + output
        } else {
            scores + output
        };
        let has_third_stage = self.feed == Feed::Gathered && self.tuning.stages > 2;
        accumulators + other_registers(self.problem) + if has_third_stage { THIRD_STAGE_REGISTERS } else { 0 }
    }

    /// Small pages take many copies a step, which two warps issue side by side. A block with one consumer has room for
    /// only two producer warps if two such blocks are to share an SM, and a staged mask needs one of those.
    fn loading_warps(&self) -> LoadingWarps {
        let has_many_boxes =
            matches!(self.feed, Feed::Tma(keys) if keys < self.tiling.keys / self.tiling.cluster_size());
        let has_room = !self.tuning.single_pass && (self.shape.consumers > 1 || !self.stages_mask);
        if has_many_boxes && has_room { LoadingWarps::Two } else { LoadingWarps::One }
    }

    /// `setmaxnreg` moves registers between whole warpgroups, but a block with one consumer does not use it.
    fn threads(&self) -> usize {
        let mut producer_threads = WARPGROUP;
        if self.shape.consumers == 1 && self.feed.is_tma() {
            producer_threads = WARP * (self.loading_warps() as usize + usize::from(self.stages_mask));
        }
        WARPGROUP * self.shape.consumers + producer_threads
    }

    fn useful_blocks(&self) -> usize {
        match self.shape.consumers {
            1 if self.feed.is_tma() && self.tuning.single_pass => 3,
            1 if self.feed.is_tma() => 2,
            _ => 1,
        }
    }

    /// All choices, the best first.
    fn buffers(&self) -> impl Iterator<Item = Buffers> {
        let loaded_stages: &[usize] =
            if matches!(self.feed, Feed::Widened(_)) { &[ENOUGH_LOADED_STAGES, LEAST_LOADED_STAGES] } else { &[0] };
        let query_stages: &[usize] = if self.tuning.persistent { &[2, 1] } else { &[1] };
        loaded_stages.iter().flat_map(move |&loaded_stages| {
            query_stages.iter().flat_map(move |&query_stages| {
                [false, true].map(|output_in_queries| Buffers { query_stages, output_in_queries, loaded_stages })
            })
        })
    }

    /// The distance between the rows that the producer copies of a mask. It leaves room for a row's skew, and is an odd
    /// multiple of what one access reads of a row, so that neighbouring rows fall in different banks.
    pub fn mask_row_bytes(&self) -> usize {
        const PIECE_BYTES: usize = 16;
        /// A row's four lanes read two entries each.
        const ENTRIES_PER_ACCESS: usize = 8;
        let entry_bytes = self.problem.scoring.mask.map_or(1, |mask| mask.dtype().size());
        let access_bytes = PIECE_BYTES.max(ENTRIES_PER_ACCESS * entry_bytes);
        ((self.tiling.keys * entry_bytes / access_bytes + 1) | 1) * access_bytes
    }

    fn layout(&self, buffers: Buffers) -> SharedLayout {
        let Tiling { rows, keys, value_columns, .. } = self.tiling;
        let storage = &self.problem.storage;
        let factors = Factors::of(storage);
        let mask_stages = if self.stages_mask { self.shape.consumers } else { 0 };
        let copied_bytes = CONSUMER_ROWS * self.mask_row_bytes();
        // A bias is copied straight into its stage, and booleans are packed into theirs.
        let [mask_bytes, copied_mask_bytes] = match self.problem.scoring.mask {
            Some(MaskType::Boolean) => [CONSUMER_ROWS * MASK_BITS_ROW_BYTES, copied_bytes],
            _ => [copied_bytes, 0],
        };
        SharedLayout::default()
            .pipeline("query", buffers.query_stages, tile_bytes(rows, storage.head_dim, factors.key))
            .pipeline("key", self.tuning.stages, tile_bytes(keys, storage.head_dim, factors.key))
            .pipeline("value", self.tuning.stages, tile_bytes(keys, value_columns, factors.value))
            .pipeline(
                "loaded",
                buffers.loaded_stages,
                tile_bytes(keys, storage.head_dim.max(value_columns), storage.cache),
            )
            .buffer("staging", if buffers.output_in_queries { 0 } else { staging_bytes(rows) })
            .pipeline("mask", mask_stages, mask_bytes)
            .buffer("copied_mask", mask_stages * copied_mask_bytes)
    }
}
