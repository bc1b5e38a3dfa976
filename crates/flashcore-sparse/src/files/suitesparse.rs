//! Tar archives of Matrix Market files, as the SuiteSparse collection has them.

use std::io::Read;
use std::path::Path;

use super::matrix_market;
use super::parsed::{Parsed, refuse, some_of};
use super::stored::Matrix;
use super::text::Lines;

/// A tar archive has this mark here.
const MARK: &[u8] = b"ustar";
const MARK_AT: usize = 257;
pub(super) const TELLING_BYTES: usize = MARK_AT + MARK.len();

pub(super) fn is_archive(start: &[u8]) -> bool {
    start.get(MARK_AT..TELLING_BYTES) == Some(MARK)
}

/// The matrix that is named as its folder, beside which there may be right-hand sides and coordinates; or the only one.
pub(super) fn read(from: impl Read) -> Parsed<Matrix> {
    let damaged = |error| format!("the tar archive is damaged or truncated: {error}");
    let mut names = Vec::new();
    let mut matrices = 0;
    let mut first = None;
    for entry in tar::Archive::new(from).entries().map_err(damaged)? {
        let entry = entry.map_err(damaged)?;
        if !entry.header().entry_type().is_file() {
            continue;
        }
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let path = Path::new(&name);
        // macOS adds a hidden twin of each file.
        let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        if path.extension().is_some_and(|extension| extension == "mtx") && !is_hidden {
            let parse =
                || matrix_market::read(Lines::new(entry)).map_err(|cause| format!("{name:?} in the archive: {cause}"));
            if path.file_stem() == path.parent().and_then(Path::file_name) {
                return Ok(parse()?);
            }
            matrices += 1;
            first.get_or_insert_with(parse);
        }
        names.push(name);
    }
    match first {
        Some(only) if matrices == 1 => Ok(only?),
        Some(_) => refuse!("this archive holds several matrices, {}: unpack the one to read", some_of(names.iter())),
        None => refuse!("this archive holds no .mtx file, but {}: download it as Matrix Market", some_of(names.iter())),
    }
}
