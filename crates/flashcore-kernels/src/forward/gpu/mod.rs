//! The GPU's kernels. To add one: a CUDA file, a module that lists its [`Variant`]s, and a line in [`candidates`].

mod launcher;
mod params;
mod portable;
mod sm80;
mod sm90;
mod tiling;

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Function, Specs};
use flashcore_runtime::{Candidate, Result, Scope, Stream};

use self::launcher::Launcher;
use self::params::Params;
use self::tiling::Tiling;
use crate::device::FILES;
use crate::{Call, Problem};

/// Launches a kernel's blocks, with whatever its parameter holds beyond [`Params`].
///
/// # Safety
/// `params` was made from the call, for the tiling that the function was compiled with.
type Launch = unsafe fn(&Function, &Stream, usize, &Call, &Tiling, Params) -> Result<()>;

/// One kernel in one configuration.
struct Variant {
    name: String,
    cost: f64,
    tiling: Tiling,
    source: Source,
    launch: Launch,
}

/// The launch of a kernel that takes [`Params`] alone.
unsafe fn launch_plain(
    function: &Function,
    stream: &Stream,
    blocks: usize,
    _: &Call,
    _: &Tiling,
    params: Params,
) -> Result<()> {
    // SAFETY: as for `Launch`.
    unsafe { function.launch(stream, blocks, &params) }
}

pub(super) fn candidates(problem: &Problem, specs: Specs, scope: Scope) -> Vec<Candidate<'_, Problem>> {
    let variants =
        [sm90::variants, sm80::variants, portable::variants].into_iter().flat_map(|list| list(problem, &specs, scope));
    let candidate = |variant: Variant| {
        let sources = Launcher::sources(problem, &variant).into_iter().flatten().collect();
        Candidate::on_gpu(variant.name.clone(), variant.cost, sources, move |gpu| Launcher::new(gpu, problem, variant))
    };
    variants.map(candidate).collect()
}
