//! A model of what a tiling costs, in the cycles of one SM. It ranks kernels, and is not a time.

use flashcore_runtime::cuda::Specs;

use super::grid::Grid;
use super::load::Load;
use super::tiling::Tiling;

/// What one SM can draw from L2, in bytes a cycle, when all do.
const LOADED_BYTES_PER_CYCLE: f64 = 40.0;
const STORED_BYTES_PER_CYCLE: f64 = 64.0;
/// Loads never hide all of the arithmetic, so a tile of idle rows is not free.
const EXPOSED_ARITHMETIC: f64 = 1.0 / 3.0;
/// A block's first loads, and what is left of them when they overlap the last tile's epilogue.
const TILE_OVERHEAD: f64 = 1500.0;
const PERSISTENT_TILE_OVERHEAD: f64 = 375.0;
/// The launch that adds up split jobs.
const SUMMING_OVERHEAD: f64 = 5000.0;
/// No job is cut into parts shorter than this along k.
const MIN_PART_DEPTH: usize = 512;
/// The hardware gives a plain grid's next unit to whichever SM is free, so a fixed deal must be about as even.
const MOST_UNEVEN_DEAL: f64 = 1.02;
const UNEVEN_DEAL_PENALTY: f64 = 4.0;
/// A deal is judged by enough seats to have this many units, and taken to be even if they have more rounds than this.
const SAMPLED_UNITS: usize = 4096;
const MOST_SAMPLED_ROUNDS: usize = 512;
/// The last panel's longest jobs start last, so that panel must have this many times their work for each seat.
const LAST_PANEL_MARGIN: usize = 2;

/// What one step of one tile takes.
#[derive(Clone, Copy)]
pub(super) struct Step {
    /// Its values of k, with their padding.
    pub depth: usize,
    pub arithmetic: f64,
    pub loaded_bytes: f64,
    /// Whether one tile is stored while the next is multiplied.
    pub hides_stores: bool,
}

impl Step {
    /// For a kernel that loads both sides of its tile, and takes `arithmetic` cycles for 64 values of k.
    pub fn new(tiling: &Tiling, depth_unit: usize, arithmetic: f64) -> Self {
        let product = &tiling.product;
        let mut depth = product.depth;
        if product.groups.is_some() && !product.has_row_groups() {
            depth /= product.batches.max(1);
        }
        depth = depth.next_multiple_of(depth_unit);
        let lines = |side: usize| {
            let inside = tiling.tile[side].min(product.sides[side].extent * tiling.tile[side] / tiling.outputs(side));
            let sharers = if tiling.cluster_side == Some(1 - side) { tiling.cluster_blocks() } else { 1 };
            inside as f64 / sharers as f64
        };
        let loaded_bytes = (lines(0) + lines(1)) * (depth * product.float.size()) as f64;
        Self { depth, arithmetic: arithmetic * depth as f64 / 64.0, loaded_bytes, hides_stores: false }
    }

    fn cycles(&self) -> f64 {
        self.arithmetic.max(self.loaded_bytes / LOADED_BYTES_PER_CYCLE) + EXPOSED_ARITHMETIC * self.arithmetic
    }
}

/// A tiling with its splits and panels decided, the jobs that it then has, and their cost.
#[derive(Clone)]
pub(super) struct Fit {
    pub tiling: Tiling,
    pub load: Load,
    step_cycles: f64,
    tile_cycles: f64,
    pub cost: f64,
}

impl Fit {
    /// `load` is the schedule's.
    pub fn best(tiling: Tiling, load: &Load, specs: &Specs, step: Step) -> Self {
        if tiling.product.has_row_groups() {
            return Self::new(tiling, Load::of_spans(&tiling.product, tiling.tile[tiling.token_side()]), specs, step);
        }
        let whole = Self::new(tiling, load.clone(), specs, step);
        let limit = whole.steps_for_each_seat(specs).max(MIN_PART_DEPTH.div_ceil(step.depth.max(1)));
        if load.longest() <= limit {
            return whole;
        }
        let mut split = Self::new(Tiling { step_limit: Some(limit), ..tiling }, load.split(limit), specs, step);
        split.cost += SUMMING_OVERHEAD;
        if split.cost < whole.cost { split } else { whole }
    }

