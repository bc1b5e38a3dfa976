//! Matrix Market, in coordinate and in array form.

use std::io::Write;

use flashcore_runtime::check::try_zeroed;

use super::array::{Array, Scalar};
use super::parsed::{Parsed, refuse};
use super::stored::{Matrix, StoredMatrix};
use super::text::{Lines, quoted, real_number, whole_number, words};
use crate::fallible::try_push;
use crate::matrix::BsrMatrix;
use crate::pattern::grid;

struct Banner {
    is_array: bool,
    has_values: bool,
    /// What an entry is multiplied by to give its mirror image, if only one triangle is listed.
    mirror: Option<f64>,
}

fn parse_banner(line: &[u8]) -> Parsed<Banner> {
    let lower = String::from_utf8_lossy(&line[..line.len().min(256)]).to_lowercase();
    let ["matrixmarket", "matrix", format, field, symmetry] =
        lower.trim_start_matches('%').split_whitespace().collect::<Vec<_>>()[..]
    else {
        refuse!("expected a banner such as `%%MatrixMarket matrix coordinate real general`, found {}", quoted(line));
    };
    let (is_array, has_values) = match (format, field) {
        (_, "complex") => refuse!("complex values are not supported"),
        ("coordinate" | "array", "real" | "double" | "integer" | "unsigned-integer") => (format == "array", true),
        ("coordinate", "pattern") => (false, false),
        _ => refuse!("the banner's format {format:?} and field {field:?} are not supported"),
    };
    let mirror = match symmetry {
        "general" => None,
        "symmetric" | "hermitian" => Some(1.0),
        "skew-symmetric" => Some(-1.0),
        _ => refuse!("the banner's symmetry {symmetry:?} is not supported"),
    };
    Ok(Banner { is_array, has_values, mirror })
}

fn is_comment(line: &[u8]) -> bool {
    line.starts_with(b"%")
}

/// The `count` words of a line, which are at most three.
#[inline]
fn fields<'a>(line: &'a [u8], count: usize, meaning: &str) -> Parsed<[&'a [u8]; 3]> {
    let mut found = [&line[..0]; 3];
    let mut words = words(line);
    for (field, word) in found[..count].iter_mut().zip(&mut words) {
        *field = word;
    }
    if found[count - 1].is_empty() || words.next().is_some_and(|word| !is_comment(word)) {
        refuse!("expected {meaning}, found {}", quoted(line));
    }
    Ok(found)
}

/// Parses exactly `count` more lines.
fn each_entry(lines: &mut Lines, count: usize, mut parse: impl FnMut(&[u8]) -> Parsed<()>) -> Parsed<()> {
    for done in 0..count {
        if lines.next(is_comment, &mut parse)?.is_none() {
            refuse!("truncated: the file ends after {done} of the {count} entries that its header gives");
        }
    }
    lines.next::<()>(is_comment, |_| refuse!("there are more entries than the {count} that the header gives")).map(drop)
}

/// The shape, and the number of entries in coordinate form.
fn parse_sizes(banner: &Banner, line: &[u8]) -> Parsed<([usize; 2], usize)> {
    let [rows, columns, count] = if banner.is_array {
        fields(line, 2, "the rows and the columns")?
    } else {
        fields(line, 3, "the rows, the columns and the number of entries")?
    };
    let shape = [whole_number(rows)?, whole_number(columns)?];
    grid(shape, [1, 1])?;
    if banner.mirror.is_some() && shape[0] != shape[1] {
        refuse!("a symmetric matrix must be square, not {shape:?}");
    }
    Ok((shape, whole_number(count)?))
}

pub(super) fn read(mut lines: Lines) -> Parsed<Matrix> {
    let banner = lines.next(|_| false, parse_banner)?.ok_or("the file is empty")?;
    let sizes = lines.next(is_comment, |line| parse_sizes(&banner, line))?;
    let (shape, count) = sizes.ok_or("truncated: the line of sizes is missing")?;
    if banner.is_array {
        return read_array(lines, shape, banner.mirror).map(Matrix::Dense);
    }
    let matrix = read_coordinates(lines, &banner, shape, count)?;
    let scalar = if banner.has_values { Scalar::F64 } else { Scalar::Bool };
    Ok(Matrix::Sparse(StoredMatrix { matrix, scalar, has_blocks: false }))
}

fn read_coordinates(mut lines: Lines, banner: &Banner, shape: [usize; 2], count: usize) -> Parsed<BsrMatrix> {
    let mut rows = Vec::new();
    let mut columns = Vec::new();
    let mut values = Vec::new();
    let mut add = |row: u32, column: u32, value: f64| {
        try_push(&mut rows, row)?;
        try_push(&mut columns, column)?;
        try_push(&mut values, value)
    };
    let index = |word: &[u8], axis: usize| -> Parsed<u32> {
        let index = whole_number(word)?;
        if !(1..=shape[axis]).contains(&index) {
            refuse!("{} {index} is outside the range 1 to {}", ["row", "column"][axis], shape[axis]);
        }
        Ok(index as u32 - 1)
    };
    each_entry(&mut lines, count, |line| {
        let [row, column, value] = if banner.has_values {
            fields(line, 3, "a row, a column and a value")?
        } else {
            fields(line, 2, "a row and a column")?
        };
        let row = index(row, 0)?;
        let column = index(column, 1)?;
        let value = if banner.has_values { real_number(value)? } else { 1.0 };
        add(row, column, value)?;
        if let Some(sign) = banner.mirror
            && row != column
        {
            add(column, row, sign * value)?;
        }
        Ok(())
    })?;
    Ok(BsrMatrix::from_coo(shape, &rows, &columns, &values)?)
}

/// Values run down the columns. A symmetric matrix lists its lower triangle, and a skew one omits the diagonal.
fn read_array(mut lines: Lines, [rows, columns]: [usize; 2], mirror: Option<f64>) -> Parsed<Array> {
    let skipped = usize::from(mirror == Some(-1.0));
    let count = if mirror.is_some() { rows * (rows + 1) / 2 - skipped * rows } else { rows * columns };
    let mut values = Vec::new();
    each_entry(&mut lines, count, |line| Ok(try_push(&mut values, real_number(fields(line, 1, "one value")?[0])?)?))?;
    if let Some(sign) = mirror {
        let listed = std::mem::replace(&mut values, try_zeroed(&[rows, rows])?);
        let places = (0..rows).flat_map(|column| (column + skipped..rows).map(move |row| [row, column]));
        for ([row, column], value) in places.zip(listed) {
            values[row * rows + column] = sign * value;
            values[column * rows + row] = value;
        }
    }
    Ok(Array::from_f64(&values, Scalar::F64, &[rows, columns])?.reordered_from_column_major()?)
}

/// Lists the entries that are not zero, in the fewest digits that read back as the same f64.
pub(super) fn write(to: &mut impl Write, matrix: &BsrMatrix, scalar: Scalar) -> Parsed<()> {
    let values = Array::from_f64(matrix.values(), scalar.as_float(), &[matrix.values().len()])?.to_f64()?;
    let rounded = BsrMatrix { pattern: matrix.pattern().clone(), values };
    let [rows, columns] = matrix.pattern().shape();
    let entries = || rounded.entries().filter(|&(_, value)| value != 0.0);
    writeln!(to, "%%MatrixMarket matrix coordinate real general\n{rows} {columns} {}", entries().count())?;
    for ([row, column], value) in entries() {
        writeln!(to, "{} {} {value:?}", row + 1, column + 1)?;
    }
    Ok(())
}
