//! Compiled kernels on disk, in the cache or in a pack. An entry that cannot be read is a miss.
//!
//! Format 1 of an entry: `FCKERNEL`, the version as a little-endian u32, the SHA-256 of the rest, then the cubin, the
//! PTX and the log, each after its length as a little-endian u64.
//!
//! In the cache an entry's name ends with the compiler's version. In a pack, which serves without NVRTC, it does not.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;
use sha2::{Digest, Sha256};

use super::eviction::{EXTENSION, mark_used};
use super::{Binary, Version};
use crate::output::{Writers, write_bytes};

const HEADER: &[u8; 12] = b"FCKERNEL\x01\0\0\0";

/// `FLASHCORE_CACHE`, or `flashcore` in the platform's cache folder.
pub fn cache_folder() -> Option<PathBuf> {
    (std::env::var_os("FLASHCORE_CACHE").filter(|folder| !folder.is_empty()).map(PathBuf::from))
        .or_else(|| Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("flashcore")))
}

/// Makes a folder that others can read but not write.
pub fn create_private(folder: &Path) -> std::io::Result<()> {
    let mut builder = std::fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o755);
    builder.recursive(true).create(folder)
}

/// Writes a file that others cannot write, and makes its folder if need be.
pub fn replace_file(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), create_private)?;
    write_bytes(path, Writers::Owner, bytes)
}

/// The stem of a kernel's file, which covers all that it is compiled from.
pub(super) struct Entry(String);

impl Entry {
    pub fn new(kernel: &str, options: &[String], files: &[(&str, Cow<str>)]) -> Self {
        let texts = options.iter().map(String::as_str).chain(files.iter().flat_map(|(name, text)| [*name, text]));
        Self(format!("{kernel}-{}", super::files::digest(texts)))
    }

    pub fn compiled_by(&self, version: Version) -> Self {
        Self(format!("{}-{version}", self.0))
    }

    fn path(&self, folder: &Path) -> PathBuf {
        folder.join(format!("{}{EXTENSION}", self.0))
    }

    /// An entry with no version in its name has it in its PTX.
    pub fn read_compiled_by(&self, folder: &Path, version: Version) -> Option<Binary> {
        let unmarked = || self.read_cached(folder).filter(|binary| Version::of_ptx(&binary.ptx) == Some(version));
        self.compiled_by(version).read_cached(folder).or_else(unmarked)
    }

    /// The best of any compiler's, for a machine that has none.
    pub fn read_soundest(&self, folder: &Path) -> Option<Binary> {
        let version = |file: std::fs::DirEntry| {
            Version::parse(
                file.file_name().to_str()?.strip_prefix(&self.0)?.strip_prefix('-')?.strip_suffix(EXTENSION)?,
            )
        };
        let mut versions: Vec<Version> = folder.read_dir().ok()?.flatten().filter_map(version).collect();
        versions.sort_by_key(|version| version.rank());
        versions
            .into_iter()
            .find_map(|version| self.compiled_by(version).read_cached(folder))
            .or_else(|| self.read_cached(folder))
    }

    fn read_cached(&self, folder: &Path) -> Option<Binary> {
        self.read(folder).inspect(|_| mark_used(&self.path(folder)))
    }

    pub fn read(&self, folder: &Path) -> Option<Binary> {
        let path = self.path(folder);
        let file = (is_private(folder) && is_private(&path)).then(|| std::fs::read(path).ok())??;
        let (digest, mut rest) = file.strip_prefix(HEADER)?.split_at_checked(32)?;
        if Sha256::digest(rest)[..] != *digest {
            return None;
        }
        let mut field = || {
            let length = u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?);
            rest.split_off(..length as usize).map(<[u8]>::to_vec)
        };
        Some(Binary { cubin: field()?, ptx: String::from_utf8(field()?).ok()?, log: String::from_utf8(field()?).ok()? })
    }

    pub fn write(&self, folder: &Path, binary: &Binary) -> std::io::Result<()> {
        let fields = [&binary.cubin, binary.ptx.as_bytes(), binary.log.as_bytes()];
        let body = fields.map(|field| [&(field.len() as u64).to_le_bytes(), field].concat()).concat();
        replace_file(&self.path(folder), &[HEADER, &Sha256::digest(&body)[..], &body].concat())
    }
}

/// Entries are code that will run, so only what this user or root alone can write is trusted.
#[cfg(unix)]
pub fn is_private(path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let owners = [0, rustix::process::geteuid().as_raw()];
    std::fs::metadata(path).is_ok_and(|data| data.mode() & 0o022 == 0 && owners.contains(&data.uid()))
}

/// Elsewhere a user's cache is private by its place.
#[cfg(not(unix))]
pub fn is_private(path: &Path) -> bool {
    path.exists()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(option: &str, text: &str) -> Entry {
        Entry::new("kernel", &[option.into()], &[("a.cu", text.into())])
    }

    fn stored() -> (tempfile::TempDir, Entry, Binary) {
        let (folder, binary) =
            (tempfile::tempdir().unwrap(), Binary { cubin: vec![1, 0, 2], ptx: "ptx".into(), log: String::new() });
        entry("-a", "text").write(folder.path(), &binary).unwrap();
        (folder, entry("-a", "text"), binary)
    }

    #[test]
    fn an_entry_reads_back_only_under_the_same_options_and_text() {
        let (folder, own, binary) = stored();
        assert_eq!(own.read(folder.path()), Some(binary));
        assert_eq!(entry("-b", "text").read(folder.path()), None);
        assert_eq!(entry("-a", "other").read(folder.path()), None);
    }

    #[test]
    fn a_compiler_gets_only_its_own_entries_and_no_compiler_gets_the_soundest() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        let entry = entry("-a", "text");
        let [unmarked, sounder, newer] = [Version(13, 0, 88), Version(12, 6, 85), Version(13, 2, 78)];
        let binary = |version| {
            let ptx = format!("// Cuda compilation tools, release 1.0, V{version}\n");
            Binary { cubin: Vec::new(), ptx, log: String::new() }
        };
        entry.write(folder, &binary(unmarked)).unwrap();
        assert_eq!(entry.read_soundest(folder), Some(binary(unmarked)));
        for version in [sounder, newer] {
            assert_eq!(entry.read_compiled_by(folder, version), None);
            entry.compiled_by(version).write(folder, &binary(version)).unwrap();
        }
        for version in [unmarked, sounder, newer] {
            assert_eq!(entry.read_compiled_by(folder, version), Some(binary(version)));
        }
        assert_eq!(entry.read_compiled_by(folder, Version(13, 2, 86)), None);
        assert_eq!(entry.read_soundest(folder), Some(binary(sounder)));
    }

    #[test]
    fn every_truncation_and_flipped_byte_is_a_miss() {
        let (folder, entry, _) = stored();
        let path = entry.path(folder.path());
        let whole = std::fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &whole[..at]] {
                std::fs::write(&path, damaged).unwrap();
                assert_eq!(entry.read(folder.path()), None, "byte {at}");
            }
        }
    }

    #[cfg(unix)]
    #[test]
    fn a_folder_or_a_file_that_others_can_write_is_not_read() {
        use std::os::unix::fs::PermissionsExt;
        for is_folder in [true, false] {
            let (folder, entry, _) = stored();
            let path = if is_folder { folder.path().into() } else { entry.path(folder.path()) };
            std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o777)).unwrap();
            assert_eq!(entry.read(folder.path()), None);
        }
    }
}
