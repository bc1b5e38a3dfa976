//! The configurations of `attention_sm80.cu`.

use flashcore_runtime::compile::{Source, Target, TensorCores};
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Format, Rank, Scope, Tier};

use super::cost::{StepCycles, cycles};
use super::factors::Factors;
use super::params::Params;
use super::variant::Variant;
use crate::gpu::FILES;
use crate::gpu::mma_sync::{MULTIPLY_ADDS_PER_CYCLE, PANEL_LATENCY, SCORES_PER_CYCLE, SPLIT_PER_CYCLE, Terms};
use crate::problem::{Access, Problem};
use crate::schedule::Tiling;

#[derive(Clone, Copy)]
struct Shape {
    warps: usize,
    rows: usize,
    keys: usize,
    /// The warps that share their rows, each with a slice of the output's columns.
    team: usize,
}

const fn shape(warps: usize, rows: usize, keys: usize, team: usize) -> Shape {
    Shape { warps, rows, keys, team }
}

/// Widest first. Those with 32 rows a warp use each fragment of K and V twice.
const SHAPES: [Shape; 7] = [
    shape(4, 128, 64, 1),
    shape(4, 128, 32, 1),
    shape(4, 64, 128, 1),
    shape(4, 64, 64, 1),
    shape(4, 64, 32, 1),
    shape(4, 64, 16, 1),
    shape(2, 32, 16, 1),
];
/// An f32 takes three times the shared memory, so an SM mostly holds one block, which then needs eight warps.
const F32_SHAPES: [Shape; 6] = [
    shape(8, 256, 32, 1),
    shape(8, 128, 64, 1),
    shape(8, 128, 32, 1),
    shape(4, 64, 64, 1),
    shape(4, 64, 32, 1),
    shape(4, 64, 16, 1),
];
/// For values whose accumulators are too many for one warp.
const TEAM_SHAPES: [Shape; 7] = [
    shape(8, 64, 64, 2),
    shape(8, 64, 32, 2),
    shape(8, 64, 16, 2),
    shape(8, 32, 32, 4),
    shape(8, 32, 16, 4),
    shape(4, 16, 32, 4),
    shape(4, 16, 16, 4),
];
/// The narrow tiles are there for wide heads, and only slow others down, so a problem gets the first few that fit.
const DEFAULT_SHAPES: usize = 4;
const TUNABLE_SHAPES: usize = 5;

/// The most columns that one warp accumulates, and that one block does.
const MOST_WARP_COLUMNS: usize = 256;
const MOST_WARP_COLUMNS_IN_F32: usize = 128;
const MOST_BLOCK_COLUMNS: usize = 512;
/// A swizzled row.
const CHUNK_BYTES: usize = 128;
/// What one `mma` takes of a row.
const STEP_BYTES: usize = 32;

/// The registers of a thread that accumulators may take without spills.
const ACCUMULATOR_REGISTERS: usize = 192;
/// What masks or copies by element take from those, and what pages or widening alone do.
const ADDRESS_REGISTERS: usize = 64;
const COPY_REGISTERS: usize = 48;
/// All but the plainest kernels need these too. Without them there is just room for 128x64 tiles at D=128.
const BOUND_REGISTERS: usize = 16;
/// After Hopper, ptxas needs more for the same source, and would spill 128x32 tiles at D=128.
const BLACKWELL_REGISTERS: usize = 40;
/// There, widening more 8-bit keys than this in a step spills too.
const BLACKWELL_WIDENED_KEYS: usize = 64;
/// What the further terms of each 16 rows' fragments take.
const TERM_REGISTERS: usize = 24;
/// More threads on an SM would leave each too few registers.
const MOST_WARPS_PER_SM: usize = 8;
const MOST_BLOCKS_PER_SM: usize = 2;
/// `scheduler_bytes` in `tile_loop.cuh`.
pub(super) const SCHEDULER_BYTES: usize = 128;

