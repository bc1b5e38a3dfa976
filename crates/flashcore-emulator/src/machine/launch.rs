//! A kernel launch, and the driver's limits on it.

use crate::Target;
use crate::fault::{Result, ensure};
use crate::isa::Kernel;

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
        // The compiler may move such a load above the wait for the launch that writes what it reads.
        let reads_too_early = self.strict && kernel.starts_early && kernel.has_non_coherent_loads;
        ensure!(!reads_too_early, InvalidValue, "{} starts early and reads by ld.global.nc", kernel.name);
        ensure!(self.arguments.len() == kernel.argument_bytes, InvalidValue, "the arguments do not fit the parameters");
        Ok(())
    }
}

pub(super) fn volume(size: [u32; 3]) -> u32 {
    size.iter().product()
}
