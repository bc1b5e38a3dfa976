//! Descriptors for the tensor memory accelerator (TMA).

use cudarc::driver::sys::{self, CUtensorMapDataType as DataType, CUtensorMapSwizzle as Swizzle};

use super::{Gpu, driver, rows_are_aligned};
use crate::{DType, Result, View};

/// A `CUtensorMap`, as a kernel takes it by value.
#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub struct TensorMap([u8; 128]);

/// Whether TMA can read or write `view`: it needs aligned rows, and no stride of zero.
pub fn tma_can_address(view: &View) -> bool {
    let mut outer_axes = view.shape().iter().zip(view.strides()).rev().skip(1);
    rows_are_aligned(view) && outer_axes.all(|(&extent, stride)| extent <= 1 || (1..1 << 36).contains(stride))
}

impl TensorMap {
    /// A map that no copy may use.
    pub const UNUSED: Self = Self([0; 128]);

    /// Describes boxes with these `sides` along the last axes of `view`, innermost first. A box's rows are swizzled
    /// over their own length, which must be 32, 64 or 128 bytes. What lies outside the view reads as zero.
    pub fn new(gpu: &Gpu, view: &View, sides: &[usize]) -> Result<Self> {
        if view.is_empty() {
            return Ok(Self::UNUSED);
        }
        let (mut dims, mut strides, size) = ([1; 4], [0; 4], view.dtype().size());
        for (axis, (&extent, &stride)) in view.shape().iter().zip(view.strides()).rev().enumerate() {
            dims[axis] = extent as u64;
            // An axis of one element may have any stride in a view, but the driver checks it.
            strides[axis] = if extent == 1 { 16 } else { (stride * size) as u64 };
        }
        let data_type = match view.dtype() {
            DType::F16 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            DType::BF16 => DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            DType::F32 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            DType::I32 => DataType::CU_TENSOR_MAP_DATA_TYPE_INT32,
            DType::Bool => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        };
        let swizzle = match sides[0] * size {
            32 => Swizzle::CU_TENSOR_MAP_SWIZZLE_32B,
            64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            _ => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let sides: [u32; 4] = std::array::from_fn(|axis| sides.get(axis).map_or(1, |&side| side as u32));
        let (_bound, mut map) = (gpu.bind()?, Self::UNUSED);
        // SAFETY: `map` has the size and alignment of a `CUtensorMap`, and each array covers the view's rank.
        unsafe {
            driver!(cuTensorMapEncodeTiled(
                std::ptr::from_mut(&mut map).cast(),
                data_type,
                view.shape().len() as u32,
                view.as_ptr().cast_mut(),
                dims.as_ptr(),
                strides[1..].as_ptr(),
                sides.as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))
        }?;
        Ok(map)
    }
}
