//! Where things are.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX, EXE_SUFFIX};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;

/// The checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// Cargo puts release builds where this program is.
pub fn built(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

pub fn built_program(name: &str) -> Result<PathBuf> {
    built(&format!("{name}{EXE_SUFFIX}"))
}

pub fn library_name(name: &str) -> String {
    format!("{DLL_PREFIX}{name}{DLL_SUFFIX}")
}

/// The search path in `variable`, with `folder` first.
pub fn prepended(variable: &str, folder: &Path) -> Result<OsString> {
    let others = std::env::var_os(variable).unwrap_or_default();
    let mut folders = vec![folder.to_owned()];
    folders.extend(std::env::split_paths(&others).filter(|other| other != Path::new("")));
    Ok(std::env::join_paths(folders)?)
}