/// `ldmatrix` takes this share of the products' issue slots again, if each fragment is used once.
const FRAGMENT_LOADS: f64 = 0.5;
/// An SM widens this many 8-bit values a cycle, on their way through shared memory.
const WIDENED_PER_CYCLE: f64 = 32.0;
/// An SM passes this many partial scores a cycle through shared memory.
const EXCHANGED_PER_CYCLE: f64 = 32.0;
/// An SM has four partitions, each with one tensor core.
const PARTITIONS: usize = 4;
/// A step's two barriers and its waits for copies.
const STEP_LATENCY: f64 = 300.0;
/// A second warp on a partition hides this much of the first one's stalls.
const OVERLAP_OF_WARPS: f64 = 0.25;
const FIRST_BLACKWELL: Target = Target(100);

/// One tile shape for one problem.
#[derive(Clone, Copy)]
struct Configuration<'a> {
    problem: &'a Problem,
    shape: Shape,
    factors: Factors,
    value_columns: usize,
    /// The columns of Q and K that are in shared memory at a time.
    panel_columns: usize,
}

pub(super) fn variants(problem: &Problem, specs: &Specs, scope: Scope) -> Vec<Variant> {
    let storage = &problem.storage;
    let wanted = if scope == Scope::All { TUNABLE_SHAPES } else { DEFAULT_SHAPES };
    let is_f32 = Terms::of(storage.query).is_split();
    let shapes: &[Shape] = if is_f32 { &F32_SHAPES } else { &SHAPES };
    // The cost model takes a team to read a latent cache once, which only the other kernels' teams do.
    let needs_teams = storage.value_dim > most_warp_columns(problem) && (is_f32 || !storage.latent);
    let team_shapes: &[Shape] = if needs_teams { &TEAM_SHAPES } else { &[] };

    let mut configurations = Vec::new();
    for shapes in [shapes, team_shapes] {
        let whole = shapes.iter().map(|&shape| Configuration::new(problem, shape, Factors::of(storage)));
        configurations.extend(whole.filter(|whole| whole.fits(specs)).take(wanted));
    }
    // Panels are slow, so they are only for heads that leave no room for a tile of more than 16 rows.
    if configurations.iter().all(|configuration| configuration.shape.rows <= 16) {
        for shapes in [shapes, team_shapes] {
            let whole = shapes.iter().map(|&shape| Configuration::new(problem, shape, Factors::of(storage)));
            let too_wide = whole.filter(|whole| !whole.fits(specs));
            configurations.extend(too_wide.filter_map(|whole| whole.in_panels(specs)).take(wanted));
        }
    }
    if multiplies_bytes(problem, specs) {
        let in_bytes = shapes.iter().map(|&shape| Configuration::new(problem, shape, Factors::BYTES));
        configurations.extend(in_bytes.filter(|whole| whole.fits(specs)).take(wanted));
    }
    configurations.iter().map(|configuration| configuration.variant(specs)).collect()
}

/// Values wider than a team's warps can hold are divided among blocks, each of which computes the scores again.
fn most_warp_columns(problem: &Problem) -> usize {
    if Terms::of(problem.storage.query).is_split() { MOST_WARP_COLUMNS_IN_F32 } else { MOST_WARP_COLUMNS }
}

/// Whether both products can run on 8-bit `mma.sync`. Data-centre GPUs have 8-bit tensor cores, but not behind that.
fn multiplies_bytes(problem: &Problem, specs: &Specs) -> bool {
    let storage = &problem.storage;
    let capabilities = specs.target.capabilities();
    capabilities.has_fp8
        && capabilities.tensor_cores == TensorCores::MmaSync
        && [storage.query, storage.cache] == [Factors::BYTES.key; 2]
        && storage.value_dim <= MOST_WARP_COLUMNS
        && problem.access >= Access::Aligned
}

/// That of the decode kernel, and of this one where no `wgmma` kernel is meant to take its place.
pub(super) fn tier_beside_wgmma(problem: &Problem, specs: &Specs) -> Tier {
    let storage = &problem.storage;
    let is_plain = storage.query == storage.cache && storage.cache.size() == 2 && problem.selected_keys.is_none();
    // Until both are measured, Hopper prefers its own kernels on a cache that TMA reads as it is.
    if specs.target.has_wgmma() && is_plain { Tier::Alternative } else { Tier::Preferred }
}

