//! Writes files and folders whole or not at all.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use flashcore_runtime::Result;
use flashcore_runtime::output::{self, Writers, folder_of};

use super::parsed::{Parsed, in_file, refuse};

/// Writes a file whole or not at all.
pub fn write_whole(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Parsed<()>) -> Result<()> {
    in_file(path, || output::write(path, Writers::Usual, write))
}

/// Has `fill` write the files of a new folder. One that exists is replaced only if it is empty.
pub(super) fn write_folder(path: &Path, fill: impl FnOnce(&Path) -> Parsed<()>) -> Parsed<()> {
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    if path.exists() && !path.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
        refuse!("it exists: expected the name of a new or empty folder");
    }
    let folder = tempfile::tempdir_in(folder_of(&path)?)?;
    fill(folder.path())?;
    std::fs::rename(folder.path(), &path)?;
    drop(folder.keep());
    Ok(())
}
