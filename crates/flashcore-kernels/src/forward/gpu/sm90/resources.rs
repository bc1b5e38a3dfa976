//! Whether a configuration of `attention_sm90.cu` fits an SM's registers and shared memory, and how many times.

use flashcore_runtime::cuda::Specs;

use super::feed::Feed;
use super::tunings::{Shape, Tuning};
use crate::problem::Problem;
use crate::schedule::Tiling;

/// `handover_stages` and the size of a `Handover`, in `shared.cuh`.
pub(super) const HANDOVER_STAGES: usize = 3;
pub(super) const HANDOVER_BYTES: usize = 80;
/// A row of a swizzled chunk, and a row of a warp's staging memory.
pub(super) const ROW_BYTES: usize = 128;
/// A stage's two barriers.
pub(super) const BARRIER_BYTES: usize = 16;

/// What a consumer needs beside its accumulators: for the softmax and the rings alone, with a cap or ALiBi, and with
/// masks. The audit finds any spill that these let through.
const BASE_REGISTERS: usize = 32;
const ELABORATE_REGISTERS: usize = 44;
const MASK_REGISTERS: usize = 56;
/// A single pass packs its weights while most of its scores are still live.
const SINGLE_PASS_REGISTERS: usize = 16;
/// What a thread of a five-warp block can have when one, two or three of them share an SM's four quarters.
const LONE_CONSUMER_REGISTERS: [usize; 3] = [255, 168, 128];

pub(super) struct Resources {
    pub threads: usize,
    pub producer_registers: usize,
    pub consumer_registers: usize,
    pub blocks_per_sm: usize,
    pub query_stages: usize,
    pub shared_bytes: usize,
}

impl Resources {
    pub fn new(
        problem: &Problem,
        specs: &Specs,
        shape: Shape,
        tuning: &Tuning,
        tiling: &Tiling,
        feed: Feed,
    ) -> Option<Self> {
        let needed = needed_registers(problem, shape, tuning, tiling.value_columns);
        // The splits add up to the SM's registers. A producer that walks a stream or follows pages needs most.
        let has_busy_producer = tiling.split_kv || problem.storage.page_size.is_some();
        let gathers = feed == Feed::Gathered;
        let [producer_registers, consumer_registers] = match shape.consumers {
            3 if gathers => return None,
            2 if gathers => [72, 216],
            3 if has_busy_producer || tiling.sorts => return None,
            3 => [32, 160],
            2 if has_busy_producer => [56, 224],
            2 => [40, 232],
            _ => [LONE_CONSUMER_REGISTERS[0]; 2],
        };
        let bytes_with = |query_stages| shared_bytes(problem, shape, tuning, tiling.value_columns, query_stages);
        if needed > consumer_registers || bytes_with(1) > specs.shared_bytes {
            return None;
        }
        let mut blocks_per_sm = 1;
        if shape.consumers == 1 && !gathers {
            let by_registers = LONE_CONSUMER_REGISTERS.iter().filter(|&&most| needed <= most).count();
            let useful = if tuning.single_pass { 3 } else { 2 };
            blocks_per_sm = by_registers.min(useful).min(specs.blocks_that_fit(bytes_with(1)));
        }
        // A second stage lets the next tile's Q arrive during this one.
        let query_stages =
            if tuning.persistent && specs.blocks_that_fit(bytes_with(2)) >= blocks_per_sm { 2 } else { 1 };
        let producer_threads = if shape.consumers == 1 && !gathers { 32 } else { 128 };
        Some(Self {
            threads: 128 * shape.consumers + producer_threads,
            producer_registers,
            consumer_registers,
            blocks_per_sm,
            query_stages,
            shared_bytes: bytes_with(query_stages),
        })
    }
}

fn needed_registers(problem: &Problem, shape: Shape, tuning: &Tuning, value_columns: usize) -> usize {
    let scores = shape.keys / 2;
    let weights = shape.keys / 4;
    let output = value_columns / 2;
    let accumulators = if tuning.single_pass {
        scores.max(weights + output) + SINGLE_PASS_REGISTERS
    } else if tuning.overlap_softmax {
        scores + weights + output
    } else {
        scores + output
    };
    accumulators + other_registers(problem)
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

/// As `Shared` in `shared.cuh` lays it out.
fn shared_bytes(problem: &Problem, shape: Shape, tuning: &Tuning, value_columns: usize, query_stages: usize) -> usize {
    let head_chunks = problem.storage.head_dim.div_ceil(64);
    let queries = query_stages * head_chunks * shape.rows();
    let keys_and_values = tuning.stages * shape.keys * (head_chunks + value_columns.div_ceil(64));
    let staging = shape.rows();
    let stages = HANDOVER_STAGES + query_stages + 2 * tuning.stages;
    ROW_BYTES * (queries + keys_and_values + staging) + HANDOVER_STAGES * HANDOVER_BYTES + BARRIER_BYTES * stages
}
