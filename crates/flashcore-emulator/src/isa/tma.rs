//! Bulk copies and reductions, of a tensor's box or of a run of bytes. A load lands when the scheduler chooses; a store
//! counts as under way until its group is waited for.

use super::atomic::Reduction;
use super::decoder::{Address, Decoder};
use super::memory::ignore_cache_policy;
use super::sync::{commit_group, wait_group};
use super::{Action, action};
use crate::fault::{Result, ensure, fault};
use crate::machine::{Access, Clock, PendingLoad, Queue, RANK_SHIFT, Scope, Slot, Space, Step, lanes_of};
use crate::tensor_map::{PIECE_BYTES, Piece, TensorMap};

pub(super) fn decode(d: &mut Decoder) -> Result<Action> {
    ensure!(d.target().capability() >= 90, InvalidPtx, "bulk copies need sm_90");
    if d.take("commit_group") {
        return commit_group(Queue::BulkStore);
    }
    if d.take("wait_group") {
        return if d.take("read") { wait_group(d, Queue::BulkStore) } else { wait_for_writes(d) };
    }
    d.ordering.is_bulk = true;
    let rank = tensor_rank(d)?;
    let decoded = match (d.space(), d.space()) {
        (Space::Shared, Space::Global) => load(d, rank),
        (Space::Global, Space::Shared) => store(d, rank),
        _ => Err(d.unknown()),
    }?;
    ignore_cache_policy(d)?;
    Ok(decoded)
}

fn wait_for_writes(d: &mut Decoder) -> Result<Action> {
    let pending = d.literal()? as u32;
    action(move |step| {
        if !step.owns(Queue::BulkStore) {
            return Ok(());
        }
        step.warp.timeline.wait_for_bulk_writes(pending);
        // The ISA says that a copy's end implies a proxy fence. FlashCore's kernels do not count on it.
        if !step.grid.launch.strict {
            step.warp.timeline.publish_bulk_writes();
        }
        Ok(())
    })
}

/// 0 for a linear copy.
fn tensor_rank(d: &mut Decoder) -> Result<usize> {
    if !d.take("tensor") {
        return Ok(0);
    }
    d.take("tile");
    d.take_with(|word| word.strip_suffix('d')?.parse().ok()).ok_or_else(|| d.unknown())
}

pub(super) fn prefetch_map(d: &mut Decoder) -> Result<Action> {
    let space = d.space();
    let address = d.address()?;
    action(move |step| {
        let addresses = address.in_lanes(step);
        for lane in lanes_of(step.lanes) {
            read_map(step, space, addresses[lane], lane)?;
        }
        Ok(())
    })
}

fn read_map(step: &mut Step, space: Space, address: u64, lane: usize) -> Result<TensorMap> {
    ensure!(address.is_multiple_of(64), Misaligned, "a tensor map at {address:#x}, not a multiple of 64");
    let mut bytes = [0; 128];
    for (index, piece) in bytes.chunks_mut(PIECE_BYTES).enumerate() {
        step.load(space, address + (index * PIECE_BYTES) as u64, lane, piece)?;
    }
    TensorMap::decode(&bytes)
}

/// The operands that give a copy's side in global memory.
enum Region {
    Box { map: Address, corner: Vec<Slot> },
    Run { start: Address, bytes: Slot },
}

/// What one lane copies.
struct Copied {
    pieces: Vec<Piece>,
    /// The map and the corner of a box.
    tensor: Option<(TensorMap, Vec<i32>)>,
}

impl Region {
    /// A run's size is the operand after both addresses.
    fn decode(d: &mut Decoder, (address, corner): (Address, Vec<Slot>)) -> Result<Self> {
        if corner.is_empty() {
            return Ok(Self::Run { start: address, bytes: d.source()? });
        }
        Ok(Self::Box { map: address, corner })
    }

    fn of_lane(&self, step: &mut Step, lane: usize, shared: u32) -> Result<Copied> {
        match self {
            Self::Box { map, corner } => {
                let corner: Vec<i32> = corner.iter().map(|&slot| step.read(slot)[lane]).collect();
                let map = read_map(step, Space::Generic, map.in_lanes(step)[lane], lane)?;
                Ok(Copied { pieces: map.pieces(&corner, shared)?, tensor: Some((map, corner)) })
            }
            Self::Run { start, bytes } => {
                let pieces = pieces_of_run(start.in_lanes(step)[lane], shared, step.read(*bytes)[lane])?;
                Ok(Copied { pieces, tensor: None })
            }
        }
    }
}

