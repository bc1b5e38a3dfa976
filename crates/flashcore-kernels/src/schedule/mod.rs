//! The host's side of the tile scheduler. `cuda/schedule` is the device's side, and `work.cuh` there defines the terms.

mod preparation;
mod strategy;
mod tiling;
mod trace;
mod work;
mod zigzag;

pub(crate) use preparation::Preparation;
pub(crate) use strategy::{SplitKv, Strategy};
pub(crate) use tiling::Tiling;
pub(crate) use trace::trace;
pub use trace::{Trace, TracedItem};
pub(crate) use work::{Partials, StreamK, Work};
