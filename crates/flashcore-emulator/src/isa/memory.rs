//! Loads, stores, address conversion and `cp.async`.

use super::convert::extend;
use super::decoder::Decoder;
use super::sync::{commit_group, wait_group};
use super::{Action, Flow, action, flow};
use crate::fault::{Result, ensure};
use crate::machine::{Access, Queue, RANK_SHIFT, Slot, Space, Step, lanes_of};

/// The most that one lane moves in one instruction.
const MAX_BYTES: usize = 16;

/// What one lane of a load, a store or an atomic moves.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub space: Space,
    pub elements: usize,
    element_bytes: usize,
    is_signed: bool,
}

impl Transfer {
    /// Also returns the elements' type, and leaves the access's ordering in the decoder.
    pub fn decode<'a>(d: &mut Decoder<'a, '_>) -> Result<(Self, &'a str)> {
        d.take_ordering();
        d.ordering.is_non_coherent = d.take("nc");
        d.ignore_cache_hints();
        let elements = match d.take_one_of(&["v2", "v4"]) {
            Some("v2") => 2,
            Some(_) => 4,
            None => 1,
        };
        let (kind, element_bytes) = d.kind()?;
        let transfer = Self { space: d.space(), elements, element_bytes, is_signed: kind.starts_with('s') };
        ensure!(transfer.bytes() <= MAX_BYTES, InvalidPtx, "a vector of more than {MAX_BYTES} bytes");
        let synchronises = d.ordering.acquires || d.ordering.releases;
        if synchronises && !matches!(transfer.space, Space::Global | Space::Generic) {
            return Err(d.unknown());
        }
        Ok((transfer, kind))
    }

    pub fn bytes(self) -> usize {
        self.elements * self.element_bytes
    }

    /// Each lane's registers, as they lie in memory.
    pub fn pack(self, step: &Step, registers: &[Slot]) -> [u128; 32] {
        let mut vectors = [0; 32];
        for (at, &slot) in registers.iter().enumerate() {
            for (vector, bits) in vectors.iter_mut().zip(step.read(slot)) {
                *vector |= u128::from(extend(bits, self.element_bytes, false)) << (8 * self.element_bytes * at);
            }
        }
        vectors
    }

    pub fn unpack(self, step: &mut Step, registers: &[Slot], vectors: &[u128; 32]) {
        for (at, &slot) in registers.iter().enumerate() {
            let shift = 8 * self.element_bytes * at;
            let element = |lane: usize| extend((vectors[lane] >> shift) as u64, self.element_bytes, self.is_signed);
            step.write(slot, std::array::from_fn(element));
        }
    }
}

/// A hint, which has no effect and never faults.
pub(super) fn prefetch(d: &mut Decoder) -> Result<Action> {
    d.address()?;
    action(|_| Ok(()))
}

/// Takes the cache policy that ends an instruction with `.L2::cache_hint`.
pub(super) fn ignore_cache_policy(d: &mut Decoder) -> Result<()> {
    if d.take("L2::cache_hint") {
        d.source()?;
    }
    Ok(())
}

pub(super) fn load(d: &mut Decoder) -> Result<Action> {
    let (transfer, _) = Transfer::decode(d)?;
    ensure!(!d.ordering.releases, InvalidPtx, "a load cannot release");
    let registers = d.destinations(transfer.elements)?;
    let address = d.address()?;
    ignore_cache_policy(d)?;
    flow(move |step| {
        let addresses = address.in_lanes(step);
        let next = step.poll(transfer.space, &addresses, transfer.bytes(), |_, unchanged| unchanged)?;
        if next == Flow::Stall {
            return Ok(Flow::Stall);
        }
        let mut loaded = [[0; MAX_BYTES]; 32];
        for lane in lanes_of(step.lanes) {
            step.load(transfer.space, addresses[lane], lane, &mut loaded[lane][..transfer.bytes()])?;
        }
        transfer.unpack(step, &registers, &loaded.map(u128::from_le_bytes));
        Ok(next)
    })
}

pub(super) fn store(d: &mut Decoder) -> Result<Action> {
    let (transfer, _) = Transfer::decode(d)?;
    ensure!(!d.ordering.acquires, InvalidPtx, "a store cannot acquire");
    let address = d.address()?;
    let registers = d.sources(transfer.elements)?;
    ignore_cache_policy(d)?;
    action(move |step| {
        let addresses = address.in_lanes(step);
        let vectors = transfer.pack(step, &registers);
        for lane in lanes_of(step.lanes) {
            step.store(transfer.space, addresses[lane], lane, &vectors[lane].to_le_bytes()[..transfer.bytes()])?;
        }
        Ok(())
    })
}

