//! The `.npz` archives of `scipy.sparse.save_npz`.

use std::collections::BTreeMap;
use std::io::{Read, Seek, Write};

use flashcore_runtime::check::try_with_capacity;
use zip::write::SimpleFileOptions;

use super::{Array, Parsed, Scalar, StoredMatrix, compressed, matrix_shape, member, npy, refuse};
use crate::BsrMatrix;
use crate::pattern::{checked_starts, grid};

const NAMES: [&str; 3] = ["indptr", "indices", "data"];

pub(super) fn read_archive(from: impl Read + Seek) -> Parsed<BTreeMap<String, Array>> {
    let mut archive =
        zip::ZipArchive::new(from).map_err(|error| format!("the zip archive is damaged or truncated: {error}"))?;
    if archive.decompressed_size().is_some_and(|bytes| bytes > 2 * u128::from(npy::MAX_ARRAY_BYTES)) {
        refuse!("the archive's contents exceed the limit of 32 GiB");
    }
    let mut arrays = BTreeMap::new();
    for index in 0..archive.len() {
        let file = archive.by_index(index)?;
        let (name, size) = (String::from_utf8_lossy(file.name_raw()).into_owned(), file.size());
        if name.ends_with(".pkl") {
            refuse!(
                "this is a pickle from torch.save, which could run code and is never read; save it as .safetensors"
            );
        }
        if let Some(name) = name.strip_suffix(".npy").filter(|name| !name.starts_with("__MACOSX/")) {
            let array = npy::read_member(file.take(size + 1), name == "format");
            arrays.insert(name.into(), array.map_err(|cause| format!("array {name:?}: {cause}"))?);
        }
    }
    Ok(arrays)
}

pub(super) fn read(arrays: &BTreeMap<String, Array>) -> Parsed<StoredMatrix> {
    let format: String =
        member(arrays, "format")?.integers("format")?.iter().filter_map(|&code| char::from_u32(code as u32)).collect();
    let indices = |name| member(arrays, name)?.indices(name);
    let (shape, data) = (matrix_shape(arrays)?, member(arrays, "data")?);
    grid(shape, [1, 1])?;
    let (rows, columns) = match format.trim_end_matches('\0') {
        "csr" | "bsr" => return compressed(arrays, NAMES),
        "coo" if arrays.contains_key("coords") => {
            let mut rows = member(arrays, "coords")?.integers("coords")?;
            let columns = rows.split_off(rows.len() / 2);
            (rows, columns)
        }
        "coo" => (indices("row")?, indices("col")?),
        "csc" => {
            let rows = indices("indices")?;
            let (starts, mut columns) =
                (checked_starts("indptr", &indices("indptr")?, shape[1], rows.len())?, try_with_capacity(rows.len())?);
            (0..).zip(&starts[1..]).for_each(|(column, &end)| columns.resize(end as usize, column));
            (rows, columns)
        }
        other => refuse!("SciPy's format {other:?} is not read: save the matrix's .tocsr()"),
    };
    Ok(StoredMatrix {
        matrix: BsrMatrix::from_coo(shape, &rows, &columns, &data.to_f64()?)?,
        scalar: data.scalar,
        has_blocks: false,
    })
}

/// SciPy's blocks must divide the matrix, so any other is written as CSR. It has no 16-bit values, so those widen.
pub(super) fn write(to: &mut (impl Write + Seek), matrix: &BsrMatrix, scalar: Scalar) -> Parsed<()> {
    let (shape, block) = (matrix.pattern().shape(), matrix.pattern().block());
    if !(0..2).all(|axis| shape[axis].is_multiple_of(block[axis])) {
        return write(to, &matrix.regroup([1, 1])?, scalar);
    }
    let (pattern, count) = (matrix.pattern(), matrix.pattern().columns().len());
    let (format, data_shape) =
        if block == [1, 1] { (b"csr", &[count][..]) } else { (b"bsr", &[count, block[0], block[1]][..]) };
    let mut data = Array::from_f64(matrix.values(), scalar.as_float(), data_shape)?;
    if data.scalar.size() == 2 {
        data = Array::from_f64(&data.to_f64()?, Scalar::F32, data_shape)?;
    }
    let [starts, columns] = [pattern.row_starts(), pattern.columns()]
        .map(|indices| Array::from_indices(indices.iter().map(|&at| at as usize), 4));
    let mut archive = zip::ZipWriter::new(to);
    for (name, array) in
        NAMES.into_iter().zip([starts, columns, data]).chain([("shape", Array::from_indices(shape.into_iter(), 8))])
    {
        archive
            .start_file(format!("{name}.npy"), SimpleFileOptions::default().large_file(array.bytes.len() >= 1 << 31))?;
        npy::write(&mut archive, &array)?;
    }
    archive.start_file("format.npy", SimpleFileOptions::default())?;
    npy::write_parts(&mut archive, "|S3", &[], format)?;
    archive.finish()?;
    Ok(())
}
