//! Runs a launch's grid: as many clusters as the GPU holds at once, in turns.

use fastrand::Rng;

use super::cluster::Cluster;
use super::global::GlobalMemory;
use super::grid::Grid;
use super::history::History;
use super::launch::{Launch, volume};
use super::waiting::Patience;
use crate::fault::{Result, fault};
use crate::profile::Probe;
use crate::{Fault, Profile, Schedule};

/// A deadlock's report describes at most this many clusters.
const DESCRIBED_CLUSTERS: usize = 8;

impl Launch<'_> {
    /// Runs the grid to its end.
    pub fn run(&self, memory: &mut GlobalMemory, schedule: Schedule) -> Result<()> {
        self.run_grid(memory, schedule, false)?;
        Ok(())
    }

    /// Runs the grid, and counts what it does.
    pub fn profile(&self, memory: &mut GlobalMemory, schedule: Schedule) -> Result<Profile> {
        let probe = self.run_grid(memory, schedule, true)?;
        Ok(Profile {
            threads: volume(self.block),
            shared_bytes: self.shared_bytes,
            blocks: self.grid.map(u64::from).iter().product(),
            starts_early: self.starts_early,
            ..probe.expect("it was profiled").into_profile(self.kernel)
        })
    }

    fn run_grid(&self, memory: &mut GlobalMemory, schedule: Schedule, is_profiled: bool) -> Result<Option<Probe>> {
        let mut history = History::default();
        loop {
            let random = match schedule {
                Schedule::Late => None,
                Schedule::Seeded(seed) => Some(Rng::with_seed(seed)),
            };
            let probe = if is_profiled { Some(Probe::new(self.clusters())) } else { None };
            let patience = Patience::default();
            let mut grid = Grid { launch: self, memory, history: &mut history, probe, patience, random };
            let mut result = grid.run().map(|()| grid.probe);
            if history.undo_for_rerun(memory)? {
                continue;
            }
            // Bad input, such as sequences that overlap, may make blocks collide. The call then fails in any case.
            if let Some(race) = history.race.filter(|_| !memory.has_raised_fault_word()) {
                result = Err(race);
            }
            return result.map_err(|fault| fault.at(format!("kernel {}", self.kernel.name)));
        }
    }
}

impl Grid<'_> {
    fn run(&mut self) -> Result<()> {
        // Clusters that cannot hear from each other do the same in any interleaving, and one at a time is faster.
        let room = if self.launch.kernel.listens { self.launch.resident_clusters() } else { 1 };
        let mut unstarted = self.start_order().into_iter();
        let mut resident: Vec<Cluster> = Vec::new();
        loop {
            for index in unstarted.by_ref().take(room - resident.len()) {
                resident.push(Cluster::new(self.launch, index));
            }
            if resident.is_empty() {
                return Ok(());
            }
            if let Some(random) = &mut self.random {
                random.shuffle(&mut resident);
            }
            let mut advanced = false;
            for cluster in &mut resident {
                advanced |= cluster.take_turn(self)?;
            }
            resident.retain(|cluster| !cluster.warps.is_empty());
            self.patience.end_round(advanced);
            if self.patience.is_exhausted() {
                return Err(self.deadlock(&mut resident, unstarted.len()));
            }
        }
    }

    /// CUDA promises no order. Chips start low indices first, and other people's kernels count on that.
    fn start_order(&mut self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.launch.clusters()).collect();
        if let Some(random) = &mut self.random {
            random.shuffle(&mut order);
        } else if self.launch.strict && self.launch.kernel.listens {
            order.reverse();
        }
        order
    }

    fn deadlock(&self, resident: &mut [Cluster], unstarted: usize) -> Fault {
        let mut lines = vec!["no thread can go on".to_string()];
        if unstarted > 0 && self.launch.kernel.listens {
            let blocks = volume(self.launch.cluster) as usize;
            lines.push(format!(
                "{} blocks fill the GPU, so {} cannot start",
                resident.len() * blocks,
                unstarted * blocks
            ));
        }
        resident.sort_by_key(|cluster| cluster.index);
        for cluster in resident.iter_mut().take(DESCRIBED_CLUSTERS) {
            lines.extend(cluster.describe(self.launch.kernel));
        }
        fault!(Deadlock, "{}", lines.join("\n    "))
    }
}
