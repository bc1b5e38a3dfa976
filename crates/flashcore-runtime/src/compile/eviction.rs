//! Keeps the disk cache within its size, by dropping the kernels that have gone unused for longest.

use std::path::Path;
use std::time::SystemTime;

pub(super) const EXTENSION: &str = ".kernel";
/// Room for a few thousand kernels.
const DEFAULT_MIB: u64 = 1024;

/// `FLASHCORE_CACHE_MIB`, or the default.
pub(super) fn cache_bytes() -> u64 {
    let chosen = std::env::var("FLASHCORE_CACHE_MIB").ok().filter(|text| !text.is_empty()).and_then(|text| {
        text.parse()
            .inspect_err(|_| tracing::warn!(?text, "FLASHCORE_CACHE_MIB is ignored, as it is no whole number"))
            .ok()
    });
    chosen.unwrap_or(DEFAULT_MIB).saturating_mul(1 << 20)
}

/// A file's time of change stands for its last use, since many file systems keep no time of access.
pub(super) fn mark_used(path: &Path) {
    // A cache may be read-only, and then nothing is dropped from it either.
    std::fs::File::options().write(true).open(path).and_then(|file| file.set_modified(SystemTime::now())).ok();
}

/// Leaves the most recently used kernels that fit in `bytes`, and every file that is no kernel.
pub(super) fn trim(folder: &Path, bytes: u64) {
    let mut kernels = Vec::new();
    for file in folder.read_dir().into_iter().flatten().flatten() {
        if file.file_name().to_string_lossy().ends_with(EXTENSION)
            && let Ok(data) = file.metadata()
            && let Ok(used) = data.modified()
        {
            kernels.push((used, data.len(), file.path()));
        }
    }
    kernels.sort_unstable();
    let mut total = 0;
    for (_, size, path) in kernels.into_iter().rev() {
        total += size;
        if total > bytes {
            // Another process may have been quicker.
            std::fs::remove_file(path).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_kernels_unused_for_longest_go_and_other_files_stay() {
        let folder = tempfile::tempdir().unwrap();
        let oldest_first = ["tuning.tsv", "a.kernel", "b.kernel", "c.kernel"].map(|name| folder.path().join(name));
        for (path, seconds) in oldest_first.iter().zip(1..) {
            let file = std::fs::File::create(path).unwrap();
            file.set_len(100).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
        }
        mark_used(&oldest_first[1]);
        trim(folder.path(), 200);
        assert_eq!(oldest_first.map(|path| path.exists()), [true, true, false, true]);
    }
}
