//! The `.npz` archives of `scipy.sparse.save_npz`.

use std::io::{Read, Seek, Write};

use flashcore_runtime::check::try_with_capacity;
use zip::write::SimpleFileOptions;

use super::array::{Array, Scalar};
use super::npy;
use super::parsed::{Parsed, refuse, some_of};
use super::stored::{Arrays, StoredMatrix, compressed, member, parse_shape};
use crate::matrix::BsrMatrix;
use crate::pattern::{checked_starts, grid};

const NAMES: [&str; 3] = ["indptr", "indices", "data"];

pub(super) fn read_archive(from: impl Read + Seek) -> Parsed<Arrays> {
    let mut archive =
        zip::ZipArchive::new(from).map_err(|error| format!("the zip archive is damaged or truncated: {error}"))?;
    if archive.decompressed_size().is_some_and(|bytes| bytes > 2 * u128::from(npy::MAX_ARRAY_BYTES)) {
        refuse!("the archive's contents exceed the limit of 32 GiB");
    }
    let mut arrays = Arrays::new();
    let mut others = Vec::new();
    for index in 0..archive.len() {
        let file = archive.by_index(index)?;
        let name = String::from_utf8_lossy(file.name_raw()).into_owned();
        if name.ends_with(".pkl") {
            refuse!(
                "this is a pickle from torch.save, which could run code and is never read; save it as .safetensors"
            );
        }
        let Some(stem) = name.strip_suffix(".npy").filter(|name| !name.starts_with("__MACOSX/")) else {
            others.push(name);
            continue;
        };
        let size = file.size();
        let array = npy::read_member(file.take(size + 1), stem == "format");
        arrays.insert(stem.into(), array.map_err(|cause| format!("array {stem:?}: {cause}"))?);
    }
    if arrays.is_empty() {
        refuse!("this zip archive has no NumPy arrays, but {}: unpack it first", some_of(others.iter()));
    }
    Ok(arrays)
}

/// Whether they are a sparse matrix's, or what is left of them.
pub(super) fn is_sparse(arrays: &Arrays) -> bool {
    let has = |name: &str| arrays.contains_key(name);
    has("format") || has("indptr") || has("coords") || (has("data") && (has("indices") || has("row") || has("col")))
}

pub(super) fn read(arrays: &Arrays) -> Parsed<StoredMatrix> {
    let characters = member(arrays, "format")?.integers("format")?;
    let format: String = characters.iter().take(16).filter_map(|&code| char::from_u32(code as u32)).collect();
    let indices = |name| member(arrays, name)?.indices(name);
    let shape = parse_shape(member(arrays, "shape")?)?;
    let data = member(arrays, "data")?;
    grid(shape, [1, 1])?;
    let from_coo = |rows: &[i64], columns: &[i64]| -> Parsed<StoredMatrix> {
        let matrix = BsrMatrix::from_coo(shape, rows, columns, &data.to_f64()?)?;
        Ok(StoredMatrix { matrix, scalar: data.scalar, has_blocks: false })
    };
    match format.trim_end_matches('\0') {
        "csr" | "bsr" => compressed(arrays, NAMES),
        "coo" if arrays.contains_key("coords") => {
            let coordinates = member(arrays, "coords")?.integers("coords")?;
            let (rows, columns) = coordinates.split_at(coordinates.len() / 2);
            from_coo(rows, columns)
        }
        "coo" => from_coo(&indices("row")?, &indices("col")?),
        "csc" => {
            let rows = indices("indices")?;
            let starts = checked_starts("indptr", &indices("indptr")?, shape[1], rows.len())?;
            let mut columns = try_with_capacity(rows.len())?;
            for (column, &end) in (0..).zip(&starts[1..]) {
                columns.resize(end as usize, column);
            }
            from_coo(&rows, &columns)
        }
        other => refuse!("SciPy's format {other:?} is not read: save the matrix's .tocsr()"),
    }
}

/// SciPy's blocks must divide the matrix, so any other is written as CSR. It has no 16-bit values, so those widen.
pub(super) fn write(to: &mut (impl Write + Seek), matrix: &BsrMatrix, scalar: Scalar) -> Parsed<()> {
    let pattern = matrix.pattern();
    let block = pattern.block();
    if !(0..2).all(|axis| pattern.shape()[axis].is_multiple_of(block[axis])) {
        return write(to, &matrix.regroup([1, 1])?, scalar);
    }
    let is_csr = block == [1, 1];
    let data_shape = [pattern.columns().len(), block[0], block[1]];
    let mut data = Array::from_f64(matrix.values(), scalar.as_float(), &data_shape[..if is_csr { 1 } else { 3 }])?;
    if data.scalar.size() == 2 {
        data = data.rounded(Scalar::F32)?;
    }
    let arrays = [
        (NAMES[0], Array::from_indices(pattern.row_starts(), 4)?),
        (NAMES[1], Array::from_indices(pattern.columns(), 4)?),
        (NAMES[2], data),
        ("shape", Array::from_indices(&pattern.shape().map(|extent| extent as u32), 8)?),
    ];
    let mut archive = zip::ZipWriter::new(to);
    for (name, array) in arrays {
        let options = SimpleFileOptions::default().large_file(array.bytes.len() >= 1 << 31);
        archive.start_file(format!("{name}.npy"), options)?;
        npy::write(&mut archive, &array)?;
    }
    archive.start_file("format.npy", SimpleFileOptions::default())?;
    npy::write_parts(&mut archive, "|S3", &[], if is_csr { b"csr" } else { b"bsr" })?;
    archive.finish()?;
    Ok(())
}
