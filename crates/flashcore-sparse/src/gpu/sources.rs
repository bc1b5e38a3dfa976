//! The embedded CUDA files.

use flashcore_runtime::compile::Folder;
use include_dir::include_dir;

/// Every CUDA source of this crate.
pub const FILES: &Folder = &include_dir!("$CARGO_MANIFEST_DIR/cuda");