fn pieces_of_run(global: u64, shared: u32, bytes: u32) -> Result<Vec<Piece>> {
    let unit = PIECE_BYTES as u32;
    ensure!(bytes.is_multiple_of(unit), Undefined, "a bulk copy of {bytes} bytes, not a multiple of {unit}");
    ensure!(bytes < 1 << RANK_SHIFT, OutOfBounds, "a bulk copy of {bytes} bytes exceeds shared memory");
    for (space, address) in [("global", global), ("shared", shared.into())] {
        let is_aligned = address.is_multiple_of(unit.into());
        ensure!(is_aligned, Misaligned, "a bulk copy at {space} address {address:#x}, not a multiple of {unit}");
    }
    let piece = |at: u32| Piece { shared: shared + at, global: global + u64::from(at), inside: PIECE_BYTES };
    Ok((0..bytes).step_by(PIECE_BYTES).map(piece).collect())
}

fn load(d: &mut Decoder, rank: usize) -> Result<Action> {
    d.require(&["mbarrier::complete_tx::bytes"])?;
    let destination = d.address()?;
    let source = d.tensor_address(rank)?;
    let region = Region::decode(d, source)?;
    let barrier = d.address()?;
    let multicast = if d.take("multicast::cluster") { Some(d.source()?) } else { None };
    action(move |step| {
        for lane in lanes_of(step.lanes) {
            let (rank, start) = step.locate(destination.in_lanes(step)[lane] as u32)?;
            let (barrier_rank, barrier) = step.locate(barrier.in_lanes(step)[lane] as u32)?;
            ensure!(rank == barrier_rank, Undefined, "a copy's mbarrier is in another block than its destination");
            let ranks = match multicast {
                Some(mask) => step.read::<u16>(mask)[lane].into(),
                None => 1 << rank,
            };
            for rank in lanes_of(ranks) {
                let pieces = region.of_lane(step, lane, start)?.pieces;
                issue_load(step, lane, rank, barrier, pieces)?;
            }
        }
        Ok(())
    })
}

fn issue_load(step: &mut Step, lane: usize, rank: usize, barrier: u32, pieces: Vec<Piece>) -> Result<()> {
    let reader = step.signal_mbarrier((rank as u32) << RANK_SHIFT | barrier, lane)?;
    // The bytes move when the copy lands, but it counts as reading from now on.
    for piece in pieces.iter().filter(|piece| piece.inside > 0) {
        step.global(piece.global, piece.inside, Access::Read, reader, lane)?;
    }
    let mut clock = Clock::default();
    step.warp.timeline.release(1 << lane, &mut clock);
    step.cluster.loads.push_back(PendingLoad { rank, barrier, pieces, site: step.site, known: clock.cluster });
    Ok(())
}

fn store(d: &mut Decoder, rank: usize) -> Result<Action> {
    d.require(&["bulk_group"])?;
    let operation = if d.take("reduce") { Some(d.require_one_of(Reduction::NAMES)?.to_string()) } else { None };
    if operation.is_some() {
        d.ordering.scope = Some(Scope::Gpu);
    }
    // A box has its map's type.
    let own_kind = if operation.is_some() && rank == 0 { d.kind()?.0.to_string() } else { String::new() };
    let destination = d.tensor_address(rank)?;
    let source = d.address()?;
    let region = Region::decode(d, destination)?;
    action(move |step| {
        for lane in lanes_of(step.lanes) {
            let copied = region.of_lane(step, lane, source.in_lanes(step)[lane] as u32)?;
            let mut kind = own_kind.as_str();
            if let Some((map, corner)) = &copied.tensor {
                ensure!(corner.iter().all(|&at| at >= 0), Undefined, "a store at the negative coordinates {corner:?}");
                kind = map.kind();
            }
            let reduction = match &operation {
                Some(operation) => Some(bulk_reduction(operation, kind)?),
                None => None,
            };
            issue_store(step, lane, &copied.pieces, reduction)?;
        }
        Ok(())
    })
}

fn bulk_reduction(operation: &str, kind: &str) -> Result<Reduction> {
    Reduction::new(operation, kind, Space::Global)
        .ok_or_else(|| fault!(InvalidPtx, "a bulk reduction by {operation}.{kind} is not implemented"))
}

fn issue_store(step: &mut Step, lane: usize, pieces: &[Piece], reduction: Option<Reduction>) -> Result<()> {
    let timeline = &mut step.warp.timeline;
    let is_alone = timeline.storing_lanes == step.lanes || timeline.is_idle(Queue::BulkStore);
    ensure!(is_alone, InvalidPtx, "bulk stores in flight from different lanes of a warp are not implemented");
    timeline.storing_lanes = step.lanes;
    let group = timeline.enqueue(Queue::BulkStore);
    let writer = timeline.bulk_writes(group);
    for piece in pieces {
        let mut bytes = [0; PIECE_BYTES];
        bytes.copy_from_slice(step.shared(piece.shared, PIECE_BYTES, Access::ProxyRead, group, 1 << lane)?);
        if piece.inside == 0 {
            continue;
        }
        // The chip writes a whole piece even where a row ends inside it.
        match reduction {
            Some(reduction) => {
                reduction.apply(step.global(piece.global, bytes.len(), reduction.access, writer, lane)?, &bytes);
            }
            None => step.store_global(piece.global, &bytes, writer, lane)?,
        }
    }
    Ok(())
}
