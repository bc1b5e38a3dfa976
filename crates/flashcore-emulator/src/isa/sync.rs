//! Barriers, groups of asynchronous work, `setmaxnreg` and `griddepcontrol`.

use super::decoder::Decoder;
use super::{Action, Flow, Gathering, action, flow};
use crate::fault::{Result, ensure, fault};
use crate::machine::{Queue, Slot, Step};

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
    if !d.take("cluster") {
        return named_barrier(d);
    }
    if d.take("wait") {
        d.take("acquire");
        return flow(wait_for_cluster);
    }
    d.require(&["arrive"])?;
    d.take_one_of(&["release", "relaxed"]);
    action(arrive_in_cluster)
}

fn named_barrier(d: &mut Decoder) -> Result<Action> {
    d.take("cta");
    let waits = d.require_one_of(&["sync", "arrive"])? == "sync";
    let id = d.source()?;
    let threads = if d.has_operand() { Some(d.source()?) } else { None };
    flow(move |step| {
        let id = step.uniform::<u32>(id)? as usize;
        let count = step.block().barriers.len();
        ensure!(id < count, Undefined, "barrier {id} of {count}");
        let round = match step.warp.barrier_round.take() {
            Some(round) => round,
            None => arrive_in_block(step, id, threads, waits)?,
        };
        let barrier = &mut step.cluster.blocks[step.warp.rank].barriers[id];
        if waits && !barrier.try_leave(round, &mut step.warp.timeline.clock) {
            step.warp.barrier_round = Some(round);
            return Ok(Flow::Stall);
        }
        Ok(Flow::Next)
    })
}

/// Returns the round that the warp has joined.
fn arrive_in_block(step: &mut Step, id: usize, threads: Option<Slot>, waits: bool) -> Result<u32> {
    let mut warps = None;
    if let Some(threads) = threads {
        let threads = step.uniform::<u32>(threads)?;
        ensure!(threads > 0 && threads % 32 == 0, Undefined, "a barrier for {threads} threads");
        warps = Some(threads as usize / 32);
    }
    let block = &mut step.cluster.blocks[step.warp.rank];
    let barrier = &mut block.barriers[id];
    // The chip only counts, and FlashAttention-4 has a warp arrive and then sync in one round.
    let is_twice = step.grid.launch.strict && barrier.has_arrived(step.warp.index);
    ensure!(!is_twice, Undefined, "a warp arrives twice in one round of a barrier");
    let round = barrier.arrive(step.warp.index, warps, waits)?;
    step.warp.timeline.release(step.lanes, &mut barrier.gathered);
    barrier.settle(block.running_warps);
    step.grid.patience.note_barrier_change();
    Ok(round)
}

fn arrive_in_cluster(step: &mut Step) -> Result<()> {
    ensure!(step.warp.cluster_round.is_none(), Undefined, "a second cluster arrival before the wait");
    let running_warps = step.cluster.running_warps();
    let barrier = &mut step.cluster.barrier;
    step.warp.cluster_round = Some(barrier.arrive(32 * step.warp.rank + step.warp.index, None, true)?);
    step.warp.timeline.release(step.lanes, &mut barrier.gathered);
    barrier.settle(running_warps);
    step.grid.patience.note_barrier_change();
    Ok(())
}

fn wait_for_cluster(step: &mut Step) -> Result<Flow> {
    let round = step.warp.cluster_round.ok_or_else(|| fault!(Undefined, "a cluster wait with no arrival"))?;
    if !step.cluster.barrier.try_leave(round, &mut step.warp.timeline.clock) {
        return Ok(Flow::Stall);
    }
    step.warp.cluster_round = None;
    Ok(Flow::Next)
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
    let grows = d.require_one_of(&["inc", "dec"])? == "inc";
    let count = d.literal()? as u32;
    ensure!((24..=256).contains(&count) && count.is_multiple_of(8), InvalidPtx, "setmaxnreg of {count}");
    flow(move |step| {
        let held = step.warp.register_budget;
        let goes_its_way = if grows { count >= held } else { count <= held };
        ensure!(goes_its_way, Undefined, "setmaxnreg from {held} to {count}");
        let Some(spare) = (step.block().spare_registers + held).checked_sub(count) else { return Ok(Flow::Stall) };
        step.block().spare_registers = spare;
        step.warp.register_budget = count;
        Ok(Flow::Next)
    })
}

pub(super) fn grid_dependency(d: &mut Decoder) -> Result<Action> {
    let waits = d.require_one_of(&["wait", "launch_dependents"])? == "wait";
    action(move |step| {
        if waits {
            step.warp.may_race_last_launch = false;
        }
        // The next kernel may be another library's, which reads before its own wait what is two launches old.
        let is_early = step.warp.may_race_last_launch && step.grid.launch.strict;
        ensure!(!is_early, Race, "the next launch is let start before griddepcontrol.wait");
        Ok(())
    })
}
