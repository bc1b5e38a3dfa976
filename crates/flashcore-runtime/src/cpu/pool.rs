//! Threads that help a caller through a loop.
//!
//! A rayon pool puts the caller to sleep and wakes it again, which costs more than a small attention, and it allocates.
//! Here the caller works from the start and never waits for a helper that has not begun.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::sync::{Arc, AtomicUsize, Backoff, Builder, Condvar, Instant, Mutex, MutexGuard};

/// How long an idle helper stays awake: enough to bridge the steps of one run, or runs that follow each other.
const LINGER: Duration = Duration::from_micros(200);

pub(super) struct Pool {
    board: Arc<Board>,
    helpers: usize,
}

/// Where callers post their loops.
#[derive(Default)]
struct Board {
    state: Mutex<State>,
    wake: Condvar,
    /// Counts the loops ever posted, for lingering helpers to watch without the lock.
    posted: AtomicUsize,
}

#[derive(Default)]
struct State {
    /// Each is removed, and its helpers are waited for, before it goes out of scope.
    loops: Vec<&'static Loop<'static>>,
    sleepers: usize,
    closed: bool,
}

struct Loop<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    count: usize,
    next: AtomicUsize,
    helpers: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Loop<'_> {
    fn work(&self) {
        let claim = || Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < self.count);
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| std::iter::from_fn(claim).for_each(self.task))) {
            *lock(&self.panic) = Some(panic);
        }
    }
}

impl Pool {
    /// A pool in which `threads` work, the caller among them.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let pool = Self { board: Arc::default(), helpers: threads - 1 };
        lock(&pool.board.state).loops.reserve(threads);
        for _ in 0..pool.helpers {
            let board = pool.board.clone();
            Builder::new().name("flashcore".into()).spawn(move || board.help())?;
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.helpers + 1
    }

    pub fn for_each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        if self.helpers == 0 || count <= 1 {
            return (0..count).for_each(task);
        }
        let own = Loop { task, count, next: 0.into(), helpers: 0.into(), panic: None.into() };
        let mut state = lock(&self.board.state);
        // SAFETY: only the lifetimes change. Nothing below unwinds before the last helper has let go of it.
        state.loops.push(unsafe { std::mem::transmute::<&Loop, &'static Loop<'static>>(&own) });
        let sleepers = state.sleepers;
        drop(state);
        self.board.posted.fetch_add(1, Ordering::Relaxed);
        if count <= sleepers {
            (1..count).for_each(|_| self.board.wake.notify_one());
        } else if sleepers > 0 {
            self.board.wake.notify_all();
        }
        own.work();
        lock(&self.board.state).loops.retain(|&posted| !std::ptr::addr_eq(posted, &own));
        let mut backoff = Backoff::default();
        while own.helpers.load(Ordering::Acquire) > 0 {
            backoff.pause();
        }
        if let Some(panic) = lock(&own.panic).take() {
            resume_unwind(panic);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        lock(&self.board.state).closed = true;
        self.board.wake.notify_all();
    }
}

impl Board {
    fn help(&self) {
        let mut idle_since = Instant::now();
        loop {
            let (seen, mut state) = (self.posted.load(Ordering::Relaxed), lock(&self.state));
            if let Some(&open) = state.loops.iter().find(|open| open.next.load(Ordering::Relaxed) < open.count) {
                open.helpers.fetch_add(1, Ordering::Relaxed);
                drop(state);
                open.work();
                open.helpers.fetch_sub(1, Ordering::Release);
                idle_since = Instant::now();
            } else if state.closed {
                return;
            } else if idle_since.elapsed() < LINGER {
                drop(state);
                let mut backoff = Backoff::default();
                while self.posted.load(Ordering::Relaxed) == seen && idle_since.elapsed() < LINGER {
                    backoff.pause();
                }
            } else {
                state.sleepers += 1;
                self.wake.wait(state).unwrap_or_else(PoisonError::into_inner).sleepers -= 1;
                idle_since = Instant::now();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_share_a_pool_and_each_index_is_taken_once() {
        let pool = Pool::new(4).unwrap();
        let call = || {
            for count in (0..40).cycle().take(2000) {
                let visits = Vec::from_iter((0..count).map(|_| AtomicUsize::new(0)));
                pool.for_each(count, &|index| _ = visits[index].fetch_add(1, Ordering::Relaxed));
                assert!(visits.into_iter().all(|visits| visits.into_inner() == 1));
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(call)));
    }

    #[test]
    fn sleeping_helpers_wake_and_their_panic_reaches_the_caller() {
        let (pool, all_here) = (Pool::new(3).unwrap(), std::sync::Barrier::new(3));
        let caller = std::thread::current().id();
        for _ in 0..2 {
            std::thread::sleep(10 * LINGER);
            let task = |_| {
                all_here.wait();
                assert_eq!(std::thread::current().id(), caller);
            };
            assert!(catch_unwind(AssertUnwindSafe(|| pool.for_each(3, &task))).is_err());
        }
    }
}
