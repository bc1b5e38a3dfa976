//! What the pool is made of. `.ci/pool-model` compiles the pool with a model checker's versions in their place.

pub use std::sync::atomic::AtomicUsize;
pub use std::sync::{Arc, Condvar, Mutex, MutexGuard};
pub use std::thread::{Builder, yield_now};
pub use std::time::Instant;
