//! Device memory with an owner.

use std::sync::Arc;

use super::gpu::Gpu;
use super::memory::{Block, Owner};
use super::streams::RawStream;
use crate::Result;

/// Untyped device memory, aligned to 256 bytes. It may be dropped while work still uses it.
pub struct Allocation {
    gpu: Arc<Gpu>,
    block: Block,
    bytes: usize,
}

impl Allocation {
    /// Memory with arbitrary contents, for a plan, which any stream may use at once.
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        Self::for_any_stream(gpu, Owner::Plan, bytes)
    }

    /// As [`Self::new`], with a copy of `items`.
    pub fn from_slice<T: bytemuck::NoUninit>(gpu: &Arc<Gpu>, items: &[T]) -> Result<Self> {
        let allocation = Self::new(gpu, size_of_val(items))?;
        allocation.write(bytemuck::cast_slice(items))?;
        Ok(allocation)
    }

    /// Memory for a tensor, which any stream may use at once.
    pub(crate) fn pooled(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        Self::for_any_stream(gpu, Owner::Tensor, bytes)
    }

    /// As [`Self::pooled`], but only for work that follows what `stream` holds now.
    pub(crate) fn pooled_on(gpu: &Arc<Gpu>, stream: RawStream, bytes: usize) -> Result<Self> {
        Ok(Self { gpu: gpu.clone(), block: gpu.memory.allocate(Owner::Tensor, stream, bytes)?, bytes })
    }

    fn for_any_stream(gpu: &Arc<Gpu>, owner: Owner, bytes: usize) -> Result<Self> {
        let stream = gpu.memory.transfers;
        let allocation = Self { gpu: gpu.clone(), block: gpu.memory.allocate(owner, stream, bytes)?, bytes };
        gpu.synchronize_stream(stream)?;
        Ok(allocation)
    }

    /// Its device address.
    pub fn address(&self) -> u64 {
        self.block.address
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Fills it with zeros, and waits until that is done.
    pub(crate) fn zero(&self) -> Result<()> {
        // SAFETY: the range is this allocation, which outlives the wait.
        self.transfer(|stream| unsafe { self.gpu.zero(stream, self.address(), self.bytes) })
    }

    /// Fills it from the host, and waits until that is done.
    pub(crate) fn write(&self, from: &[u8]) -> Result<()> {
        assert_eq!(from.len(), self.bytes);
        // SAFETY: both ranges hold `bytes` bytes and outlive the wait.
        self.transfer(|stream| unsafe { self.gpu.copy(stream, from.as_ptr() as u64, self.address(), self.bytes) })
    }

    /// Copies all of it to the host, once the device is idle.
    pub fn read(&self, into: &mut [u8]) -> Result<()> {
        assert_eq!(into.len(), self.bytes);
        self.gpu.synchronize()?;
        // SAFETY: both ranges hold `bytes` bytes and outlive the wait.
        self.transfer(|stream| unsafe { self.gpu.copy(stream, self.address(), into.as_mut_ptr() as u64, self.bytes) })
    }

    fn transfer(&self, queue: impl FnOnce(RawStream) -> Result<()>) -> Result<()> {
        if self.bytes == 0 {
            return Ok(());
        }
        queue(self.gpu.memory.transfers)?;
        self.gpu.synchronize_stream(self.gpu.memory.transfers)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.gpu.memory.release(self.block);
    }
}

impl std::fmt::Debug for Allocation {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Allocation({} bytes at {:#x})", self.bytes, self.address())
    }
}
