//! Strided views of memory that something else owns.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use crate::cuda::Allocation;
use crate::error::invalid;
use crate::{DType, Device, Element, Mistake, Result};

const MAX_RANK: usize = 4;

/// A read-only view of up to four axes, on the host or a GPU. Strides count elements and may be zero.
///
/// ```
/// # use flashcore_runtime::View;
/// let data = [0.0_f32; 12];
/// let columns = View::from_slice(&data, &[3, 4])?.narrow(1, 1..3)?.transpose(0, 1)?;
/// assert_eq!(columns.shape(), [2, 3]);
/// assert_eq!(columns.strides(), [1, 4]);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    address: usize,
    /// The elements from `address` on that the view may reach.
    reach: usize,
    dtype: DType,
    gpu: Option<u32>,
    /// The memory of the tensor that it came from, on a GPU.
    owner: Option<&'a Arc<Allocation>>,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    memory: PhantomData<&'a [u8]>,
}

impl<'a> View<'a> {
    /// A row-major view of host memory.
    pub fn from_slice<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::whole(data.as_ptr() as usize, data.len(), T::DTYPE, None, shape)
    }

    /// A view of memory that another library owns.
    ///
    /// # Safety
    /// Every element that `shape` and `strides` reach from `pointer` is initialised memory of `device`, and stays
    /// allocated and unwritten for `'a`, until queued work that reads it has finished, and while a graph that reads it
    /// may be launched. [`Self::with_strides`] can reach the gaps between those elements, so the same holds for the gaps
    /// if the result goes to code that does that. FlashCore's own calls never touch them.
    pub unsafe fn from_raw_parts(
        device: &Device,
        pointer: *const c_void,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        if !pointer.addr().is_multiple_of(dtype.size()) || (pointer.is_null() && !shape.contains(&0)) {
            return Err(invalid(
                Mistake::Stride,
                "pointer",
                format!("an aligned pointer to {dtype}"),
                format!("{pointer:p}"),
            ));
        }
        let unbounded =
            Self::scalar(pointer as usize, isize::MAX as usize / dtype.size(), dtype, device.cuda_ordinal());
        let view = unbounded.with_strides(shape, strides)?;
        Ok(Self { reach: span(shape, strides).unwrap_or(0), ..view })
    }

    fn scalar(address: usize, reach: usize, dtype: DType, gpu: Option<usize>) -> Self {
        Self {
            address,
            reach,
            dtype,
            gpu: gpu.map(|ordinal| ordinal as u32),
            owner: None,
            rank: 0,
            shape: [1; MAX_RANK],
            strides: [0; MAX_RANK],
            memory: PhantomData,
        }
    }

    pub(crate) fn owned_by(self, owner: &'a Arc<Allocation>) -> Self {
        Self { owner: Some(owner), ..self }
    }

    #[inline]
    pub(crate) fn owner(&self) -> Option<&'a Arc<Allocation>> {
        self.owner
    }

    /// A row-major view of exactly `length` elements.
    pub(crate) fn whole(
        address: usize,
        length: usize,
        dtype: DType,
        gpu: Option<usize>,
        shape: &[usize],
    ) -> Result<Self> {
        if element_count(shape)? != length {
            return Err(invalid(
                Mistake::Shape,
                "shape",
                format!("a shape of {length} elements"),
                format!("{shape:?}"),
            ));
        }
        let strides: [usize; MAX_RANK] = std::array::from_fn(|axis| shape.iter().skip(axis + 1).product());
        Self::scalar(address, length, dtype, gpu).with_strides(shape, &strides[..shape.len()])
    }

    /// The same memory, from the same first element, with another shape and strides.
    #[inline]
    pub fn with_strides(mut self, shape: &[usize], strides: &[usize]) -> Result<Self> {
        element_count(shape)?;
        if strides.len() != shape.len() || span(shape, strides).is_none_or(|span| span > self.reach) {
            let expected = format!("strides that keep shape {shape:?} within {} elements", self.reach);
            return Err(invalid(Mistake::Stride, "strides", expected, format!("{strides:?}")));
        }
        self.rank = shape.len();
        self.shape = std::array::from_fn(|axis| shape.get(axis).copied().unwrap_or(1));
        self.strides = std::array::from_fn(|axis| strides.get(axis).copied().unwrap_or(0));
        Ok(self)
    }

    /// The part that lies in `range` along `axis`.
    pub fn narrow(mut self, axis: usize, range: Range<usize>) -> Result<Self> {
        let extent = self.shape[self.axis(axis)?];
        if range.start > range.end || range.end > extent {
            return Err(invalid(Mistake::Index, "range", format!("a range within 0..{extent}"), format!("{range:?}")));
        }
        self.shape[axis] = range.len();
        if !self.is_empty() {
            let skipped = range.start * self.strides[axis];
            self.address += skipped * self.dtype.size();
            self.reach -= skipped;
        }
        Ok(self)
    }

    /// The view with two axes swapped.
    #[inline]
    pub fn transpose(mut self, first: usize, second: usize) -> Result<Self> {
        let first = self.axis(first)?;
        let second = self.axis(second)?;
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        Ok(self)
    }

    fn axis(&self, axis: usize) -> Result<usize> {
        if axis >= self.rank {
            return Err(invalid(Mistake::Index, "axis", format!("an axis below {}", self.rank), axis));
        }
        Ok(axis)
    }

    /// The extent of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The distance between neighbours along each axis, in elements.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    /// The type of its elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline]
    pub(crate) fn cuda_ordinal(&self) -> Option<usize> {
        self.gpu.map(|ordinal| ordinal as usize)
    }

    /// Whether it has no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// The address of its first element, on its device.
    #[inline]
    pub fn as_ptr(&self) -> *const c_void {
        self.address as *const c_void
    }
}

