//! Bulk tensor copies. A load lands when the scheduler chooses; a store counts as reading until its group is waited for.

use super::decoder::{Address, Decoder};
use super::memory::ignore_cache_policy;
use super::sync::{commit_group, wait_group};
use super::{Action, action};
use crate::fault::{Result, ensure};
use crate::machine::{Access, PendingLoad, Queue, RANK_SHIFT, Slot, Space, Step, lanes_of};
use crate::tensor_map::TensorMap;

pub(super) fn decode(d: &mut Decoder) -> Result<Action> {
    if d.take("commit_group") {
        return commit_group(Queue::BulkStore);
    }
    if d.take("wait_group") {
        d.take("read");
        return wait_group(d, Queue::BulkStore);
    }
    d.require(&["tensor"])?;
    d.take("tile");
    let rank = d.take_with(|word| word.strip_suffix('d')?.parse().ok()).ok_or_else(|| d.unknown())?;
    let decoded = match (d.space(), d.space()) {
        (Space::Shared, Space::Global) => load(d, rank),
        (Space::Global, Space::Shared) => store(d, rank),
        _ => Err(d.unknown()),
    }?;
    ignore_cache_policy(d)?;
    Ok(decoded)
}

pub(super) fn prefetch_map(d: &mut Decoder) -> Result<Action> {
    let (space, address) = (d.space(), d.address()?);
    action(move |step| {
        let addresses = address.in_lanes(step);
        lanes_of(step.lanes).try_for_each(|lane| read_map(step, space, addresses[lane], lane).map(drop))
    })
}

fn read_map(step: &mut Step, space: Space, address: u64, lane: usize) -> Result<TensorMap> {
    ensure!(address.is_multiple_of(64), Misaligned, "a tensor map at {address:#x}, not a multiple of 64");
    let mut bytes = [0; 128];
    for (piece, offset) in bytes.chunks_mut(16).zip((0..).step_by(16)) {
        step.load(space, address + offset, lane, piece)?;
    }
    TensorMap::decode(&bytes)
}

fn read_box(step: &mut Step, (map, corner): &(Address, Vec<Slot>), lane: usize) -> Result<(TensorMap, Vec<i32>)> {
    let corner = corner.iter().map(|&slot| step.read(slot)[lane]).collect();
    Ok((read_map(step, Space::Generic, map.in_lanes(step)[lane], lane)?, corner))
}

fn load(d: &mut Decoder, rank: usize) -> Result<Action> {
    d.require(&["mbarrier::complete_tx::bytes"])?;
    let (to, tensor, barrier) = (d.address()?, d.tensor_address(rank)?, d.address()?);
    let multicast = if d.take("multicast::cluster") { Some(d.source()?) } else { None };
    action(move |step| {
        for lane in lanes_of(step.lanes) {
            let (map, corner) = read_box(step, &tensor, lane)?;
            step.expect_last_launch_over()?;
            let (rank, start) = step.locate(to.in_lanes(step)[lane] as u32)?;
            let (barrier_rank, barrier) = step.locate(barrier.in_lanes(step)[lane] as u32)?;
            ensure!(rank == barrier_rank, Undefined, "a copy's mbarrier is in another block than its destination");
            for rank in lanes_of(multicast.map_or(1 << rank, |mask| step.read::<u16>(mask)[lane].into())) {
                step.check_mbarrier((rank as u32) << RANK_SHIFT | barrier, lane)?;
                let mut clock = Default::default();
                step.warp.timeline.release(1 << lane, &mut clock);
                let pieces = map.pieces(&corner, start)?;
                let inside = pieces.iter().filter(|piece| piece.inside > 0);
                step.observe(|probe| inside.for_each(|piece| probe.global(piece.global, piece.inside, false)));
                step.cluster.loads.push_back(PendingLoad { rank, barrier, pieces, site: step.site, clock });
            }
        }
        Ok(())
    })
}

fn store(d: &mut Decoder, rank: usize) -> Result<Action> {
    d.require(&["bulk_group"])?;
    let (tensor, from) = (d.tensor_address(rank)?, d.address()?);
    action(move |step| {
        for lane in lanes_of(step.lanes) {
            let (map, corner) = read_box(step, &tensor, lane)?;
            ensure!(corner.iter().all(|&at| at >= 0), Undefined, "a store at the negative coordinates {corner:?}");
            let same = std::mem::replace(&mut step.warp.timeline.storing_lanes, step.lanes) == step.lanes;
            let apart = same || step.warp.timeline.is_idle(Queue::BulkStore);
            ensure!(apart, InvalidPtx, "bulk stores in flight from different lanes of a warp are not implemented");
            let group = step.warp.timeline.enqueue(Queue::BulkStore);
            for piece in map.pieces(&corner, from.in_lanes(step)[lane] as u32)? {
                let mut bytes = [0; 16];
                bytes.copy_from_slice(step.shared(piece.shared, 16, Access::ProxyRead, group, 1 << lane)?);
                if piece.inside > 0 {
                    step.global(piece.global, piece.inside, true)?.copy_from_slice(&bytes[..piece.inside]);
                }
            }
        }
        Ok(())
    })
}
