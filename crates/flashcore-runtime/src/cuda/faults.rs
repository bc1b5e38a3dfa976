//! The words in which one GPU's kernels report a bad length or index.
//!
//! They lie in pinned host memory that the GPU has mapped, so the host can poll them with no call to the driver.

use std::any::TypeId;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use cudarc::driver::sys;

use super::context::Context;
use super::driver::driver;
use crate::{Error, Result};

/// One for each operation. They fill a cache line.
const WORDS: usize = 16;

/// An operation's type, and the error that it means by a word.
pub(crate) type Decoder = (TypeId, fn(u32) -> Error);

pub(crate) struct Faults {
    words: &'static [AtomicU32; WORDS],
    device_address: u64,
    /// Operations take the words in the order of their first runs.
    decoders: [OnceLock<Decoder>; WORDS],
}

impl Faults {
    /// The memory is never freed, so any graph may refer to it.
    pub(super) fn new(context: Context) -> Result<Self> {
        let _bound = context.bind_beside_captures()?;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let mut host = null_mut();
        let mut device_address = 0;
        // SAFETY: the results go to locals. The memory is aligned to a page, and is zeroed before it is shared.
        let words = unsafe {
            driver!(cuMemHostAlloc(&mut host, size_of::<[u32; WORDS]>(), flags))?;
            driver!(cuMemHostGetDevicePointer_v2(&mut device_address, host, 0))?;
            host.cast::<[u32; WORDS]>().write([0; WORDS]);
            &*host.cast::<[AtomicU32; WORDS]>()
        };
        Ok(Self { words, device_address, decoders: Default::default() })
    }

    /// The device address of an operation's word.
    #[inline]
    pub fn word_of(&self, decoder: Decoder) -> u64 {
        let place = self.decoders.iter().position(|slot| slot.get_or_init(|| decoder).0 == decoder.0);
        self.device_address + (place.expect("there are fewer operations than words") * size_of::<u32>()) as u64
    }

    /// Whether any run has been given a word.
    pub fn are_in_use(&self) -> bool {
        self.decoders[0].get().is_some()
    }

    /// Reports a fault that has been found so far. All are cleared, since one bad length is usually found by several.
    #[inline]
    pub fn take(&self) -> Result<()> {
        let mut outcome = Ok(());
        for (word, (_, decode)) in self.words.iter().zip(self.decoders.iter().map_while(OnceLock::get)) {
            // A plain load comes first, so that threads share the cache line.
            if word.load(Relaxed) != 0
                && let fault @ 1.. = word.swap(0, Relaxed)
            {
                outcome = outcome.and(Err(decode(fault)));
            }
        }
        outcome
    }
}
