//! The accesses to global memory that one launch has made, and what it has released there.
//!
//! Most reads are of inputs, which nothing writes. So a read of bytes that the launch has not written leaves only a bit.
//! Should a write then meet such a bit, the launch is undone and runs again, with that allocation's reads on record.

use std::collections::BTreeMap;
use std::ops::Range;

use super::clock::Knowledge;
use super::ordering::Access;
use super::races::{Record, Visit};
use super::{GlobalMemory, Launch};
use crate::Fault;
use crate::fault::{Result, fault};

/// No access spans two.
const GRANULE: usize = 16;
/// Records are made room for, and contents saved, in units of this many bytes.
const PAGE: usize = 4096;

#[derive(Default)]
pub(crate) struct History {
    allocations: Vec<Allocation>,
    /// The starts of the allocations whose every read is recorded.
    watched: Vec<u64>,
    needs_rerun: bool,
    /// The first race. Nothing is checked after it.
    pub race: Option<Fault>,
}

struct Allocation {
    addresses: Range<u64>,
    is_watched: bool,
    /// A bit for each granule that has had a read without a record.
    unrecorded: Vec<u64>,
    pages: Vec<Option<Box<Page>>>,
}

struct Page {
    /// Its bytes before the launch.
    original: Vec<u8>,
    /// For each granule.
    records: Vec<Vec<Record>>,
    /// What an acquire at each address learns.
    released: BTreeMap<u64, Knowledge>,
}

impl History {
    /// Remembers an access, or returns its race with an earlier one.
    pub(super) fn visit(
        &mut self,
        memory: &mut GlobalMemory,
        launch: &Launch,
        address: u64,
        visit: &Visit,
    ) -> Result<Option<Fault>> {
        if self.race.is_some() {
            return Ok(None);
        }
        let now = &visit.record;
        let length = now.bytes.count_ones() as usize;
        let allocation = self.allocation(memory, address, length)?;
        let offset = (address - allocation.addresses.start) as usize;
        if now.access.writes() && allocation.has_unrecorded_read(offset) {
            let start = allocation.addresses.start;
            self.watched.push(start);
            self.needs_rerun = true;
            return Err(fault!(Race, "a write follows a read that was not recorded"));
        }
        if !now.access.writes() && now.scope.is_none() && allocation.skips_read(offset) {
            return Ok(None);
        }
        let page = allocation.page(memory, offset)?;
        let records = &mut page.records[offset % PAGE / GRANULE];
        for earlier in records.iter() {
            if let Some(problem) = visit.conflict(earlier) {
                return Ok(Some(race(launch, address, offset, now, problem, earlier)));
            }
        }
        visit.remember(records);
        // Only atomics continue a release sequence.
        if now.access == Access::Write && !page.released.is_empty() {
            let written = address..address + length as u64;
            page.released.retain(|address, _| !written.contains(address));
        }
        Ok(None)
    }

    /// What has been released at `address`.
    pub fn released(&mut self, memory: &mut GlobalMemory, address: u64) -> Result<&mut Knowledge> {
        let allocation = self.allocation(memory, address, 1)?;
        let page = allocation.page(memory, (address - allocation.addresses.start) as usize)?;
        Ok(page.released.entry(address).or_default())
    }

    /// If the launch stopped for want of records, puts memory back as it found it and returns true.
    pub fn undo_for_rerun(&mut self, memory: &mut GlobalMemory) -> Result<bool> {
        if !std::mem::take(&mut self.needs_rerun) {
            return Ok(false);
        }
        for allocation in self.allocations.drain(..) {
            for (page, address) in allocation.pages.into_iter().zip(allocation.addresses.step_by(PAGE)) {
                if let Some(page) = page {
                    memory.bytes(address, page.original.len())?.copy_from_slice(&page.original);
                }
            }
        }
        Ok(true)
    }

    #[inline]
    fn allocation(&mut self, memory: &mut GlobalMemory, address: u64, length: usize) -> Result<&mut Allocation> {
        if let Some(at) = self.allocations.iter().position(|known| known.addresses.contains(&address)) {
            return Ok(&mut self.allocations[at]);
        }
        // This reports an address that lies in none.
        memory.bytes(address, length)?;
        let addresses = memory.allocation_of(address);
        let is_watched = self.watched.contains(&addresses.start);
        self.allocations.push(Allocation::new(addresses, is_watched));
        Ok(self.allocations.last_mut().expect("one was just added"))
    }
}

impl Allocation {
    fn new(addresses: Range<u64>, is_watched: bool) -> Self {
        let bytes = (addresses.end - addresses.start) as usize;
        let unrecorded = vec![0; bytes.div_ceil(GRANULE).div_ceil(64)];
        let pages = std::iter::repeat_with(|| None).take(bytes.div_ceil(PAGE)).collect();
        Self { addresses, is_watched, unrecorded, pages }
    }

    fn has_unrecorded_read(&self, offset: usize) -> bool {
        let granule = offset / GRANULE;
        self.unrecorded[granule / 64] >> (granule % 64) & 1 == 1
    }

    /// Leaves a bit for a read that can do without a record, and returns whether this is one.
    #[inline]
    fn skips_read(&mut self, offset: usize) -> bool {
        let page = self.pages[offset / PAGE].as_ref();
        if self.is_watched || page.is_some_and(|page| !page.records[offset % PAGE / GRANULE].is_empty()) {
            return false;
        }
        let granule = offset / GRANULE;
        self.unrecorded[granule / 64] |= 1 << (granule % 64);
        true
    }

    fn page(&mut self, memory: &mut GlobalMemory, offset: usize) -> Result<&mut Page> {
        let index = offset / PAGE;
        if self.pages[index].is_none() {
            let start = self.addresses.start + (index * PAGE) as u64;
            let length = PAGE.min((self.addresses.end - start) as usize);
            let original = memory.bytes(start, length)?.to_vec();
            let records = vec![Vec::new(); length.div_ceil(GRANULE)];
            self.pages[index] = Some(Box::new(Page { original, records, released: BTreeMap::new() }));
        }
        Ok(self.pages[index].as_mut().expect("it was just made"))
    }
}

/// The mask of the `length` bytes at `address` within their granule.
pub(super) fn bytes_in_granule(address: u64, length: usize) -> u16 {
    (((1_u32 << length) - 1) << (address % GRANULE as u64)) as u16
}

#[cold]
fn race(launch: &Launch, address: u64, offset: usize, now: &Record, problem: &str, earlier: &Record) -> Fault {
    let block = launch.block_id(earlier.cluster as usize, earlier.rank.into());
    let place = launch.kernel.describe(earlier.site as usize);
    let mut message = format!("{:?} of global address {address:#x} (byte {offset} of its allocation)", now.access);
    message += &format!(" {problem} the {:?} by block {block:?}: {place}", earlier.access);
    if earlier.actor.lanes == 0 && earlier.access.writes() {
        message += "\n    a bulk write is over after wait_group without .read, and then fence.proxy.async.global";
    }
    fault!(Race, "{message}")
}
