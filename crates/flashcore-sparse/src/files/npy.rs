//! NumPy's `.npy`.
//!
//! The npyz crate would allocate as much as a damaged header claims, and overflow on a damaged shape. What it leaves to
//! its caller, the types and the order of the elements, is most of this file.

use std::io::{Read, Write};

use super::array::{Array, Scalar};
use super::parsed::{Parsed, refuse};

const MAGIC: &[u8; 6] = b"\x93NUMPY";
const MAX_HEADER_BYTES: u64 = 1 << 16;
/// The most that one array may take, however well it is compressed.
pub(super) const MAX_ARRAY_BYTES: u64 = 16 << 30;

/// Memory grows with what is really there, not with what a header claims.
fn read_bytes(from: &mut impl Read, count: u64, what: &str) -> Parsed<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(count)
        .read_to_end(&mut bytes)
        .map_err(|error| format!("{error}, while reading {count} bytes of {what}"))?;
    if (bytes.len() as u64) < count {
        refuse!("truncated: expected {count} bytes of {what}, found {}", bytes.len());
    }
    Ok(bytes)
}

/// The text of one value in the header's dictionary, and all after it.
fn field<'a>(header: &'a str, key: &str) -> Parsed<&'a str> {
    let value = header.split_once(key).and_then(|(_, rest)| rest.split_once(':'));
    Ok(value.ok_or_else(|| format!("the header has no `{key}`"))?.1.trim_start())
}

/// The type, whether it is big-endian, and for text the characters in each string.
fn parse_descriptor(header: &str) -> Parsed<(Scalar, bool, Option<usize>)> {
    let text = field(header, "descr")?;
    let Some(descriptor) = text.strip_prefix(['\'', '"']).and_then(|rest| rest.split(['\'', '"']).next()) else {
        refuse!("expected an array of numbers, found one of records");
    };
    let code = descriptor.trim_start_matches(['<', '>', '|', '=']);
    let size = code.get(1..).and_then(|size| size.parse().ok());
    let (scalar, characters) = match (code.chars().next(), size) {
        (Some('b'), Some(1)) => (Scalar::Bool, None),
        (Some('i'), Some(size @ (1 | 2 | 4 | 8))) => (Scalar::Signed(size), None),
        (Some('u'), Some(size @ (1 | 2 | 4 | 8))) => (Scalar::Unsigned(size), None),
        (Some('f'), Some(2)) => (Scalar::F16, None),
        (Some('f'), Some(4)) => (Scalar::F32, None),
        (Some('f'), Some(8)) => (Scalar::F64, None),
        (Some('S'), Some(length)) => (Scalar::Unsigned(1), Some(length)),
        (Some('U'), Some(length)) => (Scalar::Unsigned(4), Some(length)),
        (Some('c'), _) => refuse!("complex values are not supported"),
        (Some('O'), _) => {
            refuse!("this holds pickled objects, which are never read; save a sparse matrix with scipy.sparse.save_npz")
        }
        _ => refuse!("the element type {descriptor:?} is not supported"),
    };
    Ok((scalar, descriptor.starts_with('>'), characters))
}

/// Reads an array of numbers.
pub(super) fn read(from: impl Read) -> Parsed<Array> {
    read_member(from, false)
}

fn read_header(from: &mut impl Read) -> Parsed<String> {
    let length_bytes = match read_bytes(from, 8, "header")?.strip_prefix(MAGIC) {
        Some([1, _]) => 2,
        Some([2 | 3, _]) => 4,
        _ => refuse!("expected the header of a .npy file of version 1 to 3"),
    };
    let length =
        read_bytes(from, length_bytes, "header")?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
    if length > MAX_HEADER_BYTES {
        refuse!("a header of {length} bytes exceeds the limit of {MAX_HEADER_BYTES}");
    }
    Ok(String::from_utf8_lossy(&read_bytes(from, length, "header")?).into_owned())
}

fn parse_shape(header: &str) -> Parsed<Vec<usize>> {
    let Some((extents, _)) = field(header, "shape")?.strip_prefix('(').and_then(|rest| rest.split_once(')')) else {
        refuse!("the header's shape is not a tuple");
    };
    let mut shape = Vec::new();
    // Python 2 wrote an L after each.
    for extent in extents.split(',').map(|extent| extent.trim().trim_end_matches('L')) {
        if !extent.is_empty() {
            shape.push(extent.parse().map_err(|_| format!("the header's shape holds {extent:?}"))?);
        }
    }
    Ok(shape)
}

/// If `is_text`, a string is read as the array of its characters.
pub(super) fn read_member(mut from: impl Read, is_text: bool) -> Parsed<Array> {
    let header = read_header(&mut from)?;
    let (scalar, big_endian, characters) = parse_descriptor(&header)?;
    if characters.is_some() && !is_text {
        refuse!("expected an array of numbers, found one of text");
    }
    let mut shape = parse_shape(&header)?;
    shape.extend(characters);
    let most = shape.iter().try_fold(scalar.size() as u64, |bytes, &extent| bytes.checked_mul(extent.max(1) as u64));
    if most.is_none_or(|bytes| bytes > MAX_ARRAY_BYTES) {
        refuse!("shape {shape:?} of {scalar} exceeds the limit of 16 GiB for an array");
    }
    let mut bytes = read_bytes(&mut from, (shape.iter().product::<usize>() * scalar.size()) as u64, "values")?;
    // Reading on to the end also makes an archive check its checksum.
    if from.read(&mut [0])? > 0 {
        refuse!("there are more bytes than the header's shape {shape:?} of {scalar} takes");
    }
    if big_endian {
        bytes.chunks_exact_mut(scalar.size()).for_each(<[u8]>::reverse);
    }
    let array = Array { scalar, shape, bytes };
    if field(&header, "fortran_order")?.starts_with("True") {
        return Ok(array.reordered_from_column_major()?);
    }
    Ok(array)
}

pub(super) fn descriptor(scalar: Scalar) -> Parsed<String> {
    let kind = match scalar {
        scalar @ (Scalar::BF16 | Scalar::E4M3 | Scalar::E5M2) => {
            refuse!(".npy cannot hold {scalar}: write .safetensors")
        }
        Scalar::Bool => 'b',
        Scalar::Signed(_) => 'i',
        Scalar::Unsigned(_) => 'u',
        Scalar::F16 | Scalar::F32 | Scalar::F64 => 'f',
    };
    Ok(format!("<{kind}{}", scalar.size()))
}

pub(super) fn write(to: &mut impl Write, array: &Array) -> Parsed<()> {
    write_parts(to, &descriptor(array.scalar)?, &array.shape, &array.bytes)
}

pub(super) fn write_parts(to: &mut impl Write, descriptor: &str, shape: &[usize], bytes: &[u8]) -> Parsed<()> {
    let extents: String = shape.iter().map(|extent| format!("{extent},")).collect();
    let header = format!("{{'descr': '{descriptor}', 'fortran_order': False, 'shape': ({extents}), }}");
    // The values start at a multiple of 64 bytes.
    let width = (header.len() + 11).next_multiple_of(64) - 11;
    to.write_all(&[MAGIC, &[1, 0][..], &(width as u16 + 1).to_le_bytes()].concat())?;
    writeln!(to, "{header:width$}")?;
    Ok(to.write_all(bytes)?)
}
