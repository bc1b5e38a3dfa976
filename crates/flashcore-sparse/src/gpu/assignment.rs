//! Which SM computes each tile of a product, for the audit of schedules.

use flashcore_runtime::Result;
use flashcore_runtime::cuda::Specs;

use super::candidates::ranked;
use super::grid::assign_units;
use crate::problem::Problem;
use crate::schedule::Schedule;

/// How the default kernel of a product loads a GPU.
pub struct TileAssignment {
    /// The default kernel.
    pub kernel: String,
    /// How many units the GPU works on at once. A unit is the tiles of one cluster.
    pub workers: usize,
    /// For each unit of the launch, the worker that has it and its cycles in the cost model.
    pub units: Vec<(usize, f64)>,
    /// The multiply-adds of each SM, which owe nothing to the model. A tile that an edge cuts counts as a whole one.
    pub work_of_sms: Vec<f64>,
}

impl TileAssignment {
    /// That of a problem with no groups, on a GPU of these sizes.
    pub fn of(problem: &Problem, specs: Specs) -> Result<Self> {
        let schedule = Schedule::new(problem)?;
        let variant = ranked(problem, &schedule, specs)?.swap_remove(0);
        let estimate = &variant.estimate;
        let tiling = &estimate.tiling;
        let grid = estimate.grid(&specs);
        let workers = tiling.workers(&specs);

        let cycles = Vec::from_iter((0..grid.units()).map(|unit| estimate.unit_cycles(&grid, unit)));
        let units = Vec::from_iter(assign_units(&cycles, workers, tiling.persistent).into_iter().zip(cycles));

        // A step of a row window multiplies a varying number of stored blocks, so it counts their mean.
        let blocks_of_a_step = schedule.step_count() as f64 / estimate.lengths.steps.max(1) as f64;
        let sides = problem.product.oriented(tiling.product.swapped).sides;
        let tile_area: usize = (0..2).map(|side| tiling.outputs(side).min(sides[side].extent)).product();
        let step_work = blocks_of_a_step * (tile_area * tiling.product.depth) as f64;
        let mut work_of_sms = vec![0.0; specs.multiprocessors];
        for (unit, &(worker, _)) in units.iter().enumerate() {
            let steps = estimate.lengths.length(grid.job_of(unit));
            for rank in 0..tiling.cluster_blocks() {
                work_of_sms[tiling.sm_of(worker, rank, &specs)] += steps as f64 * step_work;
            }
        }
        Ok(Self { kernel: variant.name, workers, units, work_of_sms })
    }
}
