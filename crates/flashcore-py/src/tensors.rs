//! Views of a call's tensors, and the stream that it runs on.

use std::sync::{Arc, Mutex, PoisonError};

use flashcore_api::{DType, Device, Stream, View, ViewMut};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::allocator::LibraryAllocator;
use crate::dlpack::{Description, current_stream, exchange};
use crate::error::{Names, about, bad_argument, python_name, to_python};
use crate::threads::cpu;

/// A Python tensor, kept alive for `'a`.
pub type Tensor<'a, 'py> = &'a Bound<'py, PyAny>;

type Describe = fn(&str, Tensor) -> PyResult<Description>;

/// The device and stream of one call, and what it calls its arguments. It must outlive the use of its views.
pub struct Site {
    stream: Stream,
    names: Names,
    /// Those of misaligned inputs, which its views show instead.
    copies: Mutex<Vec<Py<PyAny>>>,
}

impl Site {
    /// Where `tensor`'s library is working. On the CPU that is so many `threads`.
    pub fn of(name: &'static str, tensor: Tensor, threads: usize, names: Names) -> PyResult<Self> {
        let name = python_name(names, name);
        let description = Description::of(name, tensor).map_err(|error| about(name, error))?;
        Self::on(description.cuda_ordinal, name, tensor, threads, names)
    }

    /// As [`Self::of`], for a tensor of int32 or int64.
    pub fn of_words(name: &'static str, tensor: Tensor, threads: usize, names: Names) -> PyResult<Self> {
        let name = python_name(names, name);
        let description = Description::of_words(name, tensor).map_err(|error| about(name, error))?;
        Self::on(description.cuda_ordinal, name, tensor, threads, names)
    }

    fn on(cuda_ordinal: Option<usize>, name: &str, tensor: Tensor, threads: usize, names: Names) -> PyResult<Self> {
        let stream = match cuda_ordinal {
            None => cpu(threads).map_err(|error| to_python(names, error))?.default_stream(),
            Some(ordinal) => {
                let gpu = Device::cuda(ordinal).map_err(|error| to_python(names, error))?;
                let handle = current_stream(name, tensor, ordinal)?;
                let allocator = LibraryAllocator::of(exchange(name, tensor)?);
                // SAFETY: DLPack's producers work in the primary context, and the stream stays current during the call.
                unsafe { Stream::from_raw(&gpu, handle).with_allocator(allocator) }
            }
        };
        Ok(Self { stream, names, copies: Mutex::default() })
    }