/// A writable view. No two of its elements share memory.
///
/// ```
/// # use flashcore_runtime::ViewMut;
/// let mut data = [0.0_f32; 12];
/// let left_half = ViewMut::from_slice(&mut data, &[3, 4])?.narrow(1, 0..2)?;
/// assert_eq!(left_half.as_view().strides(), [4, 1]);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Debug)]
pub struct ViewMut<'a>(pub(crate) View<'a>);

impl<'a> ViewMut<'a> {
    /// A row-major view of host memory.
    pub fn from_slice<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        View::whole(data.as_mut_ptr() as usize, data.len(), T::DTYPE, None, shape).map(Self)
    }

    /// A view of memory that another library owns.
    ///
    /// # Safety
    /// As for [`View::from_raw_parts`], and nothing else reads or writes the memory in that time.
    pub unsafe fn from_raw_parts(
        device: &Device,
        pointer: *mut c_void,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        // SAFETY: the caller's promise includes the one that this needs.
        unsafe { View::from_raw_parts(device, pointer, dtype, shape, strides) }.and_then(Self::disjoint)
    }

    /// The same memory, from the same first element, with another shape and strides.
    pub fn with_strides(self, shape: &[usize], strides: &[usize]) -> Result<Self> {
        self.0.with_strides(shape, strides).and_then(Self::disjoint)
    }

    /// The part that lies in `range` along `axis`.
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        self.0.narrow(axis, range).map(Self)
    }

    /// The view with two axes swapped.
    pub fn transpose(self, first: usize, second: usize) -> Result<Self> {
        self.0.transpose(first, second).map(Self)
    }

    /// A shorter loan of the same view.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0)
    }

    /// A read-only view of it.
    pub fn as_view(&self) -> View<'_> {
        self.0
    }

    /// The view that a kernel writes through. The memory stays borrowed for `'a`.
    #[doc(hidden)]
    #[inline]
    pub fn into_view(self) -> View<'a> {
        self.0
    }

    /// Accepts strides where each steps over all that the smaller ones reach.
    fn disjoint(view: View<'a>) -> Result<Self> {
        let mut axes: [_; MAX_RANK] =
            std::array::from_fn(|axis| if axis < view.rank { (view.strides[axis], view.shape[axis]) } else { (0, 1) });
        axes.sort_unstable();
        let nested = |reached, &(stride, extent): &(usize, usize)| {
            (extent == 1 || stride >= reached).then(|| reached + stride * (extent - 1))
        };
        if !view.is_empty() && axes.iter().try_fold(1, nested).is_none() {
            let expected = format!("strides under which no elements of shape {:?} overlap", view.shape());
            return Err(invalid(Mistake::Stride, "strides", expected, format!("{:?}", view.strides())));
        }
        Ok(Self(view))
    }
}

/// The elements of a shape. The limit leaves room to count them in bytes, even where another extent is zero.
#[inline]
pub(crate) fn element_count(shape: &[usize]) -> Result<usize> {
    let count = shape.iter().try_fold(1_usize, |count, &extent| count.checked_mul(extent.max(1)));
    if shape.len() > MAX_RANK || count.is_none_or(|count| count > usize::MAX >> 4) {
        return Err(invalid(Mistake::Shape, "shape", "at most 4 axes and 2^60 elements", format!("{shape:?}")));
    }
    Ok(shape.iter().product())
}

/// The elements from the first of a view to its last.
#[inline]
fn span(shape: &[usize], strides: &[usize]) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    shape
        .iter()
        .zip(strides)
        .try_fold(1_usize, |span, (extent, &stride)| span.checked_add(stride.checked_mul(extent - 1)?))
}
