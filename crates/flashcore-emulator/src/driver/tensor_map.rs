//! `cuTensorMapEncodeTiled`.

use super::{Out, Status, give, with_context};
use crate::{Target, TensorMap};

/// By `CUtensorMapDataType`, up to `BFLOAT16`.
const ELEMENT_BYTES: [u64; 10] = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2];
/// By `CUtensorMapSwizzle`.
const SWIZZLE_BYTES: [u64; 4] = [16, 32, 64, 128];

#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeTiled(
    out: Out<[u8; 128]>,
    data_type: u32,
    rank: u32,
    base: u64,
    dims: *const u64,
    strides: *const u64,
    tile: *const u32,
    element_strides: *const u32,
    interleave: u32,
    swizzle: u32,
    _l2_promotion: u32,
    fill: u32,
) -> Status {
    with_context(|gpu| {
        if gpu.target != Target::Sm90a {
            return Err(Status::NOT_SUPPORTED.because("tensor maps need compute capability 9.0"));
        }
        if out.as_ref().is_some_and(|out| !out.as_ptr().addr().is_multiple_of(64)) {
            return Err(Status::INVALID_VALUE.because("a tensor map must lie at a multiple of 64 bytes"));
        }
        let unimplemented = |what| Status::NOT_SUPPORTED.because(format!("this tensor map {what} is not implemented"));
        let mut map = TensorMap {
            base,
            rank: rank as usize,
            data_type,
            element_bytes: *ELEMENT_BYTES.get(data_type as usize).ok_or_else(|| unimplemented("data type"))?,
            swizzle_bytes: *SWIZZLE_BYTES.get(swizzle as usize).ok_or_else(|| unimplemented("swizzle"))?,
            ..TensorMap::default()
        };
        let mut plain = interleave == 0 && fill == 0;
        for axis in 0..map.rank.min(5) {
            // SAFETY: the caller's arrays have an entry for each axis, and `strides` for each but the first.
            unsafe {
                (map.dims[axis], map.tile[axis]) = (*dims.add(axis), (*tile.add(axis)).into());
                plain &= *element_strides.add(axis) == 1;
                if axis > 0 {
                    map.strides[axis - 1] = *strides.add(axis - 1);
                }
            }
        }
        if !plain {
            return Err(unimplemented("interleave, fill or element stride"));
        }
        give(out, map.encode()?)
    })
}
