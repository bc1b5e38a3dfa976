//! The `mbarrier` instructions.

use super::decoder::Decoder;
use super::{Action, Flow, action, flow};
use crate::fault::{Result, ensure};
use crate::machine::{Access, Space, lanes_of};
use crate::ptx::Operand;

pub(super) fn decode(d: &mut Decoder) -> Result<Action> {
    d.require(&["b64"])?;
    d.require_space(Space::Shared)?;
    d.ignore_scope_and_hints();
    match d.require_one_of(&["init", "inval", "arrive", "expect_tx", "try_wait", "test_wait"])? {
        "init" => {
            let (address, count) = (d.address()?, d.source()?);
            action(move |step| {
                let (addresses, counts) = (address.in_lanes(step), step.read(count));
                lanes_of(step.lanes).try_for_each(|lane| step.init_mbarrier(addresses[lane], lane, counts[lane]))
            })
        }
        "inval" => invalidate(d),
        "arrive" => arrive(d),
        "expect_tx" => {
            d.take("relaxed");
            let (address, bytes) = (d.address()?, d.source()?);
            action(move |step| {
                let (addresses, bytes) = (address.in_lanes(step), step.read::<u32>(bytes));
                lanes_of(step.lanes)
                    .try_for_each(|lane| step.mbarrier(addresses[lane], lane)?.0.update(bytes[lane].into(), 0))
            })
        }
        _ => wait(d),
    }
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

fn arrive(d: &mut Decoder) -> Result<Action> {
    d.take("release");
    let expects_bytes = d.take("expect_tx");
    let discards_state = matches!(d.peek(0), Some(Operand::Name(name)) if name == "_");
    ensure!(discards_state, InvalidPtx, "the state that mbarrier.arrive returns is not implemented");
    let (_, address, amount) = (d.destination()?, d.address()?, d.source_or(1)?);
    action(move |step| {
        let (addresses, amounts) = (address.in_lanes(step), step.read::<u32>(amount));
        for lane in lanes_of(step.lanes) {
            let (barrier, warp) = step.mbarrier(addresses[lane], lane)?;
            warp.timeline.release(1 << lane, &mut barrier.gathered);
            if expects_bytes { barrier.update(amounts[lane].into(), 1)? } else { barrier.update(0, amounts[lane])? }
        }
        step.cluster.timeouts = 0;
        Ok(())
    })
}

/// Blocks until the phase is over, and gives false only when nothing else in the cluster can advance.
fn wait(d: &mut Decoder) -> Result<Action> {
    d.require(&["parity"])?;
    d.take("acquire");
    let (to, address, parity, _time_limit) = (d.destination()?, d.address()?, d.source()?, d.source_or(0)?);
    flow(move |step| {
        let (addresses, parities, mut over) = (address.in_lanes(step), step.read::<u32>(parity), [false; 32]);
        for lane in lanes_of(step.lanes) {
            let (barrier, warp) = step.mbarrier(addresses[lane], lane)?;
            over[lane] = barrier.try_wait(parities[lane], &mut warp.timeline.clock);
            if !over[lane] && !step.cluster.timing_out {
                return Ok(Flow::Stall);
            }
        }
        step.write(to, over);
        Ok(if lanes_of(step.lanes).all(|lane| over[lane]) { Flow::Next } else { Flow::Yield })
    })
}
