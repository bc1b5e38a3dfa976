//! The configurations of `backward_sm90.cu`, and its launch.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Function, Specs, TensorMap};
use flashcore_runtime::{Half, Rank, Result, Scope, Stream, Tier, View, apply, device_struct};

use super::params::Params;
use super::scheme::Scheme;
use super::variant::Variant;
use super::workspace::stats_bytes;
use crate::backward::call::BackwardCall;
use crate::backward::problem::Backward;
use crate::gpu::FILES;
use crate::problem::{Access, Problem};

const MAX_HEAD_DIM: usize = 256;
const THREADS: usize = 3 * 128;
/// A product takes columns in sixteens. Padded to a whole swizzled row, none ends inside one.
const LEAST_COLUMNS: usize = 16;
const SWIZZLED_COLUMNS: usize = 64;

#[derive(Clone, Copy)]
struct Shape {
    rows: usize,
    keys: usize,
    /// What the columns of dK and dV are padded to.
    column_multiple: usize,
}

const fn shape(rows: usize, keys: usize) -> Shape {
    Shape { rows, keys, column_multiple: LEAST_COLUMNS }
}

/// Largest first. With 64 keys the consumers divide the roles, which wide heads need.
const SHAPES: [Shape; 7] =
    [shape(128, 128), shape(96, 128), shape(80, 128), shape(64, 128), shape(48, 128), shape(64, 64), shape(48, 64)];
/// A problem gets the first few that fit.
const USED_SHAPES: usize = 3;

/// The registers of a thread of the producer and of a consumer. One that holds both dK and dV needs all that it can get.
const DIVIDED_KEYS_REGISTERS: [usize; 2] = [24, 240];
/// With one of them a consumer can spare some, and the producer needs those for a wide head's copies.
const DIVIDED_ROLES_REGISTERS: [usize; 2] = [40, 232];
/// What a consumer needs beside its accumulators, and more with a mask, ALiBi or dropout. The audit finds any spill that
/// these let through.
const BASE_REGISTERS: usize = 32;
const RULE_REGISTERS: usize = 16;

/// A row of a swizzled chunk.
const ROW_BYTES: usize = 128;
/// `staging_bytes` in `shared.cuh`; and its steps, work tiles, jobs and barriers, but for those of `d_out`.
const STAGING_BYTES: usize = 8 * 2048;
const BOOKKEEPING_BYTES: usize = 2 * 16 + 2 * 80 + 4 * 8 + 11 * 16;

/// An SM's tensor cores do this many multiply-adds a cycle through `wgmma`, if its shared memory can feed them.
const MULTIPLY_ADDS_PER_CYCLE: f64 = 2048.0;
const SHARED_BYTES_PER_CYCLE: f64 = 128.0;
/// The waits of a step that nothing hides.
const STEP_LATENCY: f64 = 300.0;
/// With divided roles, one consumer waits for the other's exponentials.
const SCORES_PER_CYCLE: f64 = 10.0;

#[apply(device_struct)]
struct Sm90Params {
    q: TensorMap,
    k: TensorMap,
    v: TensorMap,
    d_out: TensorMap,
    common: Params,
}

pub(super) fn variants(problem: &Backward, specs: &Specs, scope: Scope) -> Vec<Variant> {
    let forward = &problem.forward;
    let storage = &forward.storage;
    let Some(half) = storage.float.half() else { return Vec::new() };
    if !specs.target.has_wgmma()
        || forward.access != Access::Tma
        || storage.head_dim.max(storage.value_dim) > MAX_HEAD_DIM
    {
        return Vec::new();
    }
    let fitting = |column_multiple: usize| {
        SHAPES.iter().filter_map(move |&shape| Configuration::new(forward, specs, Shape { column_multiple, ..shape }))
    };
    let mut variants = Vec::new();
    let mut add = |configuration: Configuration, scope: Scope, form: &str, tier: Tier| {
        let Shape { rows, keys, .. } = configuration.shape;
        let mut default = Scheme::new(forward, specs, [rows, keys]);
        default.tiling.persistent = true;
        default.place_values = configuration.shape.place_values(forward);
        for (scheme, suffix, factor) in default.with_tunings(scope) {
            variants.push(Variant {
                name: format!("sm90_backward_{rows}x{keys}{form}{suffix}"),
                rank: Rank {
                    tier,
                    cost: factor * scheme.typical_steps(problem) * configuration.shape.step_cycles(forward),
                },
                tiling: scheme,
                source: configuration.source(forward, half, &scheme),
                launch,
            });
        }
    };
    for configuration in fitting(LEAST_COLUMNS).take(USED_SHAPES) {
        add(configuration, scope, "", Tier::Preferred);
    }
    let ends_inside_a_row = SHAPES[0].widths(forward).iter().any(|width| !width.is_multiple_of(SWIZZLED_COLUMNS));
    if scope == Scope::All && ends_inside_a_row {
        for configuration in fitting(SWIZZLED_COLUMNS).take(USED_SHAPES) {
            add(configuration, Scope::Defaults, "_padded", Tier::Alternative);
        }
    }
    variants
}

impl Shape {
    /// The widths of dK and dV as tensor cores hold them.
    fn widths(&self, problem: &Problem) -> [usize; 2] {
        let storage = &problem.storage;
        [storage.head_dim, storage.value_dim].map(|columns| columns.next_multiple_of(self.column_multiple))
    }

    fn divides_roles(&self) -> bool {
        self.keys == 64
    }

