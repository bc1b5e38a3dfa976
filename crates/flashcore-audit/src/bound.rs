//! Which pipe, and which warp role's use of it, bounds one step of a block.
//!
//! Every role takes one turn of its loop in a step, and all share the SM's pipes. The fullest pipe gives a lower bound
//! on the step's cycles. It knows nothing of latencies, so it is a count and not a time.

use flashcore_runtime::compile::Target;

use crate::pipes::{PARTITIONS, Pipe};
use crate::roles::{Loop, PIPES, Role};
use crate::sass::Occupancy;

const WARPGROUP_WARPS: usize = 4;

/// The bytes that device memory gives one SM in a cycle: 3.0 TB/s over an H100's 132 SMs at 1.75 GHz, 1.8 over an
/// A100's 108 at 1.41, and elsewhere an RTX 5090's 1.7 over 170 at 2.4.
fn dram_bytes_per_cycle(target: Target) -> f64 {
    match target.0 {
        90..=103 => 13.0,
        80 => 12.0,
        _ => 4.2,
    }
}

#[derive(Clone, Copy)]
pub struct Bound {
    pipe: Pipe,
    /// The one that takes most of that pipe.
    role: Role,
    cycles: f64,
    /// The share of those cycles in which the tensor cores work.
    pub tensor_share: f64,
}

impl Bound {
    /// `loops` has the consumers' first. A kernel that streams an operand from device memory gives its bytes for each FLOP.
    pub fn of(
        loops: &[Loop],
        occupancy: Occupancy,
        target: Target,
        streamed_bytes_per_flop: Option<f64>,
    ) -> Option<Self> {
        let Occupancy { threads, blocks, .. } = occupancy;
        let block_warps = threads.div_ceil(32);
        // The other roles share at most one warpgroup beside consumers on `wgmma`, and one warp beside others.
        let team = if loops.first()?.uses_wgmma() { WARPGROUP_WARPS } else { 1 };
        let (consumers, helpers): (Vec<&Loop>, Vec<&Loop>) = loops.iter().partition(|one| one.role == Role::Consumer);
        let consumer_warps = if helpers.is_empty() { block_warps } else { (block_warps - 1) / team * team };
        let lone_warps = helpers.iter().filter(|one| !one.moves_data_by_lanes()).count();
        let warps = |one: &Loop| match one.role {
            Role::Consumer => consumer_warps as f64 / consumers.len() as f64,
            _ if one.moves_data_by_lanes() => (block_warps - consumer_warps).saturating_sub(lone_warps).max(1) as f64,
            _ => 1.0,
        };
        // A block with fewer warps than there are partitions leaves the others to the SM's further blocks.
        let side_by_side = (PARTITIONS / block_warps as f64).floor().clamp(1.0, blocks.max(1) as f64);
        let load = |one: &Loop, pipe| {
            // A lone warp has one partition's pipes, but all of shared memory's.
            let per_partition = warps(one) / PARTITIONS;
            one.cycles(pipe, target)
                * if pipe == Pipe::Lsu { per_partition } else { per_partition.ceil() / side_by_side }
        };
        let total = |pipe| loops.iter().map(|one| load(one, pipe)).sum::<f64>();

        let pipe = PIPES.into_iter().max_by(|&a, &b| total(a).total_cmp(&total(b)))?;
        let role = loops.iter().max_by(|a, b| load(a, pipe).total_cmp(&load(b, pipe)))?.role;
        let flops: f64 = consumers.iter().map(|one| warps(one) * one.flops()).sum();
        let dram_cycles = flops * streamed_bytes_per_flop.unwrap_or(0.0) / dram_bytes_per_cycle(target);
        let (pipe, cycles) = if dram_cycles > total(pipe) { (Pipe::Dram, dram_cycles) } else { (pipe, total(pipe)) };
        Some(Self { pipe, role, cycles, tensor_share: total(Pipe::Tensor) / cycles })
    }

    /// Whether it is instructions on single values, and neither the matrix products nor the moving of their operands.
    pub fn is_scalar_work(&self) -> bool {
        !matches!(self.pipe, Pipe::Tensor | Pipe::Lsu | Pipe::Dram)
    }
}

impl std::fmt::Display for Bound {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.pipe {
            Pipe::Dram => write!(f, "dram, {:.0} cycles", self.cycles),
            pipe => write!(f, "{pipe} of the {}, {:.0} cycles", self.role, self.cycles),
        }
    }
}
