//! The loop that runs a warp's instructions.
//!
//! Lanes that diverge form paths. The path furthest back in the program runs first and paths that meet merge, which
//! reconverges structured code; a collective instruction waits for all its lanes in any case.

use super::cluster::Cluster;
use super::grid::Grid;
use super::registers::lanes_of;
use super::step::Step;
use super::timeline::Queue;
use super::warp::{Path, Warp};
use crate::fault::{Result, ensure};
use crate::isa::{Flow, Gathering, Instruction, Kernel};

impl Warp {
    /// Runs at most `budget` instructions, and returns whether any finished.
    pub fn run(&mut self, cluster: &mut Cluster, grid: &mut Grid, budget: u32) -> Result<bool> {
        let kernel = grid.launch.kernel;
        for path in &mut self.paths {
            path.stalled = false;
        }
        let mut finished = 0;
        while finished < budget {
            let Some(at) = self.paths.iter().position(|path| !path.stalled) else { break };
            let path = self.paths[at];
            let (flow, active) = self
                .execute(&kernel.instructions[path.site], path, cluster, grid)
                .map_err(|fault| fault.at(self.place(path.site, path.lanes, cluster, kernel)))?;
            match flow {
                Flow::Stall => {
                    self.paths[at].stalled = true;
                    continue;
                }
                Flow::Next => self.paths[at].site += 1,
                Flow::Yield => self.paths[at] = Path { site: path.site + 1, stalled: true, ..path },
                Flow::Jump(target) => self.branch(at, active, Some(target)),
                Flow::Exit => self.branch(at, active, None),
            }
            if let Some(probe) = &mut grid.probe {
                probe.finish_instruction(kernel, grid.memory, path.site, active);
            }
            if self.paths.len() > 1 {
                self.merge_paths();
            }
            finished += 1;
        }
        Ok(finished > 0)
    }

    /// Returns where the path goes, and the lanes that ran the instruction.
    fn execute(
        &mut self,
        instruction: &Instruction,
        path: Path,
        cluster: &mut Cluster,
        grid: &mut Grid,
    ) -> Result<(Flow, u32)> {
        let lanes = match instruction.guard {
            Some((slot, true)) => path.lanes & self.registers.ballot(slot),
            Some((slot, false)) => path.lanes & !self.registers.ballot(slot),
            None => path.lanes,
        };
        if lanes == 0 {
            return Ok((Flow::Next, 0));
        }
        let members = self.members(instruction.gathering, lanes)?;
        if members & !path.lanes != 0 {
            return Ok((Flow::Stall, 0));
        }
        ensure!(members == lanes, Undefined, "only lanes {lanes:#010x} run a collective instruction: it is divergent");
        self.hazards.check(instruction, self.timeline.finished(Queue::Wgmma))?;
        let flow = (instruction.action)(&mut Step { warp: self, cluster, grid, lanes, site: path.site })?;
        Ok((flow, lanes))
    }

    /// The lanes that must be at an instruction for `lanes` to run it.
    fn members(&self, gathering: Gathering, lanes: u32) -> Result<u32> {
        let masks = match gathering {
            Gathering::None => return Ok(lanes),
            Gathering::Warp => return Ok(self.running_lanes),
            Gathering::Members(mask) => self.registers.read::<u32>(mask),
        };
        let mut members = 0;
        for lane in lanes_of(lanes) {
            let is_named = masks[lane] >> lane & 1 == 1;
            ensure!(is_named, Undefined, "a lane runs a collective instruction whose mask leaves it out");
            members |= masks[lane];
        }
        Ok(members & self.running_lanes)
    }

    /// Sends the `taken` lanes of a path to `target`, or out of the kernel, and the rest to the next instruction.
    fn branch(&mut self, at: usize, taken: u32, target: Option<usize>) {
        let path = self.paths.remove(at);
        if path.lanes != taken {
            self.paths.insert(at, Path { site: path.site + 1, lanes: path.lanes & !taken, ..path });
        }
        match target {
            Some(site) => self.paths.push(Path { site, lanes: taken, ..path }),
            None => self.running_lanes &= !taken,
        }
    }

    fn merge_paths(&mut self) {
        self.paths.sort_unstable_by_key(|path| path.site);
        self.paths.dedup_by(|later, kept| {
            let met = later.site == kept.site;
            if met {
                *kept = Path { lanes: kept.lanes | later.lanes, stalled: false, ..*kept };
            }
            met
        });
    }

    pub fn place(&self, site: usize, lanes: u32, cluster: &Cluster, kernel: &Kernel) -> String {
        let block = cluster.blocks[self.rank].id;
        let thread = 32 * self.index + lanes.trailing_zeros() as usize;
        format!("block {block:?} thread {thread} (lanes {lanes:#010x}): {}", kernel.describe(site))
    }

    /// Where each of its paths stands.
    pub fn places(&self, cluster: &Cluster, kernel: &Kernel) -> Vec<String> {
        let mut lines = Vec::new();
        for &path in &self.paths {
            let place = self.place(path.site, path.lanes, cluster, kernel);
            match self.polls.describe(path.site) {
                Some(poll) => lines.push(format!("{place}: {poll}")),
                None => lines.push(place),
            }
        }
        lines
    }
}
