//! The configurations of `attention_sm90_wide.cu`.

use flashcore_runtime::cuda::Specs;

use super::column_split::{self, BLOCKS_PER_TILE, Configuration, KEYS, with_row_tables};
use super::feed::Feed;
use super::layout::{SharedLayout, tile_bytes};
use super::resources::{MAX_HEAD_DIM, tma_registers};
use super::tunings::CONSUMER_ROWS;
use crate::forward::gpu::factors::Factors;
use crate::forward::gpu::variant::Variant;
use crate::problem::Problem;
use crate::schedule::Tiling;

/// The columns in a stage of K.
const PART_COLUMNS: usize = 128;
/// Two stages of K are in use at once, so a third is the first that can load meanwhile.
const LEAST_KEY_STAGES: usize = 3;
/// A block alone needs 64 bytes a cycle from L2 at D=512, which is more than L2 gives every SM. A pair needs half of that.
const WITH_MULTICAST: f64 = 0.75;

pub(super) fn variants(problem: &Problem, specs: &Specs) -> Vec<Variant> {
    let storage = &problem.storage;
    if storage.latent || storage.head_dim.max(storage.value_dim) <= MAX_HEAD_DIM {
        return Vec::new();
    }
    BLOCKS_PER_TILE.into_iter().filter_map(|blocks_per_tile| variant(problem, specs, blocks_per_tile)).collect()
}

fn layout(
    problem: &Problem,
    tiling: &Tiling,
    factors: Factors,
    [key_stages, value_stages]: [usize; 2],
) -> SharedLayout {
    let layout = SharedLayout::default()
        .pipeline("query", 1, tile_bytes(CONSUMER_ROWS, problem.storage.head_dim, factors.key))
        .pipeline("key", key_stages, tile_bytes(KEYS, PART_COLUMNS, factors.key))
        .pipeline("value", value_stages, tile_bytes(KEYS, tiling.value_columns / 2, factors.value))
        .pipeline("weights", 1, tile_bytes(CONSUMER_ROWS, KEYS, factors.value));
    with_row_tables(layout)
}

/// The stages of K and V, most first: up to two steps of each, and two of V only beside more than one of K.
fn stage_counts(problem: &Problem) -> impl Iterator<Item = [usize; 2]> {
    let parts = problem.storage.head_dim.div_ceil(PART_COLUMNS);
    let with_values = move |least: usize, value_stages: usize| {
        (least.max(LEAST_KEY_STAGES)..=(2 * parts).max(LEAST_KEY_STAGES)).rev().map(move |keys| [keys, value_stages])
    };
    with_values(parts + 1, 4).chain(with_values(0, 2))
}

fn variant(problem: &Problem, specs: &Specs, blocks_per_tile: usize) -> Option<Variant> {
    let tiling = column_split::tiling(problem, specs, blocks_per_tile)?;
    let feed = Feed::for_16_bits(problem, &tiling).into_iter().find(|feed| feed.is_tma())?;
    let factors = Factors::of(&problem.storage);
    let mut layouts = stage_counts(problem).map(|stages| layout(problem, &tiling, factors, stages));
    Configuration {
        names: ["wide", "attention_sm90_wide"],
        tiling,
        feed,
        factors,
        layout: layouts.find(|layout| layout.bytes() <= specs.shared_bytes)?,
        registers: tma_registers(problem, &tiling),
        preference: if blocks_per_tile > 1 { WITH_MULTICAST } else { 1.0 },
    }
    .variant(problem, specs)
}
