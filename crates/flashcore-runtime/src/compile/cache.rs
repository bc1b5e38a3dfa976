//! The disk cache of compiled kernels. It only saves time, so any failure here means compiling again.
//!
//! Format 1 of an entry: `FCKERNEL`, the version as a little-endian u32, the SHA-256 of the rest, then the cubin, the
//! PTX and the log, each after its length as a little-endian u64.

use std::borrow::Cow;
use std::io::Write;
use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;
use sha2::{Digest, Sha256};

use super::Binary;

const HEADER: &[u8; 12] = b"FCKERNEL\x01\0\0\0";

/// `FLASHCORE_CACHE`, or `flashcore` in the platform's cache folder.
pub fn cache_folder() -> Option<PathBuf> {
    (std::env::var_os("FLASHCORE_CACHE").filter(|folder| !folder.is_empty()).map(PathBuf::from))
        .or_else(|| Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("flashcore")))
}

pub(super) struct Entry {
    folder: Option<PathBuf>,
    name: String,
}

impl Entry {
    pub fn new(folder: Option<PathBuf>, kernel: &str, options: &[&str], files: &[(&str, Cow<str>)]) -> Self {
        let mut key = Sha256::new();
        for text in options.iter().copied().chain(files.iter().flat_map(|(name, text)| [*name, text])) {
            key.update(text);
            key.update([0]);
        }
        let key: String = key.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        Self { folder, name: format!("{kernel}-{key}.kernel") }
    }

    pub fn read(&self) -> Option<Binary> {
        let file = std::fs::read(self.folder.as_ref().filter(|folder| is_private(folder))?.join(&self.name)).ok()?;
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

    pub fn write(&self, binary: &Binary) {
        if let Some(Err(error)) = self.folder.as_ref().map(|folder| self.write_in(folder, binary)) {
            tracing::warn!(%error, folder = ?self.folder, "could not cache a kernel");
        }
    }

    fn write_in(&self, folder: &Path, binary: &Binary) -> std::io::Result<()> {
        let fields = [&binary.cubin, binary.ptx.as_bytes(), binary.log.as_bytes()];
        let body = fields.map(|field| [&(field.len() as u64).to_le_bytes(), field].concat()).concat();
        let mut builder = std::fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(folder)?;
        // The rename is atomic, so other processes see the whole entry or none.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&[HEADER, &Sha256::digest(&body)[..], &body].concat())?;
        file.persist(folder.join(&self.name))?;
        Ok(())
    }
}

/// Entries are code that will run, so a folder that others can write is not trusted.
fn is_private(folder: &Path) -> bool {
    #[cfg(unix)]
    return std::fs::metadata(folder).is_ok_and(|data| std::os::unix::fs::MetadataExt::mode(&data) & 0o022 == 0);
    #[cfg(not(unix))]
    return folder.is_dir();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored() -> (tempfile::TempDir, Entry, Binary) {
        let root = tempfile::tempdir().unwrap();
        let entry = Entry::new(Some(root.path().join("cache")), "kernel", &["-a"], &[("a.cu", "text".into())]);
        let binary = Binary { cubin: vec![1, 0, 2], ptx: "ptx".into(), log: String::new() };
        entry.write(&binary);
        (root, entry, binary)
    }

    #[test]
    fn an_entry_reads_back_only_under_the_same_options_and_text() {
        let (_root, entry, binary) = stored();
        assert_eq!(entry.read(), Some(binary));
        for (option, text) in [("-b", "text"), ("-a", "other")] {
            assert_eq!(Entry::new(entry.folder.clone(), "kernel", &[option], &[("a.cu", text.into())]).read(), None);
        }
    }

    #[test]
    fn every_truncation_and_flipped_byte_is_a_miss() {
        let (_root, entry, _) = stored();
        let path = entry.folder.as_ref().unwrap().join(&entry.name);
        let whole = std::fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &whole[..at]] {
                std::fs::write(&path, damaged).unwrap();
                assert_eq!(entry.read(), None, "byte {at}");
            }
        }
    }

    #[cfg(unix)]
    #[test]
    fn a_folder_that_others_can_write_is_not_read() {
        use std::os::unix::fs::PermissionsExt;
        let (_root, entry, _) = stored();
        std::fs::set_permissions(entry.folder.as_ref().unwrap(), std::fs::Permissions::from_mode(0o777)).unwrap();
        assert_eq!(entry.read(), None);
    }
}
