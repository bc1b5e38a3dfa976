//! Copies between views, in the order of a stream.

use crate::check::{expect_device, expect_dtype, expect_shape, invalid, padded};
use crate::{DType, Mistake, Result, Stream, View, ViewMut};

impl Stream {
    /// Copies `from` into `to`, which has the same shape and type. Each is memory of this stream's device or of the host.
    ///
    /// A copy from the host has read it when it returns, and one to the host waits for the stream. A graph can hold
    /// neither. Each contiguous stretch costs a GPU one operation, so this suits whole tensors and slices of them.
    ///
    /// ```
    /// # use flashcore_runtime::{Device, Tensor, View, ViewMut};
    /// let device = Device::best()?;
    /// let stream = device.default_stream();
    /// let mut table = Tensor::from_slice(&device, &[1, 2, 3, 4], &[2, 2])?;
    /// stream.copy(View::from_slice(&[7, 8], &[1, 2])?, table.view_mut().narrow(0, 1..2)?)?;
    /// let mut back = [0; 4];
    /// stream.copy(&table, ViewMut::from_slice(&mut back, &[2, 2])?)?;
    /// assert_eq!(back, [1, 2, 7, 8]);
    /// # Ok::<(), flashcore_runtime::Error>(())
    /// ```
    pub fn copy<'from, 'to>(&self, from: impl Into<View<'from>>, to: impl Into<ViewMut<'to>>) -> Result<()> {
        let from = from.into();
        let to = to.into().into_view();
        expect_dtype("to", &to, from.dtype())?;
        expect_shape("to", &to, from.shape())?;
        for (name, view) in [("from", &from), ("to", &to)] {
            if view.cuda_ordinal().is_some() {
                expect_device(name, view, self.device())?;
            } else if self.capture()?.is_some() {
                return Err(invalid(Mistake::Device, name, "a GPU's memory while a graph is captured", "host memory"));
            }
        }
        for_each_stretch(&from, &to, |source, destination, bytes| match self.device().gpu() {
            // SAFETY: the stretch lies within both views. The host's end is done with before this returns.
            Some(gpu) => unsafe { gpu.copy(self.raw(), source as u64, destination as u64, bytes) },
            None => {
                // SAFETY: the stretch lies within both views, which are the host's.
                unsafe { std::ptr::copy(source as *const u8, destination as *mut u8, bytes) };
                Ok(())
            }
        })?;
        if to.cuda_ordinal().is_some() {
            return Ok(());
        }
        self.synchronize()?;
        if to.dtype() != DType::Bool {
            return Ok(());
        }
        // A tensor's true is any byte but zero, and Rust's is one.
        for_each_stretch(&from, &to, |_, destination, bytes| {
            // SAFETY: the stretch lies within `to`, which is writable host memory.
            let stretch = unsafe { std::slice::from_raw_parts_mut(destination as *mut u8, bytes) };
            stretch.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            Ok(())
        })
    }
}

/// Calls `visit` with both addresses and the bytes of each stretch that is contiguous in both views, of one shape.
fn for_each_stretch(from: &View, to: &View, mut visit: impl FnMut(usize, usize, usize) -> Result<()>) -> Result<()> {
    if from.is_empty() {
        return Ok(());
    }
    let mut counts = padded(from.shape(), 1);
    let strides = [padded(from.strides(), 0), padded(to.strides(), 0)];
    let mut length = 1;
    for axis in (0..4).rev() {
        if counts[axis] > 1 && strides.iter().any(|strides| strides[axis] != length) {
            break;
        }
        length *= std::mem::replace(&mut counts[axis], 1);
    }
    let size = from.dtype().size();
    for stretch in 0..counts.iter().product() {
        let mut addresses = [from.as_ptr() as usize, to.as_ptr() as usize];
        let mut rest = stretch;
        for axis in (0..4).rev() {
            for (address, strides) in addresses.iter_mut().zip(&strides) {
                *address += rest % counts[axis] * strides[axis] * size;
            }
            rest /= counts[axis];
        }
        visit(addresses[0], addresses[1], length * size)?;
    }
    Ok(())
}
