//! A model of what a tiling costs, in the cycles of one SM. It ranks kernels, and is not a time.

use flashcore_runtime::cuda::Specs;

use super::grid::{Grid, assign_units, persistent_units};
use super::job_lengths::{JobLengths, SplitK};
use super::tiling::Tiling;

/// What global memory gives each SM when all read. FlashMLA's README reports 3,000 GB/s on an H800 SXM5, which has 132
/// SMs at about 1.755 GHz.
pub(super) const MEMORY_BYTES_PER_CYCLE: f64 = 13.0;
/// What one SM can load from L2 when all do, and store to it. These two are estimates.
const L2_LOAD_BYTES_PER_CYCLE: f64 = 40.0;
const L2_STORE_BYTES_PER_CYCLE: f64 = 64.0;
/// Work that overlaps with slower work is never all hidden, so a tile of idle rows is not free. This share still counts.
const EXPOSED_SHARE: f64 = 1.0 / 3.0;
/// A block's first loads, and what is left of them when they overlap the last tile's epilogue.
const TILE_OVERHEAD: f64 = 1500.0;
const PERSISTENT_TILE_OVERHEAD: f64 = 375.0;
/// The launch that adds up the parts of split-K.
const SPLIT_K_OVERHEAD: f64 = 5000.0;
/// Split-K makes no part shorter than this along k.
const MIN_PART_DEPTH: usize = 512;
/// The jobs of a last wave are tried in at most so many parts.
const MOST_TAIL_PARTS: usize = 8;
/// Partial sums that take more of L2 than this go through memory.
const PARTS_IN_L2: f64 = 0.5;
/// The tile schedulers are followed through about this many units. With more waves than this they are taken to be even.
const SIMULATED_UNITS: usize = 4096;
const MOST_SIMULATED_WAVES: usize = 512;
/// A persistent launch is balanced if its busiest worker has at most this many times the work of a plain grid's.
const MOST_IMBALANCE: f64 = 1.04;
/// The last panel's longest jobs start last, so that panel must have this many times their work for each worker.
const LAST_PANEL_MARGIN: usize = 2;

/// What one step of one tile takes.
#[derive(Clone, Copy)]
pub(super) struct StepCost {
    /// Its values of k, with their padding.
    pub depth: usize,
    pub arithmetic: f64,
    pub loaded_bytes: f64,
    /// Whether one tile is stored while the next is multiplied.
    pub hides_stores: bool,
}

impl StepCost {
    /// For a kernel that loads both sides of its tile, and takes `arithmetic` cycles for 64 values of k.
    pub fn new(tiling: &Tiling, depth_unit: usize, arithmetic: f64) -> Self {
        let product = &tiling.product;
        let mut depth = product.depth;
        if product.groups.is_some() && !product.has_row_groups() {
            depth /= product.batches.max(1);
        }
        depth = depth.next_multiple_of(depth_unit);
        let loaded_bytes = |side: usize| tiling.loaded_bytes(side, depth) as f64 / tiling.multicast_blocks(side) as f64;
        let loaded_bytes = loaded_bytes(0) + loaded_bytes(1);
        Self { depth, arithmetic: arithmetic * depth as f64 / 64.0, loaded_bytes, hides_stores: false }
    }

    fn cycles(&self) -> f64 {
        self.arithmetic.max(self.loaded_bytes / L2_LOAD_BYTES_PER_CYCLE) + EXPOSED_SHARE * self.arithmetic
    }
}

/// A tiling with its split-K and its panels decided, the jobs that it then has, and their cost.
#[derive(Clone)]
pub(super) struct Estimate {
    pub tiling: Tiling,
    pub lengths: JobLengths,
    step_cycles: f64,
    tile_cycles: f64,
    pub cost: f64,
    /// False if its tiles would be shared out better by a plain grid.
    pub is_balanced: bool,
}

/// What split-K's partial sums cost: each of the `parts` is written in f32, and read again by a launch of its own.
fn summing_cycles(tiling: &Tiling, parts: usize, specs: &Specs) -> f64 {
    let [rows, columns] = tiling.product.sides.map(|side| side.extent as f64);
    let bytes = parts as f64 * tiling.product.batches as f64 * rows * columns * size_of::<f32>() as f64;
    let in_memory = (bytes - PARTS_IN_L2 * specs.l2_bytes as f64).max(0.0);
    let cycles = bytes / L2_LOAD_BYTES_PER_CYCLE + 2.0 * in_memory / MEMORY_BYTES_PER_CYCLE;
    SPLIT_K_OVERHEAD + cycles / specs.multiprocessors as f64
}

