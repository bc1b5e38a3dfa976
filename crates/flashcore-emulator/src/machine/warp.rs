//! The state of a warp.

use super::global::POISON;
use super::hazards::Hazards;
use super::launch::Launch;
use super::registers::Registers;
use super::timeline::Timeline;
use super::waiting::Polls;

/// Lanes that are at one instruction.
#[derive(Clone, Copy)]
pub(super) struct Path {
    pub site: usize,
    pub lanes: u32,
    pub stalled: bool,
}

pub(crate) struct Warp {
    /// Its block's rank in the cluster.
    pub rank: usize,
    /// Its index in the block.
    pub index: usize,
    pub registers: Registers,
    /// The local memory of each lane, one after another.
    pub local: Vec<u8>,
    pub timeline: Timeline,
    pub hazards: Hazards,
    pub polls: Polls,
    pub register_budget: u32,
    /// The round of the named barrier that it waits at.
    pub barrier_round: Option<u32>,
    /// The round of the cluster barrier that it has arrived at.
    pub cluster_round: Option<u32>,
    /// Set until `griddepcontrol.wait`, in a launch that starts early.
    pub may_race_last_launch: bool,
    pub running_lanes: u32,
    pub(super) paths: Vec<Path>,
}

impl Warp {
    pub fn new(launch: &Launch, cluster: usize, rank: usize, index: usize, threads_in_block: usize) -> Self {
        let kernel = launch.kernel;
        let lanes = u32::MAX >> 32_usize.saturating_sub(threads_in_block - 32 * index);
        Self {
            rank,
            index,
            registers: kernel.registers.clone(),
            local: vec![POISON; 32 * kernel.local_bytes],
            timeline: Timeline::new(cluster as u32, rank * threads_in_block.div_ceil(32) + index),
            hazards: Hazards::new(if kernel.uses_wgmma { kernel.registers.rows() } else { 0 }),
            polls: Polls::default(),
            register_budget: kernel.registers_at_entry(),
            barrier_round: None,
            cluster_round: None,
            may_race_last_launch: launch.starts_early,
            running_lanes: lanes,
            paths: vec![Path { site: 0, lanes, stalled: false }],
        }
    }
}
