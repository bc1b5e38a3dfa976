//! The model checker's versions of what the pool is made of.

use std::cell::Cell;
use std::time::Duration;

pub use loom::sync::atomic::AtomicUsize;
pub use loom::sync::{Arc, Condvar, Mutex, MutexGuard};
pub use loom::thread::{Builder, yield_now};

/// A helper looks at the clock once before it lingers and once in each turn of that, so this lets it turn once.
const LOOKS_BEFORE_LATE: usize = 2;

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
        if self.looks.get() > LOOKS_BEFORE_LATE { Duration::MAX } else { Duration::ZERO }
    }
}
