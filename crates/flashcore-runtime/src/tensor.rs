//! Memory that FlashCore owns.

use std::sync::Arc;

use crate::check::{expect_device, expect_dtype, invalid, try_zeroed};
use crate::cuda::{Allocation, RawStream};
use crate::view::element_count;
use crate::{Backend, DType, Device, Element, Mistake, Result, Stream, View, ViewMut, cpu};

enum Storage {
    /// Wide items, for their alignment.
    Host(Vec<u128>),
    /// A graph may share it.
    Cuda(Arc<Allocation>),
}

/// A row-major buffer of up to four axes on one device. It may be dropped while work on it is in flight.
///
/// ```
/// # use flashcore_runtime::{DType, Device, Tensor};
/// let device = Device::best()?;
/// let mut tensor = Tensor::from_f32(&device, DType::F16, &[0.5, 2049.0], &[1, 2])?;
/// assert_eq!(tensor.to_f32()?, [0.5, 2048.0]);
/// tensor.write_f32(&device.default_stream(), &[1.0, 2.0])?;
/// assert_eq!(tensor.to_f32()?, [1.0, 2.0]);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
pub struct Tensor {
    device: Device,
    storage: Storage,
    dtype: DType,
    shape: Vec<usize>,
}

impl Tensor {
    /// A tensor of zeros.
    pub fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let tensor = Self::for_output(device, dtype, shape)?;
        if let Storage::Cuda(allocation) = &tensor.storage {
            allocation.zero()?;
        }
        Ok(tensor)
    }

    /// A tensor whose contents on a GPU are arbitrary.
    #[doc(hidden)]
    pub fn for_output(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = element_count(shape)? * dtype.size();
        let storage = match Backend::of(device) {
            Backend::Cpu(_) => Storage::Host(try_zeroed(&[bytes.div_ceil(size_of::<u128>())])?),
            Backend::Cuda(gpu) => Storage::Cuda(Arc::new(Allocation::pooled(gpu, bytes)?)),
        };
        Ok(Self { device: device.clone(), storage, dtype, shape: shape.to_vec() })
    }

    /// As [`Self::for_output`] with no wait, for work on the default stream and what follows that.
    #[doc(hidden)]
    pub fn on_default_stream(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let Some(gpu) = device.gpu() else { return Self::for_output(device, dtype, shape) };
        let allocation = Allocation::pooled_on(gpu, RawStream::DEFAULT, element_count(shape)? * dtype.size())?;
        Ok(Self { device: device.clone(), storage: Storage::Cuda(Arc::new(allocation)), dtype, shape: shape.to_vec() })
    }

    /// A copy of `data` on `device`.
    pub fn from_slice<T: Element>(device: &Device, data: &[T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(device, T::DTYPE, bytemuck::cast_slice(data), shape)
    }

    /// A copy of `values` on `device`, rounded to `dtype`: to nearest, ties to even.
    pub fn from_f32(device: &Device, dtype: DType, values: &[f32], shape: &[usize]) -> Result<Self> {
        expect_unpacked("dtype", dtype)?;
        Self::from_bytes(device, dtype, &cpu::to_bytes(dtype, values)?, shape)
    }

    /// A copy of native-endian elements on `device`.
    pub fn from_bytes(device: &Device, dtype: DType, bytes: &[u8], shape: &[usize]) -> Result<Self> {
        let count = element_count(shape)?;
        if count * dtype.size() != bytes.len() {
            let expected = format!("{count} elements for shape {shape:?}");
            return Err(invalid(Mistake::Shape, "data", expected, bytes.len() as f64 / dtype.size() as f64));
        }
        let mut tensor = Self::for_output(device, dtype, shape)?;
        match &mut tensor.storage {
            Storage::Host(items) => bytemuck::cast_slice_mut(items)[..bytes.len()].copy_from_slice(bytes),
            Storage::Cuda(allocation) => allocation.write(bytes)?,
        }
        Ok(tensor)
    }

    /// Replaces its elements, in the order of `stream`. `data` has been read when this returns. For a part of it, see
    /// [`Stream::copy`].
    pub fn write<T: Element>(&mut self, stream: &Stream, data: &[T]) -> Result<()> {
        self.expect_length(data.len())?;
        let data = View::from_slice(data, &self.shape)?;
        expect_dtype("data", &data, self.dtype)?;
        stream.copy(data, self)
    }

    /// As [`Self::write`], with `values` rounded to its type: to nearest, ties to even.
    pub fn write_f32(&mut self, stream: &Stream, values: &[f32]) -> Result<()> {
        expect_unpacked("tensor", self.dtype)?;
        self.expect_length(values.len())?;
        let bytes = cpu::to_bytes(self.dtype, values)?;
        // A copy moves bytes, so these need no alignment.
        stream.copy(View::whole(bytes.as_ptr() as usize, values.len(), self.dtype, None, &self.shape)?, self)
    }

    /// Sets all its bytes to zero, in the order of `stream`.
    pub fn clear(&mut self, stream: &Stream) -> Result<()> {
        expect_device("tensor", &self.view(), stream.device())?;
        match &mut self.storage {
            Storage::Host(items) => items.fill(0),
            Storage::Cuda(allocation) if allocation.bytes() == 0 => {}
            Storage::Cuda(allocation) => {
                // SAFETY: the range is this allocation, which is freed behind the stream's work.
                unsafe { stream.expect_gpu()?.zero(stream.raw(), allocation.address(), allocation.bytes()) }?;
            }
        }
        Ok(())
    }

    fn expect_length(&self, length: usize) -> Result<()> {
        if length == self.length() {
            return Ok(());
        }
        Err(invalid(Mistake::Shape, "data", format!("{} elements for shape {:?}", self.length(), self.shape), length))
    }

    /// Its elements, once all work on its device has finished.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        expect_dtype("tensor", &self.view(), T::DTYPE)?;
        let mut aligned: Vec<u32> = try_zeroed(&[(self.length() * size_of::<T>()).div_ceil(4)])?;
        let bytes = &mut bytemuck::cast_slice_mut(&mut aligned)[..self.length() * size_of::<T>()];
        self.read(bytes)?;
        if T::DTYPE == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = (*byte != 0).into());
        }
        Ok(bytemuck::checked::cast_slice(bytes).to_vec())
    }

    /// Its elements widened to f32, once all work on its device has finished.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        expect_unpacked("tensor", self.dtype)?;
        cpu::from_bytes(self.dtype, &self.to_bytes()?)
    }

    /// Its elements as native-endian bytes, once all work on its device has finished.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = try_zeroed(&[self.length(), self.dtype.size()])?;
        self.read(&mut bytes)?;
        Ok(bytes)
    }

    fn read(&self, into: &mut [u8]) -> Result<()> {
        match &self.storage {
            Storage::Host(items) => into.copy_from_slice(&bytemuck::cast_slice(items)[..into.len()]),
            Storage::Cuda(allocation) => allocation.read(into)?,
        }
        Ok(())
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// A view of all of it.
    pub fn view(&self) -> View<'_> {
        self.view_at(match &self.storage {
            Storage::Host(items) => items.as_ptr() as usize,
            Storage::Cuda(allocation) => allocation.address() as usize,
        })
    }

    /// A writable view of all of it.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let address = match &mut self.storage {
            Storage::Host(items) => items.as_mut_ptr() as usize,
            Storage::Cuda(allocation) => allocation.address() as usize,
        };
        ViewMut(self.view_at(address))
    }

    fn length(&self) -> usize {
        self.shape.iter().product()
    }

    fn view_at(&self, address: usize) -> View<'_> {
        let view = View::whole(address, self.length(), self.dtype, self.device.cuda_ordinal(), &self.shape)
            .expect("the shape was checked when the tensor was made");
        match &self.storage {
            Storage::Host(_) => view,
            Storage::Cuda(allocation) => view.owned_by(allocation),
        }
    }
}

/// Checks that each element is one number, and so converts to and from f32.
fn expect_unpacked(name: &'static str, dtype: DType) -> Result<()> {
    if dtype == DType::E2M1x2 {
        let expected = "one value in each element (packed values go through from_bytes and to_bytes)";
        return Err(invalid(Mistake::DType, name, expected, dtype));
    }
    Ok(())
}

impl<'a> From<&'a Tensor> for View<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl<'a> From<&'a mut Tensor> for ViewMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut()
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Tensor({} {:?} on {})", self.dtype, self.shape, self.device)
    }
}
