//! The one way in which a file is written: whole or not at all, even if the process is killed.
//!
//! The bytes go to a file with no name, which gets one only when it is complete. A link is followed, a file that is replaced
//! keeps its permissions, and a device or a pipe is written to as it is.

use std::ffi::{OsStr, OsString};
use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

/// Who may write a file that is new.
#[derive(Clone, Copy, PartialEq)]
pub enum Writers {
    /// Those whom the user's umask allows.
    Usual,
    /// Only its owner, whatever the umask.
    Owner,
}

/// The end of a chain of links, which need not exist yet.
fn behind_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        let Ok(target) = path.read_link() else { return Ok(path) };
        path = path.with_file_name("").join(target);
    }
    Err(io::Error::other("its links go round in a circle"))
}

/// The folder that holds `path`, which must exist.
pub fn folder_of(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if folder.is_dir() { Ok(folder) } else { Err(io::Error::other(format!("there is no folder {}", folder.display()))) }
}

/// Refuses now what [`write`] would refuse after the work. It changes nothing.
pub fn expect_writable(path: &Path) -> io::Result<()> {
    match path.metadata() {
        Ok(existing) if existing.is_dir() => return Err(io::Error::other("it is a folder")),
        // Opening a pipe would wait for its reader.
        Ok(existing) if !existing.is_file() => return Ok(()),
        Ok(_) => drop(OpenOptions::new().append(true).open(path)?),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    tempfile::tempfile_in(folder_of(&behind_links(path)?)?).map(drop)
}

/// Has `fill` write the file's bytes. It may seek.
pub fn write<E: From<io::Error>>(
    path: &Path,
    writers: Writers,
    fill: impl FnOnce(&mut BufWriter<&File>) -> Result<(), E>,
) -> Result<(), E> {
    expect_writable(path)?;
    let existing = path.metadata().ok();
    let is_special = existing.as_ref().is_some_and(|existing| !existing.is_file());
    let target = behind_links(path)?;
    let mut unnamed = if is_special { tempfile::tempfile()? } else { tempfile::tempfile_in(folder_of(&target)?)? };
    fill_and_rewind(&unnamed, fill)?;
    if is_special {
        io::copy(&mut unnamed, &mut OpenOptions::new().write(true).open(path)?)?;
        return Ok(());
    }

    let finish = |file: &File| {
        if let Some(existing) = &existing {
            file.set_permissions(existing.permissions())?;
        }
        if writers == Writers::Owner {
            keep_others_from_writing(file)?;
        }
        file.sync_data()
    };
    finish(&unnamed)?;
    let named = tempfile::Builder::new().make_in(folder_of(&target)?, |name| name_or_copy(&unnamed, name, finish))?;
    Ok(named.persist(&target).map_err(|failure| failure.error)?)
}

/// A folder that appears with all its files at once. Until then they have no names.
pub struct NewFolder {
    path: PathBuf,
    files: Vec<(OsString, File)>,
}

impl NewFolder {
    /// One that exists is replaced only if it is empty.
    pub fn new(path: &Path) -> io::Result<Self> {
        let path = behind_links(&path.canonicalize().unwrap_or_else(|_| path.components().collect()))?;
        if path.exists() && !path.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
            return Err(io::Error::other("it exists: expected the name of a new or empty folder"));
        }
        Ok(Self { path, files: Vec::new() })
    }

    /// Has `fill` write one of its files, whose name may lead through folders.
    pub fn add<E: From<io::Error>>(
        &mut self,
        name: &OsStr,
        fill: impl FnOnce(&mut BufWriter<&File>) -> Result<(), E>,
    ) -> Result<(), E> {
        let unnamed = tempfile::tempfile_in(folder_of(&self.path)?)?;
        fill_and_rewind(&unnamed, fill)?;
        unnamed.sync_data()?;
        self.files.push((name.into(), unnamed));
        Ok(())
    }

    /// Gives the folder and its files their names.
    pub fn finish(self) -> io::Result<()> {
        let folder = tempfile::tempdir_in(folder_of(&self.path)?)?;
        for (name, unnamed) in &self.files {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.with_file_name(""))?;
            name_or_copy(unnamed, &path, |_| Ok(()))?;
        }
        if let Ok(existing) = self.path.metadata() {
            std::fs::set_permissions(folder.path(), existing.permissions())?;
            // Windows does not rename over a folder.
            std::fs::remove_dir(&self.path)?;
        }
        std::fs::rename(folder.path(), &self.path)?;
        drop(folder.keep());
        Ok(())
    }
}

