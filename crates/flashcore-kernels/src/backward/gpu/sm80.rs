//! The configurations of `backward_sm80.cu`, and of the kernels around any main one that share its products.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Rank, Scope, Tier};

use super::params::Params;
use super::scheme::Scheme;
use super::tables;
use super::variant::Variant;
use super::workspace::stats_bytes;
use crate::backward::problem::Backward;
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

/// Largest first. Each key tile adds to all of dQ, so more keys matter more than more rows.
const SHAPES: [Shape; 5] = [shape(8, 64, 128), shape(8, 32, 128), shape(8, 64, 64), shape(8, 32, 64), shape(4, 32, 32)];
/// The small tiles are there for wide heads, and only slow others down, so a problem gets the first few that fit.
const USED_SHAPES: usize = 3;

/// The registers of a thread that accumulators may take without spills, and what rules or copies by element take from those.
const ACCUMULATOR_REGISTERS: usize = 192;
const ADDRESS_REGISTERS: usize = 32;
/// With at most so many, two blocks fit an SM.
const REGISTERS_OF_HALF_AN_SM: usize = 64;
const UNIT_BYTES: usize = 64;

/// An SM's tensor cores do this many multiply-adds a cycle through `mma.sync`.
const MULTIPLY_ADDS_PER_CYCLE: f64 = 1024.0;
const SCORES_PER_CYCLE: f64 = 12.0;
/// What an SM moves to and from L2, which the sums of dQ go through both ways.
const L2_BYTES_PER_CYCLE: f64 = 64.0;
/// A step's three barriers and its turn.
const STEP_LATENCY: f64 = 800.0;

pub(super) fn variants(problem: &Backward, specs: &Specs, scope: Scope) -> Vec<Variant> {
    let forward = &problem.forward;
    if forward.storage.float.half().is_none() {
        return Vec::new();
    }
    let fits = |shape: &&Shape| shape.has_registers(forward) && shape.shared_bytes(forward) <= specs.shared_bytes;
    let mut variants = Vec::new();
    for shape in SHAPES.iter().filter(fits).take(USED_SHAPES) {
        for (scheme, suffix, factor) in shape.scheme(forward, specs).with_tunings(scope) {
            let source = Source::new::<Params>("backward_sm80", FILES, 32 * shape.warps, shape.shared_bytes(forward));
            let source = Params::configure_main(source, forward, &scheme)
                .set("aligned", forward.access >= Access::Aligned)
                .set("blocks_per_sm", scheme.tiling.blocks_per_sm);
            let name = format!("sm80_backward_{}x{}{suffix}", shape.rows, shape.keys);
            let cost = factor * scheme.typical_steps(problem) * shape.step_cycles(forward);
            variants.push(Variant::plain(name, Rank { tier: Tier::of_mma_sync(specs.target), cost }, scheme, source));
        }
    }
    variants
}

/// The bytes of a row of Q and of one of `d_out`, or of K and V, in shared memory.
fn row_bytes(problem: &Problem) -> usize {
    128 * (problem.storage.head_dim.div_ceil(64) + problem.storage.value_dim.div_ceil(64))
}

impl Shape {
    /// A thread's values of a product of a tile's keys by `columns`, as `Squares` shares it out.
    fn values_of(&self, columns: usize) -> usize {
        let warps_along_keys = self.warps.min(self.keys / 16);
        let squares_of_warp = self.keys / 16 / warps_along_keys * columns.div_ceil(16 * self.warps / warps_along_keys);
        8 * squares_of_warp
    }

    fn place_values(&self, problem: &Problem) -> usize {
        self.values_of(problem.storage.head_dim) + self.values_of(problem.storage.value_dim)
    }

    fn registers(&self, problem: &Problem) -> usize {
        let d_q = self.rows * problem.storage.head_dim / (32 * self.warps);
        let is_plain = !problem.scoring.is_elaborate() && problem.access >= Access::Aligned;
        let addresses = if is_plain { 0 } else { ADDRESS_REGISTERS };
        self.place_values(problem) + d_q.max(2 * self.values_of(self.rows)) + addresses
    }

    fn has_registers(&self, problem: &Problem) -> bool {
        // The smallest tile is all that is left for the widest heads.
        let is_last_resort = self.keys == 32 && self.place_values(problem) <= 128;
        self.registers(problem) <= ACCUMULATOR_REGISTERS || is_last_resort
    }

    fn shared_bytes(&self, problem: &Problem) -> usize {
        let scores = 4 * self.rows * self.keys;
        (self.rows + self.keys) * row_bytes(problem) + scores + stats_bytes(problem, self.rows) + UNIT_BYTES
    }

    fn scheme(&self, problem: &Problem, specs: &Specs) -> Scheme {
        let mut scheme = Scheme::new(problem, specs, [self.rows, self.keys]);
        scheme.place_values = self.place_values(problem);
        if self.warps == 4 || self.registers(problem) <= REGISTERS_OF_HALF_AN_SM {
            scheme.tiling.blocks_per_sm = specs.blocks_that_fit(self.shared_bytes(problem)).min(2);
        }
        scheme
    }

    fn step_cycles(&self, problem: &Problem) -> f64 {
        let storage = &problem.storage;
        let scores = (self.rows * self.keys) as f64;
        let products = scores * (3 * storage.head_dim + 2 * storage.value_dim) as f64 / MULTIPLY_ADDS_PER_CYCLE;
        let sums = (2 * self.rows * storage.head_dim * size_of::<f32>()) as f64 / L2_BYTES_PER_CYCLE;
        products + scores / SCORES_PER_CYCLE + sums + STEP_LATENCY
    }
}

/// The keys of a tile of the mask's gradient. It is no more than the main kernel has, so it fits shared memory.
fn mask_columns(tiling: &Tiling) -> usize {
    tiling.keys.min(64)
}

pub(super) fn mask_gradient_source(problem: &Problem, scheme: &Scheme) -> Source {
    let totals = scheme.tiling.rows * (mask_columns(&scheme.tiling) + 4) * size_of::<f32>();
    source_for_logits("mask_gradient", problem, scheme, totals)
}

pub(super) fn table_gradients_source(problem: &Backward, scheme: &Scheme) -> Source {
    tables::configure(source_for_logits("table_gradients", &problem.forward, scheme, 0), problem)
}

pub(super) fn refine_source(entry: &'static str, problem: &Problem, scheme: &Scheme) -> Source {
    source_for_logits(entry, problem, scheme, 0)
}

/// A kernel that computes the logits again. It has at least `spare_bytes` where its operands are.
fn source_for_logits(entry: &'static str, problem: &Problem, scheme: &Scheme, spare_bytes: usize) -> Source {
    const WARPS: usize = 4;
    let rows = scheme.tiling.rows;
    let columns = mask_columns(&scheme.tiling);
    let operands = (rows + columns) * row_bytes(problem);
    let shared_bytes = operands.max(spare_bytes) + stats_bytes(problem, rows);
    Params::configure(Source::new::<Params>(entry, FILES, 32 * WARPS, shared_bytes), problem, scheme)
        .set("mask_columns", columns)
        .set("aligned", problem.access >= Access::Aligned)
        .set("last_keys_first", false)
        .set("for_logits", true)
}

pub(super) fn mask_gradient_blocks([batches, heads, rows, columns]: [usize; 4], tiling: &Tiling) -> usize {
    batches * heads * rows.div_ceil(tiling.rows) * columns.div_ceil(mask_columns(tiling))
}
