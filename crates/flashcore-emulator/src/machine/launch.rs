//! A kernel launch: the driver's limits on it, and its grid of clusters.

use fastrand::Rng;

use super::GlobalMemory;
use super::block::Block;
use super::cluster::Cluster;
use super::warp::Warp;
use crate::fault::{Result, ensure};
use crate::isa::{Kernel, Special};
use crate::profile::Probe;
use crate::{Profile, Schedule, Target};

const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_THREADS: u32 = 1024;
const MAX_CLUSTER: u32 = 8;

/// A kernel with its geometry and arguments.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    /// The kernel to run.
    pub kernel: &'a Kernel,
    /// Blocks in the grid.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub block: [u32; 3],
    /// Blocks in a cluster.
    pub cluster: [u32; 3],
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
    /// See [`Conditions::strict`](crate::Conditions::strict).
    pub strict: bool,
    /// The arguments, each at its parameter's offset.
    pub arguments: &'a [u8],
}

impl Launch<'_> {
    /// Checks the limits that the driver enforces on `target`.
    pub fn validate(&self, target: Target) -> Result<()> {
        let Self { kernel, grid, block, cluster, .. } = *self;
        let within = |size: [u32; 3], limit: [u32; 3]| (0..3).all(|axis| (1..=limit[axis]).contains(&size[axis]));
        ensure!(within(grid, MAX_GRID), InvalidValue, "grid {grid:?} is empty or exceeds {MAX_GRID:?}");
        ensure!(within(block, MAX_BLOCK), InvalidValue, "block {block:?} is empty or exceeds {MAX_BLOCK:?}");
        let most = kernel.shape(".maxntid").map_or(MAX_THREADS, volume).min(MAX_THREADS);
        ensure!(volume(block) <= most, InvalidValue, "block {block:?} has more than {most} threads");
        for (given, directive) in [(block, ".reqntid"), (cluster, ".reqnctapercluster")] {
            let required = kernel.shape(directive).unwrap_or(given);
            ensure!(given == required, InvalidValue, "{given:?} differs from the kernel's {directive} {required:?}");
        }
        let most = if target == Target::Sm90a { MAX_CLUSTER } else { 1 };
        let tiles = within(cluster, [most; 3]) && volume(cluster) <= most && (0..3).all(|a| grid[a] % cluster[a] == 0);
        ensure!(tiles, InvalidValue, "cluster {cluster:?} exceeds {most} blocks or does not divide grid {grid:?}");
        let (used, most) = (self.shared_bytes.saturating_add(kernel.static_shared_bytes), target.max_shared_bytes());
        ensure!(used <= most, InvalidValue, "{used} bytes of shared memory exceed the {most} of a block");
        ensure!(self.arguments.len() == kernel.argument_bytes, InvalidValue, "the arguments do not fit the parameters");
        Ok(())
    }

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

fn volume(size: [u32; 3]) -> u32 {
    size.iter().product()
}

fn coordinates(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}
