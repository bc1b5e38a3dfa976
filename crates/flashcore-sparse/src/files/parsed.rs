//! Errors in files.

use std::path::{Path, PathBuf};

use flashcore_runtime::{Error, Result};

/// What is wrong with a file, before its name is added.
pub(super) type Parsed<T> = Result<T, Box<dyn std::error::Error>>;

macro_rules! refuse {
    ($($message:tt)+) => {
        return Err(format!($($message)+).into())
    };
}

pub(super) use refuse;

/// Adds the name of the file to an error, unless it already has that of another.
pub(super) fn in_file<T>(path: &Path, work: impl FnOnce() -> Parsed<T>) -> Result<T> {
    work().map_err(|cause| match cause.downcast::<Error>() {
        Ok(error) if matches!(*error, Error::File { .. }) => *error,
        Ok(error) => Error::file(printable_path(path), printable(&error.to_string())),
        Err(cause) => Error::file(printable_path(path), printable(&cause.to_string())),
    })
}

/// Text from a file, with whatever could steer a terminal escaped.
pub fn printable(text: &str) -> String {
    let is_kept = |c: char| matches!(c, '"' | '\'' | '\\');
    text.chars().map(|c| if is_kept(c) { c.to_string() } else { c.escape_debug().to_string() }).collect()
}

/// An index or a folder may have supplied the name.
fn printable_path(path: &Path) -> PathBuf {
    let text = path.to_string_lossy();
    if text.chars().any(char::is_control) { printable(&text).into() } else { path.into() }
}

/// The first few of some names, quoted so that they cannot disturb a terminal.
pub(super) fn some_of(names: impl ExactSizeIterator<Item = impl AsRef<str>>) -> String {
    const SHOWN: usize = 6;
    const CHARACTERS: usize = 120;
    let count = names.len();
    let quote = |name: &str| format!("{:?}", name.chars().take(CHARACTERS).collect::<String>());
    let shown = names.take(SHOWN).map(|name| quote(name.as_ref())).collect::<Vec<_>>().join(", ");
    match count {
        0 => "nothing".into(),
        1..=SHOWN => shown,
        _ => format!("{shown} and {} more", count - SHOWN),
    }
}
