//! The state of a running kernel, and the scheduler that advances it.

mod barrier;
mod block;
mod clock;
mod cluster;
mod execute;
mod global;
mod grid;
mod hazards;
mod history;
mod launch;
mod mbarrier;
mod ordering;
mod races;
mod registers;
mod run;
mod scheduler;
mod shared;
mod step;
mod step_global;
mod timeline;
mod waiting;
mod warp;

pub(crate) use clock::{Actor, Clock};
pub(crate) use cluster::PendingLoad;
pub use global::GlobalMemory;
pub(crate) use global::little_endian;
pub use launch::Launch;
pub(crate) use ordering::{Access, Ordering, Scope};
pub(crate) use registers::{Registers, Slot, Value, lanes_of};
pub(crate) use shared::{RANK_SHIFT, SHARED_START};
pub(crate) use step::{Space, Step};
pub(crate) use timeline::Queue;