    fn register_split(&self) -> [usize; 2] {
        if self.divides_roles() { DIVIDED_ROLES_REGISTERS } else { DIVIDED_KEYS_REGISTERS }
    }

    fn place_values(&self, problem: &Problem) -> usize {
        let [head, value] = self.widths(problem);
        if self.divides_roles() { head.max(value) / 2 } else { (head + value) / 2 }
    }

    fn registers(&self, problem: &Problem) -> usize {
        let scoring = &problem.scoring;
        // The rules' derivative takes the weights' place, so they are rounded while both accumulators are live.
        let early_weights = if scoring.has_derivative() && !self.divides_roles() { self.rows / 4 } else { 0 };
        let has_rules = scoring.has_masks() || scoring.alibi || scoring.has_bias() || scoring.dropout.is_some();
        let others = BASE_REGISTERS + if has_rules { RULE_REGISTERS } else { 0 };
        self.place_values(problem) + self.rows + early_weights + others
    }

    /// As `Shared` in `shared.cuh` lays it out.
    fn shared_bytes(&self, problem: &Problem, [d_out_stages, sum_stages]: [usize; 2]) -> usize {
        let [head_chunks, value_chunks] = self.widths(problem).map(|columns| columns.div_ceil(64));
        let chunk_bytes = self.rows * ROW_BYTES;
        let keys = (head_chunks + value_chunks) * self.keys * ROW_BYTES;
        let queries = (2 * head_chunks + d_out_stages * value_chunks) * chunk_bytes;
        let spare = STAGING_BYTES.max(2 * chunk_bytes);
        let gradients = if self.divides_roles() { chunk_bytes } else { spare };
        let sums = sum_stages * 2 * head_chunks.min(2) * chunk_bytes;
        keys + queries
            + gradients
            + spare
            + sums
            + 2 * stats_bytes(problem, self.rows)
            + BOOKKEEPING_BYTES
            + 16 * d_out_stages
    }

    fn step_cycles(&self, problem: &Problem) -> f64 {
        let [head, value] = self.widths(problem);
        let Self { rows, keys, .. } = *self;
        let products = (rows * keys * (3 * head + 2 * value)) as f64 / MULTIPLY_ADDS_PER_CYCLE;
        // Each 64 keys read both operands of three products and one of two. The tiles come in, and dQ goes in and out.
        let operands = keys / 64 * 2 * ((64 + rows) * (2 * head + value) + rows * (head + value));
        let traffic = (operands + rows * (2 * head + 2 * value + 8 * head)) as f64 / SHARED_BYTES_PER_CYCLE;
        let exposed = if self.divides_roles() { (rows * keys) as f64 / SCORES_PER_CYCLE } else { 0.0 };
        products.max(traffic) + exposed + STEP_LATENCY
    }
}

struct Configuration {
    shape: Shape,
    /// Of `d_out`, and of the sums of dQ on their way out.
    stages: [usize; 2],
}

impl Configuration {
    fn new(problem: &Problem, specs: &Specs, shape: Shape) -> Option<Self> {
        if shape.registers(problem) > shape.register_split()[1] {
            return None;
        }
        // A wider dQ leaves in two rounds, which one buffer serves.
        let most_sum_stages = if problem.storage.head_dim <= 2 * SWIZZLED_COLUMNS { 2 } else { 1 };
        let choices = [[2, most_sum_stages], [2, 1], [1, 1]];
        let stages = choices.into_iter().find(|&stages| shape.shared_bytes(problem, stages) <= specs.shared_bytes)?;
        Some(Self { shape, stages })
    }

    fn source(&self, problem: &Problem, half: Half, scheme: &Scheme) -> Source {
        let [head, value] = self.shape.widths(problem);
        let shared_bytes = self.shape.shared_bytes(problem, self.stages);
        let [producer_registers, consumer_registers] = self.shape.register_split();
        Params::configure_main(
            Source::new::<Sm90Params>("backward_sm90", FILES, THREADS, shared_bytes),
            problem,
            scheme,
        )
        .set("d_out_stages", self.stages[0])
        .set("sum_stages", self.stages[1])
        .set("column_multiple", self.shape.column_multiple)
        .with_register_split(producer_registers, consumer_registers)
        .with_wgmma(half, self.shape.rows)
        .with_wgmma(half, self.shape.rows / 2)
        .with_wgmma(half, head)
        .with_wgmma(half, value)
    }
}

/// # Safety
/// As for `Launch`.
unsafe fn launch(
    function: &Function,
    stream: &Stream,
    blocks: usize,
    call: &BackwardCall,
    Scheme { tiling, .. }: &Scheme,
    common: Params,
) -> Result<()> {
    let map = |view: &View, rows: usize| TensorMap::new(function.gpu(), view, &[SWIZZLED_COLUMNS, rows]);
    let k = map(&call.forward.batch.k, tiling.keys)?;
    // Without queries there are still keys to clear. No map is then read through, but each is prefetched.
    let map_of_queries = |view: &View| if view.is_empty() { Ok(k) } else { map(view, tiling.rows) };
    let [q, k, v, d_out] =
        [map_of_queries(&call.forward.q)?, k, map(&call.forward.batch.v, tiling.keys)?, map_of_queries(&call.d_out)?];
    // SAFETY: the caller's promise; the maps describe the call's own tensors.
    unsafe { function.launch(stream, blocks, &Sm90Params { q, k, v, d_out, common }) }
}