impl<'a> Configuration<'a> {
    /// With the whole head as one panel.
    fn new(problem: &'a Problem, shape: Shape, factors: Factors) -> Self {
        let storage = &problem.storage;
        let blocks = storage.value_dim.div_ceil(MOST_BLOCK_COLUMNS.min(most_warp_columns(problem) * shape.team));
        // In a team, each warp's slice is whole chunks.
        let column_multiple = if shape.team == 1 { 16 } else { 64 * shape.team };
        let value_columns = storage.value_dim.div_ceil(blocks).next_multiple_of(column_multiple);
        let panel_columns = storage.head_dim.next_multiple_of(shape.team * STEP_BYTES / factors.key.size());
        Self { problem, shape, factors, value_columns, panel_columns }
    }

    /// With the widest panels that fit.
    fn in_panels(self, specs: &Specs) -> Option<Self> {
        let chunks = self.problem.storage.head_dim.div_ceil(64);
        let widths = (2..=chunks).map(|panels| 64 * chunks.div_ceil(panels));
        widths.map(|panel_columns| Self { panel_columns, ..self }).find(|choice| choice.fits(specs))
    }

    fn terms(&self) -> Terms {
        Terms::of(self.problem.storage.query)
    }

    fn is_aligned(&self) -> bool {
        self.problem.access >= Access::Aligned
    }

    fn widens(&self) -> bool {
        self.problem.storage.cache.size() < self.factors.key.size()
    }

    fn row_groups(&self) -> usize {
        self.shape.rows * self.shape.team / self.shape.warps / 16
    }

    fn tiling(&self, specs: &Specs) -> Tiling {
        let Shape { rows, keys, team, .. } = self.shape;
        Tiling { column_slices: team, ..Tiling::new(self.problem, specs, [rows, keys], self.value_columns) }
    }

    fn fits(&self, specs: &Specs) -> bool {
        let has_whole_steps = self.shape.keys * self.factors.value.size() >= STEP_BYTES;
        // The narrowest tiles have fragments to spare, and are all that is left for the widest values.
        let has_registers = self.registers(specs) <= ACCUMULATOR_REGISTERS || self.shape.keys <= 16;
        let widening_spills =
            self.widens() && specs.target.0 >= FIRST_BLACKWELL.0 && self.shape.keys > BLACKWELL_WIDENED_KEYS;
        has_whole_steps && has_registers && !widening_spills && self.shared_bytes(specs) <= specs.shared_bytes
    }

    /// A thread's accumulators, and the registers that other things take from their budget.
    fn registers(&self, specs: &Specs) -> usize {
        let Self { problem, shape, .. } = self;
        let storage = &problem.storage;
        let accumulators = self.row_groups() * (shape.keys + self.value_columns / shape.team) / 2;
        let terms = if self.terms().is_split() { self.row_groups() * TERM_REGISTERS } else { 0 };
        let others = if problem.scoring.is_elaborate() || !self.is_aligned() || problem.selected_keys.is_some() {
            ADDRESS_REGISTERS
        } else if storage.page_size.is_some() || storage.cache.is_8_bit() {
            COPY_REGISTERS
        } else if specs.target.0 >= FIRST_BLACKWELL.0 {
            BLACKWELL_REGISTERS
        } else if self.row_groups() == 1 || specs.target.has_wgmma() || self.has_more_bounds(specs) {
            BOUND_REGISTERS
        } else {
            0
        };
        accumulators + terms + others
    }

    /// Whether a thread holds bounds of the tile's keys that are not among the kernel's parameters.
    fn has_more_bounds(&self, specs: &Specs) -> bool {
        let problem = self.problem;
        problem.scoring.window[0].is_some() || problem.is_ragged() || self.tiling(specs).split_kv
    }

