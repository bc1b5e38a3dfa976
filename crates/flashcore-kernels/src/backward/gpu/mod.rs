//! The backward pass on a GPU: its kernels' configurations, its workspace and its launches.

mod dispatch;
mod launcher;
mod params;
mod portable;
mod scheme;
mod sm80;
mod sm90;
mod tables;
mod variant;
mod walk;
mod workspace;

pub(super) use self::dispatch::candidates;
pub use self::walk::{BackwardWalk, WalkedUnit, walk_backward_schedule};
