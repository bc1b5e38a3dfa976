//! Views of candle's storage, with no copy.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;

use candle_core::{CpuStorage, DType, Error, InplaceOp1, Layout, Result, Storage, StorageRef, Tensor, bail};
use flashcore_api::{View, ViewMut};

use crate::place::Place;

/// Evaluates `$body` with `$slice` bound to the buffer of a storage whose type FlashCore has.
macro_rules! with_buffer {
    ($storage:expr, $kind:ident, $name:expr, |$slice:ident| $body:expr) => {
        match $storage {
            $kind::F16($slice) => $body,
            $kind::BF16($slice) => $body,
            $kind::F32($slice) => $body,
            $kind::F8E4M3($slice) => $body,
            $kind::U32($slice) => $body,
            $kind::I32($slice) => $body,
            $kind::U8($slice) => $body,
            _ => bail!("flashcore: {}: expected a type that FlashCore has", $name),
        }
    };
}

/// A u32 past `i32::MAX` reads as negative, which every check on lengths and pages refuses.
pub(crate) fn dtype_of(name: &str, dtype: DType) -> Result<flashcore_api::DType> {
    Ok(match dtype {
        DType::F16 => flashcore_api::DType::F16,
        DType::BF16 => flashcore_api::DType::BF16,
        DType::F32 => flashcore_api::DType::F32,
        DType::F8E4M3 => flashcore_api::DType::E4M3,
        DType::U32 | DType::I32 => flashcore_api::DType::I32,
        DType::U8 => flashcore_api::DType::Bool,
        other => bail!(
            "flashcore: {name}: expected f16, bf16 or f32 values, an f8e4m3 cache, u32 or i32 indices, or a u8 mask, got {}",
            other.as_str()
        ),
    })
}

/// The start of a borrowed buffer. On a GPU its drop tells cudarc that the work which uses the buffer is queued.
pub(crate) struct Buffer<'a> {
    start: *mut c_void,
    #[cfg(feature = "cuda")]
    _record: Option<cudarc::driver::SyncOnDrop<'a>>,
    storage: PhantomData<&'a ()>,
}

impl<'a> Buffer<'a> {
    fn host(start: *mut c_void) -> Self {
        Self {
            start,
            #[cfg(feature = "cuda")]
            _record: None,
            storage: PhantomData,
        }
    }

    #[cfg(feature = "cuda")]
    fn cuda((address, record): (u64, cudarc::driver::SyncOnDrop<'a>)) -> Self {
        Self { start: address as *mut c_void, _record: Some(record), storage: PhantomData }
    }

    fn readable(name: &str, storage: &'a Storage, place: &'a Place) -> Result<Self> {
        match storage {
            Storage::Cpu(storage) => Self::readable_on_host(name, storage),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => Self::readable_on_gpu(name, storage, place),
            _ => bail!("flashcore: {name}: expected {:?}", place.device.location()),
        }
    }

    pub fn readable_on_host(name: &str, storage: &'a CpuStorage) -> Result<Self> {
        Ok(Self::host(with_buffer!(storage, CpuStorage, name, |slice| slice.as_ptr().cast_mut().cast())))
    }

    #[cfg(feature = "cuda")]
    pub fn readable_on_gpu(name: &str, storage: &'a candle_core::CudaStorage, place: &'a Place) -> Result<Self> {
        use candle_core::cuda::CudaStorageSlice as Slice;
        use cudarc::driver::DevicePtr;
        let Some(stream) = &place.cuda_stream else { bail!("flashcore: {name}: expected the CPU") };
        Ok(Self::cuda(with_buffer!(&storage.slice, Slice, name, |slice| slice.device_ptr(stream))))
    }

    pub fn writable_on_host(name: &str, storage: &'a mut CpuStorage) -> Result<Self> {
        Ok(Self::host(with_buffer!(storage, CpuStorage, name, |slice| slice.as_mut_ptr().cast())))
    }

    #[cfg(feature = "cuda")]
    pub fn writable_on_gpu(name: &str, storage: &'a mut candle_core::CudaStorage, place: &'a Place) -> Result<Self> {
        use candle_core::cuda::CudaStorageSlice as Slice;
        use cudarc::driver::DevicePtrMut;
        let Some(stream) = &place.cuda_stream else { bail!("flashcore: {name}: expected the CPU") };
        Ok(Self::cuda(with_buffer!(&mut storage.slice, Slice, name, |slice| slice.device_ptr_mut(stream))))
    }

    fn first_element(&self, dtype: DType, layout: &Layout) -> *mut c_void {
        self.start.wrapping_byte_add(layout.start_offset() * dtype.size_in_bytes())
    }

    /// # Safety
    /// The buffer is on `place`, and `dtype` and `layout` are its own.
    pub unsafe fn view(&self, name: &str, place: &Place, dtype: DType, layout: &Layout) -> Result<View<'_>> {
        let first = self.first_element(dtype, layout);
        let dtype = dtype_of(name, dtype)?;
        // SAFETY: the caller's promise. The storage is borrowed, so nothing writes it until the work is queued, and it
        // is written and freed in the stream's order after that.
        unsafe { View::from_raw_parts(place.stream.device(), first, dtype, layout.dims(), layout.stride()) }
            .map_err(|error| named(name, error))
    }

