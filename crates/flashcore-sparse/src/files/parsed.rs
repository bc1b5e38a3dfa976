//! Errors in files.

use std::path::Path;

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
        Ok(error) => Error::file(path, error),
        Err(cause) => Error::file(path, cause),
    })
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
