//! Turns embedded CUDA sources into machine code at run time, and keeps the result on disk.

mod cache;
mod nvrtc;
mod source;
mod wgmma;

pub use cache::cache_folder;
pub use nvrtc::Nvrtc;
pub use source::{File, Source};

use crate::Result;

/// A compute capability, as 10 · major + minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target(pub u32);

impl Target {
    /// H100 and H200, the only GPUs with `wgmma`.
    pub const HOPPER: Self = Self(90);
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(&format!("sm_{}{}", self.0, if *self == Self::HOPPER { "a" } else { "" }))
    }
}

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

/// The binary of `source`, from the disk cache or else from NVRTC.
pub fn compile(source: &Source, target: Target) -> Result<Binary> {
    let architecture = format!("--gpu-architecture={target}");
    let options = [&architecture, "--std=c++17", "--generate-line-info", "--ptxas-options=-v", "-default-device"];
    let files = source.files();
    let entry = cache::Entry::new(cache_folder(), source.entry(), &options, &files);
    if let Some(binary) = entry.read() {
        return Ok(binary);
    }
    let _span = tracing::info_span!("compile", kernel = source.entry(), %target).entered();
    let binary = Nvrtc::get()?.compile(&files, &options)?;
    entry.write(&binary);
    Ok(binary)
}
