//! Writes files whole or not at all.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use flashcore_runtime::Result;
use flashcore_runtime::output::{self, Writers};

use super::parsed::{Parsed, in_file};

/// Writes a file whole or not at all.
pub fn write_whole(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Parsed<()>) -> Result<()> {
    in_file(path, || output::write(path, Writers::Usual, write))
}
