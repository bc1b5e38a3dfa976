//! The configurations of `attention_sm90_latent.cu`.

use flashcore_runtime::Rank;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;

use super::feed::Feed;
use super::launch::Sm90Params;
use super::resources::{BARRIER_BYTES, HANDOVER_BYTES, HANDOVER_STAGES, ROW_BYTES};
use super::{MULTIPLY_ADDS_PER_CYCLE, STEP_LATENCY, UNMODELLED};
use crate::forward::gpu::cost::{StepCycles, cycles};
use crate::forward::gpu::factors::Factors;
use crate::forward::gpu::params::Params;
use crate::forward::gpu::variant::Variant;
use crate::gpu::FILES;
use crate::problem::Problem;
use crate::schedule::Tiling;

const BLOCK_ROWS: usize = 64;
const KEYS: usize = 64;
const STAGES: usize = 2;
/// Two consumers and the producer.
const THREADS: usize = 3 * 128;
/// Each consumer accumulates half of them.
const MOST_VALUE_COLUMNS: usize = 512;
/// The size of an `Exchange`.
const EXCHANGE_BYTES: usize = 2560;
/// For the producer's threads and the consumers'.
const REGISTERS: [usize; 2] = [72, 216];

pub(super) fn variants(problem: &Problem, specs: &Specs) -> Vec<Variant> {
    [1, 2].into_iter().filter_map(|blocks_per_tile| variant(problem, specs, blocks_per_tile)).collect()
}

/// As `Shared` in `shared.cuh` lays it out.
fn shared_bytes(head_chunks: usize, value_chunks: usize) -> usize {
    let rows = head_chunks * BLOCK_ROWS + STAGES * KEYS * head_chunks.max(value_chunks + 1);
    let stages = HANDOVER_STAGES + 1 + 2 * STAGES;
    ROW_BYTES * rows + EXCHANGE_BYTES + HANDOVER_STAGES * HANDOVER_BYTES + BARRIER_BYTES * stages
}

fn variant(problem: &Problem, specs: &Specs, blocks_per_tile: usize) -> Option<Variant> {
    let storage = &problem.storage;
    let value_columns = storage.value_dim.next_multiple_of(128);
    let shared_bytes = shared_bytes(storage.head_dim.div_ceil(64), value_columns / 64);
    // A narrow key would leave the second pipeline nothing to wait for.
    let is_wide = storage.head_dim > value_columns / 2;
    if !storage.latent || !is_wide || value_columns > MOST_VALUE_COLUMNS || shared_bytes > specs.shared_bytes {
        return None;
    }
    let mut tiling = Tiling::new(problem, specs, [blocks_per_tile * BLOCK_ROWS, KEYS], value_columns);
    tiling.persistent = true;
    tiling.column_slices = 2;
    tiling.blocks_per_tile = blocks_per_tile;
    let feed = Feed::for_16_bits(problem, &tiling)?;
    if blocks_per_tile > 1 {
        // Both blocks must find the same tiles, which tickets would not give them, and each needs one box of Q.
        let boxes_fit = BLOCK_ROWS.is_multiple_of(tiling.packed_heads) || tiling.packed_heads == tiling.rows;
        let has_rows = problem.sizes.query_rows * problem.group() > BLOCK_ROWS;
        if feed == Feed::Gathered || !boxes_fit || !has_rows || problem.scoring.has_masks() || problem.batch_invariant {
            return None;
        }
        tiling.sorts = false;
    }

    let factors = Factors::of(storage).shared();
    let columns = storage.head_dim.next_multiple_of(16) + value_columns;
    let step = (BLOCK_ROWS * KEYS * columns) as f64 / MULTIPLY_ADDS_PER_CYCLE + STEP_LATENCY;
    let step = feed.cycles(problem, &tiling, factors, STAGES, step);
    let mut cost = cycles(problem, &tiling, specs, &StepCycles { alone: step, among_others: step });
    // Unsorted tiles balance only as a stream. There a pair saves half of the reads, which the model does not see.
    if blocks_per_tile > 1 {
        cost *= if problem.is_ragged() && !tiling.split_kv { UNMODELLED } else { 1.0 / UNMODELLED };
    }

    let source = Source::new::<Sm90Params>("attention_sm90_latent", FILES, THREADS, shared_bytes);
    let source = feed
        .configure(Params::configure(source, problem, &tiling, factors, 0), &tiling)
        .set("latent", true)
        .set("stages", STAGES)
        .set("query_stages", 1)
        .set("single_pass", false)
        .set("cache_hints", false)
        .set("keys_are_reused", false)
        .with_register_split(REGISTERS[0], REGISTERS[1])
        .with_wgmma(factors.key, KEYS)
        .with_wgmma(factors.value, value_columns / 2);
    let name = format!("sm90_attention_latent_{}x{KEYS}{}", tiling.rows, feed.suffix());
    Some(Variant { name, rank: Rank::preferred(cost), tiling, source, launch: feed.launch() })
}
