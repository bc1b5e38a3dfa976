//! The configurations of `attention_decode.cu`.

use std::cmp::Reverse;

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Format, Rank, Scope};

use super::cost::{StepCycles, cycles};
use super::factors::Factors;
use super::params::Params;
use super::sm80::{SCHEDULER_BYTES, tier_beside_wgmma};
use super::variant::Variant;
use crate::gpu::FILES;
use crate::gpu::mma_sync::{MULTIPLY_ADDS_PER_CYCLE, SCORES_PER_CYCLE, SPLIT_PER_CYCLE, Terms};
use crate::problem::{Access, Problem};
use crate::schedule::Tiling;

pub(super) const ENTRY: &str = "attention_decode";
/// The rows of a tile, and the warps that share each 16 of them.
const SHAPES: [[usize; 2]; 3] = [[16, 4], [32, 4], [64, 2]];
const STEP_KEYS: [usize; 3] = [32, 64, 128];
/// With f32 queries a warp's products take so many registers that its slice of a step must be narrow.
const MOST_SLICE_KEYS_WITH_TERMS: usize = 16;
/// The most columns of V that a warp accumulates.
const MOST_SLICE_COLUMNS: usize = 192;
/// A second block covers the gaps between the first one's tiles, and its barriers.
const BLOCKS_PER_SM: [usize; 2] = [1, 2];
/// All but one of a block's stages are in flight.
const STAGES: [usize; 3] = [2, 3, 4];
/// The bytes in flight with which an SM just draws its share of an H100's bandwidth, and those that leave a margin.
const LEAST_IN_FLIGHT: usize = 32 << 10;
const ENOUGH_IN_FLIGHT: usize = 64 << 10;

/// A thread's registers beside its accumulators, and what masks, selected keys or the terms of f32 add to those.
const BASE_REGISTERS: usize = 88;
const ELABORATE_REGISTERS: usize = 24;
const TERM_REGISTERS: usize = 32;
const REGISTERS_OF_SM: usize = 64 << 10;
const MOST_REGISTERS: usize = 255;
/// The flags of warps that met a fault.
const FLAG_BYTES: usize = 32;

/// An SM starts this many threads' conversions a cycle.
const CONVERSIONS_PER_CYCLE: f64 = 64.0;
/// Without the hardware's conversion, widening takes this many instructions for each value.
const WIDENING_BY_BITS: f64 = 3.0;
/// Each fragment that `ldmatrix` loads is used once, so loads take as many issue slots again as products.
const FRAGMENT_LOADS: f64 = 1.0;
/// A step's three barriers, and the latencies between them.
const STEP_LATENCY: f64 = 300.0;

#[derive(Clone, Copy)]
struct Configuration<'a> {
    problem: &'a Problem,
    tiling: Tiling,
    stages: usize,
}

pub(super) fn variants(problem: &Problem, specs: &Specs, scope: Scope) -> Vec<Variant> {
    let has_dropout = problem.scoring.dropout.is_some();
    if problem.access < Access::Aligned || has_dropout {
        return Vec::new();
    }
    let mut variants = Vec::new();
    for [rows, team] in SHAPES {
        let mut fitting: Vec<_> =
            STEP_KEYS.iter().filter_map(|&keys| Configuration::best(problem, specs, [rows, keys], team)).collect();
        fitting.sort_by_key(|configuration| Reverse(configuration.merit()));
        fitting.truncate(if scope == Scope::All { STEP_KEYS.len() } else { 1 });
        variants.extend(fitting.iter().map(|configuration| configuration.variant(specs)));
    }
    variants
}

/// As a `RowTile` that widens nothing lays out one row.
fn row_bytes(columns: usize, format: Format) -> usize {
    if format.is_8_bit() && columns <= 64 { 64 } else { (columns * format.size()).next_multiple_of(128) }
}

impl<'a> Configuration<'a> {
    /// Of the numbers of blocks and of stages that fit a tile of this shape.
    fn best(problem: &'a Problem, specs: &Specs, shape: [usize; 2], team: usize) -> Option<Self> {
        let value_columns = problem.storage.value_dim.next_multiple_of(16 * team);
        let tiling =
            Tiling { key_slices: team, column_slices: team, ..Tiling::new(problem, specs, shape, value_columns) };
        let with_blocks =
            |blocks_per_sm| STAGES.map(|stages| Self { problem, tiling: Tiling { blocks_per_sm, ..tiling }, stages });
        BLOCKS_PER_SM.into_iter().flat_map(with_blocks).filter(|choice| choice.fits(specs)).max_by_key(Self::merit)
    }

    /// What matters most comes first.
    fn merit(&self) -> [usize; 4] {
        let in_flight = self.bytes_in_flight();
        [in_flight.min(LEAST_IN_FLIGHT), self.tiling.blocks_per_sm, in_flight.min(ENOUGH_IN_FLIGHT), self.tiling.keys]
    }

