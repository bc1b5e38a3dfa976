//! A loop in which each thread starts on a run of indices of its own.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Cpu, Host, Scratch};

/// The words between two counters: two cache lines, since processors fetch those in pairs.
const COUNTER_SPACING: usize = 16;
/// The places of a share's next index, and of the count of threads that have asked to own it.
const NEXT: usize = 0;
const OWNERS: usize = 1;

thread_local! {
    /// The share that this thread had last, whose data may still be in its cache.
    static USUAL_SHARE: Cell<usize> = const { Cell::new(0) };
}

impl Cpu {
    /// Calls `task` with each index below `count`, for tasks of about one length. A thread goes through neighbouring
    /// indices, and helps with others' only when it has done its own. So it reads memory in long runs, gets the same
    /// indices in the next call, and claims a short task without taking a cache line from another core.
    pub fn for_each_in_shares(&self, count: usize, task: impl Fn(usize) + Sync) {
        let shares = self.threads().min(count);
        // A recorder's one thread would take every share.
        if shares <= 1 || matches!(self.lent, Some((Host::Recorder(_), _))) {
            return self.for_each(count, task);
        }
        let start = |share: usize| count / shares * share + share.min(count % shares);
        let mut scratch = Scratch::new(shares * COUNTER_SPACING * size_of::<usize>());
        let words = scratch.arena().take::<usize>(shares * COUNTER_SPACING);
        for share in 0..shares {
            words[share * COUNTER_SPACING + NEXT] = start(share);
            words[share * COUNTER_SPACING + OWNERS] = 0;
        }
        // SAFETY: the words are borrowed exclusively, and start on a cache line, so each is aligned as an atomic.
        let counters = unsafe { &*(std::ptr::from_mut(words) as *const [AtomicUsize]) };
        let from = |first: usize| (first..shares).chain(0..first);
        self.for_each(shares, |_| {
            let is_free =
                |share: &usize| counters[share * COUNTER_SPACING + OWNERS].fetch_add(1, Ordering::Relaxed) == 0;
            let own = from(USUAL_SHARE.get() % shares).find(is_free).expect("there is a share for each call");
            // A thread that comes a second time finds nothing left, and keeps its habit.
            if counters[own * COUNTER_SPACING + NEXT].load(Ordering::Relaxed) < start(own + 1) {
                USUAL_SHARE.set(own);
            }
            for share in from(own) {
                let next = &counters[share * COUNTER_SPACING + NEXT];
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
