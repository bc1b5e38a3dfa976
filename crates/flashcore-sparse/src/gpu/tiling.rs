//! How jobs are cut into tiles, and a model of what that costs.

use flashcore_runtime::cuda::Specs;

use crate::problem::Product;
use crate::schedule::Schedule;

/// What one SM can draw from L2, in bytes a cycle, when all do.
const BYTES_PER_CYCLE: f64 = 40.0;
/// A block's first loads, in cycles.
const TILE_OVERHEAD: f64 = 1500.0;
/// The launch that adds up split jobs, in cycles.
const SUMMING_OVERHEAD: f64 = 5000.0;
/// No job is cut into parts shorter than this along k.
const MIN_PART_DEPTH: usize = 512;

/// How long a schedule's jobs are, in steps.
pub(super) struct Load {
    jobs: usize,
    total: usize,
    longest: usize,
}

impl Load {
    pub fn of(schedule: &Schedule) -> Self {
        let lengths = schedule.jobs.iter().map(|job| job.steps().len());
        Self { jobs: schedule.jobs.len(), total: lengths.clone().sum(), longest: lengths.max().unwrap_or(0) }
    }

    /// Whether a fixed share of the jobs for each SM would leave some idle.
    pub fn is_skewed(&self) -> bool {
        self.longest * self.jobs > 2 * self.total
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    /// As the kernel sees it, which may be swapped.
    pub product: Product,
    pub tile: [usize; 2],
    /// The side along which neighbouring units lie.
    pub fast_side: usize,
    /// The neighbours that share their loads of the other side.
    pub cluster_blocks: usize,
    pub units_per_block: usize,
    pub blocks_per_sm: usize,
    /// Whether blocks loop over tiles, which hides a tile's first loads behind the last one's epilogue.
    pub persistent: bool,
    /// The most steps in a job, if longer ones are split.
    pub step_limit: Option<usize>,
}

/// The grid for one call, as `tile.cuh` walks it.
pub(super) struct Work {
    pub panel_tiles: [usize; 2],
    pub panels: [usize; 2],
    pub units: usize,
    pub blocks: usize,
}

impl Tiling {
    /// A plain grid, with no clusters and no splits.
    pub fn new(product: Product, tile: [usize; 2], blocks_per_sm: usize) -> Self {
        // Tiles of one stored block read the same rows of a dense factor.
        let fast_side = usize::from(product.only_right_is_blocked());
        Self {
            product,
            tile,
            fast_side,
            cluster_blocks: 1,
            units_per_block: 1,
            blocks_per_sm,
            persistent: false,
            step_limit: None,
        }
    }

    /// The part of a kernel's name that says what its tiles are.
    pub fn name(&self) -> String {
        format!("{}x{}{}", self.tile[0], self.tile[1], if self.product.swapped { "_swapped" } else { "" })
    }

    /// Whether another tiling is bound to do better: its stores fill only parts of sectors, or it takes large blocks a
    /// warp at a time, without tensor cores.
    pub fn is_wasteful(&self) -> bool {
        let (product, [rows, columns]) = (&self.product, self.product.sides.map(|side| side.extent));
        let large_blocks = product.sides.iter().all(|side| !side.blocked || side.extent * product.depth >= 256);
        match product.swapped {
            _ if self.units_per_block > 1 => large_blocks && product.dtype.size() == 2,
            true => rows < 8 || (self.tile[1] > columns && product.out_dtype.size() == 2),
            false => self.tile[1] < columns && self.tile[1] * product.out_dtype.size() < 32,
        }
    }

    fn tiles(&self, product: &Product, side: usize) -> usize {
        product.sides[side].extent.div_ceil(self.tile[side]).max(1).next_multiple_of(self.together(side))
    }

    fn together(&self, side: usize) -> usize {
        if side == self.fast_side { self.cluster_blocks } else { 1 }
    }

