//! What the warps of a block share.

use std::collections::BTreeMap;

use super::barrier::Barrier;
use super::clock::{Clock, Epochs};
use super::mbarrier::MBarrier;
use super::shared::SharedMemory;
use crate::fault::{Result, fault};

pub(crate) struct Block {
    pub id: [u32; 3],
    pub shared: SharedMemory,
    pub barriers: [Barrier; 16],
    pub mbarriers: BTreeMap<u32, MBarrier>,
    pub running_warps: usize,
    /// The groups of `wgmma` that each warp has committed.
    pub wgmma_groups: Vec<u32>,
    /// Registers for each lane that `setmaxnreg.dec` has returned and no warp has claimed.
    pub spare_registers: u32,
    /// Accesses by other blocks and by copies, all of which must precede the block's exit.
    pub visitors: Epochs,
    /// What its warps knew when they exited.
    pub departed: Clock,
}

impl Block {
    pub fn new(id: [u32; 3], warps: usize, shared_end: usize) -> Self {
        Self {
            id,
            shared: SharedMemory::new(shared_end),
            barriers: Default::default(),
            mbarriers: BTreeMap::new(),
            running_warps: warps,
            wgmma_groups: vec![0; warps],
            spare_registers: 0,
            visitors: Epochs::default(),
            departed: Clock::default(),
        }
    }

    pub fn mbarrier(&mut self, offset: u32) -> Result<&mut MBarrier> {
        self.mbarriers.get_mut(&offset).ok_or_else(|| fault!(Undefined, "no mbarrier is initialised at {offset:#x}"))
    }
}
