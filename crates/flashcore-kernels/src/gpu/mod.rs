//! How a GPU reads a call, in parts that every pass shares.

pub(crate) mod mma_sync;
mod params;
mod variant;

use flashcore_runtime::compile::Folder;
use include_dir::include_dir;

pub(crate) use self::params::{DeviceBatch, DeviceMasks, DeviceScale, DeviceScoring};
pub(crate) use self::variant::{Launch, Variant};

/// Every CUDA source of this crate.
pub const FILES: &Folder = &include_dir!("$CARGO_MANIFEST_DIR/cuda");
