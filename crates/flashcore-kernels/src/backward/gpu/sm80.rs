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
use crate::gpu::mma_sync::{MULTIPLY_ADDS_PER_CYCLE, PANEL_LATENCY, SCORES_PER_CYCLE, SPLIT_PER_CYCLE, Terms};
use crate::problem::{Access, Problem};
use crate::schedule::Tiling;

const WARPS: usize = 8;
/// The queries and the keys of a step, largest first. Each key tile adds to all of dQ, so more keys matter more than more
/// queries.
const SHAPES: [[usize; 2]; 6] = [[64, 128], [32, 128], [64, 64], [32, 64], [64, 32], [32, 32]];
/// The small tiles are there for wide heads, and only slow others down, so a problem gets the best few that fit.
const USED_SHAPES: usize = 3;
/// The columns of a swizzled chunk.
const CHUNK_COLUMNS: usize = 64;

/// The registers of a thread that accumulators may take without spills. Rules or copies by element take some of those, and
/// so do the further terms of f32 fragments.
const ACCUMULATOR_REGISTERS: usize = 192;
const ADDRESS_REGISTERS: usize = 32;
const TERM_REGISTERS: usize = 40;
/// Heads of 512 columns leave the smallest tile of keys with this many values of dK and dV in each thread.
const MOST_PLACE_VALUES: usize = 128;
/// The loop over passes of dQ takes registers too, and would spill with more values than these in a pass.
const MOST_PASS_VALUES: usize = 32;
/// With at most so many registers, two blocks fit an SM.
const REGISTERS_OF_HALF_AN_SM: usize = 64;
/// The size of a `WorkTile`.
const WORK_TILE_BYTES: usize = 64;

/// What an SM moves to and from L2, which the sums of dQ go through both ways.
const L2_BYTES_PER_CYCLE: f64 = 64.0;
/// A step's three barriers and its semaphore.
const STEP_LATENCY: f64 = 800.0;

/// One tile shape for one problem.
#[derive(Clone, Copy)]
struct Configuration<'a> {
    problem: &'a Problem,
    rows: usize,
    keys: usize,
    panels: usize,
    /// The passes in which a panel's columns of dQ are computed.
    dq_passes: usize,
}

pub(super) fn variants(problem: &Backward, specs: &Specs, scope: Scope) -> Vec<Variant> {
    let forward = &problem.forward;
    let mut fitting: Vec<_> = SHAPES.iter().filter_map(|&shape| Configuration::new(forward, specs, shape)).collect();
    fitting.sort_by(|a, b| a.cycles_per_score().total_cmp(&b.cycles_per_score()));
    let mut variants = Vec::new();
    for configuration in fitting.iter().take(USED_SHAPES) {
        for (scheme, suffix, factor) in configuration.scheme(specs).with_tunings(scope) {
            let source = Source::new::<Params>("backward_sm80", FILES, 32 * WARPS, configuration.shared_bytes());
            let source = Params::configure_main(source, forward, &scheme)
                .set("aligned", forward.access >= Access::Aligned)
                .set("panels", scheme.panels)
                .set("dq_passes", configuration.dq_passes)
                .set("blocks_per_sm", scheme.tiling.blocks_per_sm);
            let name = format!("sm80_backward_{}x{}{suffix}", configuration.rows, configuration.keys);
            let cost = factor * scheme.typical_steps(problem) * configuration.step_cycles();
            variants.push(Variant::plain(name, Rank { tier: Tier::of_mma_sync(specs.target), cost }, scheme, source));
        }
    }
    variants
}

fn terms(problem: &Problem) -> Terms {
    Terms::of(problem.storage.query)
}

/// The columns of a panel of Q and K, and of one of V and `d_out`: `panel_width` in `sm80/tiles.cuh`.
fn panel_widths(problem: &Problem, panels: usize) -> [usize; 2] {
    let width =
        |columns: usize| if panels == 1 { columns } else { CHUNK_COLUMNS * columns.div_ceil(CHUNK_COLUMNS * panels) };
    [problem.storage.head_dim, problem.storage.value_dim].map(width)
}

/// The bytes of a row of Q and of one of `d_out`, or of K and V, in shared memory.
fn row_bytes(problem: &Problem, panels: usize) -> usize {
    let [head, value] = panel_widths(problem, panels).map(|columns| columns.next_multiple_of(CHUNK_COLUMNS));
    terms(problem).count * (head + value) * size_of::<u16>()
}

