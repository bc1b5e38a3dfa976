//! What the pool is made of. `.ci/pool-model` compiles the pool with a model checker's versions in their place.

pub use std::sync::atomic::AtomicUsize;
pub use std::sync::{Arc, Condvar, Mutex, MutexGuard};
pub use std::thread::Builder;
pub use std::time::Instant;

/// The turns of a wait that are spent spinning: some tens of microseconds, or about a short task.
const SPINS: u32 = 1000;

/// Passes the time in a wait. Yielding at once could give a whole time slice to another process.
#[derive(Default)]
pub struct Backoff {
    turns: u32,
}

impl Backoff {
    pub fn pause(&mut self) {
        if self.turns < SPINS {
            self.turns += 1;
            std::hint::spin_loop();
        } else {
            std::thread::yield_now();
        }
    }
}
