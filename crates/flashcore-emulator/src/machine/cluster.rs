//! Runs the blocks of one cluster together, until they exit or deadlock.

use std::collections::VecDeque;

use fastrand::Rng;

use super::barrier::Barrier;
use super::block::Block;
use super::clock::{Clock, ENTRIES_PER_WARP, Queue};
use super::shared::{Access, Visit};
use super::warp::Warp;
use super::{Actor, GlobalMemory, Launch};
use crate::Fault;
use crate::fault::{Result, ensure, fault};
use crate::profile::Probe;
use crate::tensor_map::Piece;

/// How often waits may time out, with nothing changing, before that counts as a deadlock.
const MAX_TIMEOUTS: u32 = 16;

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

    pub fn run(&mut self, mut warps: Vec<Warp>, mut random: Option<&mut Rng>) -> Result<()> {
        while !warps.is_empty() {
            let mut advanced = false;
            if let Some(random) = &mut random {
                random.shuffle(&mut warps);
            }
            for warp in &mut warps {
                let budget = random.as_mut().map_or(1 << 16, |random| 1 << random.u32(0..12));
                advanced |= warp.run(self, budget)?;
                if warp.running_lanes == 0 {
                    self.retire(warp)?;
                }
            }
            warps.retain(|warp| warp.running_lanes != 0);
            self.timing_out = !advanced && self.loads.is_empty();
            self.timeouts += u32::from(self.timing_out);
            if self.timeouts > MAX_TIMEOUTS {
                return Err(self.deadlock(&mut warps));
            }
            if !self.loads.is_empty() && (!advanced || random.as_mut().is_some_and(|random| random.bool())) {
                let which = random.as_mut().map_or(0, |random| random.usize(..self.loads.len()));
                let load = self.loads.remove(which).expect("the index is in range");
                self.land(&load).map_err(|fault| fault.at(self.launch.kernel.describe(load.site)))?;
            }
        }
        Ok(())
    }

    fn land(&mut self, load: &PendingLoad) -> Result<()> {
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

    fn retire(&mut self, warp: &mut Warp) -> Result<()> {
        let block = &mut self.blocks[warp.rank];
        let id = block.id;
        for (queue, work) in [(Queue::Wgmma, "wgmma"), (Queue::BulkStore, "bulk store")] {
            let idle = warp.timeline.is_idle(queue);
            ensure!(idle, Undefined, "warp {} of block {id:?} exits with a {work} in flight", warp.index);
        }
        warp.timeline.release(u32::MAX, &mut block.departed);
        block.running_warps -= 1;
        block.barriers.iter_mut().for_each(|barrier| barrier.settle(block.running_warps));
        if block.running_warps == 0 {
            let quiet =
                self.loads.iter().all(|load| load.rank != warp.rank) && block.departed.dominates(&block.visitors);
            ensure!(
                quiet,
                Race,
                "block {id:?} exits while a copy or a cluster peer may still address its shared memory"
            );
            ensure!(
                block.barriers.iter().all(Barrier::is_idle),
                Undefined,
                "block {id:?} exits inside a barrier's round"
            );
            if let Some((offset, state)) =
                block.mbarriers.iter().find(|(_, state)| self.launch.strict && !state.is_between_phases())
            {
                return Err(fault!(Undefined, "block {id:?} exits with mbarrier {offset:#x} under way: {state}"));
            }
        }
        self.barrier.settle(self.running_warps());
        self.timeouts = 0;
        Ok(())
    }

    fn deadlock(&self, warps: &mut [Warp]) -> Fault {
        warps.sort_by_key(|warp| (warp.rank, warp.index));
        let mut lines: Vec<String> = warps.iter().flat_map(|warp| warp.places(self)).collect();
        for block in &self.blocks {
            let states = block.mbarriers.iter();
            lines.extend(states.map(|(offset, state)| format!("block {:?} mbarrier {offset:#x}: {state}", block.id)));
        }
        fault!(Deadlock, "no thread can go on\n    {}", lines.join("\n    "))
    }
}