    pub fn read<'a>(&self, name: &'static str, tensor: Tensor<'a, '_>) -> PyResult<View<'a>> {
        self.read_as(name, tensor, Description::of)
    }

    /// Views int32 or int64 as [`Description::of_words`] does.
    pub fn read_words<'a>(&self, name: &'static str, tensor: Tensor<'a, '_>) -> PyResult<View<'a>> {
        self.read_as(name, tensor, Description::of_words)
    }

    /// Views int64 as [`Description::of_low_words`] does.
    pub fn read_low_words<'a>(&self, name: &'static str, tensor: Tensor<'a, '_>) -> PyResult<View<'a>> {
        self.read_as(name, tensor, Description::of_low_words)
    }

    fn read_as<'a>(&self, name: &'static str, tensor: Tensor<'a, '_>, describe: Describe) -> PyResult<View<'a>> {
        let name = python_name(self.names, name);
        let mut description = self.describe(name, tensor, describe)?;
        // Weights lie at any address if they are mapped from a `.safetensors` file whose header is not padded, as GPT-2's is.
        if !description.first.addr().is_multiple_of(description.alignment) {
            let copy = tensor.call_method0("detach")?.call_method0("clone")?;
            description = self.describe(name, &copy, describe)?;
            if !description.first.addr().is_multiple_of(description.alignment) {
                return Err(bad_argument::<PyValueError>(name, "expected a tensor whose copies are aligned"));
            }
            self.copies.lock().unwrap_or_else(PoisonError::into_inner).push(copy.unbind());
        }
        let Description { first, dtype, rank, shape, strides, .. } = description;
        // SAFETY: DLPack says that this memory is on this device. The tensor is borrowed for `'a`, a copy lives as long as
        // the site that runs the call, and their library writes and frees them in the order of the current stream.
        let view =
            unsafe { View::from_raw_parts(self.stream.device(), first, dtype, &shape[..rank], &strides[..rank]) };
        view.map_err(|error| bad_argument::<PyValueError>(name, error))
    }

    pub fn read_optional<'a>(&self, name: &'static str, tensor: Option<Tensor<'a, '_>>) -> PyResult<Option<View<'a>>> {
        match tensor {
            Some(tensor) => self.read(name, tensor).map(Some),
            None => Ok(None),
        }
    }

    pub fn read_indices<'a>(&self, name: &'static str, tensor: Tensor<'a, '_>) -> PyResult<&'a [i32]> {
        let view = self.read(name, tensor)?;
        match (view.dtype(), view.shape(), view.strides(), self.stream.device().is_cuda()) {
            (DType::I32, [0], _, _) => Ok(&[]),
            (DType::I32, &[count @ 1], _, false) | (DType::I32, &[count], [1], false) => {
                // SAFETY: the view is of `count` aligned, contiguous i32 in host memory, borrowed for `'a`.
                Ok(unsafe { std::slice::from_raw_parts(view.as_ptr().cast(), count) })
            }
            _ => Err(PyValueError::new_err(format!(
                "{}: expected one contiguous axis of int32 on the CPU, got shape {:?}",
                python_name(self.names, name),
                view.shape()
            ))),
        }
    }

    pub fn write<'a>(&self, name: &'static str, tensor: Tensor<'a, '_>) -> PyResult<ViewMut<'a>> {
        let name = python_name(self.names, name);
        let Description { first, dtype, rank, shape, strides, .. } = self.describe(name, tensor, Description::of)?;
        // SAFETY: as for `read`. It is a new output, or a cache that its owner gave to be written.
        let view =
            unsafe { ViewMut::from_raw_parts(self.stream.device(), first, dtype, &shape[..rank], &strides[..rank]) };
        view.map_err(|error| bad_argument::<PyValueError>(name, error))
    }

    /// Checks that it is on this device.
    fn describe(&self, name: &'static str, tensor: Tensor, describe: Describe) -> PyResult<Description> {
        let device = self.stream.device();
        let description = describe(name, tensor).map_err(|error| about(name, error))?;
        if description.cuda_ordinal != device.cuda_ordinal() {
            let expected = device_name(device.cuda_ordinal());
            let got = device_name(description.cuda_ordinal);
            return Err(bad_argument::<PyValueError>(
                name,
                format_args!("expected a tensor on {expected}, got one on {got}"),
            ));
        }
        Ok(description)
    }

    /// Whether a graph is being captured from its stream. That graph then keeps `object` alive.
    pub fn keep_in_graph(&self, object: &Bound<PyAny>) -> PyResult<bool> {
        let keep = || {
            let is_capturing = self.stream.is_capturing()?;
            if is_capturing {
                self.stream.keep_in_graph(&Arc::new(object.clone().unbind()))?;
            }
            Ok(is_capturing)
        };
        keep().map_err(|error| to_python(self.names, error))
    }

    /// Runs `work` while other Python threads run.
    pub fn run<R: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&Stream) -> flashcore_api::Result<R> + Send,
    ) -> PyResult<R> {
        py.detach(|| work(&self.stream)).map_err(|error| to_python(self.names, error))
    }
}

/// As PyTorch writes it.
fn device_name(cuda_ordinal: Option<usize>) -> String {
    match cuda_ordinal {
        Some(ordinal) => format!("cuda:{ordinal}"),
        None => "cpu".into(),
    }
}
