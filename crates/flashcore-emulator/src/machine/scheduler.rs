//! Runs the warps and copies of one cluster in turns, and checks what they leave behind.

use super::barrier::Barrier;
use super::cluster::Cluster;
use super::grid::Grid;
use super::timeline::Queue;
use super::warp::Warp;
use crate::fault::{Result, ensure};
use crate::isa::Kernel;

/// The instructions of a warp's turn on the late schedule: enough to reach its next wait.
const LATE_TURN: u32 = 1 << 16;
/// A seeded turn has a power of two of instructions, below this one.
const SEEDED_TURN_BITS: u32 = 12;

impl Cluster {
    /// Gives each warp a turn, and may land one copy. Returns whether anything advanced.
    pub fn take_turn(&mut self, grid: &mut Grid) -> Result<bool> {
        if let Some(probe) = &mut grid.probe {
            probe.enter_cluster(self.index);
        }
        let advanced = self.run_warps(grid)?;
        let Some(load) = self.load_to_land(grid, advanced).and_then(|which| self.loads.remove(which)) else {
            return Ok(advanced);
        };
        let kernel = grid.launch.kernel;
        self.land(&load, grid).map_err(|fault| fault.at(kernel.describe(load.site)))?;
        Ok(true)
    }

    fn run_warps(&mut self, grid: &mut Grid) -> Result<bool> {
        let mut warps = std::mem::take(&mut self.warps);
        if let Some(random) = &mut grid.random {
            random.shuffle(&mut warps);
        }
        let mut advanced = false;
        for warp in &mut warps {
            let budget = match &mut grid.random {
                Some(random) => 1 << random.u32(0..SEEDED_TURN_BITS),
                None => LATE_TURN,
            };
            advanced |= warp.run(self, grid, budget)?;
            if warp.running_lanes == 0 {
                self.retire(warp, grid.launch.strict)?;
                grid.patience.note_news();
            }
        }
        warps.retain(|warp| warp.running_lanes != 0);
        self.warps = warps;
        Ok(advanced)
    }

    fn load_to_land(&self, grid: &mut Grid, warps_advanced: bool) -> Option<usize> {
        if self.loads.is_empty() {
            return None;
        }
        let Some(random) = &mut grid.random else {
            return if warps_advanced { None } else { Some(0) };
        };
        if warps_advanced && !random.bool() {
            return None;
        }
        Some(random.usize(..self.loads.len()))
    }

    fn retire(&mut self, warp: &mut Warp, strict: bool) -> Result<()> {
        let block = &mut self.blocks[warp.rank];
        for (queue, work) in [(Queue::Wgmma, "wgmma"), (Queue::BulkStore, "bulk store")] {
            let is_idle = warp.timeline.is_idle(queue);
            ensure!(is_idle, Undefined, "warp {} of block {:?} exits with a {work} in flight", warp.index, block.id);
        }
        warp.timeline.release(u32::MAX, &mut block.departed);
        block.running_warps -= 1;
        for barrier in &mut block.barriers {
            barrier.settle(block.running_warps);
        }
        if block.running_warps == 0 {
            self.check_exit(warp.rank, strict)?;
        }
        self.barrier.settle(self.running_warps());
        Ok(())
    }

    fn check_exit(&self, rank: usize, strict: bool) -> Result<()> {
        let block = &self.blocks[rank];
        let id = block.id;
        let is_quiet =
            self.loads.iter().all(|load| load.rank != rank) && block.departed.cluster.dominates(&block.visitors);
        ensure!(
            is_quiet,
            Race,
            "block {id:?} exits while a copy or a cluster peer may still address its shared memory"
        );
        if !strict {
            return Ok(());
        }
        ensure!(block.barriers.iter().all(Barrier::is_idle), Undefined, "block {id:?} exits inside a barrier's round");
        for (offset, state) in &block.mbarriers {
            let is_idle = state.is_between_phases();
            ensure!(is_idle, Undefined, "block {id:?} exits with mbarrier {offset:#x} under way: {state}");
        }
        Ok(())
    }

    /// Where each warp stands, and the state of each mbarrier.
    pub fn describe(&mut self, kernel: &Kernel) -> Vec<String> {
        self.warps.sort_by_key(|warp| (warp.rank, warp.index));
        let mut lines = Vec::new();
        for warp in &self.warps {
            lines.extend(warp.places(self, kernel));
        }
        for block in &self.blocks {
            for (offset, state) in &block.mbarriers {
                lines.push(format!("block {:?} mbarrier {offset:#x}: {state}", block.id));
            }
        }
        lines
    }
}
