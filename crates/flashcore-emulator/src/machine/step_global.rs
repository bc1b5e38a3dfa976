//! An instruction's accesses to global memory: checked for races, and passing on what they release and acquire.

use super::history::bytes_in_granule;
use super::races::{Record, Visit};
use super::{Access, Actor, Space, Step, lanes_of, little_endian};
use crate::fault::{Result, ensure};
use crate::isa::Flow;

impl Step<'_, '_> {
    /// At most 16 bytes, accessed by `actor`: which is `lane`, or a copy that it issues.
    pub fn global(
        &mut self,
        address: u64,
        length: usize,
        access: Access,
        actor: Actor,
        lane: usize,
    ) -> Result<&mut [u8]> {
        // FlashAttention-4 waits in one warp only, and reads early what it knows the last launch not to write.
        let is_early = self.warp.may_race_last_launch && self.grid.launch.strict;
        ensure!(!is_early, Race, "global memory is accessed before griddepcontrol.wait");
        self.observe(|probe| probe.global(address, length, access.writes()));

        // What an access acquires does not order the access itself, which might have come earlier.
        self.check_for_races(address, length, access, actor, lane)?;
        let ordering = self.instruction().ordering;
        let synchronises = ordering.scope.is_some() && !ordering.is_bulk;
        if synchronises && !self.instruction().writes.is_empty() {
            self.acquire(address, lane)?;
        }
        if synchronises && access.writes() {
            self.release(address, lane)?;
            self.grid.memory.note_strong_write(address);
        }
        self.grid.memory.bytes(address, length)
    }

    pub fn store_global(&mut self, address: u64, from: &[u8], actor: Actor, lane: usize) -> Result<()> {
        // FlashAttention-4 has several threads store one value. That is a race, but a harmless one.
        let may_repeat = !self.grid.launch.strict && self.instruction().ordering.scope.is_none();
        if may_repeat && self.grid.memory.bytes(address, from.len())? == from {
            self.observe(|probe| probe.global(address, from.len(), true));
            return Ok(());
        }
        self.global(address, from.len(), Access::Write, actor, lane)?.copy_from_slice(from);
        Ok(())
    }

    #[inline]
    fn check_for_races(
        &mut self,
        address: u64,
        length: usize,
        access: Access,
        actor: Actor,
        lane: usize,
    ) -> Result<()> {
        let instruction = self.instruction();
        let record = Record {
            cluster: self.cluster.index as u32,
            rank: self.warp.rank as u8,
            actor,
            site: self.site as u32,
            bytes: bytes_in_granule(address, length),
            access: self.judged(access),
            scope: instruction.ordering.scope,
        };
        let launch = self.grid.launch;
        let visit = Visit {
            record,
            ordering: instruction.ordering,
            listens: instruction.listens,
            strict: launch.strict,
            timeline: &self.warp.timeline,
            lane,
        };
        if let Some(race) = self.grid.history.visit(self.grid.memory, launch, address, &visit)? {
            self.grid.history.race = Some(race.at(self.warp.place(self.site, 1 << lane, self.cluster, launch.kernel)));
        }
        Ok(())
    }

    fn acquire(&mut self, address: u64, lane: usize) -> Result<()> {
        let acquires = self.instruction().ordering.acquires;
        let released = self.grid.history.released(self.grid.memory, address)?;
        if acquires {
            self.warp.timeline.acquire(lane, released);
        } else {
            self.warp.timeline.observe(lane, released);
        }
        Ok(())
    }

    fn release(&mut self, address: u64, lane: usize) -> Result<()> {
        let releases = self.instruction().ordering.releases;
        let timeline = &mut self.warp.timeline;
        let known = if releases { timeline.release_to_grid(lane) } else { timeline.released_by_fence(lane) };
        self.grid.history.released(self.grid.memory, address)?.join(&known);
        Ok(())
    }

    /// Where a load or an atomic goes next. A poll that would neither see nor change anything stalls, and yields once it
    /// has timed out. `updated` gives what a lane leaves in memory.
    #[inline]
    pub fn poll(
        &mut self,
        space: Space,
        addresses: &[u64; 32],
        length: usize,
        updated: impl Fn(usize, u128) -> u128,
    ) -> Result<Flow> {
        if !self.instruction().listens {
            return Ok(Flow::Next);
        }
        let mut has_news = false;
        for lane in lanes_of(self.lanes) {
            let (Space::Global, address) = space.resolve(addresses[lane]) else {
                return Ok(Flow::Next);
            };
            let value = little_endian(self.grid.memory.bytes(address, length)?);
            has_news |= self.warp.polls.see(self.site, address, value) || updated(lane, value) != value;
        }
        let patience = &mut self.grid.patience;
        if has_news {
            patience.note_news();
            return Ok(Flow::Next);
        }
        patience.has_blocked_poll = true;
        Ok(if patience.is_timing_out { Flow::Yield } else { Flow::Stall })
    }
}