    /// # Safety
    /// The buffer is writable and on `place`, and `dtype` and `layout` are its own.
    pub unsafe fn view_mut(&mut self, name: &str, place: &Place, dtype: DType, layout: &Layout) -> Result<ViewMut<'_>> {
        let first = self.first_element(dtype, layout);
        let dtype = dtype_of(name, dtype)?;
        // SAFETY: the caller's promise; the storage is borrowed uniquely, and is freed in the stream's order.
        unsafe { ViewMut::from_raw_parts(place.stream.device(), first, dtype, layout.dims(), layout.stride()) }
            .map_err(|error| named(name, error))
    }
}

fn named(name: &str, error: flashcore_api::Error) -> Error {
    Error::wrap(format!("flashcore: {name}: {error}"))
}

fn expect_usable(name: &str, tensor: &Tensor, place: &Place) -> Result<()> {
    if !tensor.device().same_device(&place.device) {
        bail!("flashcore: {name}: expected the other tensors' device {:?}, got {:?}", place.device, tensor.device());
    }
    dtype_of(name, tensor.dtype()).map(drop)
}

/// A tensor and the name that errors give it.
pub(crate) type Named<'a> = (&'static str, &'a Tensor);

/// Lends views of the required and the optional tensors to `work`, which queues on `place`.
pub(crate) fn read<const N: usize, const M: usize, R>(
    place: &Place,
    required: [Named; N],
    optional: [(&'static str, Option<&Tensor>); M],
    work: impl for<'a> FnOnce([View<'a>; N], [Option<View<'a>>; M]) -> Result<R>,
) -> Result<R> {
    let given = optional.iter().filter_map(|&(name, tensor)| Some((name, tensor?)));
    let tensors: Vec<Named> = required.into_iter().chain(given).collect();
    let locks: Vec<StorageRef> = tensors.iter().map(|(_, tensor)| tensor.storage_and_layout().0).collect();
    let mut buffers = Vec::new();
    for (&(name, tensor), storage) in tensors.iter().zip(&locks) {
        expect_usable(name, tensor, place)?;
        buffers.push(Buffer::readable(name, storage, place)?);
    }
    let mut views = Vec::new();
    for (&(name, tensor), buffer) in tensors.iter().zip(&buffers) {
        // SAFETY: the buffer is this tensor's, whose device has been checked.
        views.push(unsafe { buffer.view(name, place, tensor.dtype(), tensor.layout()) }?);
    }
    let mut given_views = views[N..].iter().copied();
    let optional_views = optional.map(|(_, tensor)| if tensor.is_some() { given_views.next() } else { None });
    work(std::array::from_fn(|at| views[at]), optional_views)
}

/// Lends a writable view of a tensor to `work`, which must not touch that tensor's storage in any other way.
pub(crate) fn write(place: &Place, (name, tensor): Named, work: impl FnOnce(ViewMut) -> Result<()>) -> Result<()> {
    expect_usable(name, tensor, place)?;
    tensor.inplace_op1(&Write { name, place, dtype: tensor.dtype(), work: Cell::new(Some(work)) })
}

/// As [`write`], for several tensors, of which no two share storage.
pub(crate) fn write_each(
    place: &Place,
    tensors: &[Named],
    work: &mut dyn FnMut(Vec<ViewMut>) -> Result<()>,
) -> Result<()> {
    let Some((&last, others)) = tensors.split_last() else { return work(Vec::new()) };
    write(place, last, |view| {
        let mut view = Some(view);
        write_each(place, others, &mut |views| {
            let mut views: Vec<ViewMut> = views;
            views.extend(view.take());
            work(views)
        })
    })
}

pub(crate) fn share_storage(first: &Tensor, second: &Tensor) -> bool {
    let address = |tensor: &Tensor| std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0);
    address(first) == address(second)
}

/// An in-place operation is the only way in which candle lends storage for writing.
struct Write<'a, Work> {
    name: &'static str,
    place: &'a Place,
    dtype: DType,
    work: Cell<Option<Work>>,
}

impl<Work: FnOnce(ViewMut) -> Result<()>> Write<'_, Work> {
    fn lend(&self, mut buffer: Buffer, layout: &Layout) -> Result<()> {
        let Some(work) = self.work.take() else { bail!("flashcore: {} was lent twice", self.name) };
        // SAFETY: candle gave this storage and layout for writing, and `write` checked the tensor's device.
        work(unsafe { buffer.view_mut(self.name, self.place, self.dtype, layout) }?)
    }
}

impl<Work: FnOnce(ViewMut) -> Result<()>> InplaceOp1 for Write<'_, Work> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        self.lend(Buffer::writable_on_host(self.name, storage)?, layout)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, layout: &Layout) -> Result<()> {
        self.lend(Buffer::writable_on_gpu(self.name, storage, self.place)?, layout)
    }
}
