//! The embedded CUDA files, and what tells one version of them from another.

use std::borrow::Cow;
use std::path::Path;

use include_dir::include_dir;
use sha2::{Digest, Sha256};

use crate::{Error, Result};

/// A crate's `cuda` folder, embedded whole.
pub type Folder = include_dir::Dir<'static>;

pub(crate) const SHARED_FILES: &Folder = &include_dir!("$CARGO_MANIFEST_DIR/cuda");

/// An embedded file: the name that `#include` knows it by, and its text.
#[derive(Clone, Copy, Debug)]
pub struct File(pub &'static str, pub &'static str);

impl File {
    /// Every CUDA source in `folder` and below it.
    pub fn all_in(folder: &'static Folder) -> Vec<Self> {
        let mut files: Vec<Self> = folder.dirs().flat_map(Self::all_in).collect();
        for file in folder.files() {
            if let (Some(name), Some(text)) = (file.path().to_str(), file.contents_utf8())
                && (name.ends_with(".cu") || name.ends_with(".cuh"))
            {
                files.push(Self(name, text));
            }
        }
        files
    }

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
pub fn fingerprint(folder: &'static Folder) -> Result<String> {
    let mut code = Vec::new();
    for file in [folder, SHARED_FILES].into_iter().flat_map(File::all_in) {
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
        let of = without_comments_and_spaces;
        assert_eq!(of("int x = 1;  // one\n"), of("// A number.\r\n\r\nint x =\n    1;"));
        assert_ne!(of("int x = 1;"), of("int x = 2;"));
    }
}