impl Estimate {
    /// The cheapest of the tiling without split-K and with each cut that could pay. `lengths` are those of the whole jobs.
    pub fn best(tiling: Tiling, lengths: &JobLengths, specs: &Specs, step: StepCost) -> Self {
        if tiling.product.has_row_groups() {
            return Self::new(tiling, JobLengths::of_spans(&tiling.product, tiling.span_tokens()), specs, step);
        }
        let whole = Self::new(tiling, lengths.clone(), specs, step);
        let split_ks = whole.split_ks(specs, MIN_PART_DEPTH.div_ceil(step.depth.max(1)));
        let mut best = whole;
        for split_k in split_ks {
            let (cut, parts) = lengths.split(split_k);
            let summing = summing_cycles(&tiling, parts, specs);
            if parts == 0 || (best.is_balanced && best.even_cycles(specs) + summing >= best.cost) {
                continue;
            }
            let mut split = Self::new(Tiling { split_k: Some(split_k), ..tiling }, cut, specs, step);
            split.cost += summing;
            if (!split.is_balanced, split.cost) < (!best.is_balanced, best.cost) {
                best = split;
            }
        }
        best
    }

    /// The cuts worth trying: of jobs that are longer than a worker's share or than half of it, and of the jobs that would
    /// leave a last wave partly empty.
    fn split_ks(&self, specs: &Specs, fewest_steps: usize) -> Vec<SplitK> {
        let limited = |steps: usize| SplitK {
            most_steps: steps.max(fewest_steps).try_into().unwrap_or(u32::MAX),
            ..SplitK::NONE
        };
        let share = self.steps_of_a_worker(specs);
        let mut split_ks = vec![limited(share), limited(share.div_ceil(2))];
        let grid = self.grid(specs);
        let workers = self.tiling.workers(specs);
        let jobs = self.lengths.jobs_with_steps();
        let left_over = Grid { jobs, ..grid }.units() % workers;
        if left_over == 0 {
            return split_ks;
        }
        let job_units = grid.last_panel_tiles * grid.other_tiles;
        let most_parts = (self.lengths.length(jobs - 1) / fewest_steps).min(MOST_TAIL_PARTS);
        let tail_jobs = left_over.div_ceil(job_units).min(jobs);
        // The parts fill the last wave, and the places in the one before it that their jobs leave.
        let filling = (workers - left_over) / (tail_jobs * job_units) + 1;
        let mut counts = Vec::from([2, 3, filling].map(|parts| parts.min(most_parts)));
        counts.sort_unstable();
        counts.dedup();
        let tail_jobs = tail_jobs.try_into().unwrap_or(u16::MAX);
        let with_tail = |parts: usize| SplitK { tail_jobs, tail_parts: parts as u16, ..limited(share) };
        split_ks.extend(counts.into_iter().filter(|&parts| parts > 1).map(with_tail));
        split_ks
    }

    /// The cycles of each SM if all had the same work.
    fn even_cycles(&self, specs: &Specs) -> f64 {
        let job_tiles = Grid { jobs: 1, ..self.grid(specs) }.units() as f64 * self.tiling.cluster_blocks() as f64;
        self.lengths.steps as f64 * self.step_cycles * job_tiles / specs.multiprocessors as f64
    }

    fn new(tiling: Tiling, lengths: JobLengths, specs: &Specs, step: StepCost) -> Self {
        let product = &tiling.product;
        let at_once = (tiling.blocks_per_sm * tiling.units_per_block) as f64;
        let [rows, columns] = [0, 1].map(|side| tiling.outputs(side).min(product.sides[side].extent));
        let storing = (rows * columns * product.out.size()) as f64 / L2_STORE_BYTES_PER_CYCLE;
        let step_cycles = step.cycles();
        let summing = lengths.steps as f64 / lengths.jobs().max(1) as f64 * step_cycles;
        let starting = if tiling.persistent { PERSISTENT_TILE_OVERHEAD } else { TILE_OVERHEAD };
        // The last tile's store has nothing to hide behind, and only half of the warps to do it.
        let [each_store, last_store] =
            if step.hides_stores { [(storing - summing).max(0.0), 2.0 * storing] } else { [storing, 0.0] };
        let tile_cycles = (each_store + starting) / at_once;

        let mut estimate = Self { tiling, lengths, step_cycles, tile_cycles, cost: 0.0, is_balanced: true };
        let longest_steps = estimate.lengths.longest();
        if !estimate.lengths.is_even() {
            estimate.tiling.most_panels =
                (estimate.steps_of_a_worker(specs) / longest_steps / LAST_PANEL_MARGIN).max(1);
        }
        let tiles = estimate.grid(specs).units() as f64 * tiling.cluster_blocks() as f64;
        let waves = tiles / specs.multiprocessors as f64;
        // Only the device knows how full the last wave of an MoE is, so that counts as half empty.
        let waves = if product.has_row_groups() { (waves + 0.5).max(1.0) } else { waves.ceil() };
        let mut busiest_sm = waves * (summing + tile_cycles);
        if !estimate.lengths.is_even() {
            let imbalance;
            (busiest_sm, imbalance) = estimate.simulate(specs).unwrap_or_else(|| {
                let imbalance = estimate.sampled_imbalance(specs);
                (busiest_sm * imbalance, imbalance)
            });
            estimate.is_balanced = imbalance <= MOST_IMBALANCE;
        }
        // A unit that has its SM to itself cannot keep all of it busy.
        let longest = longest_steps as f64 * step_cycles * at_once.sqrt() + tile_cycles;
        let computing = busiest_sm.max(longest) + last_store;
        let reading = estimate.least_memory_bytes() / (MEMORY_BYTES_PER_CYCLE * specs.multiprocessors as f64);
        estimate.cost = computing + (1.0 - EXPOSED_SHARE) * (reading - computing).max(0.0);
        estimate
    }

