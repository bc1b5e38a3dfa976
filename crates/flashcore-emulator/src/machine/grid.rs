//! Runs a launch's grid, a cluster at a time.

use fastrand::Rng;

use super::GlobalMemory;
use super::block::Block;
use super::cluster::Cluster;
use super::launch::{Launch, volume};
use super::warp::Warp;
use crate::fault::Result;
use crate::isa::Special;
use crate::profile::Probe;
use crate::{Profile, Schedule};

impl Launch<'_> {
    /// Runs the grid to its end, a cluster at a time.
    pub fn run(&self, memory: &mut GlobalMemory, schedule: Schedule) -> Result<()> {
        self.run_grid(memory, schedule, None)
    }

    /// Runs the grid, and counts what it does.
    pub fn profile(&self, memory: &mut GlobalMemory, schedule: Schedule) -> Result<Profile> {
        let mut probe = Probe::default();
        self.run_grid(memory, schedule, Some(&mut probe))?;
        let (threads, cluster_blocks) = (volume(self.block), volume(self.cluster));
        Ok(Profile { threads, shared_bytes: self.shared_bytes, cluster_blocks, ..probe.into_profile(self.kernel) })
    }

    fn run_grid(&self, memory: &mut GlobalMemory, schedule: Schedule, mut probe: Option<&mut Probe>) -> Result<()> {
        let clusters = std::array::from_fn(|axis| self.grid[axis] / self.cluster[axis]);
        let mut order: Vec<u64> = (0..clusters.iter().map(|&count| u64::from(count)).product()).collect();
        let mut random = match schedule {
            Schedule::Late => None,
            Schedule::Seeded(seed) => Some(Rng::with_seed(seed)),
        };
        if let Some(random) = &mut random {
            random.shuffle(&mut order);
        }
        for index in order {
            self.run_cluster(coordinates(index, clusters), memory, random.as_mut(), probe.as_deref_mut())
                .map_err(|fault| fault.at(format!("kernel {}", self.kernel.name)))?;
        }
        Ok(())
    }

    fn run_cluster(
        &self,
        id: [u32; 3],
        memory: &mut GlobalMemory,
        random: Option<&mut Rng>,
        mut probe: Option<&mut Probe>,
    ) -> Result<()> {
        probe.iter_mut().for_each(|probe| probe.start_cluster());
        let threads = volume(self.block) as usize;
        let shared_end = (self.kernel.dynamic_shared_start + self.shared_bytes) as usize;
        let (mut blocks, mut warps) = (Vec::new(), Vec::new());
        for rank in 0..volume(self.cluster) {
            let within = coordinates(rank.into(), self.cluster);
            let block = std::array::from_fn(|axis| id[axis] * self.cluster[axis] + within[axis]);
            blocks.push(Block::new(block, threads.div_ceil(32), shared_end));
            for index in 0..threads.div_ceil(32) {
                let mut warp = Warp::new(self.kernel, rank as usize, index, threads);
                for &(special, slot) in &self.kernel.specials {
                    let value = |lane| self.special(special, block, rank, (32 * index + lane) as u32);
                    warp.registers.write(slot, u32::MAX, std::array::from_fn(value));
                }
                warps.push(warp);
            }
        }
        Cluster::new(self, memory, blocks, probe).run(warps, random)
    }

    fn special(&self, special: Special, block: [u32; 3], rank: u32, thread: u32) -> u32 {
        match special {
            Special::Thread(axis) => coordinates(thread.into(), self.block)[axis],
            Special::BlockSize(axis) => self.block[axis],
            Special::Block(axis) => block[axis],
            Special::GridSize(axis) => self.grid[axis],
            Special::Cluster(axis) => block[axis] / self.cluster[axis],
            Special::Clusters(axis) => self.grid[axis] / self.cluster[axis],
            Special::BlockInCluster(axis) => block[axis] % self.cluster[axis],
            Special::ClusterSize(axis) => self.cluster[axis],
            Special::Rank => rank,
            Special::Ranks => volume(self.cluster),
            Special::Lane => thread % 32,
            Special::SharedAddress(offset) => rank << super::RANK_SHIFT | offset,
        }
    }
}

fn coordinates(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}
