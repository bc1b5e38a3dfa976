//! Whole folders.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::Shell;

use crate::install::STAMP;

/// The files under `folder`, by their paths within it, without stamps and Python's caches.
pub fn files_under(shell: &Shell, folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in shell.read_dir(folder)? {
        let name = Path::new(entry.file_name().unwrap_or_default());
        if name == Path::new(STAMP) || name == Path::new("__pycache__") {
            continue;
        }
        if entry.is_dir() {
            files.extend(files_under(shell, &entry)?.into_iter().map(|file| name.join(file)));
        } else {
            files.push(name.into());
        }
    }
    Ok(files)
}

/// Adds what `from` holds to `to`. The copies are writable, whatever the originals are.
pub fn copy_folder(shell: &Shell, from: &Path, to: &Path) -> Result<()> {
    for file in files_under(shell, from)? {
        shell.write_file(to.join(&file), shell.read_binary_file(from.join(&file))?)?;
    }
    Ok(())
}
