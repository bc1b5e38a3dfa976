//! Descriptors for the tensor memory accelerator (TMA).

use std::cell::RefCell;

use cudarc::driver::sys::{self, CUtensorMapDataType as DataType, CUtensorMapSwizzle as Swizzle};

use super::driver::{driver, driver_version};
use super::gpu::Gpu;
use super::operand::rows_are_aligned;
use crate::compile::{self, DeviceLayout, Parts};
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

impl DeviceLayout for TensorMap {
    const LAYOUT: &'static compile::Layout = &compile::Layout { bytes: size_of::<Self>(), parts: Parts::Opaque };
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
        let mut layout =
            Layout { address: view.as_ptr() as u64, dtype: view.dtype(), rank: view.shape().len(), ..Layout::NONE };
        for (axis, (&extent, &stride)) in view.shape().iter().zip(view.strides()).rev().enumerate() {
            layout.dims[axis] = extent as u64;
            // An axis of one element may have any stride in a view, but the driver checks it.
            layout.strides[axis] = if extent == 1 { 16 } else { (stride * view.dtype().size()) as u64 };
            layout.sides[axis] = sides.get(axis).map_or(1, |&side| side as u32);
        }
        RECENT.with_borrow_mut(|sets| {
            let set = &mut sets[(layout.address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % SETS];
            if let Some((_, map)) = set.iter().find(|(known, _)| *known == layout) {
                return Ok(*map);
            }
            let map = layout.encode(gpu)?;
            set.rotate_right(1);
            set[0] = (layout, map);
            Ok(map)
        })
    }
}

/// All that a map is made from, innermost axis first.
#[derive(Clone, Copy, PartialEq)]
struct Layout {
    address: u64,
    dtype: DType,
    rank: usize,
    dims: [u64; 4],
    strides: [u64; 4],
    sides: [u32; 4],
}

const SETS: usize = 64;
const WAYS: usize = 8;

thread_local! {
    /// The maps that this thread made last: enough for each layer of a model, which then needs the driver for none.
    static RECENT: RefCell<Vec<[(Layout, TensorMap); WAYS]>> = RefCell::new(vec![[(Layout::NONE, TensorMap::UNUSED); WAYS]; SETS]);
}

impl Layout {
    const NONE: Self = Self { address: 0, dtype: DType::Bool, rank: 0, dims: [1; 4], strides: [0; 4], sides: [1; 4] };

    fn encode(&self, gpu: &Gpu) -> Result<TensorMap> {
        let Self { address, dtype, rank, dims, strides, sides } = *self;
        let data_type = match dtype {
            DType::F16 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            DType::BF16 => DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            DType::F32 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            DType::I32 => DataType::CU_TENSOR_MAP_DATA_TYPE_INT32,
            DType::Bool | DType::E4M3 | DType::E5M2 | DType::E2M1x2 | DType::E8M0 => {
                DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8
            }
        };
        let swizzle = match sides[0] as usize * dtype.size() {
            32 => Swizzle::CU_TENSOR_MAP_SWIZZLE_32B,
            64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            _ => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let (_bound, mut map) = (gpu.bind()?, TensorMap::UNUSED);
        // SAFETY: `map` has the size and alignment of a `CUtensorMap`, and each array covers the view's rank.
        unsafe {
            driver!(cuTensorMapEncodeTiled(
                std::ptr::from_mut(&mut map).cast(),
                data_type,
                rank as u32,
                address as *mut _,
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
        // NVIDIA's CUTLASS 4.3.5 clears this bit for a tensor under 128 KiB, to correct drivers up to CUDA 13.1.
        let span = (1..rank).fold(dims[0] * dtype.size() as u64, |span, axis| span + (dims[axis] - 1) * strides[axis]);
        if span < 128 << 10 && driver_version()? <= 13_010 {
            map.0[10] &= !(1 << 5);
        }
        Ok(map)
    }
}
