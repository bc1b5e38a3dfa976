//! `.safetensors`. A file's tensors are read one at a time, and written so too, since a checkpoint may not fit in
//! memory.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom, Write};

use flashcore_runtime::check::try_zeroed;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::array::{Array, Scalar};
use super::parsed::{Parsed, refuse};
use super::stored::Arrays;

const TYPES: [(Dtype, Scalar); 15] = [
    (Dtype::BOOL, Scalar::Bool),
    (Dtype::I8, Scalar::Signed(1)),
    (Dtype::I16, Scalar::Signed(2)),
    (Dtype::I32, Scalar::Signed(4)),
    (Dtype::I64, Scalar::Signed(8)),
    (Dtype::U8, Scalar::Unsigned(1)),
    (Dtype::U16, Scalar::Unsigned(2)),
    (Dtype::U32, Scalar::Unsigned(4)),
    (Dtype::U64, Scalar::Unsigned(8)),
    (Dtype::F8_E4M3, Scalar::E4M3),
    (Dtype::F8_E5M2, Scalar::E5M2),
    (Dtype::F16, Scalar::F16),
    (Dtype::BF16, Scalar::BF16),
    (Dtype::F32, Scalar::F32),
    (Dtype::F64, Scalar::F64),
];
/// The note with the version of the names and meanings that FlashCore gives to tensors. A file without it is version 1.
pub(super) const VERSION_NOTE: &str = "flashcore_format";
const PLAIN_VERSION: &str = "1";
/// Of a matrix with block scales, which a reader of version 1 would ignore.
pub(super) const SCALED_VERSION: &str = "2";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Before the header: its length.
const LENGTH_BYTES: u64 = 8;

pub(super) fn scalar_of(dtype: Dtype) -> Option<Scalar> {
    TYPES.iter().find(|(own, _)| *own == dtype).map(|&(_, scalar)| scalar)
}

pub(super) trait Seekable: Read + Seek {}

impl<T: Read + Seek> Seekable for T {}

/// A file of which only the header has been read.
pub(super) struct TensorFile {
    from: RefCell<Box<dyn Seekable>>,
    pub header: Metadata,
    data_start: u64,
}

impl TensorFile {
    pub fn open(mut from: Box<dyn Seekable>) -> Parsed<Self> {
        let damaged =
            |cause: &dyn std::fmt::Display| format!("not a valid safetensors file, or a truncated one: {cause}");
        let size = from.seek(SeekFrom::End(0))?;
        from.rewind()?;
        let mut length = [0; LENGTH_BYTES as usize];
        from.read_exact(&mut length).map_err(|error| damaged(&error))?;
        let length = u64::from_le_bytes(length);
        if length > MAX_HEADER_BYTES.min(size) {
            return Err(damaged(&format!("a header of {length} bytes in a file of {size}")).into());
        }
        let mut text = try_zeroed(&[length as usize])?;
        from.read_exact(&mut text).map_err(|error| damaged(&error))?;
        let header: Metadata = serde_json::from_slice(&text).map_err(|error| damaged(&error))?;
        let data_start = LENGTH_BYTES + length;
        if size - data_start != header.data_len() as u64 {
            let cause = format!("its tensors take {} bytes, and there are {}", header.data_len(), size - data_start);
            return Err(damaged(&cause).into());
        }
        if let Some(version) = header.metadata().as_ref().and_then(|notes| notes.get(VERSION_NOTE))
            && ![PLAIN_VERSION, SCALED_VERSION].contains(&version.as_str())
        {
            refuse!(
                "its format version is {version:?}, and this release reads up to {SCALED_VERSION}: update FlashCore"
            );
        }
        Ok(Self { from: RefCell::new(from), header, data_start })
    }

    /// Gives `take` the bytes of a tensor, to read as it likes.
    pub fn with_bytes<T>(&self, info: &TensorInfo, take: impl FnOnce(&mut dyn Read) -> Parsed<T>) -> Parsed<T> {
        let (start, end) = info.data_offsets;
        let mut from = self.from.borrow_mut();
        from.seek(SeekFrom::Start(self.data_start + start as u64))?;
        take(&mut from.as_mut().take((end - start) as u64))
    }

    pub fn read(&self, name: &str) -> Parsed<Array> {
        let info = self.header.info(name).ok_or_else(|| format!("there is no tensor {name:?}"))?;
        let scalar = match scalar_of(info.dtype) {
            Some(scalar) => scalar,
            None if info.dtype == Dtype::C64 => refuse!("tensor {name:?}: complex values are not supported"),
            None => refuse!("tensor {name:?}: the type {} is not supported", info.dtype),
        };
        let mut bytes = try_zeroed(&[info.data_offsets.1 - info.data_offsets.0])?;
        self.with_bytes(info, |from| Ok(from.read_exact(&mut bytes)?))?;
        Ok(Array { scalar, shape: info.shape.clone(), bytes })
    }

    pub fn read_all(&self) -> Parsed<Arrays> {
        self.header.offset_keys().into_iter().map(|name| self.read(&name).map(|array| (name, array))).collect()
    }
}

type WriteBytes<'a> = Box<dyn FnOnce(&mut dyn Write) -> Parsed<()> + 'a>;

/// A tensor whose bytes are made when their turn comes.
pub(super) struct Pending<'a> {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub write: WriteBytes<'a>,
}

impl<'a> Pending<'a> {
    /// `make` gives an array of this type and shape.
    pub fn new<A: std::borrow::Borrow<Array>>(
        name: String,
        scalar: Scalar,
        shape: &[usize],
        make: impl FnOnce() -> Parsed<A> + 'a,
    ) -> Self {
        let (dtype, _) = TYPES.into_iter().find(|(_, own)| *own == scalar).expect("it has every scalar");
        Self { name, dtype, shape: shape.to_vec(), write: Box::new(|to| Ok(to.write_all(&make()?.borrow().bytes)?)) }
    }

    pub fn ready<A: std::borrow::Borrow<Array> + 'a>(name: String, array: A) -> Self {
        let Array { scalar, shape, .. } = array.borrow();
        Self::new(name, *scalar, &shape.clone(), || Ok(array))
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.bitsize(), |bits, &extent| bits.saturating_mul(extent)) / 8
    }
}

pub(super) fn write(to: &mut impl Write, mut tensors: Vec<Pending>, mut notes: HashMap<String, String>) -> Parsed<()> {
    // With the widest types first, each tensor is aligned.
    tensors.sort_by(|a, b| (Reverse(a.dtype), &a.name).cmp(&(Reverse(b.dtype), &b.name)));
    let mut infos = Vec::new();
    let mut end = 0_usize;
    for tensor in &tensors {
        let start = end;
        end = end.saturating_add(tensor.bytes());
        infos.push((
            tensor.name.clone(),
            TensorInfo { dtype: tensor.dtype, shape: tensor.shape.clone(), data_offsets: (start, end) },
        ));
    }
    notes.entry(VERSION_NOTE.into()).or_insert(PLAIN_VERSION.into());
    let mut header = serde_json::to_vec(&Metadata::new(Some(notes), infos)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    to.write_all(&(header.len() as u64).to_le_bytes())?;
    to.write_all(&header)?;
    tensors.into_iter().try_for_each(|tensor| (tensor.write)(to))
}
