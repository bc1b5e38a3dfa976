//! The configurations of `attention_sm80.cu`.

use flashcore_runtime::compile::{Source, Target};
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Float, Rank, Scope, Tier};

use super::cost::{StepCycles, cycles};
use super::factors::Factors;
use super::params::Params;
use super::variant::Variant;
use crate::gpu::FILES;
use crate::problem::{Access, Problem};
use crate::schedule::Tiling;

#[derive(Clone, Copy)]
struct Shape {
    warps: usize,
    rows: usize,
    keys: usize,
}

const fn shape(warps: usize, rows: usize, keys: usize) -> Shape {
    Shape { warps, rows, keys }
}

/// Widest first. Those with 32 rows a warp use each fragment of K and V twice.
const SHAPES: [Shape; 7] = [
    shape(4, 128, 64),
    shape(4, 128, 32),
    shape(4, 64, 128),
    shape(4, 64, 64),
    shape(4, 64, 32),
    shape(4, 64, 16),
    shape(2, 32, 16),
];
/// The narrow tiles are there for wide heads, and only slow others down, so a problem gets the first few that fit.
const DEFAULT_SHAPES: usize = 4;
const TUNABLE_SHAPES: usize = 5;

/// Wider values are cut into slices, each of which computes the scores again.
const MAX_VALUE_COLUMNS: usize = 256;
/// The registers of a thread that accumulators may take without spills.
const ACCUMULATOR_REGISTERS: usize = 176;
/// What masks or copies by element take from those, and what pages or widening alone do.
const ADDRESS_REGISTERS: usize = 48;
const COPY_REGISTERS: usize = 32;
/// After Hopper, ptxas needs more for the same source, and would spill 128x32 tiles at D=128.
const BLACKWELL_REGISTERS: usize = 24;
/// More blocks would leave each too few registers.
const MOST_BLOCKS_PER_SM: usize = 2;
/// `scheduler_bytes` in `tile_loop.cuh`.
pub(super) const SCHEDULER_BYTES: usize = 128;

/// An SM's tensor cores do this many multiply-adds a cycle through `mma.sync`.
pub(super) const MULTIPLY_ADDS_PER_CYCLE: f64 = 1024.0;
/// `ldmatrix` takes this share of the products' issue slots again, if each fragment is used once.
const FRAGMENT_LOADS: f64 = 0.5;
pub(super) const SCORES_PER_CYCLE: f64 = 12.0;
/// An SM widens this many 8-bit values a cycle, on their way through shared memory.
const WIDENED_PER_CYCLE: f64 = 32.0;
/// A step's two barriers and its waits for copies.
const STEP_LATENCY: f64 = 300.0;
/// A second block on the SM hides this much of the first one's stalls.
const OVERLAP_OF_BLOCKS: f64 = 0.25;
const FIRST_BLACKWELL: Target = Target(100);

pub(super) fn variants(problem: &Problem, specs: &Specs, scope: Scope) -> Vec<Variant> {
    if problem.storage.query == Float::F32.into() || problem.selected_keys.is_some() {
        return Vec::new();
    }
    let wanted = if scope == Scope::All { TUNABLE_SHAPES } else { DEFAULT_SHAPES };
    SHAPES.iter().filter_map(|&shape| variant(problem, specs, shape)).take(wanted).collect()
}

fn variant(problem: &Problem, specs: &Specs, Shape { warps, rows, keys }: Shape) -> Option<Variant> {
    let storage = &problem.storage;
    let is_aligned = problem.access >= Access::Aligned;
    let row_groups = rows / warps / 16;
    let slices = storage.value_dim.div_ceil(MAX_VALUE_COLUMNS);
    let value_columns = storage.value_dim.div_ceil(slices).next_multiple_of(16);
    let mut tiling = Tiling::new(problem, specs, [rows, keys], value_columns);

    let mut registers = row_groups * (keys + value_columns) / 2;
    if problem.scoring.is_elaborate() || !is_aligned {
        registers += ADDRESS_REGISTERS;
    } else if storage.page_size.is_some() || storage.cache.is_8_bit() {
        registers += COPY_REGISTERS;
    } else if specs.target.0 >= FIRST_BLACKWELL.0 {
        registers += BLACKWELL_REGISTERS;
    }
    // The narrowest tiles have fragments to spare, and are all that is left for the widest values.
    let has_registers = registers <= ACCUMULATOR_REGISTERS || keys <= 16;
    let chunk_rows = storage.head_dim.div_ceil(64) * (rows + keys) + value_columns.div_ceil(64) * keys;
    let shared_bytes = 128 * chunk_rows + if tiling.split_kv { SCHEDULER_BYTES } else { 0 };
    if !has_registers || shared_bytes > specs.shared_bytes {
        return None;
    }
    tiling.blocks_per_sm = specs.blocks_that_fit(shared_bytes).min(MOST_BLOCKS_PER_SM);

    let scores = (rows * keys) as f64;
    let products = scores * (storage.head_dim.next_multiple_of(16) + value_columns) as f64 / MULTIPLY_ADDS_PER_CYCLE;
    // Each warp issues to one of the SM's four tensor cores.
    let issue = products * (1.0 + FRAGMENT_LOADS / row_groups as f64) * (4 / warps) as f64;
    let widened = if storage.cache.is_8_bit() { keys * (storage.head_dim + value_columns) } else { 0 };
    let alone = issue + scores / SCORES_PER_CYCLE + widened as f64 / WIDENED_PER_CYCLE + STEP_LATENCY;
    let among_others = if tiling.blocks_per_sm > 1 { (1.0 - OVERLAP_OF_BLOCKS) * alone } else { alone };

    let source = Source::new::<Params>("attention_sm80", FILES, 32 * warps, shared_bytes);
    let source = Params::configure(source, problem, &tiling, Factors::of(storage), 0).set("aligned", is_aligned);
    let cost = cycles(problem, &tiling, specs, &StepCycles { alone, among_others });
    let rank = Rank { tier: Tier::of_mma_sync(specs.target), cost };
    Some(Variant::plain(format!("sm80_attention_{rows}x{keys}"), rank, tiling, source))
}