    fn threads(&self) -> usize {
        32 * self.tiling.rows / 16 * self.tiling.column_slices
    }

    fn query_terms(&self) -> usize {
        Terms::of(self.problem.storage.query).count
    }

    fn fits(&self, specs: &Specs) -> bool {
        let Self { problem, tiling, .. } = self;
        // Such a warp would spill. The shortest step of an 8-bit latent cache has the fewest copies to keep addresses
        // for, and just fits but on Hopper.
        let has_few_copies = problem.storage.latent && problem.storage.cache.is_8_bit() && tiling.keys == STEP_KEYS[0];
        let has_fewer_addresses = has_few_copies && !specs.target.has_wgmma();
        if tiling.value_columns / tiling.column_slices > MOST_SLICE_COLUMNS && !has_fewer_addresses {
            return false;
        }
        let mut registers = BASE_REGISTERS + (tiling.keys + tiling.value_columns) / tiling.column_slices / 2;
        if problem.scoring.is_elaborate() || tiling.selects {
            registers += ELABORATE_REGISTERS;
        }
        if self.query_terms() > 1 {
            if tiling.keys / tiling.key_slices > MOST_SLICE_KEYS_WITH_TERMS {
                return false;
            }
            registers += TERM_REGISTERS;
        }
        let available = MOST_REGISTERS.min(REGISTERS_OF_SM / self.threads() / tiling.blocks_per_sm);
        let shared_bytes = self.shared_bytes();
        registers <= available
            && shared_bytes <= specs.shared_bytes
            && specs.blocks_that_fit(shared_bytes) >= tiling.blocks_per_sm
    }

    fn stage_bytes(&self) -> usize {
        let storage = &self.problem.storage;
        let [key_bytes, value_bytes] =
            [storage.head_dim, self.tiling.value_columns].map(|columns| row_bytes(columns, storage.cache));
        self.tiling.keys * if storage.latent { key_bytes.max(value_bytes) } else { key_bytes + value_bytes }
    }

    /// For a whole SM.
    fn bytes_in_flight(&self) -> usize {
        self.tiling.blocks_per_sm * (self.stages - 1) * self.stage_bytes()
    }

    /// As `decode/layout.cuh` lays it out.
    fn shared_bytes(&self) -> usize {
        let Self { problem, tiling, stages } = self;
        let chunks = problem.storage.head_dim.div_ceil(64) + tiling.keys.div_ceil(64);
        let queries_and_weights = self.query_terms() * chunks * tiling.rows * 128;
        let table = tiling.rows * tiling.column_slices * size_of::<f32>();
        let slots = if tiling.selects { stages * tiling.keys * size_of::<i32>() } else { 0 };
        let walk = if tiling.split_kv { SCHEDULER_BYTES } else { 0 };
        stages * self.stage_bytes() + queries_and_weights + table + slots + FLAG_BYTES + walk
    }

    fn rank(&self, specs: &Specs, factors: Factors) -> Rank {
        let Self { problem, tiling, .. } = self;
        let storage = &problem.storage;
        let columns = [storage.head_dim.next_multiple_of(16), tiling.value_columns];
        let all_columns = (columns[0] + columns[1]) as f64;
        let scores = (tiling.rows * tiling.keys) as f64;
        let cache_terms = Terms::of(storage.cache);
        let products =
            scores * all_columns * self.query_terms().max(cache_terms.products) as f64 / MULTIPLY_ADDS_PER_CYCLE;
        let mut widening = factors.widening(storage.cache, columns);
        if widening > 0.0 && !specs.target.capabilities().has_fp8 {
            widening = WIDENING_BY_BITS * all_columns;
        }
        let splitting = if cache_terms.is_split() { all_columns / SPLIT_PER_CYCLE } else { 0.0 };
        // Each team of 16 rows converts for itself.
        let conversions = (widening / CONVERSIONS_PER_CYCLE + splitting) * scores / 16.0;
        let busy = (products * (1.0 + FRAGMENT_LOADS)).max(conversions) + scores / SCORES_PER_CYCLE;
        let step =
            StepCycles { alone: busy + STEP_LATENCY, among_others: busy + STEP_LATENCY / tiling.blocks_per_sm as f64 };
        Rank { tier: tier_beside_wgmma(problem, specs), cost: cycles(problem, tiling, specs, &step) }
    }

    fn variant(&self, specs: &Specs) -> Variant {
        let Self { problem, tiling, stages } = *self;
        let factors = Factors::of(&problem.storage);
        let source = Source::new::<Params>(ENTRY, FILES, self.threads(), self.shared_bytes());
        let source = Params::configure(source, problem, &tiling, factors, 0)
            .set("stages", stages)
            .set("latent", problem.storage.latent);
        let name = format!("sm80_attention_decode_{}x{}", tiling.rows, tiling.keys);
        Variant::plain(name, self.rank(specs, factors), tiling, source)
    }
}
