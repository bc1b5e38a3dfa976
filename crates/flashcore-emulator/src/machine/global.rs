//! Device memory. Its addresses are not the host's, so host code that dereferences one crashes, as with a GPU.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::ptr::NonNull;

use crate::fault::{Fault, Result, fault};

/// Far from where a host's heap, stacks and mappings lie, so that an address says whose it is.
const FIRST_ADDRESS: u64 = 0x2000_0000_0000;
/// Unmapped space after each allocation, so that an overrun does not land in the next.
const GAP: u64 = 1 << 24;
/// An access to an older allocation than the last so many that were freed is only out of bounds.
const REMEMBERED_FREES: usize = 4096;
const FAULT_WORD_BYTES: u64 = 4;
/// A NaN in every floating-point format, and -1 as an index.
pub(super) const POISON: u8 = 0xff;

enum Storage {
    Device(Vec<u8>),
    /// Pinned memory of the host's, which has one address for the host and for all devices.
    Host(NonNull<[u8]>),
}

// SAFETY: pinned memory belongs to no thread.
unsafe impl Send for Storage {}

impl Storage {
    fn len(&self) -> usize {
        match self {
            Self::Device(data) => data.len(),
            Self::Host(data) => data.len(),
        }
    }
}

/// The allocations of one device.
#[derive(Default)]
pub struct GlobalMemory {
    allocations: BTreeMap<u64, Storage>,
    /// The words by which kernels report bad input: an allocation of one word that has had an atomic `max`, or a word
    /// of the host's that has had a strong write.
    fault_words: BTreeSet<u64>,
    freed: VecDeque<Range<u64>>,
    next: u64,
    used: usize,
}

impl GlobalMemory {
    pub(crate) const CAPACITY: usize = 8 << 30;

    /// Allocates poisoned memory, or returns `None` if the device is full.
    pub fn allocate(&mut self, bytes: usize) -> Option<u64> {
        self.used = self.used.checked_add(bytes).filter(|&used| used <= Self::CAPACITY)?;
        let address = FIRST_ADDRESS + self.next;
        self.next += (bytes as u64 + GAP).next_multiple_of(256);
        self.allocations.insert(address, Storage::Device(vec![POISON; bytes]));
        Some(address)
    }

    pub(crate) fn free(&mut self, address: u64) -> Result<()> {
        let Some(Storage::Device(data)) = self.allocations.get(&address) else {
            return Err(fault!(InvalidValue, "{address:#x} is not an allocation"));
        };
        self.used -= data.len();
        self.unmap(address);
        Ok(())
    }

    /// # Safety
    /// `host` stays allocated until it is unmapped.
    pub(crate) unsafe fn map_host(&mut self, host: NonNull<[u8]>) {
        self.allocations.insert(host.addr().get() as u64, Storage::Host(host));
    }

    pub(crate) fn unmap(&mut self, address: u64) {
        if let Some(data) = self.allocations.remove(&address) {
            let addresses = address..address + data.len() as u64;
            self.fault_words.retain(|word| !addresses.contains(word));
            self.freed.truncate(REMEMBERED_FREES - 1);
            self.freed.push_front(addresses);
        }
    }

    pub(crate) fn is_device_address(&self, address: u64) -> bool {
        (FIRST_ADDRESS..FIRST_ADDRESS + self.next).contains(&address)
    }

    pub(crate) fn allocation_count(&self) -> usize {
        self.allocations.values().filter(|data| matches!(data, Storage::Device(_))).count()
    }

    /// The addresses of the last allocation that starts at or below `address`.
    pub(crate) fn allocation_of(&self, address: u64) -> Range<u64> {
        let found = self.allocations.range(..=address).next_back();
        found.map_or(0..0, |(&start, data)| start..start + data.len() as u64)
    }

    /// An atomic `max` has been applied at `address`.
    pub(crate) fn note_maximum(&mut self, address: u64) {
        if self.allocation_of(address) == (address..address + FAULT_WORD_BYTES) {
            self.fault_words.insert(address);
        }
    }

    /// A volatile, relaxed or atomic write has been made at `address`.
    pub(crate) fn note_strong_write(&mut self, address: u64) {
        if !self.is_device_address(address) {
            self.fault_words.insert(address);
        }
    }

    /// Whether a kernel has reported bad input that the host has not yet cleared.
    pub(crate) fn has_raised_fault_word(&mut self) -> bool {
        let is_raised = |word: &mut [u8]| word.iter().any(|&byte| byte != 0);
        self.fault_words
            .clone()
            .into_iter()
            .any(|word| self.bytes(word, FAULT_WORD_BYTES as usize).is_ok_and(is_raised))
    }

    pub(crate) fn available(&self) -> usize {
        Self::CAPACITY - self.used
    }

    /// The `length` bytes at `address`, which must lie in one allocation.
    pub fn bytes(&mut self, address: u64, length: usize) -> Result<&mut [u8]> {
        let Some((&start, data)) = self.allocations.range_mut(..=address).next_back() else {
            return Err(stray(&self.freed, address, format!("global address {address:#x} is below every allocation")));
        };
        let offset = (address - start) as usize;
        let size = data.len();
        if offset.checked_add(length).is_none_or(|end| end > size) {
            let place = format!("{length} bytes at offset {offset} of the {size}-byte allocation at {start:#x}");
            return Err(stray(&self.freed, address, place));
        }
        Ok(match data {
            Storage::Device(data) => &mut data[offset..offset + length],
            // SAFETY: the range lies in memory that is mapped, and so allocated.
            Storage::Host(data) => unsafe {
                std::slice::from_raw_parts_mut(data.cast::<u8>().as_ptr().add(offset), length)
            },
        })
    }
}

/// The fault of an access outside the live allocations.
#[cold]
fn stray(freed: &VecDeque<Range<u64>>, address: u64, place: String) -> Fault {
    let Some(Range { start, end }) = freed.iter().find(|freed| freed.contains(&address)) else {
        return fault!(OutOfBounds, "{place}");
    };
    fault!(
        UseAfterFree,
        "byte {} of the {}-byte allocation at {start:#x}, which was freed",
        address - start,
        end - start
    )
}

/// The value of at most 16 bytes.
pub(crate) fn little_endian(bytes: &[u8]) -> u128 {
    bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u128::from(byte))
}
