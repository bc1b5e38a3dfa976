//! Which pairs of accesses to global memory race, and which earlier ones must be remembered.

use super::clock::Actor;
use super::ordering::{Access, Ordering, Scope};
use super::timeline::Timeline;

/// An access to some of a granule's bytes.
#[derive(Clone, Copy)]
pub(super) struct Record {
    pub cluster: u32,
    /// Of its block.
    pub rank: u8,
    pub actor: Actor,
    pub site: u32,
    /// A mask.
    pub bytes: u16,
    pub access: Access,
    pub scope: Option<Scope>,
}

impl Record {
    /// The bytes that it needs for itself: every other access to them must come before it or after it.
    fn is_exclusive(&self) -> bool {
        self.access == Access::Sum || (self.access == Access::Write && self.scope.is_none())
    }

    /// Whether the two are "morally strong", and so need no order.
    fn is_atomic_with(&self, other: &Self) -> bool {
        if self.is_exclusive() || other.is_exclusive() {
            return false;
        }
        match self.scope.min(other.scope) {
            None => false,
            Some(Scope::Block) => self.cluster == other.cluster && self.rank == other.rank,
            Some(Scope::Cluster) => self.cluster == other.cluster,
            Some(Scope::Gpu) => true,
        }
    }

    /// Whether the two differ only in their lanes, time and instruction.
    fn is_repeated_by(&self, later: &Self) -> bool {
        let key = |record: &Self| (record.cluster, record.actor.entry, record.bytes, record.access, record.scope);
        key(self) == key(later)
    }
}

/// An access about to be made, with all that is known to precede it.
pub(super) struct Visit<'a> {
    pub record: Record,
    pub ordering: Ordering,
    /// Whether its thread goes by the value that it reads.
    pub listens: bool,
    pub strict: bool,
    pub timeline: &'a Timeline,
    /// The lane that makes it, or issues its copy.
    pub lane: usize,
}

impl Visit<'_> {
    /// What is wrong with it, given an earlier access.
    pub fn conflict(&self, earlier: &Record) -> Option<&'static str> {
        let now = &self.record;
        if earlier.bytes & now.bytes == 0 || !(earlier.access.writes() || now.access.writes()) {
            return None;
        }
        if self.ordering.is_non_coherent {
            return Some("uses ld.global.nc, which may miss");
        }
        if now.is_atomic_with(earlier) {
            return None;
        }
        if !self.timeline.has_seen(self.lane, earlier.cluster, earlier.actor) {
            return Some(now.access.unordered_after(earlier.access));
        }
        let needs_fence = self.strict && self.ordering.is_bulk && earlier.access.writes();
        if needs_fence && !self.timeline.has_fenced(self.lane, earlier.cluster, earlier.actor) {
            return Some("has no fence.proxy.async.global after");
        }
        None
    }

    /// Adds it to a granule's records, and drops those that it stands for.
    pub fn remember(&self, records: &mut Vec<Record>) {
        let mut now = self.record;
        records.retain_mut(|earlier| {
            if now.is_exclusive() || self.observes(earlier) {
                earlier.bytes &= !now.bytes;
                return earlier.bytes != 0;
            }
            if !earlier.is_repeated_by(&now) {
                return true;
            }
            if earlier.actor.epoch == now.actor.epoch {
                now.actor.lanes |= earlier.actor.lanes;
            }
            earlier.actor.lanes &= !now.actor.lanes;
            earlier.actor.lanes != 0
        });
        if records.is_empty() {
            // Most granules never get a second record.
            records.reserve_exact(1);
        }
        records.push(now);
    }

    /// What follows an `atom` also follows the writes whose result it read. So the last to take a ticket may reset it.
    fn observes(&self, earlier: &Record) -> bool {
        let now = &self.record;
        self.listens && now.access == Access::Atomic && earlier.access.writes() && now.is_atomic_with(earlier)
    }
}
