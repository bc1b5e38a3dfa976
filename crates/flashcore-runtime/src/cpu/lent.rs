//! Threads that belong to a host framework.
//!
//! A framework's idle threads spin for milliseconds after each of its own operations. Helpers of ours would have to
//! share their cores with them, so inside a model the framework's threads are the faster ones.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

/// Calls `work` on up to this many threads, and returns when all those calls have. `work` never unwinds.
pub type Broadcast = fn(threads: usize, work: &(dyn Fn() + Sync));

/// The next index. It has its cache lines to itself, since all threads read the caller's stack beside it.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

/// Calls `task` with each index below `count`.
pub(super) fn for_each(broadcast: Broadcast, threads: usize, count: usize, task: &(dyn Fn(usize) + Sync)) {
    let next = Counter::default();
    let take_tasks = || {
        loop {
            let index = next.0.fetch_add(1, Ordering::Relaxed);
            if index >= count {
                break;
            }
            task(index);
        }
    };
    if threads > 1 && count > 1 {
        let panic = Mutex::new(None);
        broadcast(threads.min(count), &|| {
            if let Err(caught) = catch_unwind(AssertUnwindSafe(take_tasks)) {
                *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(caught);
            }
        });
        if let Some(caught) = panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(caught);
        }
    }
    // Nothing is left, unless the host ran no thread.
    take_tasks();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scoped(threads: usize, work: &(dyn Fn() + Sync)) {
        std::thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(work);
            }
        });
    }

    #[test]
    fn each_index_is_taken_once_even_if_the_host_runs_nothing() {
        for broadcast in [scoped as Broadcast, |_, _| {}] {
            let visits = [const { AtomicUsize::new(0) }; 50];
            for_each(broadcast, 3, visits.len(), &|index| _ = visits[index].fetch_add(1, Ordering::Relaxed));
            assert_eq!(visits.map(AtomicUsize::into_inner), [1; 50]);
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_not_the_host() {
        let caught = catch_unwind(|| for_each(scoped, 2, 4, &|_| panic!("in a task"))).unwrap_err();
        assert_eq!(caught.downcast_ref(), Some(&"in a task"));
    }
}