    /// `product` is a run's, which may be smaller than the plan's.
    pub fn work(&self, product: &Product, jobs: usize, specs: &Specs) -> Work {
        let tiles = [0, 1].map(|side| self.tiles(product, side));
        // All jobs go through one panel of a dense factor before the next, while it fills a third of L2.
        let panel_tiles = [0, 1].map(|side| {
            let most = specs.l2_bytes / 3 / (self.tile[side] * product.inner.max(1) * product.dtype.size());
            let panels = if product.sides[side].blocked { 1 } else { tiles[side].div_ceil(most.max(1)) };
            tiles[side].div_ceil(panels).next_multiple_of(self.together(side))
        });
        let panels = [0, 1].map(|side| tiles[side].div_ceil(panel_tiles[side]));
        let units = [panel_tiles, panels, [jobs, product.batches]]
            .as_flattened()
            .iter()
            .fold(1_usize, |units, &n| units.saturating_mul(n));
        let resident = (specs.multiprocessors * self.blocks_per_sm / self.cluster_blocks).max(1) * self.cluster_blocks;
        let blocks = units.div_ceil(self.units_per_block);
        Work { panel_tiles, panels, units, blocks: if self.persistent { blocks.min(resident) } else { blocks } }
    }

    /// Decides whether to split long jobs, and returns the estimated cycles. `arithmetic` is what 64 values of k take an
    /// SM for one tile, and `depth` is a step's, with its padding.
    pub fn fit(self, load: &Load, specs: &Specs, depth: usize, arithmetic: f64) -> (Self, f64) {
        let (product, at_once) = (&self.product, self.blocks_per_sm * self.units_per_block);
        let inside = [0, 1].map(|side| self.tile[side].min(product.sides[side].extent) as f64);
        let loaded = inside[self.fast_side] + inside[1 - self.fast_side] / self.cluster_blocks as f64;
        // Loads never hide all of the arithmetic, so a tile of idle rows is not free.
        let loading = 64.0 * loaded * product.dtype.size() as f64 / BYTES_PER_CYCLE;
        let step = (arithmetic.max(loading) + arithmetic / 3.0) * depth as f64 / 64.0;
        let storing = inside[0] * inside[1] * product.out_dtype.size() as f64 / 64.0;
        let overhead = (storing + TILE_OVERHEAD / if self.persistent { 4.0 } else { 1.0 }) / at_once as f64;
        let job_tiles = (self.tiles(product, 0) * self.tiles(product, 1)) as f64 * product.batches as f64;
        let multiprocessors = specs.multiprocessors as f64;

        let estimate = |jobs: usize, longest: usize| {
            let waves = (jobs as f64 * job_tiles / multiprocessors).ceil();
            let typical = waves * (load.total as f64 / jobs.max(1) as f64 * step + overhead);
            // A unit that has its SM to itself cannot keep all of it busy.
            typical.max(longest as f64 * step * (at_once as f64).sqrt() + overhead)
        };
        let whole = estimate(load.jobs, load.longest);
        let share = load.total as f64 * job_tiles / (multiprocessors * at_once as f64);
        let limit = (share.ceil() as usize).max(MIN_PART_DEPTH.div_ceil(depth.max(1)));
        let split = estimate(load.jobs.max(load.total.div_ceil(limit)), limit) + SUMMING_OVERHEAD;
        if load.longest > limit && split < whole {
            (Self { step_limit: Some(limit), ..self }, split)
        } else {
            (self, whole)
        }
    }
}

/// The `tiles` worth trying for each orientation: none that a smaller one in the list covers as well.
pub(super) fn orientations<T: Copy>(product: &Product, shapes: &[T], tile: fn(T) -> [usize; 2]) -> Vec<(Product, T)> {
    let mut found = Vec::new();
    for product in [false, true].map(|swapped| product.oriented(swapped)) {
        let count = |tile: [usize; 2]| [0, 1].map(|side| product.sides[side].extent.div_ceil(tile[side]));
        let is_wasteful = |own: [usize; 2]| {
            let smaller = |other: &[usize; 2]| *other != own && other[0] <= own[0] && other[1] <= own[1];
            shapes.iter().map(|&shape| tile(shape)).filter(smaller).any(|other| count(other) == count(own))
        };
        found.extend(shapes.iter().filter(|&&shape| !is_wasteful(tile(shape))).map(|&shape| (product, shape)));
    }
    found
}
