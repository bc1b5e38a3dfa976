//! The gradient of a mask while it is summed: the output itself, or a copy for some of the units that share its entries.

use std::ops::Range;

use flashcore_runtime::View;
use flashcore_runtime::cpu::MAX_LANES;

use crate::cpu::Query;
use crate::problem::extents;

/// Writable f32 of the mask's shape.
#[derive(Clone, Copy)]
pub(super) struct MaskSums {
    first: *mut f32,
    pub shape: [usize; 4],
    /// 0 along an axis of 1, which stands for all that it is broadcast to.
    strides: [usize; 4],
}

// SAFETY: its functions leave it to their callers to keep threads apart.
unsafe impl Sync for MaskSums {}

impl MaskSums {
    pub fn of(d_mask: &View) -> Self {
        Self::new(d_mask.as_ptr().cast::<f32>().cast_mut(), extents(d_mask), d_mask.strides())
    }

    fn new(first: *mut f32, shape: [usize; 4], strides: &[usize]) -> Self {
        Self { first, shape, strides: std::array::from_fn(|axis| if shape[axis] == 1 { 0 } else { strides[axis] }) }
    }

    pub fn entries(self) -> usize {
        self.shape.iter().product()
    }

    /// A row-major one of the same shape, in the [`Self::entries`] values from `first` on.
    pub fn copy_at(self, first: *mut f32) -> Self {
        let [_, heads, rows, columns] = self.shape;
        Self::new(first, self.shape, &[heads * rows * columns, rows * columns, columns, 1])
    }

    #[inline(always)]
    fn row(self, [sequence, head, row]: [usize; 3]) -> *mut f32 {
        self.first.wrapping_add(sequence * self.strides[0] + head * self.strides[1] + row * self.strides[2])
    }

    /// # Safety
    /// It has these rows, which no other thread is using.
    pub unsafe fn clear(self, sequence: usize, heads: Range<usize>, rows: Range<usize>) {
        let columns = self.shape[3];
        for head in heads {
            for row in rows.clone() {
                let first = self.row([sequence, head, row]);
                // SAFETY: the caller's promise.
                unsafe {
                    if self.strides[3] == 1 {
                        first.write_bytes(0, columns);
                        continue;
                    }
                    for column in 0..columns {
                        first.add(column * self.strides[3]).write(0.0);
                    }
                }
            }
        }
    }

    /// Adds the gradients of a query's logits, of which the first is that of its sequence's `first_key`.
    ///
    /// # Safety
    /// The sequence has those keys, and no other thread is using their entries.
    #[inline(always)]
    pub unsafe fn add(self, query: &Query, first_key: usize, gradients: &[f32]) {
        let place = [query.sequence.index, query.head, query.position];
        // SAFETY: the caller's promise, and a mask has a row for each query and a column for each key.
        unsafe { self.add_to_row(place, query.sequence.skipped_keys + first_key, gradients) }
    }

    /// # Safety
    /// It has or broadcasts to these entries, which no other thread is using.
    #[inline(always)]
    pub unsafe fn add_to_row(self, place: [usize; 3], first_column: usize, values: &[f32]) {
        let stride = self.strides[3];
        let first = self.row(place).wrapping_add(first_column * stride);
        // SAFETY: the caller's promise.
        unsafe {
            if stride == 0 {
                *first += values.iter().copied().map(f64::from).sum::<f64>() as f32;
                return;
            }
            let mut done = 0;
            if stride == 1 {
                for run in values.as_chunks::<MAX_LANES>().0 {
                    let sums = &mut *first.add(done).cast::<[f32; MAX_LANES]>();
                    *sums = std::array::from_fn(|at| sums[at] + run[at]);
                    done += MAX_LANES;
                }
            }
            for (column, value) in values.iter().enumerate().skip(done) {
                *first.add(column * stride) += value;
            }
        }
    }
}
