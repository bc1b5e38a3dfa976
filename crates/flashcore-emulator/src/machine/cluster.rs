//! What the warps of one cluster share.

use std::collections::VecDeque;

use super::barrier::Barrier;
use super::block::Block;
use super::clock::{Clock, ENTRIES_PER_WARP};
use super::shared::{Access, Visit};
use super::{Actor, GlobalMemory, Launch};
use crate::fault::Result;
use crate::profile::Probe;
use crate::tensor_map::Piece;

/// A bulk copy into shared memory that has been issued and has not landed.
pub(crate) struct PendingLoad {
    pub rank: usize,
    pub barrier: u32,
    pub pieces: Vec<Piece>,
    pub site: usize,
    /// What the issuing thread knew.
    pub clock: Clock,
}

pub(crate) struct Cluster<'a> {
    pub launch: &'a Launch<'a>,
    pub memory: &'a mut GlobalMemory,
    pub probe: Option<&'a mut Probe>,
    pub blocks: Vec<Block>,
    pub barrier: Barrier,
    pub loads: VecDeque<PendingLoad>,
    /// Set for one round when nothing can advance: `try_wait` then returns false instead of blocking.
    pub timing_out: bool,
    /// Rounds that timed out since a barrier last changed.
    pub timeouts: u32,
    pub warps: usize,
    mbarriers_made: usize,
}

impl<'a> Cluster<'a> {
    pub fn new(
        launch: &'a Launch,
        memory: &'a mut GlobalMemory,
        blocks: Vec<Block>,
        probe: Option<&'a mut Probe>,
    ) -> Self {
        let warps = blocks.iter().map(|block| block.running_warps).sum();
        let (barrier, loads) = Default::default();
        Self { launch, memory, probe, blocks, barrier, loads, timing_out: false, timeouts: 0, warps, mbarriers_made: 0 }
    }

    /// A clock entry for a new mbarrier.
    pub fn new_clock_entry(&mut self) -> usize {
        self.mbarriers_made += 1;
        self.warps * ENTRIES_PER_WARP + self.mbarriers_made
    }

    pub fn running_warps(&self) -> usize {
        self.blocks.iter().map(|block| block.running_warps).sum()
    }

    pub fn land(&mut self, load: &PendingLoad) -> Result<()> {
        let block = &mut self.blocks[load.rank];
        let actor = block.mbarrier(load.barrier)?.copies();
        let (kernel, issuer) = (self.launch.kernel, Actor { lanes: 0, ..actor });
        let visit = Visit { kernel, site: load.site, access: Access::Write, actor, issuer, clock: &load.clock };
        for piece in &load.pieces {
            let (inside, outside) = block.shared.visit(piece.shared, 16, &visit)?.split_at_mut(piece.inside);
            if piece.inside > 0 {
                inside.copy_from_slice(self.memory.bytes(piece.global, piece.inside)?);
            }
            outside.fill(0);
        }
        block.visitors.raise(actor.entry.into(), actor.epoch);
        self.timeouts = 0;
        block.mbarrier(load.barrier)?.update(-16 * load.pieces.len() as i64, 0)
    }
}
