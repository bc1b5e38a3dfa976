//! The configurations of `attention_sm90_latent.cu`.

use flashcore_runtime::cuda::Specs;

use super::column_split::{self, BLOCKS_PER_TILE, Configuration, KEYS, with_row_tables};
use super::cost::UNMODELLED;
use super::feed::Feed;
use super::layout::{ROW_BYTES, SharedLayout, tile_bytes};
use super::resources::GATHERING_REGISTERS;
use super::tunings::CONSUMER_ROWS;
use crate::forward::gpu::factors::Factors;
use crate::forward::gpu::variant::Variant;
use crate::problem::Problem;
use crate::schedule::Tiling;

const STAGES: usize = 2;
/// What a gathering thread loads at once.
const PIECE_BYTES: usize = 16;
/// A pair of blocks that gather takes half a step's later columns through the producer's registers, up to this many.
const MOST_SHARED_COLUMNS: usize = 320;
const SHARING_REGISTERS: [usize; 2] = [88, 208];

pub(super) fn variants(problem: &Problem, specs: &Specs) -> Vec<Variant> {
    if !problem.storage.latent {
        return Vec::new();
    }
    BLOCKS_PER_TILE.into_iter().filter_map(|blocks_per_tile| variant(problem, specs, blocks_per_tile)).collect()
}

fn layout(problem: &Problem, tiling: &Tiling, factors: Factors) -> SharedLayout {
    let head_dim = problem.storage.head_dim;
    let left_bytes = tile_bytes(KEYS, tiling.value_columns / 2, factors.key);
    // The weights take the last chunk, so there must be one that is no part of a value.
    let later_bytes = (tile_bytes(KEYS, head_dim, factors.key) - left_bytes).max(left_bytes + KEYS * ROW_BYTES);
    let layout = SharedLayout::default()
        .pipeline("query", 1, tile_bytes(CONSUMER_ROWS, head_dim, factors.key))
        .pipeline("key", STAGES, left_bytes)
        .pipeline("value", STAGES, later_bytes);
    with_row_tables(layout).buffer("selected_keys", STAGES * KEYS * size_of::<i32>())
}

/// Blocks that gather share only what they widen, which they load in whole pieces.
fn can_share_widening(problem: &Problem, tiling: &Tiling) -> bool {
    let storage = &problem.storage;
    let later_columns = storage.head_dim - tiling.value_columns / 2;
    storage.cache.is_8_bit() && storage.head_dim.is_multiple_of(PIECE_BYTES) && later_columns <= MOST_SHARED_COLUMNS
}

fn variant(problem: &Problem, specs: &Specs, blocks_per_tile: usize) -> Option<Variant> {
    let tiling = column_split::tiling(problem, specs, blocks_per_tile)?;
    // A narrow key would leave the second pipeline nothing to wait for.
    if problem.storage.head_dim <= tiling.value_columns / 2 {
        return None;
    }
    // There is no room for a pipeline of 8-bit values, so those are gathered and widened in place.
    let feed = Feed::for_16_bits(problem, &tiling).into_iter().find(|feed| !matches!(feed, Feed::Widened(_)))?;
    let mut preference = 1.0;
    let mut registers = GATHERING_REGISTERS;
    if blocks_per_tile > 1 {
        if feed == Feed::Gathered {
            if !can_share_widening(problem, &tiling) {
                return None;
            }
            registers = SHARING_REGISTERS;
        }
        // Unsorted tiles balance only under stream-K. There a pair saves half of the reads, which the model does not see.
        preference = if problem.is_ragged() && !tiling.split_kv { UNMODELLED } else { 1.0 / UNMODELLED };
    }
    let factors = Factors::of(&problem.storage).shared();
    let layout = layout(problem, &tiling, factors);
    let names = ["latent", "attention_sm90_latent"];
    Configuration { names, tiling, feed, factors, layout, registers, preference }.variant(problem, specs)
}
