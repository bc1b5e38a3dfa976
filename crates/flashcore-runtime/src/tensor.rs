//! Memory that FlashCore owns.

use crate::check::{expect_dtype, invalid, try_zeroed};
use crate::cuda::Allocation;
use crate::view::element_count;
use crate::{Backend, DType, Device, Element, Mistake, Result, View, ViewMut, cpu};

enum Storage {
    /// Wide items, for their alignment.
    Host(Vec<u128>),
    Cuda(Allocation),
}

/// A row-major buffer of up to four axes on one device.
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
            Backend::Cuda(gpu) => Storage::Cuda(Allocation::new(gpu, bytes)?),
        };
        Ok(Self { device: device.clone(), storage, dtype, shape: shape.to_vec() })
    }

    /// A copy of `data` on `device`.
    pub fn from_slice<T: Element>(device: &Device, data: &[T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(device, T::DTYPE, bytemuck::cast_slice(data), shape)
    }

    /// A copy of `values` on `device`, rounded to `dtype`: to nearest, ties to even.
    pub fn from_f32(device: &Device, dtype: DType, values: &[f32], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(device, dtype, &cpu::to_bytes(dtype, values)?, shape)
    }

    /// A copy of native-endian elements on `device`.
    pub fn from_bytes(device: &Device, dtype: DType, bytes: &[u8], shape: &[usize]) -> Result<Self> {
        let count = element_count(shape)?;
        if count * dtype.size() != bytes.len() {
            let (expected, got) =
                (format!("{count} elements for shape {shape:?}"), bytes.len() as f64 / dtype.size() as f64);
            return Err(invalid(Mistake::Shape, "data", expected, got));
        }
        let mut tensor = Self::for_output(device, dtype, shape)?;
        match &mut tensor.storage {
            Storage::Host(items) => bytemuck::cast_slice_mut(items)[..bytes.len()].copy_from_slice(bytes),
            Storage::Cuda(allocation) => allocation.write(bytes)?,
        }
        Ok(tensor)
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
        View::whole(address, self.length(), self.dtype, self.device.cuda_ordinal(), &self.shape)
            .expect("the shape was checked when the tensor was made")
    }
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
