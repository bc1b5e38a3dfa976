//! The host's side of the semaphores that nothing has to zero. `is_last_to_arrive` in `global_sync.cuh` explains them.

use std::hash::{BuildHasher, RandomState};

/// `tagged_count_bits` in `global_sync.cuh`.
const COUNT_BITS: u32 = 10;
/// The most arrivals that a tagged semaphore can count.
pub const MOST_TAGGED_ARRIVALS: usize = (1 << COUNT_BITS) - 1;

/// A fresh tag for one run's semaphores. It comes from the system's randomness, so no data that a workspace held before
/// can have been chosen to equal it. No result depends on it.
pub fn semaphore_tag() -> u64 {
    // A cleared semaphore is zero, which must never pass for a tag.
    (RandomState::new().hash_one(()) << COUNT_BITS).max(1 << COUNT_BITS)
}