    pub fn grid(&self, specs: &Specs) -> Grid {
        Grid::new(&self.tiling, &self.tiling.product, self.lengths.jobs(), specs)
    }

    pub fn unit_cycles(&self, grid: &Grid, unit: usize) -> f64 {
        self.lengths.length(grid.job_of(unit)) as f64 * self.step_cycles + self.tile_cycles
    }

    fn steps_of_a_worker(&self, specs: &Specs) -> usize {
        let job_units = Grid { jobs: 1, ..self.grid(specs) }.units();
        self.lengths.steps.saturating_mul(job_units).div_ceil(self.tiling.workers(specs))
    }

    /// The bytes of the weights, which global memory must give at least once: stored blocks, or the experts in use.
    fn least_memory_bytes(&self) -> f64 {
        let product = &self.tiling.product;
        let bytes = |side: usize, lines: usize| self.tiling.bytes_of(side, lines) as f64 * product.depth as f64;
        if product.has_row_groups() {
            let side = 1 - self.tiling.token_side();
            let lines = product.sides[side].outer * self.tiling.tile[side] / self.tiling.outputs(side);
            return bytes(side, lines) * self.lengths.jobs().min(product.batches) as f64;
        }
        let side = usize::from(product.only_right_is_blocked());
        let has_one_block_a_step = product.sides[side].blocked && !product.sides[1 - side].blocked;
        if !has_one_block_a_step || self.tiling.in_row_windows {
            return 0.0;
        }
        bytes(side, product.sides[side].extent) * self.lengths.steps as f64
    }

    /// Follows the tile scheduler through every unit, unless there are too many. It gives the cycles of the busiest SM, and
    /// the busiest worker's over those in a plain grid. Both of those lose the same to a last wave that is not full.
    fn simulate(&self, specs: &Specs) -> Option<(f64, f64)> {
        let grid = self.grid(specs);
        if grid.units() > SIMULATED_UNITS {
            return None;
        }
        let workers = self.tiling.workers(specs);
        let cycles = Vec::from_iter((0..grid.units()).map(|unit| self.unit_cycles(&grid, unit)));
        let loads = |persistent: bool| {
            let mut loads = vec![0.0; workers];
            for (worker, cycles) in assign_units(&cycles, workers, persistent).into_iter().zip(&cycles) {
                loads[worker] += cycles;
            }
            loads
        };
        let most = |loads: &[f64]| loads.iter().copied().fold(0.0, f64::max);
        let own = loads(self.tiling.persistent);
        let mut sm_loads = vec![0.0; specs.multiprocessors];
        for (worker, load) in own.iter().enumerate() {
            sm_loads[self.tiling.sm_of(worker, 0, specs)] += load;
        }
        Some((most(&sm_loads), if self.tiling.persistent { most(&own) / most(&loads(false)) } else { 1.0 }))
    }

    /// The same ratio for a launch of many waves, from a sample of the workers. A plain grid is then all but even.
    fn sampled_imbalance(&self, specs: &Specs) -> f64 {
        let grid = self.grid(specs);
        let units = grid.units();
        let workers = self.tiling.workers(specs);
        if !self.tiling.persistent || units / workers > MOST_SIMULATED_WAVES {
            return 1.0;
        }
        let cycles = |unit: usize| self.unit_cycles(&grid, unit);
        let sampled = (0..workers).step_by(units.div_ceil(SIMULATED_UNITS)).chain([workers - 1]);
        let busiest =
            sampled.map(|worker| persistent_units(worker, workers, units).map(cycles).sum()).fold(0.0, f64::max);
        let mean = self.lengths.steps as f64 / self.lengths.jobs() as f64 * self.step_cycles + self.tile_cycles;
        busiest / (mean * units as f64 / workers as f64).max(cycles(0))
    }
}
