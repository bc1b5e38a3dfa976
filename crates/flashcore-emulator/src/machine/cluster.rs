//! A cluster: its warps, and what they share.

use std::collections::VecDeque;

use super::Launch;
use super::barrier::Barrier;
use super::block::Block;
use super::clock::Epochs;
use super::grid::Grid;
use super::launch::volume;
use super::ordering::Access;
use super::shared::Visit;
use super::timeline::ENTRIES_PER_WARP;
use super::warp::Warp;
use crate::fault::Result;
use crate::tensor_map::{PIECE_BYTES, Piece};

/// A bulk copy into shared memory that has been issued and has not landed.
pub(crate) struct PendingLoad {
    pub rank: usize,
    pub barrier: u32,
    pub pieces: Vec<Piece>,
    pub site: usize,
    /// What the issuing thread knew.
    pub known: Epochs,
}

pub(crate) struct Cluster {
    /// Its place in the grid.
    pub index: usize,
    pub blocks: Vec<Block>,
    /// The warps that have not exited. They are lent out while they run.
    pub warps: Vec<Warp>,
    pub warps_at_start: usize,
    pub barrier: Barrier,
    pub loads: VecDeque<PendingLoad>,
    mbarriers_made: usize,
}

impl Cluster {
    pub fn new(launch: &Launch, index: usize) -> Self {
        let threads = volume(launch.block) as usize;
        let warps_in_block = threads.div_ceil(32);
        let shared_end = (launch.kernel.dynamic_shared_start + launch.shared_bytes) as usize;
        let mut blocks = Vec::new();
        let mut warps = Vec::new();
        for rank in 0..volume(launch.cluster) {
            let id = launch.block_id(index, rank);
            blocks.push(Block::new(id, warps_in_block, shared_end));
            for warp_index in 0..warps_in_block {
                let mut warp = Warp::new(launch, index, rank as usize, warp_index, threads);
                for &(special, slot) in &launch.kernel.specials {
                    let value = |lane| launch.special(special, id, rank, (32 * warp_index + lane) as u32);
                    warp.registers.write(slot, u32::MAX, std::array::from_fn(value));
                }
                warps.push(warp);
            }
        }
        Self {
            index,
            blocks,
            warps_at_start: warps.len(),
            warps,
            barrier: Barrier::default(),
            loads: VecDeque::new(),
            mbarriers_made: 0,
        }
    }

    /// A clock entry for a new mbarrier.
    pub fn new_clock_entry(&mut self) -> usize {
        self.mbarriers_made += 1;
        self.warps_at_start * ENTRIES_PER_WARP + self.mbarriers_made
    }

    pub fn running_warps(&self) -> usize {
        self.blocks.iter().map(|block| block.running_warps).sum()
    }

    pub fn land(&mut self, load: &PendingLoad, grid: &mut Grid) -> Result<()> {
        let block = &mut self.blocks[load.rank];
        let actor = block.mbarrier(load.barrier)?.copies();
        let kernel = grid.launch.kernel;
        let visit = Visit { kernel, site: load.site, access: Access::Write, actor, issuer: actor, known: &load.known };
        for piece in &load.pieces {
            let (inside, outside) = block.shared.visit(piece.shared, PIECE_BYTES, &visit)?.split_at_mut(piece.inside);
            if piece.inside > 0 {
                inside.copy_from_slice(grid.memory.bytes(piece.global, piece.inside)?);
            }
            outside.fill(0);
        }
        block.visitors.raise(actor.entry.into(), actor.epoch);
        grid.patience.note_barrier_change();
        let bytes = (PIECE_BYTES * load.pieces.len()) as i64;
        block.mbarrier(load.barrier)?.update(-bytes, 0)
    }
}
