//! The embedded CUDA files, and what tells one version of them from another.

use std::borrow::Cow;
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::{Error, Result};

/// An embedded file: the name that `#include` knows it by, and its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct File(pub &'static str, pub &'static str);

/// Embeds a file of the calling crate's `cuda` folder.
#[macro_export]
macro_rules! cuda_file {
    ($name:literal) => {
        $crate::compile::File($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/cuda/", $name)))
    };
}

pub(super) const SHARED_HEADERS: &[File] = &[
    cuda_file!("flashcore/common.cuh"),
    cuda_file!("flashcore/early_start.cuh"),
    cuda_file!("flashcore/float8.cuh"),
    cuda_file!("flashcore/fragment.cuh"),
    cuda_file!("flashcore/global_sync.cuh"),
    cuda_file!("flashcore/mma.cuh"),
    cuda_file!("flashcore/operand.cuh"),
    cuda_file!("flashcore/pipeline.cuh"),
    cuda_file!("flashcore/shared_memory.cuh"),
    cuda_file!("flashcore/tma.cuh"),
    cuda_file!("flashcore/warp.cuh"),
    cuda_file!("flashcore/wgmma.cuh"),
];

impl File {
    /// The kernel that it defines, which is named as the file, unless it is a header.
    pub(super) fn kernel(&self) -> Option<&'static str> {
        self.0.strip_suffix(".cu")?.rsplit('/').next()
    }

    /// Its text, or that of the file of its name in the folder `FLASHCORE_CUDA_SOURCES`. That lets a kernel be edited
    /// on a machine with no Rust.
    pub(super) fn text(&self) -> Result<Cow<'static, str>> {
        let Some(folder) = std::env::var_os("FLASHCORE_CUDA_SOURCES").filter(|folder| !folder.is_empty()) else {
            return Ok(self.1.into());
        };
        let folder = Path::new(&folder);
        if !folder.is_dir() {
            return Err(Error::file(folder, "FLASHCORE_CUDA_SOURCES names it, and it is not a folder"));
        }
        let path = folder.join(self.0);
        if !path.exists() {
            return Ok(self.1.into());
        }
        let text = std::fs::read_to_string(&path).map_err(|error| Error::file(&path, error))?;
        if text.contains('\0') {
            return Err(Error::file(path, "it holds a zero byte, so it is not UTF-8 source text"));
        }
        Ok(text.into())
    }
}

/// The start of the SHA-256 of some texts, in hexadecimal.
pub(super) fn digest<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    let hash = texts.fold(Sha256::new(), |hash, text| hash.chain_update(text).chain_update([0]));
    hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Tells one version of an operation's kernels from another. Comments and the layout of the text do not count.
pub fn fingerprint(files: &[File]) -> Result<String> {
    let mut code = Vec::new();
    for file in files.iter().chain(SHARED_HEADERS) {
        code.push(without_comments_and_spaces(&file.text()?));
    }
    Ok(digest(code.iter().map(String::as_str))[..12].into())
}

/// The sources use only `//` comments, and no string in them holds those two characters.
fn without_comments_and_spaces(text: &str) -> String {
    let code = text.lines().flat_map(|line| line.split("//").next());
    code.flat_map(str::split_whitespace).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_follows_the_code_and_not_its_comments() {
        let of = |text| fingerprint(&[File("a.cu", text)]).unwrap();
        assert_eq!(of("int x = 1;  // one\n"), of("// A number.\r\n\r\nint x =\n    1;"));
        assert_ne!(of("int x = 1;"), of("int x = 2;"));
    }
}
