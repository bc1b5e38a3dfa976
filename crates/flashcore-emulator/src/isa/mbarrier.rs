//! The `mbarrier` instructions.

use super::decoder::Decoder;
use super::{Action, Flow, action, flow};
use crate::fault::Result;
use crate::machine::{Access, Space, lanes_of};

pub(super) fn decode(d: &mut Decoder) -> Result<Action> {
    d.require(&["b64"])?;
    d.require_space(Space::Shared)?;
    d.take_one_of(&["cta", "cluster"]);
    match d.require_one_of(&["init", "inval", "arrive", "expect_tx", "try_wait", "test_wait"])? {
        "init" => initialise(d),
        "inval" => invalidate(d),
        "arrive" => arrive(d),
        "expect_tx" => expect_bytes(d),
        _ => wait(d),
    }
}

fn initialise(d: &mut Decoder) -> Result<Action> {
    let address = d.address()?;
    let count = d.source()?;
    action(move |step| {
        let addresses = address.in_lanes(step);
        let counts = step.read(count);
        for lane in lanes_of(step.lanes) {
            step.init_mbarrier(addresses[lane], lane, counts[lane])?;
        }
        Ok(())
    })
}

fn invalidate(d: &mut Decoder) -> Result<Action> {
    let address = d.address()?;
    action(move |step| {
        let addresses = address.in_lanes(step);
        for lane in lanes_of(step.lanes) {
            step.mbarrier(addresses[lane], lane)?;
            step.bytes(Space::Shared, addresses[lane], 8, lane, Access::BarrierEnd)?;
            let (rank, offset) = step.locate(addresses[lane] as u32)?;
            step.cluster.blocks[rank].mbarriers.remove(&offset);
        }
        Ok(())
    })
}

fn expect_bytes(d: &mut Decoder) -> Result<Action> {
    d.take("relaxed");
    let address = d.address()?;
    let bytes = d.source()?;
    action(move |step| {
        let addresses = address.in_lanes(step);
        let bytes = step.read::<u32>(bytes);
        for lane in lanes_of(step.lanes) {
            let (barrier, _) = step.mbarrier(addresses[lane], lane)?;
            barrier.update(bytes[lane].into(), 0)?;
        }
        Ok(())
    })
}

/// The state that it gives is opaque on a chip. Here it is the number of the phase that was arrived at.
fn arrive(d: &mut Decoder) -> Result<Action> {
    d.take("release");
    let expects_bytes = d.take("expect_tx");
    let state = d.destination()?;
    let address = d.address()?;
    let amount = d.source_or(1)?;
    action(move |step| {
        let addresses = address.in_lanes(step);
        let amounts = step.read::<u32>(amount);
        let mut phases = [0; 32];
        step.warp.timeline.learn_of_copies(step.lanes);
        for lane in lanes_of(step.lanes) {
            let (barrier, warp) = step.mbarrier(addresses[lane], lane)?;
            phases[lane] = barrier.phase();
            warp.timeline.release(1 << lane, &mut barrier.gathered);
            if expects_bytes {
                barrier.update(amounts[lane].into(), 1)?;
            } else {
                barrier.update(0, amounts[lane])?;
            }
        }
        step.write(state, phases);
        step.grid.patience.note_barrier_change();
        Ok(())
    })
}

/// Blocks until the phase is over, and gives false only when nothing else can advance.
fn wait(d: &mut Decoder) -> Result<Action> {
    // Without this the operand is an arrival's state, whose low bit is its phase's parity.
    d.take("parity");
    d.take("acquire");
    let result = d.destination()?;
    let address = d.address()?;
    let parity = d.source()?;
    let _time_limit = d.source_or(0)?;
    flow(move |step| {
        let addresses = address.in_lanes(step);
        let parities = step.read::<u32>(parity);
        let mut is_over = [false; 32];
        for lane in lanes_of(step.lanes) {
            let (barrier, warp) = step.mbarrier(addresses[lane], lane)?;
            is_over[lane] = barrier.try_wait(parities[lane], &mut warp.timeline.clock);
            if !is_over[lane] && !step.grid.patience.is_timing_out {
                return Ok(Flow::Stall);
            }
        }
        step.write(result, is_over);
        Ok(if lanes_of(step.lanes).all(|lane| is_over[lane]) { Flow::Next } else { Flow::Yield })
    })
}
