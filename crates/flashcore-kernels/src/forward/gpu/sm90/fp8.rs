//! The configurations of `attention_sm90_fp8.cu`.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Rank, Scope};

use super::feed::Feed;
use super::launch::Sm90Params;
use super::resources::{BARRIER_BYTES, HANDOVER_BYTES, HANDOVER_STAGES, ROW_BYTES, other_registers};
use super::{MAX_HEAD_DIM, MULTIPLY_ADDS_PER_CYCLE, UNMODELLED, WITHOUT_OVERLAP, step_cycles};
use crate::forward::gpu::cost::cycles;
use crate::forward::gpu::factors::Factors;
use crate::forward::gpu::params::Params;
use crate::forward::gpu::variant::Variant;
use crate::gpu::FILES;
use crate::problem::Problem;
use crate::schedule::Tiling;

const CONSUMERS: usize = 2;
const ROWS: usize = 64 * CONSUMERS;
/// The keys of a step, widest first. A product takes 32.
const STEP_KEYS: [usize; 6] = [256, 224, 192, 128, 96, 64];
/// The floating row maximum, the rows' own scales and the last step's corrections.
const SCALING_REGISTERS: usize = 12;

#[derive(Clone, Copy)]
struct Tuning {
    suffix: &'static str,
    is_modelled: bool,
    stages: usize,
    take_turns: bool,
    overlap_softmax: bool,
    polynomial_pairs: usize,
}

const DEFAULT: Tuning =
    Tuning { suffix: "", is_modelled: true, stages: 2, take_turns: true, overlap_softmax: true, polynomial_pairs: 0 };
const MEASURED: Tuning = Tuning { is_modelled: false, ..DEFAULT };

/// At D=128 the exponentials take as long as the products, so moving some to the polynomial may well pay.
const TUNINGS: [Tuning; 6] = [
    DEFAULT,
    Tuning { suffix: "_serial", overlap_softmax: false, ..DEFAULT },
    Tuning { suffix: "_stages3", stages: 3, ..MEASURED },
    Tuning { suffix: "_free", take_turns: false, ..MEASURED },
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

/// As `Shared` in `shared.cuh` lays it out.
fn shared_bytes(problem: &Problem, tiling: &Tiling, stages: usize, query_stages: usize) -> usize {
    let head_chunks = problem.storage.head_dim.div_ceil(ROW_BYTES);
    let loaded = tiling.keys * (head_chunks + tiling.value_columns.div_ceil(ROW_BYTES));
    let transposed = tiling.keys.div_ceil(ROW_BYTES) * tiling.value_columns;
    let rows = query_stages * head_chunks * ROWS + stages * (loaded + transposed) + ROWS;
    ROW_BYTES * rows + HANDOVER_STAGES * HANDOVER_BYTES + BARRIER_BYTES * (HANDOVER_STAGES + query_stages + 3 * stages)
}

/// A `wgmma` of eight columns may read sixteen from shared memory.
const LEAST_BAND_COLUMNS: usize = 16;

/// The widest band of PV's columns that leaves a consumer within its registers.
fn band_columns(problem: &Problem, tiling: &Tiling, tuning: &Tuning, registers: usize) -> Option<usize> {
    let scores = tiling.keys / 2;
    let weights = tiling.keys / 8;
    let free = registers.checked_sub(tiling.value_columns / 2 + other_registers(problem) + SCALING_REGISTERS)?;
    if tuning.overlap_softmax {
        return (scores + weights + tiling.value_columns / 2 <= free).then_some(tiling.value_columns);
    }
    let mut bands = [1, 2, 4].into_iter().map(|bands| tiling.value_columns / bands);
    bands.find(|&band| band >= LEAST_BAND_COLUMNS && band.is_multiple_of(8) && scores.max(weights + band / 2) <= free)
}

fn variant(problem: &Problem, specs: &Specs, keys: usize, tuning: &Tuning) -> Option<Variant> {
    let storage = &problem.storage;
    let mut tiling = Tiling::new(problem, specs, [ROWS, keys], storage.value_dim.next_multiple_of(16));
    tiling.persistent = true;
    let feed = Feed::by_tma(problem, &tiling)?;
    let has_busy_producer = tiling.split_kv || storage.page_size.is_some();
    let [producer_registers, consumer_registers] = if has_busy_producer { [56, 224] } else { [40, 232] };
    let band_columns = band_columns(problem, &tiling, tuning, consumer_registers)?;
    let bytes_with = |query_stages| shared_bytes(problem, &tiling, tuning.stages, query_stages);
    let query_stages = [2, 1].into_iter().find(|&stages| bytes_with(stages) <= specs.shared_bytes)?;

    let columns = storage.head_dim.next_multiple_of(32) + tiling.value_columns;
    let products = (ROWS * keys * columns) as f64 / (2.0 * MULTIPLY_ADDS_PER_CYCLE);
    let mut cost = cycles(problem, &tiling, specs, &step_cycles(&tiling, CONSUMERS, products));
    if !tuning.is_modelled {
        cost *= UNMODELLED;
    }
    if !tuning.overlap_softmax {
        cost *= WITHOUT_OVERLAP;
    }

    let source =
        Source::new::<Sm90Params>("attention_sm90_fp8", FILES, 128 * (CONSUMERS + 1), bytes_with(query_stages));
    let source = feed
        .configure(Params::configure(source, problem, &tiling, Factors::BYTES, tuning.polynomial_pairs), &tiling)
        .set("latent", false)
        .set("stages", tuning.stages)
        .set("query_stages", query_stages)
        .set("band_columns", band_columns)
        .set("single_pass", false)
        .set("take_turns", tuning.take_turns)
        .set("overlap_softmax", tuning.overlap_softmax)
        .set("cache_hints", false)
        .set("keys_are_reused", false)
        .with_register_split(producer_registers, consumer_registers)
        .with_wgmma(Factors::BYTES.key, keys)
        .with_wgmma(Factors::BYTES.value, band_columns);
    let name = format!("sm90_attention_fp8_{ROWS}x{keys}{}", tuning.suffix);
    Some(Variant { name, rank: Rank::preferred(cost), tiling, source, launch: feed.launch() })
}
