//! Matrix Market, in coordinate and in array form.

use std::io::Write;

use flashcore_runtime::check::try_zeroed;

use super::text::{Lines, quoted, real_number, whole_number, words};
use super::{Array, Contents, Parsed, Scalar, StoredMatrix, npy, refuse};
use crate::BsrMatrix;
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
    let (mut found, mut words) = ([&line[..0]; 3], words(line));
    found[..count].iter_mut().zip(&mut words).for_each(|(field, word)| *field = word);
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

pub(super) fn read(mut lines: Lines) -> Parsed<Contents> {
    let banner = lines.next(|_| false, parse_banner)?.ok_or("the file is empty")?;
    let sizes = lines.next(is_comment, |line| {
        let [rows, columns, count] = match banner.is_array {
            true => fields(line, 2, "the rows and the columns")?,
            false => fields(line, 3, "the rows, the columns and the number of entries")?,
        };
        let shape = [whole_number(rows)?, whole_number(columns)?];
        grid(shape, [1, 1])?;
        if banner.mirror.is_some() && shape[0] != shape[1] {
            refuse!("a symmetric matrix must be square, not {shape:?}");
        }
        Ok((shape, whole_number(count)?))
    })?;
    let (shape, count) = sizes.ok_or("truncated: the line of sizes is missing")?;
    if banner.is_array {
        return read_array(lines, shape, banner.mirror).map(Contents::Dense);
    }

    let (mut rows, mut columns, mut values) = (Vec::new(), Vec::new(), Vec::new());
    each_entry(&mut lines, count, |line| {
        let [row, column, value] = match banner.has_values {
            true => fields(line, 3, "a row, a column and a value")?,
            false => fields(line, 2, "a row and a column")?,
        };
        let index = |word, axis: usize| match whole_number(word)? {
            index if (1..=shape[axis]).contains(&index) => Parsed::Ok(index as u32 - 1),
            index => refuse!("{} {index} is outside the range 1 to {}", ["row", "column"][axis], shape[axis]),
        };
        let (row, column, value) =
            (index(row, 0)?, index(column, 1)?, if banner.has_values { real_number(value)? } else { 1.0 });
        let mirrored = banner.mirror.filter(|_| row != column).map(|sign| (column, row, sign * value));
        for (row, column, value) in [(row, column, value)].into_iter().chain(mirrored) {
            rows.push(row);
            columns.push(column);
            values.push(value);
        }
        Ok(())
    })?;
    let scalar = if banner.has_values { Scalar::F64 } else { Scalar::Bool };
    Ok(Contents::Sparse(StoredMatrix {
        matrix: BsrMatrix::from_coo(shape, &rows, &columns, &values)?,
        scalar,
        has_blocks: false,
    }))
}

/// Values run down the columns. A symmetric matrix lists its lower triangle, and a skew one omits the diagonal.
fn read_array(mut lines: Lines, [rows, columns]: [usize; 2], mirror: Option<f64>) -> Parsed<Array> {
    let (skipped, mut values) = (usize::from(mirror == Some(-1.0)), Vec::new());
    let count = if mirror.is_some() { rows * (rows + 1) / 2 - skipped * rows } else { rows * columns };
    each_entry(&mut lines, count, |line| {
        real_number(fields(line, 1, "one value")?[0]).map(|value| values.push(value))
    })?;
    if let Some(sign) = mirror {
        let listed = std::mem::replace(&mut values, try_zeroed(&[rows, rows])?);
        for ((column, row), value) in
            (0..rows).flat_map(|column| (column + skipped..rows).map(move |row| (column, row))).zip(listed)
        {
            (values[row * rows + column], values[column * rows + row]) = (sign * value, value);
        }
    }
    npy::from_column_major(Array::from_f64(&values, Scalar::F64, &[rows, columns])?)
}

/// Lists the entries that are not zero, in the fewest digits that read back as the same f64.
pub(super) fn write(to: &mut impl Write, matrix: &BsrMatrix, scalar: Scalar) -> Parsed<()> {
    let values = Array::from_f64(matrix.values(), scalar.as_float(), &[matrix.values().len()])?.to_f64()?;
    let (rounded, [rows, columns]) =
        (BsrMatrix { pattern: matrix.pattern().clone(), values }, matrix.pattern().shape());
    let entries = || rounded.entries().filter(|&(_, value)| value != 0.0);
    writeln!(to, "%%MatrixMarket matrix coordinate real general\n{rows} {columns} {}", entries().count())?;
    Ok(entries().try_for_each(|([row, column], value)| writeln!(to, "{} {} {value:?}", row + 1, column + 1))?)
}