    /// As `sm80/layout.cuh` lays it out.
    fn shared_bytes(&self, specs: &Specs) -> usize {
        let Shape { rows, keys, team, .. } = self.shape;
        let tiling = self.tiling(specs);
        let row_bytes = |columns: usize, factor: Format| (columns * factor.size()).next_multiple_of(CHUNK_BYTES);
        let operands = (rows + keys) * row_bytes(self.panel_columns, self.factors.key)
            + keys * row_bytes(self.value_columns, self.factors.value);
        let partial_scores = if team > 1 { team * rows * keys * size_of::<f32>() } else { 0 };
        let selected_keys = if tiling.selects { keys * size_of::<i32>() } else { 0 };
        let scheduler = if tiling.split_kv { SCHEDULER_BYTES } else { 0 };
        self.terms().count * operands + partial_scores + selected_keys + scheduler
    }

    /// If no warp hides another's stalls.
    fn step_cycles(&self) -> f64 {
        let Shape { warps, rows, keys, team } = self.shape;
        let storage = &self.problem.storage;
        let terms = self.terms();
        let panels = storage.head_dim.div_ceil(self.panel_columns);
        let columns = panels * self.panel_columns + self.value_columns;
        let scores = (rows * keys) as f64;

        // The time of one term's products, which 8-bit factors halve.
        let products = scores * (columns * self.factors.key.size() / 2) as f64 / MULTIPLY_ADDS_PER_CYCLE;
        // A fragment of K or V serves each row group, and in half of the products one of Q serves each 16 keys.
        let loads_of_square = 1.0 / self.row_groups() as f64 + 0.5 / (keys / 16) as f64;
        let fragment_loads = terms.count as f64 * FRAGMENT_LOADS * loads_of_square;
        let issue = products * (terms.products as f64 + fragment_loads) * PARTITIONS.div_ceil(warps) as f64;
        // Each warp of a team computes the whole softmax of its rows.
        let softmax = team as f64 * scores / SCORES_PER_CYCLE;
        let exchange = if team > 1 { (team * team) as f64 * scores / EXCHANGED_PER_CYCLE } else { 0.0 };
        let loaded = (keys * columns + if panels > 1 { rows * storage.head_dim } else { 0 }) as f64;
        let conversion = if terms.is_split() {
            loaded / SPLIT_PER_CYCLE
        } else if self.widens() {
            loaded / WIDENED_PER_CYCLE
        } else {
            0.0
        };
        issue + softmax + exchange + conversion + STEP_LATENCY + (panels - 1) as f64 * PANEL_LATENCY
    }

    fn tier(&self, specs: &Specs) -> Tier {
        if self.problem.selected_keys.is_some() {
            // The decode kernel reads the indices a step ahead, and this one does not.
            Tier::Fallback
        } else if self.terms().is_split() || self.shape.team > 1 {
            tier_beside_wgmma(self.problem, specs)
        } else {
            Tier::of_mma_sync(specs.target)
        }
    }

    fn variant(&self, specs: &Specs) -> Variant {
        let Self { problem, shape, factors, .. } = *self;
        let shared_bytes = self.shared_bytes(specs);
        let most_blocks = MOST_BLOCKS_PER_SM.min(MOST_WARPS_PER_SM / shape.warps);
        let blocks_per_sm = specs.blocks_that_fit(shared_bytes).min(most_blocks);
        let tiling = Tiling { blocks_per_sm, ..self.tiling(specs) };

        let with_blocks = |blocks: usize| {
            let hidden = if blocks * shape.warps > PARTITIONS { OVERLAP_OF_WARPS } else { 0.0 };
            (1.0 - hidden) * self.step_cycles()
        };
        let [alone, among_others] = [1, blocks_per_sm].map(with_blocks);
        let cost = cycles(problem, &tiling, specs, &StepCycles { alone, among_others });

        let source = Source::new::<Params>("attention_sm80", FILES, 32 * shape.warps, shared_bytes);
        let source = Params::configure(source, problem, &tiling, factors, 0)
            .set("aligned", self.is_aligned())
            .set("panel_columns", self.panel_columns);
        let form = if factors == Factors::BYTES { "_fp8" } else { "" };
        let team = if shape.team > 1 { format!("_team{}", shape.team) } else { String::new() };
        let name = format!("sm80_attention{form}_{}x{}{team}", shape.rows, shape.keys);
        Variant::plain(name, Rank { tier: self.tier(specs), cost }, tiling, source)
    }
}
