//! The sparse factor's indices and values.

use std::ops::Range;

use flashcore_runtime::cpu::{HostArray, Stored};
use flashcore_runtime::{Float, View, with_stored};

use crate::definition::offset;
use crate::entries::Grouped;
use crate::index_list::IndexList;
use crate::schedule::Schedule;

/// The entries that are read at once, so that their indices and values stay in L1.
pub(super) const CHUNK: usize = 1024;

/// Entries by row, where a row may be a column of the matrix as it is stored.
#[derive(Clone, Copy)]
pub(super) struct Csr<'a> {
    /// They rise from 0 to the number of entries.
    pub starts: IndexList<'a>,
    /// The place of each along k. These have not been checked.
    pub places: IndexList<'a>,
    /// The number of each among the values, unless they are in this order. Each is below the number of entries.
    pub numbers: Option<&'a [u32]>,
}

impl<'a> From<&'a Grouped> for Csr<'a> {
    fn from(Grouped { starts, numbers, places }: &'a Grouped) -> Self {
        Self { starts: starts[..].into(), places: places[..].into(), numbers: Some(numbers) }
    }
}

impl<'a> Csr<'a> {
    /// The schedule is that of a sparse factor and a dense one.
    pub fn of(schedule: &'a Schedule) -> Self {
        let [numbers, places] = schedule.steps().map(|side| side.listed);
        let (starts, places) = schedule.starts().zip(places).expect("a sparse factor has steps");
        Self { starts: starts.into(), places: places.into(), numbers }
    }

    #[inline(always)]
    pub fn row_count(&self) -> usize {
        self.starts.len() - 1
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> Range<usize> {
        self.starts.get(row)..self.starts.get(row + 1)
    }

    /// The values of some entries, where they lie or else in `buffer`.
    ///
    /// # Safety
    /// `values` is host memory of this type that has the batch, and a plane for each entry. These entries exist.
    #[inline(always)]
    pub unsafe fn values<'b>(
        &self,
        (values, float): (&View<'b>, Float),
        batch: usize,
        entries: Range<usize>,
        buffer: &'b mut [f32],
    ) -> &'b [f32] {
        let stride = values.strides()[1];
        let first = offset(values, [batch, 0, 0, 0]);
        let buffer = &mut buffer[..entries.len()];
        if entries.is_empty() {
            return buffer;
        }
        // SAFETY: the caller's promise.
        unsafe {
            match self.numbers {
                None if float == Float::F32 && stride == 1 => {
                    return std::slice::from_raw_parts(
                        values.as_ptr().cast::<f32>().add(first + entries.start),
                        entries.len(),
                    );
                }
                None => HostArray::of(values).read(first + entries.start * stride, stride, buffer),
                Some(numbers) => with_stored!(float, T => {
                    gather(values.as_ptr().cast::<T>().add(first), stride, &numbers[entries], buffer);
                }),
            }
        }
        buffer
    }
}

/// It is not inlined, since with AVX-512 the compiler would use gather instructions, which take longer.
///
/// # Safety
/// `first` reaches a value at each of `numbers` times `stride`.
#[inline(never)]
unsafe fn gather<T: Stored>(first: *const T, stride: usize, numbers: &[u32], into: &mut [f32]) {
    for (value, &number) in into.iter_mut().zip(numbers) {
        // SAFETY: the caller's promise.
        *value = unsafe { first.add(number as usize * stride).read() }.widen();
    }
}