fn fill_and_rewind<E: From<io::Error>>(
    file: &File,
    fill: impl FnOnce(&mut BufWriter<&File>) -> Result<(), E>,
) -> Result<(), E> {
    let mut buffered = BufWriter::new(file);
    fill(&mut buffered)?;
    Ok(buffered.rewind()?)
}

/// A copy gets `prepare` before its first byte.
fn name_or_copy(mut unnamed: &File, name: &Path, prepare: impl Fn(&File) -> io::Result<()>) -> io::Result<()> {
    if give_name(unnamed, name).is_ok() {
        return Ok(());
    }
    let mut copy = File::create_new(name)?;
    let copied = prepare(&copy).and_then(|()| io::copy(&mut unnamed, &mut copy)).and_then(|_| copy.sync_data());
    copied.inspect_err(|_| drop(std::fs::remove_file(name)))
}

/// Only some of Linux's file systems can.
#[cfg(target_os = "linux")]
fn give_name(unnamed: &File, name: &Path) -> io::Result<()> {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, linkat};
    Ok(linkat(CWD, format!("/proc/self/fd/{}", unnamed.as_raw_fd()), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
}

#[cfg(not(target_os = "linux"))]
fn give_name(_: &File, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(unix)]
fn keep_others_from_writing(file: &File) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    file.set_permissions(PermissionsExt::from_mode(file.metadata()?.permissions().mode() & !0o022))
}

#[cfg(not(unix))]
fn keep_others_from_writing(_: &File) -> io::Result<()> {
    Ok(())
}

/// As [`write`], for bytes that are at hand.
pub fn write_bytes(path: &Path, writers: Writers, bytes: &[u8]) -> io::Result<()> {
    write(path, writers, |file| file.write_all(bytes))
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};

    use super::*;

    fn names(folder: &Path) -> usize {
        folder.read_dir().unwrap().count()
    }

    #[test]
    fn nothing_has_a_name_until_it_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        let failed = write(&path, Writers::Usual, |file| {
            file.write_all(&[0; 100_000])?;
            assert_eq!(names(folder.path()), 0);
            Err(io::Error::other("full"))
        });
        assert!(failed.is_err() && names(folder.path()) == 0);
    }

    #[test]
    fn a_folder_appears_only_with_all_its_files() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("new/");
        let mut folder = NewFolder::new(&path).unwrap();
        for name in ["first", "second"] {
            folder.add(name.as_ref(), |file| file.write_all(name.as_bytes())).unwrap();
        }
        assert_eq!(names(parent.path()), 0);
        folder.finish().unwrap();
        assert_eq!([names(parent.path()), names(&path)], [1, 2]);
        assert_eq!(std::fs::read(path.join("second")).unwrap(), b"second");
        assert!(NewFolder::new(&path).is_err());
    }

    #[test]
    fn links_and_permissions_stay() {
        let folder = tempfile::tempdir().unwrap();
        let [link, target] = ["link", "target"].map(|name| folder.path().join(name));
        symlink("target", &link).unwrap();
        write_bytes(&link, Writers::Usual, b"first").unwrap();
        std::fs::set_permissions(&target, PermissionsExt::from_mode(0o600)).unwrap();
        write_bytes(&link, Writers::Usual, b"second").unwrap();
        assert!(link.is_symlink() && names(folder.path()) == 2);
        assert_eq!(std::fs::read(&target).unwrap(), b"second");
        assert_eq!(target.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn what_is_no_regular_file_is_not_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let [pipe, circle] = ["pipe", "circle"].map(|name| folder.path().join(name));
        assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        std::thread::scope(|scope| {
            scope.spawn(|| write_bytes(&pipe, Writers::Usual, b"through").unwrap());
            assert_eq!(std::fs::read(&pipe).unwrap(), b"through");
        });
        assert!(pipe.metadata().unwrap().file_type().is_fifo());
        symlink("circle", &circle).unwrap();
        for path in [folder.path(), &circle, &folder.path().join("missing/out")] {
            assert!(expect_writable(path).is_err() && write_bytes(path, Writers::Usual, b"").is_err());
        }
    }
}
