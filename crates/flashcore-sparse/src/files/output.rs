//! Writes files and folders whole or not at all.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use flashcore_runtime::Result;

use super::parsed::{Parsed, in_file, refuse};

fn folder_of(path: &Path) -> Parsed<&Path> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if !folder.is_dir() {
        refuse!("there is no folder {}", folder.display());
    }
    Ok(folder)
}

/// Writes a file whole or not at all.
pub fn write_whole(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Parsed<()>) -> Result<()> {
    in_file(path, || {
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let file = builder.tempfile_in(folder_of(&path)?)?;
        let mut buffered = BufWriter::new(file.as_file());
        write(&mut buffered)?;
        buffered.into_inner().map_err(|error| error.into_error())?.sync_data()?;
        file.persist(path).map_err(|error| error.error)?;
        Ok(())
    })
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
