//! Turns embedded CUDA sources into machine code at run time, and keeps the result on disk.

mod cache;
mod eviction;
mod files;
mod layout;
mod nvrtc;
mod search;
mod source;
mod target;
mod version;
mod wgmma;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use cache::{cache_folder, create_private, is_private, replace_file};
pub(crate) use files::SHARED_FILES;
pub use files::{File, Folder, fingerprint};
pub use layout::{DeviceLayout, Layout, Parts};
pub use nvrtc::Nvrtc;
pub use search::installation_folder;
pub use source::Source;
pub use target::{Capabilities, Target, TensorCores};
pub use version::Version;

use crate::cpu::Cpu;
use crate::{Error, Result};

/// What one compilation yields.
#[derive(Debug, PartialEq)]
pub struct Binary {
    /// Machine code for the target.
    pub cubin: Vec<u8>,
    /// The PTX that it was made from.
    pub ptx: String,
    /// The compiler's messages, with ptxas's report of registers and spills.
    pub log: String,
}

fn options(target: Target) -> Vec<String> {
    // In a checking build, barrier waits are bounded.
    let checked = u8::from(std::env::var_os("FLASHCORE_CHECKED").is_some_and(|on| on == "1"));
    let fixed =
        ["--std=c++17", "--generate-line-info", "--ptxas-options=-v", "-default-device", "--diag-suppress=128,177"];
    fixed
        .map(String::from)
        .into_iter()
        .chain([format!("--gpu-architecture={target}"), format!("-DFLASHCORE_CHECKED={checked}")])
        .collect()
}

fn pack_folder(target: Target) -> Option<PathBuf> {
    let pack = std::env::var_os("FLASHCORE_PACK").filter(|folder| !folder.is_empty())?;
    Some(Path::new(&pack).join(target.to_string()))
}

/// A pack is compiled from a list, which has no layouts, so its entries go by the kernel's own text.
fn pack_entry(source: &Source, target: Target) -> Result<cache::Entry> {
    Ok(cache::Entry::new(source.entry(), &options(target), &source.files()?))
}

/// A cached kernel goes by its layout's assertions too, so that a change to Rust's side alone is checked.
fn cache_entry(source: &Source, target: Target) -> Result<cache::Entry> {
    Ok(cache::Entry::new(source.entry(), &options(target), &source.checked_files()?))
}

/// The binary of `source`: from the pack that `FLASHCORE_PACK` names, the disk cache or NVRTC, in that order.
pub fn compile(source: &Source, target: Target) -> Result<Binary> {
    let pack = pack_folder(target);
    if let Some(folder) = &pack
        && let Some(binary) = pack_entry(source, target)?.read(folder)
    {
        return Ok(binary);
    }
    let entry = cache_entry(source, target)?;
    let cached = || {
        let folder = cache_folder()?;
        match Nvrtc::for_target(target) {
            Ok(nvrtc) => entry.read_compiled_by(&folder, nvrtc.version),
            Err(_) => entry.read_soundest(&folder),
        }
    };
    if let Some(binary) = cached() {
        return Ok(binary);
    }
    match (recompile(source, target), pack) {
        (Err(Error::NoNvrtc { cause }), Some(pack)) => {
            let lack = format!("the pack {} lacks a kernel, or others can write it", pack.display());
            let remedy = format!("add this line to the list that `cargo xtask kernels --arch {target}` reads");
            Err(Error::NoNvrtc { cause: format!("{lack}; {remedy}:\n{source}\nAs for NVRTC, {cause}") })
        }
        (outcome, _) => outcome,
    }
}

/// The binary of `source` from NVRTC. It replaces the one in the disk cache.
pub(crate) fn recompile(source: &Source, target: Target) -> Result<Binary> {
    let nvrtc = Nvrtc::for_target(target)?;
    if let Some(sounder) = nvrtc.sounder(target) {
        static WARNED: std::sync::Once = std::sync::Once::new();
        let found = nvrtc.version;
        WARNED
            .call_once(|| tracing::warn!("NVRTC {found} has known miscompiles; `flashcore setup` installs {sounder}"));
    }
    let _span = tracing::info_span!("compile", kernel = source.entry(), %target).entered();
    let binary = nvrtc.compile(&source.checked_files()?, &options(target))?;
    if let Some(folder) = cache_folder() {
        if let Err(error) = cache_entry(source, target)?.compiled_by(nvrtc.version).write(&folder, &binary) {
            tracing::warn!(%error, "could not cache a kernel");
        } else if !is_private(&folder) {
            static WARNED: std::sync::Once = std::sync::Once::new();
            let folder = folder.display();
            WARNED.call_once(
                || tracing::warn!(%folder, "the kernel cache is never read, since another user can write it"),
            );
        }
        eviction::trim(&folder, eviction::cache_bytes());
    }
    Ok(binary)
}

/// Compiles `source` into the ahead-of-time pack at `pack`.
pub fn add_to_pack(pack: &Path, source: &Source, target: Target) -> Result<()> {
    let folder = pack.join(target.to_string());
    pack_entry(source, target)?.write(&folder, &compile(source, target)?).map_err(|error| Error::file(folder, error))
}

/// Calls `work` once for each distinct source, on all cores. Returns a failure once all have been tried.
pub fn in_parallel(
    sources: impl IntoIterator<Item = Source>,
    work: impl Fn(&Source) -> Result<()> + Sync,
) -> Result<()> {
    let distinct = Vec::from_iter(sources.into_iter().collect::<HashSet<_>>());
    let failure = OnceLock::new();
    Cpu::shared().for_each(distinct.len(), |at| {
        if let Err(error) = work(&distinct[at]) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}