impl<'a> Configuration<'a> {
    /// With the fewest panels that fit shared memory, and then the fewest passes that fit the registers.
    fn new(problem: &'a Problem, specs: &Specs, [rows, keys]: [usize; 2]) -> Option<Self> {
        let storage = &problem.storage;
        let most_panels = storage.head_dim.max(storage.value_dim).div_ceil(CHUNK_COLUMNS);
        let mut with_panels = (1..=most_panels).map(|panels| Self { problem, rows, keys, panels, dq_passes: 1 });
        let fitting = with_panels.find(|choice| {
            // Panels that pad the head may hold more than a thread has room for.
            let has_room = choice.panels == 1 || choice.place_values() <= MOST_PLACE_VALUES;
            has_room && choice.shared_bytes() <= specs.shared_bytes
        })?;

        let chunks = panel_widths(problem, fitting.panels)[0].div_ceil(CHUNK_COLUMNS);
        let passes = (1..=chunks).filter(|&passes| chunks.is_multiple_of(passes));
        let mut with_passes = passes
            .map(|dq_passes| Self { dq_passes, ..fitting })
            .filter(|choice| choice.dq_passes == 1 || choice.dq_values() <= MOST_PASS_VALUES);
        // The smallest tile is all that is left for the widest heads.
        let is_last_resort = [rows, keys] == SHAPES[SHAPES.len() - 1] && fitting.place_values() <= MOST_PLACE_VALUES;
        let last_resort = is_last_resort.then_some(Self { dq_passes: chunks, ..fitting });
        with_passes.find(|choice| choice.registers() <= ACCUMULATOR_REGISTERS).or(last_resort)
    }

    /// A thread's values of a product of a tile's keys by `columns`, as `Squares` shares it out.
    fn values_of(&self, columns: usize) -> usize {
        let warps_along_keys = WARPS.min(self.keys / 16);
        let squares_of_warp = self.keys / 16 / warps_along_keys * columns.div_ceil(16 * WARPS / warps_along_keys);
        8 * squares_of_warp
    }

    fn place_values(&self) -> usize {
        let [head, value] = panel_widths(self.problem, self.panels);
        self.panels * (self.values_of(head) + self.values_of(value))
    }

    /// A thread's values of one pass of dQ.
    fn dq_values(&self) -> usize {
        self.rows * panel_widths(self.problem, self.panels)[0] / self.dq_passes / (32 * WARPS)
    }

    fn registers(&self) -> usize {
        let problem = self.problem;
        let is_plain = !problem.scoring.is_elaborate() && problem.access >= Access::Aligned;
        let addresses = if is_plain { 0 } else { ADDRESS_REGISTERS };
        let terms = if terms(problem).is_split() { TERM_REGISTERS } else { 0 };
        self.place_values() + self.dq_values().max(2 * self.values_of(self.rows)) + addresses + terms
    }

    /// As `backward_sm80.cu` lays it out.
    fn shared_bytes(&self) -> usize {
        let Self { problem, rows, keys, panels, .. } = *self;
        let weights_and_gradients = 2 * rows * keys * terms(problem).count * size_of::<u16>();
        (rows + keys) * row_bytes(problem, panels)
            + weights_and_gradients
            + stats_bytes(problem, rows)
            + WORK_TILE_BYTES
    }

    fn scheme(&self, specs: &Specs) -> Scheme {
        let mut scheme = Scheme::new(self.problem, specs, [self.rows, self.keys]);
        scheme.place_values = self.place_values();
        scheme.panels = self.panels;
        if self.registers() <= REGISTERS_OF_HALF_AN_SM {
            scheme.tiling.blocks_per_sm = specs.blocks_that_fit(self.shared_bytes()).min(2);
        }
        scheme
    }

    fn step_cycles(&self) -> f64 {
        let Self { problem, rows, keys, panels, .. } = *self;
        let terms = terms(problem);
        let [head_panel, value_panel] = panel_widths(problem, panels);
        let [head, value] = [panels * head_panel, panels * value_panel];
        let scores = rows * keys;
        // The first two products take as long as if every warp had a square of the scores.
        let multiply_adds = scores.max(WARPS * 16 * 16) * (head + value) + scores * (2 * head + value);
        let products = (multiply_adds * terms.products) as f64 / MULTIPLY_ADDS_PER_CYCLE;
        let sums = (2 * rows * head * size_of::<f32>()) as f64 / L2_BYTES_PER_CYCLE;

        // A step loads all but one of the panels twice, and then K and V too.
        let reloaded = (panels - 1) * (2 * keys + rows) * (head_panel + value_panel);
        let reloads = (reloaded * problem.storage.float.size()) as f64 / L2_BYTES_PER_CYCLE
            + (2 * (panels - 1)) as f64 * PANEL_LATENCY;
        let split = if terms.is_split() { rows * (head + value) + reloaded + 2 * scores } else { 0 };
        products + scores as f64 / SCORES_PER_CYCLE + sums + reloads + split as f64 / SPLIT_PER_CYCLE + STEP_LATENCY
    }

    fn cycles_per_score(&self) -> f64 {
        self.step_cycles() / (self.rows * self.keys) as f64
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
    const THREADS: usize = 128;
    let rows = scheme.tiling.rows;
    let columns = mask_columns(&scheme.tiling);
    let operands = (rows + columns) * row_bytes(problem, scheme.panels);
    let shared_bytes = operands.max(spare_bytes) + stats_bytes(problem, rows);
    Params::configure(Source::new::<Params>(entry, FILES, THREADS, shared_bytes), problem, scheme)
        .set("panels", scheme.panels)
        .set("mask_columns", columns)
        .set("aligned", problem.access >= Access::Aligned)
        .set("last_keys_first", false)
        .set("for_logits", true)
}

pub(super) fn mask_gradient_blocks([batches, heads, rows, columns]: [usize; 4], tiling: &Tiling) -> usize {
    batches * heads * rows.div_ceil(tiling.rows) * columns.div_ceil(mask_columns(tiling))
}
