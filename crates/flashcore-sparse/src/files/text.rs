//! Lines and numbers of the text formats.

use std::io::{BufRead, BufReader, Read};

use super::{Parsed, refuse};

/// A line of DLMC lists all of a matrix's columns.
const MAX_LINE_BYTES: u64 = 1 << 30;

pub(super) struct Lines {
    from: BufReader<Box<dyn Read>>,
    line: Vec<u8>,
    number: usize,
}

impl Lines {
    pub fn new(from: impl Read + 'static) -> Self {
        let decoded = encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(from);
        Self { from: BufReader::with_capacity(1 << 16, Box::new(decoded)), line: Vec::new(), number: 0 }
    }

    /// Gives `parse` the next line that is not blank and that `skip` does not pick, and adds its number to any error.
    pub fn next<T>(
        &mut self,
        skip: impl Fn(&[u8]) -> bool,
        parse: impl FnOnce(&[u8]) -> Parsed<T>,
    ) -> Parsed<Option<T>> {
        loop {
            self.line.clear();
            self.number += 1;
            let read = (&mut self.from).take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line);
            match read.map_err(|error| format!("line {}: the file is damaged or truncated: {error}", self.number))?
                as u64
            {
                0 => return Ok(None),
                MAX_LINE_BYTES => refuse!("line {} exceeds the limit of 1 GiB", self.number),
                _ if self.line.trim_ascii().is_empty() || skip(self.line.trim_ascii()) => {}
                _ => {
                    return Ok(Some(
                        parse(self.line.trim_ascii()).map_err(|cause| format!("line {}: {cause}", self.number))?,
                    ));
                }
            }
        }
    }
}

pub(super) fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// The start of some of a file's text, quoted so that it cannot disturb a terminal.
pub(super) fn quoted(text: &[u8]) -> String {
    format!("{:?}{}", String::from_utf8_lossy(&text[..text.len().min(60)]), if text.len() > 60 { "…" } else { "" })
}

#[inline]
pub(super) fn whole_number(word: &[u8]) -> Parsed<usize> {
    let digit = |sum: usize, byte: &u8| sum.checked_mul(10)?.checked_add(char::from(*byte).to_digit(10)? as usize);
    // NumPy's savetxt and MATLAB write indices as floating-point numbers.
    let exact = || real_number(word).ok().filter(|x| (0.0..9e15).contains(x) && x.fract() == 0.0).map(|x| x as usize);
    word.iter()
        .try_fold(0, digit)
        .or_else(exact)
        .ok_or_else(|| format!("expected a size or an index, found {}", quoted(word)).into())
}

#[inline]
pub(super) fn real_number(word: &[u8]) -> Parsed<f64> {
    let text = std::str::from_utf8(word).unwrap_or_default();
    // Fortran writes the exponent of a double with a D.
    match text.parse::<f64>().or_else(|_| text.replace(['D', 'd'], "e").parse()) {
        Ok(value) if value.is_infinite() && word.last().is_some_and(u8::is_ascii_digit) => {
            refuse!("{} exceeds the range of f64", quoted(word))
        }
        Ok(value) => Ok(value),
        Err(_) => refuse!("expected a number, found {}", quoted(word)),
    }
}
