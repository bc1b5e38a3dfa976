//! Barriers, fences, groups of asynchronous work, and `setmaxnreg`.

use super::decoder::Decoder;
use super::{Action, Flow, Gathering, action, flow};
use crate::fault::{Result, ensure, fault};
use crate::machine::Queue;

pub(super) fn barrier(d: &mut Decoder) -> Result<Action> {
    if d.take("warp") {
        d.members()?;
        return action(|step| {
            step.warp.timeline.synchronise(step.lanes);
            Ok(())
        });
    }
    d.gathering = Gathering::Warp;
    d.take("aligned");
    if d.take("cluster") {
        return cluster_barrier(d);
    }
    d.take("cta");
    let waits = d.require_one_of(&["sync", "arrive"])? == "sync";
    let (id, threads) = (d.source()?, if d.has_operand() { Some(d.source()?) } else { None });
    flow(move |step| {
        let (id, threads) = (step.uniform::<u32>(id)?, threads.map(|slot| step.uniform::<u32>(slot)).transpose()?);
        ensure!(
            threads.is_none_or(|count| count > 0 && count % 32 == 0),
            Undefined,
            "a barrier for {threads:?} threads"
        );
        let warp = &mut *step.warp;
        let block = &mut step.cluster.blocks[warp.rank];
        let barrier = block.barriers.get_mut(id as usize).ok_or_else(|| fault!(Undefined, "barrier {id} of 16"))?;
        let round = match warp.barrier_round.take() {
            Some(round) => round,
            None => {
                let round = barrier.arrive(warp.index, threads.map(|count| count as usize / 32), waits)?;
                warp.timeline.release(step.lanes, &mut barrier.gathered);
                barrier.settle(block.running_warps);
                step.grid.patience.note_barrier_change();
                round
            }
        };
        if waits && !barrier.try_leave(round, &mut warp.timeline.clock) {
            warp.barrier_round = Some(round);
            return Ok(Flow::Stall);
        }
        Ok(Flow::Next)
    })
}

fn cluster_barrier(d: &mut Decoder) -> Result<Action> {
    if d.take("wait") {
        d.take("acquire");
        return flow(|step| {
            let round = step.warp.cluster_round.ok_or_else(|| fault!(Undefined, "a cluster wait with no arrival"))?;
            if !step.cluster.barrier.try_leave(round, &mut step.warp.timeline.clock) {
                return Ok(Flow::Stall);
            }
            step.warp.cluster_round = None;
            Ok(Flow::Next)
        });
    }
    d.require(&["arrive"])?;
    d.take_one_of(&["release", "relaxed"]);
    action(|step| {
        ensure!(step.warp.cluster_round.is_none(), Undefined, "a second cluster arrival before the wait");
        let running = step.cluster.running_warps();
        let (warp, barrier) = (&mut *step.warp, &mut step.cluster.barrier);
        warp.cluster_round = Some(barrier.arrive(32 * warp.rank + warp.index, None, true)?);
        warp.timeline.release(step.lanes, &mut barrier.gathered);
        barrier.settle(running);
        step.grid.patience.note_barrier_change();
        Ok(())
    })
}

pub(super) fn fence(d: &mut Decoder) -> Result<Action> {
    if d.take_all(&["proxy", "async"]) {
        ensure!(d.target().capability() >= 90, InvalidPtx, "fence.proxy.async needs sm_90");
        if d.take_one_of(&["shared::cta", "shared::cluster", "global"]) == Some("global") {
            return action(|_| Ok(()));
        }
        return action(|step| {
            step.warp.timeline.fence_proxy(step.lanes, step.cluster.warps_at_start);
            Ok(())
        });
    }
    // Memory here is sequentially consistent, so these fences have nothing to do.
    d.take("mbarrier_init");
    d.take_one_of(&["sc", "acq_rel", "release", "acquire"]);
    d.require_one_of(&["cta", "cluster", "gpu", "gl", "sys"])?;
    action(|_| Ok(()))
}

/// Time does not pass here, so a sleep only lets others go first.
pub(super) fn sleep(d: &mut Decoder) -> Result<Action> {
    d.require(&["u32"])?;
    d.source()?;
    flow(|_| Ok(Flow::Yield))
}

pub(super) fn commit_group(queue: Queue) -> Result<Action> {
    action(move |step| {
        if step.owns(queue) {
            step.warp.timeline.commit(queue);
        }
        Ok(())
    })
}

pub(super) fn wait_group(d: &mut Decoder, queue: Queue) -> Result<Action> {
    let pending = d.literal()? as u32;
    action(move |step| {
        if step.owns(queue) {
            step.warp.timeline.wait(queue, pending);
        }
        Ok(())
    })
}

pub(super) fn set_max_registers(d: &mut Decoder) -> Result<Action> {
    d.aligned()?;
    d.require(&["u32"])?;
    let (grows, count) = (d.require_one_of(&["inc", "dec"])? == "inc", d.literal()? as u32);
    ensure!((24..=256).contains(&count) && count % 8 == 0, InvalidPtx, "setmaxnreg of {count}");
    flow(move |step| {
        let held = step.warp.register_budget;
        ensure!(if grows { count >= held } else { count <= held }, Undefined, "setmaxnreg from {held} to {count}");
        let Some(spare) = (step.block().spare_registers + held).checked_sub(count) else { return Ok(Flow::Stall) };
        step.block().spare_registers = spare;
        step.warp.register_budget = count;
        Ok(Flow::Next)
    })
}

pub(super) fn grid_dependency(d: &mut Decoder) -> Result<Action> {
    let waits = d.require_one_of(&["wait", "launch_dependents"])? == "wait";
    action(move |step| {
        step.warp.may_race_last_launch &= !waits;
        Ok(())
    })
}
