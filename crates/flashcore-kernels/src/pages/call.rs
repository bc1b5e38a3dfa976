//! Validates a copy of pages.

use std::fmt::Display;

use flashcore_runtime::check::{expect_device, expect_dtype, expect_rank, invalid, padded};
use flashcore_runtime::{DType, Device, Error, Mistake, Result, View, ViewMut};

/// A GPU's grid has a row for each.
const MAX_PAIRS: usize = u16::MAX as usize;
/// A GPU's widest load.
const WIDE_UNIT_BYTES: usize = 16;

/// The problem of copying pages, which is the same for every cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyPages;

/// A cache as bytes, and the pairs of its pages. A page is three axes of **units**.
pub struct CopyPagesCall<'a> {
    /// It is writable.
    pub(super) cache: View<'a>,
    pub(super) pairs: View<'a>,
    pub(super) unit_bytes: usize,
    pub(super) extents: [usize; 3],
    /// In bytes.
    pub(super) strides: [usize; 3],
    pub(super) page_stride: usize,
}

impl<'a> CopyPagesCall<'a> {
    /// Checks all that can be checked without reading a tensor.
    pub fn new(device: &Device, cache: ViewMut<'a>, pairs: View<'a>) -> Result<Self> {
        let cache = cache.into_view();
        expect_device("cache", &cache, device)?;
        expect_device("pairs", &pairs, device)?;
        expect_dtype("pairs", &pairs, DType::I32)?;
        let [count, sides] = expect_rank("pairs", &pairs, "[copies, 2]")?;
        if sides != 2 || count > MAX_PAIRS {
            let expected = format!("shape [copies, 2], with up to {MAX_PAIRS} copies");
            return Err(invalid(Mistake::Shape, "pairs", expected, format!("{:?}", pairs.shape())));
        }
        let is_too_large = |axes: &[usize]| axes.iter().fold(1_usize, |a, &b| a.saturating_mul(b)) > i32::MAX as usize;
        let shape = cache.shape();
        if shape.is_empty() || is_too_large(&shape[..1]) || is_too_large(&shape[1..]) {
            let expected = "fewer than 2^31 pages on its first axis, each of fewer than 2^31 elements";
            return Err(invalid(Mistake::Shape, "cache", expected, format!("shape {shape:?}")));
        }

        let size = cache.dtype().size();
        let [_, extents @ ..] = padded(&shape[1..], 1);
        let [_, strides @ ..] = padded(&cache.strides()[1..], 0).map(|stride| stride.wrapping_mul(size));
        let page_stride = cache.strides()[0].wrapping_mul(size);
        let mut call = Self { cache, pairs, unit_bytes: size, extents, strides, page_stride };
        let spans = [cache.as_ptr().addr(), page_stride, strides[0], strides[1], extents[2] * size];
        if strides[2] == size && spans.iter().all(|bytes| bytes.is_multiple_of(WIDE_UNIT_BYTES)) {
            call.unit_bytes = WIDE_UNIT_BYTES;
            call.extents[2] = extents[2] * size / WIDE_UNIT_BYTES;
            call.strides[2] = WIDE_UNIT_BYTES;
        }
        Ok(call)
    }

    pub(super) fn pages(&self) -> usize {
        self.cache.shape()[0]
    }
}

pub(super) fn bad_pair(index: usize, got: impl Display) -> Error {
    let expected = "pages of the cache or -1, with no destination that another pair reads or writes";
    invalid(Mistake::Index, "pairs", expected, format!("{got} in pair {index}"))
}
