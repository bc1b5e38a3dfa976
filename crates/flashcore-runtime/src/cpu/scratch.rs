//! Working memory that each thread keeps between runs, so that a repeated run allocates nothing.

use std::cell::RefCell;

use super::CACHE_LINE;
use crate::Result;
use crate::check::try_zeroed;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// A buffer on loan from this thread's store. Its contents are whatever the last user left.
pub struct Scratch(Vec<u8>);

impl Scratch {
    /// At least `bytes` bytes, and room to align up to 16 parts.
    pub fn new(bytes: usize) -> Self {
        Self::spare(bytes).unwrap_or_else(|bytes| Self(vec![0; bytes]))
    }

    /// As [`Self::new`], for a size that grows with the operands.
    pub fn try_new(bytes: usize) -> Result<Self> {
        Self::spare(bytes).or_else(|bytes| try_zeroed(&[bytes]).map(Self))
    }

    /// The buffer that was returned last if it is large enough, else the size to allocate.
    fn spare(bytes: usize) -> Result<Self, usize> {
        let (spare, bytes) = (SPARE.with_borrow_mut(Vec::pop), bytes.saturating_add(16 * CACHE_LINE));
        spare.filter(|spare| spare.len() >= bytes).map(Self).ok_or(bytes)
    }

    /// What the first [`Arena::take`] gave, to read again.
    #[inline]
    pub fn first_part<T: bytemuck::Pod>(&self, count: usize) -> &[T] {
        let padding = self.0.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        bytemuck::cast_slice(&self.0[padding..padding + count * size_of::<T>()])
    }

    /// Hands out its parts.
    pub fn arena(&mut self) -> Arena<'_> {
        Arena(&mut self.0)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        SPARE.with_borrow_mut(|spare| spare.push(std::mem::take(&mut self.0)));
    }
}

/// What is left of a [`Scratch`].
pub struct Arena<'a>(&'a mut [u8]);

impl<'a> Arena<'a> {
    /// The next `count` items, starting on a cache line.
    #[inline]
    pub fn take<T: bytemuck::Pod>(&mut self, count: usize) -> &'a mut [T] {
        let padding = self.0.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        let part =
            self.0.split_off_mut(..padding + count * size_of::<T>()).expect("the scratch was sized for its parts");
        bytemuck::cast_slice_mut(&mut part[padding..])
    }
}
