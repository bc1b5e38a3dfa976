//! A kernel launch: its geometry, the driver's limits on it, and how much of it a GPU holds at once.

use super::shared::{RANK_SHIFT, SHARED_START};
use crate::Target;
use crate::fault::{Result, ensure};
use crate::isa::{Kernel, Special};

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
    /// The SMs of the GPU.
    pub multiprocessors: u32,
    /// Whether it has the attribute that lets it start before the last launch in its stream has ended.
    pub starts_early: bool,
    /// See [`Conditions::strict`](crate::Conditions::strict).
    pub strict: bool,
    /// The arguments, each at its parameter's offset.
    pub arguments: &'a [u8],
}

impl Launch<'_> {
    /// Checks the limits that the driver enforces on `target`.
    pub fn validate(&self, target: Target) -> Result<()> {
        self.validate_geometry(target)?;
        let kernel = self.kernel;
        let used = self.all_shared_bytes();
        let most = target.max_shared_bytes();
        ensure!(used <= most, InvalidValue, "{used} bytes of shared memory exceed the {most} of a block");
        // The compiler may move such a load above the wait for the launch that writes what it reads.
        let reads_too_early = self.strict && kernel.waits_for_last_launch && kernel.has_non_coherent_loads;
        ensure!(!reads_too_early, InvalidValue, "{} starts early and reads by ld.global.nc", kernel.name);
        ensure!(self.arguments.len() == kernel.argument_bytes, InvalidValue, "the arguments do not fit the parameters");
        Ok(())
    }

    fn validate_geometry(&self, target: Target) -> Result<()> {
        let Self { kernel, grid, block, cluster, .. } = *self;
        ensure!(is_within(grid, MAX_GRID), InvalidValue, "grid {grid:?} is empty or exceeds {MAX_GRID:?}");
        ensure!(is_within(block, MAX_BLOCK), InvalidValue, "block {block:?} is empty or exceeds {MAX_BLOCK:?}");
        let most = kernel.shape(".maxntid").map_or(MAX_THREADS, volume).min(MAX_THREADS);
        ensure!(volume(block) <= most, InvalidValue, "block {block:?} has more than {most} threads");
        for (given, directive) in [(block, ".reqntid"), (cluster, ".reqnctapercluster")] {
            let required = kernel.shape(directive).unwrap_or(given);
            ensure!(given == required, InvalidValue, "{given:?} differs from the kernel's {directive} {required:?}");
        }
        let most = if target == Target::Sm90a { MAX_CLUSTER } else { 1 };
        let fits = is_within(cluster, [most; 3]) && volume(cluster) <= most;
        let tiles = fits && (0..3).all(|axis| grid[axis] % cluster[axis] == 0);
        ensure!(tiles, InvalidValue, "cluster {cluster:?} exceeds {most} blocks or does not divide grid {grid:?}");
        Ok(())
    }

    fn all_shared_bytes(&self) -> u32 {
        self.shared_bytes.saturating_add(self.kernel.static_shared_bytes)
    }

    fn clusters_along_axes(&self) -> [u32; 3] {
        std::array::from_fn(|axis| self.grid[axis] / self.cluster[axis])
    }

    pub(super) fn clusters(&self) -> usize {
        self.clusters_along_axes().iter().map(|&count| count as usize).product()
    }

    /// The clusters that are sure to be resident together. ptxas may use all the registers that the bounds allow.
    pub(super) fn resident_clusters(&self) -> usize {
        let target = self.kernel.target;
        let threads = volume(self.block).next_multiple_of(32);
        let by_threads = target.threads_per_multiprocessor() / threads;
        let by_registers = Target::REGISTERS_PER_MULTIPROCESSOR / (threads * self.kernel.registers_at_entry()).max(1);
        let by_memory = target.shared_bytes_per_multiprocessor() / (SHARED_START + self.all_shared_bytes());
        let blocks = target.blocks_per_multiprocessor().min(by_threads).min(by_registers).min(by_memory);
        let clusters = self.multiprocessors * blocks.max(1) / volume(self.cluster);
        clusters.max(1) as usize
    }

    /// `%ctaid` of the block that has `rank` in the cluster `index`.
    pub(super) fn block_id(&self, index: usize, rank: u32) -> [u32; 3] {
        let cluster = coordinates(index as u64, self.clusters_along_axes());
        let within = coordinates(rank.into(), self.cluster);
        std::array::from_fn(|axis| cluster[axis] * self.cluster[axis] + within[axis])
    }

    pub(super) fn special(&self, special: Special, block: [u32; 3], rank: u32, thread: u32) -> u32 {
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
            Special::SharedAddress(offset) => rank << RANK_SHIFT | offset,
        }
    }
}

pub(super) fn volume(size: [u32; 3]) -> u32 {
    size.iter().product()
}

fn is_within(size: [u32; 3], limit: [u32; 3]) -> bool {
    (0..3).all(|axis| (1..=limit[axis]).contains(&size[axis]))
}

fn coordinates(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}
