//! A framework's own allocator of device memory.

use std::fmt::Debug;
use std::panic::RefUnwindSafe;

use crate::Result;

/// A caching allocator, such as PyTorch's, which may hold all of a GPU's free memory.
///
/// # Safety
/// [`Self::lend`] gives memory as it describes.
pub unsafe trait Allocator: Debug + Send + Sync + RefUnwindSafe {
    /// Calls `queue` with the address, a multiple of 16, of `bytes` bytes of this GPU. They are for the work that
    /// `queue` puts on the framework's current stream, and may be reused in that stream's order afterwards.
    fn lend(&self, cuda_ordinal: usize, bytes: usize, queue: &dyn Fn(u64) -> Result<()>) -> Result<()>;
}
