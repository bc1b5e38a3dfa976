//! One GPU kernel in one configuration.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Function;
use flashcore_runtime::{Rank, Result, Stream};

use super::params::Params;
use crate::problem::Call;
use crate::schedule::Tiling;

/// Launches a kernel's blocks, with whatever its parameter holds beyond [`Params`].
///
/// # Safety
/// `params` was made from the call, for the tiling that the function was compiled with.
pub(super) type Launch = unsafe fn(&Function, &Stream, usize, &Call, &Tiling, Params) -> Result<()>;

/// The launch of a kernel that takes [`Params`] alone.
pub(super) const LAUNCH_PLAIN: Launch = |function, stream, blocks, _, _, params| {
    // SAFETY: as for `Launch`.
    unsafe { function.launch(stream, blocks, &params) }
};

pub(super) struct Variant {
    pub name: String,
    pub rank: Rank,
    pub tiling: Tiling,
    pub source: Source,
    pub launch: Launch,
}