    fn new(tiling: Tiling, load: Load, specs: &Specs, step: Step) -> Self {
        let product = &tiling.product;
        let at_once = (tiling.blocks_per_sm * tiling.units_per_block) as f64;
        let [rows, columns] = [0, 1].map(|side| tiling.outputs(side).min(product.sides[side].extent));
        let storing = (rows * columns * product.out.size()) as f64 / STORED_BYTES_PER_CYCLE;
        let step_cycles = step.cycles();
        let summing = load.steps as f64 / load.jobs().max(1) as f64 * step_cycles;
        let starting = if tiling.persistent { PERSISTENT_TILE_OVERHEAD } else { TILE_OVERHEAD };
        // The last tile's store has nothing to hide behind, and only half of the warps to do it.
        let [each_store, last_store] =
            if step.hides_stores { [(storing - summing).max(0.0), 2.0 * storing] } else { [storing, 0.0] };
        let tile_cycles = (each_store + starting) / at_once;

        let mut fit = Self { tiling, load, step_cycles, tile_cycles, cost: 0.0 };
        if !fit.load.is_even() {
            fit.tiling.most_panels = (fit.steps_for_each_seat(specs) / fit.load.longest() / LAST_PANEL_MARGIN).max(1);
        }
        let tiles = fit.grid(specs).units() as f64 * tiling.cluster_blocks() as f64;
        let typical = (tiles / specs.multiprocessors as f64).ceil() * (summing + tile_cycles);
        // A unit that has its SM to itself cannot keep all of it busy.
        let longest = fit.load.longest() as f64 * step_cycles * at_once.sqrt() + tile_cycles;
        fit.cost = typical.max(longest) + last_store;
        if tiling.persistent && !fit.load.is_even() && fit.unevenness(specs) > MOST_UNEVEN_DEAL {
            fit.cost *= UNEVEN_DEAL_PENALTY;
        }
        fit
    }

    pub fn grid(&self, specs: &Specs) -> Grid {
        Grid::new(&self.tiling, &self.tiling.product, self.load.jobs(), specs)
    }

    pub fn unit_cycles(&self, grid: &Grid, unit: usize) -> f64 {
        self.load.length(grid.job_of(unit)) as f64 * self.step_cycles + self.tile_cycles
    }

    fn steps_for_each_seat(&self, specs: &Specs) -> usize {
        let job_units = Grid { jobs: 1, ..self.grid(specs) }.units();
        self.load.steps.saturating_mul(job_units).div_ceil(self.tiling.seats(specs))
    }

    /// The busiest seat's work in a fixed deal, over the least that any deal could give it.
    fn unevenness(&self, specs: &Specs) -> f64 {
        let grid = self.grid(specs);
        let seats = self.tiling.seats(specs);
        if grid.units() <= seats || grid.units() / seats > MOST_SAMPLED_ROUNDS {
            return 1.0;
        }
        let work_of = |seat: usize| grid.dealt_to(seat, seats).map(|unit| self.unit_cycles(&grid, unit)).sum::<f64>();
        let gap = grid.units().div_ceil(SAMPLED_UNITS);
        let sampled = (0..seats).step_by(gap).chain([seats - 1]);
        let busiest = sampled.map(work_of).fold(0.0, f64::max);
        let mean_unit = self.load.steps as f64 / self.load.jobs() as f64 * self.step_cycles + self.tile_cycles;
        busiest / (mean_unit * grid.units() as f64 / seats as f64).max(self.unit_cycles(&grid, 0))
    }
}
