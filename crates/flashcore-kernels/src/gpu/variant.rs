//! One GPU kernel in one configuration, for either pass.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Function;
use flashcore_runtime::{Operation, Rank, Result, Stream};

/// Launches a number of a kernel's blocks. The kernel's parameter holds the pass's common parameters `P`, and whatever
/// the launch adds to them, such as tensor maps.
///
/// # Safety
/// The parameters were made from the call, for the tiling that the function was compiled with.
pub(crate) type Launch<O, P, T> =
    unsafe fn(&Function, &Stream, usize, &<O as Operation>::Call<'_>, &T, P) -> Result<()>;

/// A main kernel of the operation `O`, whose kernels share the parameters `P`.
pub(crate) struct Variant<O: Operation, P, T> {
    pub name: String,
    pub rank: Rank,
    /// How it cuts the problem into tiles. The launches around it must agree with this.
    pub tiling: T,
    pub source: Source,
    pub launch: Launch<O, P, T>,
}

impl<O: Operation, P, T> Variant<O, P, T> {
    /// One whose kernel takes the common parameters alone.
    pub fn plain(name: String, rank: Rank, tiling: T, source: Source) -> Self {
        let launch: Launch<O, P, T> = |function, stream, blocks, _, _, params| {
            // SAFETY: as for `Launch`.
            unsafe { function.launch(stream, blocks, &params) }
        };
        Self { name, rank, tiling, source, launch }
    }
}
