//! A loop in which each thread starts on a run of indices of its own.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Cpu, Scratch};

/// The words between two counters: two cache lines, since processors fetch those in pairs.
const COUNTER_SPACING: usize = 16;

impl Cpu {
    /// Calls `task` with each index below `count`, for tasks of about one length. A thread goes through neighbouring
    /// indices, and helps with others' only when it has done its own. So it reads memory in long runs, tends to get the
    /// same data in the next call, and claims a short task without taking a cache line from another core.
    pub fn for_each_in_shares(&self, count: usize, task: impl Fn(usize) + Sync) {
        let shares = self.threads().min(count);
        if shares <= 1 {
            return self.for_each(count, task);
        }
        let start = |share: usize| count / shares * share + share.min(count % shares);
        let mut scratch = Scratch::new(shares * COUNTER_SPACING * size_of::<usize>());
        let words = scratch.arena().take::<usize>(shares * COUNTER_SPACING);
        for share in 0..shares {
            words[share * COUNTER_SPACING] = start(share);
        }
        // SAFETY: the words are borrowed exclusively, and start on a cache line, so each is aligned as an atomic.
        let counters = unsafe { &*(std::ptr::from_mut(words) as *const [AtomicUsize]) };
        self.for_each(shares, |own| {
            for share in (own..shares).chain(0..own) {
                let next = &counters[share * COUNTER_SPACING];
                let end = start(share + 1);
                // Looking first leaves a finished share's cache line where it is.
                while next.load(Ordering::Relaxed) < end {
                    let index = next.fetch_add(1, Ordering::Relaxed);
                    if index < end {
                        task(index);
                    }
                }
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_index_is_taken_once() {
        let cpu = Cpu::with_threads(5).unwrap();
        for count in 0..100 {
            let visits: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            cpu.for_each_in_shares(count, |index| _ = visits[index].fetch_add(1, Ordering::Relaxed));
            assert!(visits.into_iter().all(|visits| visits.into_inner() == 1));
        }
    }
}
