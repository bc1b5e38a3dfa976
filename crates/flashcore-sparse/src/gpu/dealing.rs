//! How the default kernel shares a product out, for the audit of schedules.

use flashcore_runtime::Result;
use flashcore_runtime::cuda::Specs;

use super::candidates::ranked;
use crate::problem::Problem;
use crate::schedule::Schedule;

/// The units of a product's launch, and who gets them. A seat is a block, cluster or warp that works on one at a time.
pub struct Dealing {
    /// The default kernel.
    pub kernel: String,
    /// The work of each unit, in the order of the launch.
    pub units: Vec<f64>,
    /// How many units the GPU works on at once.
    pub seats: usize,
    /// The units of each seat, if the kernel fixes them. Otherwise each goes to the first seat that is free.
    pub fixed: Option<Vec<Vec<usize>>>,
}

impl Dealing {
    /// Of a problem with no groups, on a GPU of these sizes.
    pub fn of(problem: &Problem, specs: Specs) -> Result<Self> {
        let variant = ranked(problem, &Schedule::new(problem)?, specs)?.swap_remove(0);
        let tiling = &variant.fit.tiling;
        let grid = variant.fit.grid(&specs);
        let seats = tiling.seats(&specs);
        let mut fixed = None;
        if tiling.persistent {
            let launched = seats.min(grid.units());
            fixed = Some((0..launched).map(|seat| grid.dealt_to(seat, launched).collect()).collect());
        }
        let units = (0..grid.units()).map(|unit| variant.fit.unit_cycles(&grid, unit)).collect();
        Ok(Self { kernel: variant.name, units, seats, fixed })
    }
}