/// `st.async`. As with a bulk copy, only those who wait at its mbarrier are ordered after it.
pub(super) fn store_async(d: &mut Decoder) -> Result<Action> {
    d.require(&["mbarrier::complete_tx::bytes"])?;
    let (transfer, _) = Transfer::decode(d)?;
    ensure!(transfer.space == Space::Shared, InvalidPtx, "st.async writes shared memory");
    let address = d.address()?;
    let registers = d.sources(transfer.elements)?;
    let barrier = d.address()?;
    action(move |step| {
        let [addresses, barriers] = [&address, &barrier].map(|operand| operand.in_lanes(step));
        let vectors = transfer.pack(step, &registers);
        let bytes = transfer.bytes();
        for lane in lanes_of(step.lanes) {
            let [address, barrier] = [addresses[lane] as u32, barriers[lane] as u32];
            let (rank, offset) = step.locate(barrier)?;
            ensure!(
                step.locate(address)?.0 == rank,
                Undefined,
                "st.async's mbarrier is in another block than its data"
            );
            ensure!((address as usize).is_multiple_of(bytes), Misaligned, "{bytes} bytes at {address:#x}");
            let writer = step.signal_mbarrier(barrier, lane)?;
            let written = step.shared(address, bytes, Access::Write, writer, 1 << lane)?;
            written.copy_from_slice(&vectors[lane].to_le_bytes()[..bytes]);
            step.cluster.blocks[rank].mbarrier(offset)?.update(-(bytes as i64), 0)?;
        }
        step.grid.patience.note_barrier_change();
        Ok(())
    })
}

pub(super) fn cvta(d: &mut Decoder) -> Result<Action> {
    d.require(&["u64"])?;
    let window = d.space().window();
    let shift = if d.take("to") { window.wrapping_neg() } else { window };
    d.unary(move |address: u64| address.wrapping_add(shift))
}

pub(super) fn mapa(d: &mut Decoder) -> Result<Action> {
    d.take("shared::cluster");
    d.kind()?;
    d.binary(|address: u64, rank: u32| address & !(0xff << RANK_SHIFT) | u64::from(rank) << RANK_SHIFT)
}

pub(super) fn copy_async(d: &mut Decoder) -> Result<Action> {
    match d.take_one_of(&["commit_group", "wait_group", "wait_all"]) {
        Some("commit_group") => commit_group(Queue::Copy),
        Some("wait_group") => wait_group(d, Queue::Copy),
        Some(_) => action(|step| {
            step.warp.timeline.commit(Queue::Copy);
            step.warp.timeline.wait(Queue::Copy, 0);
            Ok(())
        }),
        None => start_copy(d),
    }
}

/// The bytes move at once, but count as being written until a wait finishes their group.
fn start_copy(d: &mut Decoder) -> Result<Action> {
    d.ignore_cache_hints();
    d.require_space(Space::Shared)?;
    d.require_space(Space::Global)?;
    let destination = d.address()?;
    let source = d.address()?;
    let size = d.literal()?;
    ensure!([4, 8, 16].contains(&size), InvalidPtx, "cp.async of {size} bytes");
    let source_size = d.source_or(size)?;
    let size = size as usize;
    action(move |step| {
        let destinations = destination.in_lanes(step);
        let sources = source.in_lanes(step);
        let source_sizes = step.read::<u32>(source_size);
        let group = step.warp.timeline.enqueue(Queue::Copy);
        step.warp.timeline.copying_lanes |= step.lanes;
        // The ISA asks for a proxy fence after these copies too. Only strict kernels are held to that.
        let access = if step.grid.launch.strict { Access::CopyWrite } else { Access::Write };
        for lane in lanes_of(step.lanes) {
            let to = destinations[lane];
            let from = sources[lane];
            let present = source_sizes[lane] as usize;
            ensure!(present <= size, Undefined, "cp.async reads {present} of {size} bytes");
            let is_aligned = to.is_multiple_of(size as u64) && (present == 0 || from.is_multiple_of(size as u64));
            ensure!(is_aligned, Misaligned, "{size} bytes from {from:#x} to {to:#x} in lane {lane}");
            let mut bytes = [0; MAX_BYTES];
            if present > 0 {
                bytes[..present].copy_from_slice(step.global(from, present, Access::Read, group, lane)?);
            }
            step.shared(to as u32, size, access, group, 1 << lane)?.copy_from_slice(&bytes[..size]);
        }
        Ok(())
    })
}
