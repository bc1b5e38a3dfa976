//! The configurations of `attention_sm90_fp8.cu`.

use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Rank, Scope};

use super::cost::{MULTIPLY_ADDS_PER_CYCLE, UNMODELLED, WITHOUT_OVERLAP, step_cycles};
use super::feed::{Feed, LoadingWarps, with_plain_loads};
use super::layout::{SharedLayout, tile_bytes};
use super::resources::{MAX_HEAD_DIM, WARPGROUP, other_registers, staging_bytes, tma_registers};
use super::tunings::CONSUMER_ROWS;
use crate::forward::gpu::cost::cycles;
use crate::forward::gpu::factors::Factors;
use crate::forward::gpu::params::Params;
use crate::forward::gpu::variant::Variant;
use crate::problem::Problem;
use crate::schedule::Tiling;

const CONSUMERS: usize = 2;
const ROWS: usize = CONSUMER_ROWS * CONSUMERS;
/// The keys of a step, widest first. A product takes 32, and more than 192 would not fit
/// a transposing warp's registers.
const STEP_KEYS: [usize; 5] = [192, 160, 128, 96, 64];
/// The floating row maximum, the rows' own scales and the last step's corrections.
const SCALING_REGISTERS: usize = 4;

#[derive(Clone, Copy)]
struct Tuning {
    suffix: &'static str,
    is_modelled: bool,
    stages: usize,
    ping_pong: bool,
    overlap_softmax: bool,
    polynomial_pairs: usize,
}

const DEFAULT: Tuning =
    Tuning { suffix: "", is_modelled: true, stages: 2, ping_pong: true, overlap_softmax: true, polynomial_pairs: 0 };
const MEASURED: Tuning = Tuning { is_modelled: false, ..DEFAULT };

/// At D=128 the exponentials take as long as the products, so moving some to the polynomial may well pay.
const TUNINGS: [Tuning; 6] = [
    DEFAULT,
    Tuning { suffix: "_serial", overlap_softmax: false, ..DEFAULT },
    Tuning { suffix: "_stages3", stages: 3, ..MEASURED },
    Tuning { suffix: "_free", ping_pong: false, ..MEASURED },
    Tuning { suffix: "_poly1", polynomial_pairs: 1, ..MEASURED },
    Tuning { suffix: "_poly2", polynomial_pairs: 2, ..MEASURED },
];

/// Each tuning, with the widest step that it has room for.
pub(super) fn variants(problem: &Problem, specs: &Specs, scope: Scope) -> Vec<Variant> {
    let storage = &problem.storage;
    let types = [storage.query, storage.cache];
    if types != [Factors::BYTES.key; 2] || storage.head_dim.max(storage.value_dim) > MAX_HEAD_DIM {
        return Vec::new();
    }
    let widest = |tuning: &Tuning| STEP_KEYS.iter().find_map(|&keys| variant(problem, specs, keys, tuning));
    TUNINGS.iter().filter(|tuning| tuning.is_modelled || scope == Scope::All).filter_map(widest).collect()
}

fn layout(problem: &Problem, tiling: &Tiling, stages: usize, query_stages: usize) -> SharedLayout {
    let Tiling { keys, value_columns, .. } = *tiling;
    let bytes = |rows, columns| tile_bytes(rows, columns, Factors::BYTES.key);
    SharedLayout::default()
        .pipeline("query", query_stages, bytes(ROWS, problem.storage.head_dim))
        .pipeline("key", stages, bytes(keys, problem.storage.head_dim))
        .pipeline("loaded", stages, bytes(keys, value_columns))
        .pipeline("value", stages, bytes(value_columns, keys))
        .buffer("staging", staging_bytes(ROWS))
}

/// A `wgmma` of eight columns may read sixteen from shared memory.
const LEAST_BAND_COLUMNS: usize = 16;

/// The widest band of PV's columns that leaves a consumer within its registers.
fn band_columns(problem: &Problem, tiling: &Tiling, tuning: &Tuning, registers: usize) -> Option<usize> {
    let scores = tiling.keys / 2;
    let weights = tiling.keys / 8;
    let free = registers.checked_sub(tiling.value_columns / 2 + other_registers(problem) + SCALING_REGISTERS)?;
    // Only the last band can run beside the softmax, so an overlapping kernel has few.
    let band_counts: &[usize] = if tuning.overlap_softmax { &[1, 2] } else { &[1, 2, 4] };
    let widths = band_counts.iter().map(|bands| tiling.value_columns / bands);
    let mut bands = widths.filter(|&band| band >= LEAST_BAND_COLUMNS && band.is_multiple_of(8));
    if tuning.overlap_softmax {
        return bands.find(|band| scores + weights + band / 2 <= free);
    }
    // ptxas likes to add the last band to O while the next QK^T runs. With no room for that, the narrowest is safest.
    let beside_scores = bands.clone().find(|band| scores + band / 2 <= free);
    beside_scores.or(bands.next_back().filter(|band| scores.max(weights + band / 2) <= free))
}

fn variant(problem: &Problem, specs: &Specs, keys: usize, tuning: &Tuning) -> Option<Variant> {
    let storage = &problem.storage;
    let mut tiling = Tiling::new(problem, specs, [ROWS, keys], storage.value_dim.next_multiple_of(16));
    tiling.persistent = true;
    let feed = Feed::by_tma(problem, &tiling)?;
    let [producer_registers, consumer_registers] = tma_registers(problem, &tiling);
    let band_columns = band_columns(problem, &tiling, tuning, consumer_registers)?;
    let mut layouts = [2, 1].into_iter().map(|query_stages| layout(problem, &tiling, tuning.stages, query_stages));
    let layout = layouts.find(|layout| layout.bytes() <= specs.shared_bytes)?;

    let columns = storage.head_dim.next_multiple_of(32) + tiling.value_columns;
    let products = (ROWS * keys * columns) as f64 / (2.0 * MULTIPLY_ADDS_PER_CYCLE);
    let mut cost = cycles(problem, &tiling, specs, &step_cycles(&tiling, CONSUMERS, products));
    if !tuning.is_modelled {
        cost *= UNMODELLED;
    }
    if !tuning.overlap_softmax {
        cost *= WITHOUT_OVERLAP;
    }

    let source = layout.source("attention_sm90_fp8", WARPGROUP * (CONSUMERS + 1));
    let source = Params::configure(source, problem, &tiling, Factors::BYTES, tuning.polynomial_pairs);
    let source = with_plain_loads(feed.configure(source, &tiling, LoadingWarps::One))
        .set("band_columns", band_columns)
        .set("ping_pong", tuning.ping_pong)
        .set("overlap_softmax", tuning.overlap_softmax)
        .with_register_split(producer_registers, consumer_registers)
        .with_wgmma(Factors::BYTES.key, keys)
        .with_wgmma(Factors::BYTES.value, band_columns);
    let name = format!("sm90_attention_fp8_{ROWS}x{keys}{}", tuning.suffix);
    Some(Variant { name, rank: Rank::preferred(cost), tiling, source, launch: feed.launch() })
}
