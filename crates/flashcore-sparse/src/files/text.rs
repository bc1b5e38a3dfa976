//! Lines and numbers of the text formats.

use std::io::{BufRead, BufReader, Read};

use super::parsed::{Parsed, refuse};

/// A line of DLMC lists all of a matrix's columns.
const MAX_LINE_BYTES: usize = 1 << 30;
const BUFFER_BYTES: usize = 1 << 16;

pub(super) struct Lines<'a> {
    from: BufReader<Box<dyn Read + 'a>>,
    line: Vec<u8>,
    number: usize,
}

impl<'a> Lines<'a> {
    pub fn new(from: impl Read + 'a) -> Self {
        let decoded = encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(from);
        Self { from: BufReader::with_capacity(BUFFER_BYTES, Box::new(decoded)), line: Vec::new(), number: 0 }
    }

    /// Gives `parse` the next line that is not blank and that `skip` does not pick, and adds its number to any error.
    pub fn next<T>(
        &mut self,
        skip: impl Fn(&[u8]) -> bool,
        parse: impl FnOnce(&[u8]) -> Parsed<T>,
    ) -> Parsed<Option<T>> {
        while self.read_line()? {
            let line = self.line.trim_ascii();
            if !line.is_empty() && !skip(line) {
                return Ok(Some(parse(line).map_err(|cause| format!("line {}: {cause}", self.number))?));
            }
        }
        Ok(None)
    }

    /// Returns whether there was one.
    #[inline]
    fn read_line(&mut self) -> Parsed<bool> {
        self.line.clear();
        self.number += 1;
        let number = self.number;
        loop {
            // With this room, reading never has to grow the line, which could abort.
            self.line.try_reserve(BUFFER_BYTES).map_err(|_| format!("line {number}: out of memory"))?;
            let read = (&mut self.from).take(BUFFER_BYTES as u64).read_until(b'\n', &mut self.line);
            let read = read.map_err(|error| format!("line {number}: the file is damaged or truncated: {error}"))?;
            if self.line.len() >= MAX_LINE_BYTES {
                refuse!("line {number} exceeds the limit of 1 GiB");
            }
            if read < BUFFER_BYTES || self.line.ends_with(b"\n") {
                return Ok(!self.line.is_empty());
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
