//! Threads that help a caller through a loop.
//!
//! A rayon pool puts the caller to sleep and wakes it again, which costs more than a small attention, and it allocates.
//! Here the caller works from the start and never waits for a helper that has not begun. Helpers that are awake join a
//! loop without a lock, on which dozens of them would queue, and those that are asleep wake each other in a tree.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::sync::{Arc, AtomicUsize, Backoff, Builder, Condvar, Instant, Mutex, MutexGuard};

pub(super) const MAX_THREADS: usize = 1024;
/// How long an idle helper stays awake: enough to bridge the steps of one run, or runs that follow each other.
const LINGER: Duration = Duration::from_micros(200);
/// The most sleepers that one thread wakes. Each costs it a system call.
const FAN_OUT: usize = 2;

/// The parts of [`Board::news`].
const SLEEPER: usize = 1;
const POST: usize = MAX_THREADS;

/// The parts of [`Slot::gate`]: whether a caller has the slot, whether helpers may enter, and how many have.
const TAKEN: usize = 1;
const OPEN: usize = 2;
const VISITOR: usize = 4;

pub(super) struct Pool {
    board: Arc<Board>,
}

/// Where callers post their loops.
struct Board {
    /// Counts the loops ever posted, and the helpers that sleep. Both are in one word, so that a caller and a helper who
    /// is falling asleep cannot miss each other.
    news: AtomicUsize,
    /// One for each thread. Any more callers would find all cores busy, and so work alone.
    slots: Vec<Slot>,
    is_closed: Mutex<bool>,
    wake: Condvar,
}

/// It has two cache lines to itself, since processors fetch those in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Slot {
    gate: AtomicUsize,
    /// That of a [`Loop`], which outlives every visitor who found the gate open.
    address: AtomicUsize,
}

/// It is aligned as a [`Slot`] is, so that claiming an index evicts nothing else of the caller's stack.
#[repr(align(128))]
struct Loop<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    count: usize,
    next: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Loop<'_> {
    fn work(&self) {
        let claim = || Some(self.next.fetch_add(1, Relaxed)).filter(|&index| index < self.count);
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| std::iter::from_fn(claim).for_each(self.task))) {
            *lock(&self.panic) = Some(panic);
        }
    }
}

impl Pool {
    /// A pool in which 1 to [`MAX_THREADS`] work, the caller among them.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let slots = (0..threads).map(|_| Slot::default()).collect();
        let board = Board { news: 0.into(), slots, is_closed: false.into(), wake: Condvar::new() };
        let pool = Self { board: Arc::new(board) };
        for _ in 1..threads {
            let board = pool.board.clone();
            Builder::new().name("flashcore".into()).spawn(move || board.help())?;
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.board.slots.len()
    }

    pub fn for_each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        let is_shared = self.threads() > 1 && count > 1;
        let Some(slot) = is_shared.then(|| self.board.take_slot()).flatten() else {
            return (0..count).for_each(task);
        };
        // Nothing below unwinds before the last visitor has left.
        let own = Loop { task, count, next: 0.into(), panic: None.into() };
        slot.address.store((&raw const own).expose_provenance(), Relaxed);
        slot.gate.fetch_or(OPEN, Release);
        let sleepers = self.board.news.fetch_add(POST, Release) % POST;
        self.board.wake_up(sleepers.min(count - 1));
        own.work();
        slot.gate.fetch_and(!OPEN, Relaxed);
        let mut backoff = Backoff::default();
        while slot.gate.load(Acquire) >= VISITOR {
            backoff.pause();
        }
        slot.gate.fetch_and(!TAKEN, Release);
        if let Some(panic) = lock(&own.panic).take() {
            resume_unwind(panic);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        *lock(&self.board.is_closed) = true;
        self.board.wake.notify_all();
    }
}

impl Board {
    fn take_slot(&self) -> Option<&Slot> {
        self.slots.iter().find(|slot| slot.gate.fetch_or(TAKEN, Acquire) & TAKEN == 0)
    }

    /// Wakes the first few of `wanted` sleepers, who wake the next when they join a loop.
    fn wake_up(&self, wanted: usize) {
        if wanted > 0 {
            // A helper holds the lock from counting itself a sleeper until it waits.
            drop(lock(&self.is_closed));
            for _ in 0..wanted.min(FAN_OUT) {
                self.wake.notify_one();
            }
        }
    }

    fn help(&self) {
        loop {
            let posts = self.news.load(Acquire) / POST;
            for slot in &self.slots {
                self.visit(slot);
            }
            if !self.wait_for_more_than(posts) {
                return;
            }
        }
    }

    fn visit(&self, slot: &Slot) {
        if slot.gate.load(Relaxed) & OPEN == 0 {
            return;
        }
        if slot.gate.fetch_add(VISITOR, Acquire) & OPEN != 0 {
            // SAFETY: the gate was open when this visitor was counted, so the loop's caller waits for it to leave.
            let open = unsafe { &*std::ptr::with_exposed_provenance::<Loop>(slot.address.load(Relaxed)) };
            let sleepers = self.news.load(Relaxed) % POST;
            if sleepers > 0 {
                self.wake_up(sleepers.min(open.count.saturating_sub(open.next.load(Relaxed) + 1)));
            }
            open.work();
        }
        slot.gate.fetch_sub(VISITOR, Release);
    }

    /// Returns false if the pool is closed. It may return early.
    fn wait_for_more_than(&self, posts: usize) -> bool {
        let idle_since = Instant::now();
        let mut backoff = Backoff::default();
        while idle_since.elapsed() < LINGER {
            if self.news.load(Relaxed) / POST != posts {
                return true;
            }
            backoff.pause();
        }
        let is_closed = lock(&self.is_closed);
        if *is_closed {
            return false;
        }
        if self.news.fetch_add(SLEEPER, Relaxed) / POST == posts {
            drop(self.wake.wait(is_closed));
        }
        self.news.fetch_sub(SLEEPER, Relaxed);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_share_a_pool_and_each_index_is_taken_once() {
        const THREADS: usize = 4;
        let pool = Pool::new(THREADS).unwrap();
        let call = || {
            for count in (0..40).cycle().take(2000) {
                let visits = Vec::from_iter((0..count).map(|_| AtomicUsize::new(0)));
                pool.for_each(count, &|index| _ = visits[index].fetch_add(1, Relaxed));
                assert!(visits.into_iter().all(|visits| visits.into_inner() == 1));
            }
        };
        std::thread::scope(|scope| (0..THREADS + 2).for_each(|_| _ = scope.spawn(call)));
    }

    #[test]
    fn sleeping_helpers_wake_and_their_panic_reaches_the_caller() {
        const THREADS: usize = 64;
        let (pool, all_here) = (Pool::new(THREADS).unwrap(), std::sync::Barrier::new(THREADS));
        let caller = std::thread::current().id();
        for _ in 0..2 {
            std::thread::sleep(100 * LINGER);
            let task = |_| {
                all_here.wait();
                assert_eq!(std::thread::current().id(), caller);
            };
            assert!(catch_unwind(AssertUnwindSafe(|| pool.for_each(THREADS, &task))).is_err());
        }
    }
}
