//! The backward pass on a GPU: its kernels' configurations, its workspace and its launches.

mod dispatch;
mod launcher;
mod params;
mod portable;
mod scheme;
mod sm80;
mod sm90;
mod tables;
mod trace;
mod variant;
mod workspace;

pub(super) use self::dispatch::candidates;
pub use self::trace::{BackwardTrace, TracedWorkTile, trace_backward_schedule};
