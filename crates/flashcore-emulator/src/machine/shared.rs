//! A block's shared memory, with a record of the accesses that a later one could race with.

use super::clock::{Actor, Epochs};
use super::global::POISON;
use super::ordering::Access;
use super::timeline::is_fenced;
use crate::fault::{Result, ensure, fault};
use crate::isa::Kernel;

/// The hardware keeps the first kibibyte of the window for itself.
pub(crate) const SHARED_START: u32 = 1024;
/// A shared address carries its block's rank in the cluster from this bit up.
pub(crate) const RANK_SHIFT: u32 = 24;
/// No access spans two.
const GRANULE: usize = 16;

/// An access about to be made, with all that is known to precede it.
pub(crate) struct Visit<'a> {
    pub kernel: &'a Kernel,
    pub site: usize,
    pub access: Access,
    pub actor: Actor,
    /// The thread whose earlier accesses precede this one by program order.
    pub issuer: Actor,
    pub known: &'a Epochs,
}

#[derive(Clone, Copy)]
struct Record {
    actor: Actor,
    site: u32,
    /// A mask.
    bytes: u16,
    access: Access,
}

pub(crate) struct SharedMemory {
    data: Vec<u8>,
    /// For each granule.
    history: Vec<Vec<Record>>,
}

impl SharedMemory {
    pub fn new(end: usize) -> Self {
        Self { data: vec![POISON; end], history: vec![Vec::new(); end.div_ceil(GRANULE)] }
    }

    #[inline]
    pub fn check_bounds(&self, offset: u32, length: usize) -> Result<()> {
        let size = self.data.len();
        let is_inside = offset >= SHARED_START && offset as usize + length <= size;
        ensure!(is_inside, OutOfBounds, "shared address {offset:#x} is outside {SHARED_START:#x}..{size:#x}");
        Ok(())
    }

    /// The `length` bytes at `offset`: at most 16, and aligned to their size.
    pub fn visit(&mut self, offset: u32, length: usize, visit: &Visit) -> Result<&mut [u8]> {
        self.check_bounds(offset, length)?;
        let at = offset as usize;
        let bytes = (((1_u32 << length) - 1) << (at % GRANULE)) as u16;
        let history = &mut self.history[at / GRANULE];
        for earlier in history.iter().filter(|earlier| earlier.bytes & bytes != 0) {
            if let Some(problem) = conflict(earlier, visit) {
                let now = visit.access;
                let then = earlier.access;
                let place = visit.kernel.describe(earlier.site as usize);
                return Err(fault!(Race, "{now:?} of shared address {offset:#x} {problem} the {then:?} by {place}"));
            }
        }
        remember(history, Record { actor: visit.actor, site: visit.site as u32, bytes, access: visit.access });
        Ok(&mut self.data[at..at + length])
    }
}

#[inline]
fn conflict(earlier: &Record, visit: &Visit) -> Option<&'static str> {
    if !(earlier.access.writes() || visit.access.writes()) || [earlier.access, visit.access] == [Access::Atomic; 2] {
        return None;
    }
    let on_barrier =
        matches!(visit.access, Access::BarrierInit | Access::BarrierUse | Access::BarrierSignal | Access::BarrierEnd);
    if earlier.access == Access::BarrierInit && !on_barrier {
        return Some("touches a live mbarrier, from");
    }
    let by_threads = earlier.actor.lanes != 0;
    let own_lanes = if earlier.actor.entry == visit.issuer.entry { visit.issuer.lanes } else { 0 };
    let others = Actor { lanes: earlier.actor.lanes & !own_lanes, ..earlier.actor };
    let in_program_order = by_threads && others.lanes == 0;
    if !in_program_order && !visit.known.has_seen(others) {
        return Some(visit.access.unordered_after(earlier.access));
    }
    let is_generic = by_threads || earlier.access == Access::CopyWrite;
    let needs_fence = is_generic && matches!(visit.access, Access::ProxyRead | Access::BarrierSignal);
    if needs_fence && !is_fenced(visit.known, earlier.actor) {
        return Some("has no fence.proxy.async after");
    }
    None
}

fn remember(history: &mut Vec<Record>, mut record: Record) {
    match record.access {
        Access::BarrierUse | Access::BarrierSignal => return,
        Access::Write | Access::CopyWrite | Access::Sum | Access::BarrierInit | Access::BarrierEnd => history
            .retain_mut(|earlier| {
                earlier.bytes &= !record.bytes;
                earlier.bytes != 0
            }),
        // A thread's later read stands for its earlier ones, and lanes that read together share a record.
        Access::Read | Access::ProxyRead | Access::Atomic => history.retain_mut(|earlier| {
            if (earlier.actor.entry, earlier.bytes, earlier.access) != (record.actor.entry, record.bytes, record.access)
            {
                return true;
            }
            if earlier.actor.epoch == record.actor.epoch {
                record.actor.lanes |= earlier.actor.lanes;
            }
            earlier.actor.lanes &= !record.actor.lanes;
            earlier.actor.lanes != 0
        }),
    }
    history.push(record);
}
