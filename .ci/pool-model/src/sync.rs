//! The model checker's versions of what the pool is made of.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use loom::sync::atomic::AtomicUsize;
pub use loom::sync::{Arc, Condvar, Mutex, MutexGuard};
pub use loom::thread::Builder;

/// The checker must be told of every turn of a wait.
#[derive(Default)]
pub struct Backoff {}

impl Backoff {
    pub fn pause(&mut self) {
        loom::thread::yield_now();
    }
}

/// Whether an idle helper lingers for a turn, or goes to sleep at once. The checker runs other threads at each turn, so
/// a helper that lingers is seldom asleep when a loop comes.
pub static LINGERS: AtomicBool = AtomicBool::new(false);
/// A helper looks at the clock once before a turn, and once more to see whether the turn brought a loop.
const LOOKS_OF_A_TURN: usize = 2;

/// A model must repeat itself, so time passes as it is looked at.
pub struct Instant {
    looks: Cell<usize>,
}

impl Instant {
    pub fn now() -> Self {
        Self { looks: Cell::new(0) }
    }

    pub fn elapsed(&self) -> Duration {
        self.looks.set(self.looks.get() + 1);
        let is_early = LINGERS.load(Ordering::Relaxed) && self.looks.get() <= LOOKS_OF_A_TURN;
        if is_early { Duration::ZERO } else { Duration::MAX }
    }
}
