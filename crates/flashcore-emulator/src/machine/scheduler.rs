//! Runs the warps of one cluster in turns, until they exit or deadlock.

use fastrand::Rng;

use super::barrier::Barrier;
use super::clock::Queue;
use super::cluster::Cluster;
use super::warp::Warp;
use crate::Fault;
use crate::fault::{Result, ensure, fault};

/// How often waits may time out, with nothing changing, before that counts as a deadlock.
const MAX_TIMEOUTS: u32 = 16;

impl Cluster<'_> {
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
