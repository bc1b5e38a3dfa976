//! The `.smtx` patterns of the Deep Learning Matrix Collection: sizes, row starts and columns, a line each.

use super::array::Scalar;
use super::parsed::{Parsed, refuse};
use super::stored::{Matrix, StoredMatrix};
use super::text::{Lines, quoted, whole_number, words};
use crate::fallible::{try_collect, try_push};
use crate::matrix::BsrMatrix;

fn numbers(line: &[u8]) -> Parsed<Vec<usize>> {
    let mut numbers = Vec::new();
    for word in line.split(|&byte| byte == b',').flat_map(words) {
        try_push(&mut numbers, whole_number(word)?)?;
    }
    Ok(numbers)
}

pub(super) fn read(mut lines: Lines) -> Parsed<Matrix> {
    let sizes = |line: &[u8]| match numbers(line).as_deref() {
        Ok(&[rows, columns, count]) => Ok(([rows, columns], count)),
        _ => refuse!("expected a header of `rows, columns, entries`, found {}", quoted(line)),
    };
    let (shape, count) = lines.next(|_| false, sizes)?.ok_or("the file is empty")?;
    let starts = lines.next(|_| false, numbers)?.ok_or("truncated: the row offsets are missing")?;
    let columns = lines.next(|_| false, numbers)?.unwrap_or_default();
    if columns.len() != count {
        refuse!("the header gives {count} entries, and there are {} column indices", columns.len());
    }
    lines.next::<()>(|_| false, |line| refuse!("expected the end of the file, found {}", quoted(line)))?;
    let matrix = BsrMatrix::from_csr(shape, &starts, &columns, &try_collect(std::iter::repeat_n(1_u8, count))?)?;
    Ok(Matrix::Sparse(StoredMatrix { matrix, scalar: Scalar::Bool, has_blocks: false }))
}
