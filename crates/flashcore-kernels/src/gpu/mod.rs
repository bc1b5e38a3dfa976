//! The GPU's kernels. To add one: a CUDA file, a module that lists its [`Variant`]s, and a line in [`candidates`].

mod append;
mod launcher;
mod merge;
mod params;
mod portable;
mod sm80;
mod sm90;
mod tiling;

use std::sync::Arc;

use flashcore_runtime::check::invalid;
use flashcore_runtime::compile::{File, Source};
use flashcore_runtime::cuda::{Function, Gpu, Specs};
use flashcore_runtime::{Mistake, Result, Scope, Stream, cuda_file};
pub(crate) use merge::{launch as launch_merge, source as merge_source};

use self::launcher::Launcher;
use self::params::Params;
use self::tiling::Tiling;
use crate::{Call, Candidate, Problem};

/// Every CUDA source of this crate.
pub const FILES: &[File] = &[
    cuda_file!("append.cu"),
    cuda_file!("attention_portable.cu"),
    cuda_file!("attention_sm80.cu"),
    cuda_file!("attention_sm90.cu"),
    cuda_file!("check_pages.cu"),
    cuda_file!("merge.cu"),
    cuda_file!("attention/branchless.cuh"),
    cuda_file!("attention/epilogue.cuh"),
    cuda_file!("attention/key_tiles.cuh"),
    cuda_file!("attention/mask.cuh"),
    cuda_file!("attention/params.cuh"),
    cuda_file!("attention/scheduler.cuh"),
    cuda_file!("attention/sequence.cuh"),
    cuda_file!("attention/softmax.cuh"),
];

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

/// What would serve `problem` on a GPU of these specs. Without the GPU they can be compiled, but not built.
pub fn candidates<'a>(
    problem: &'a Problem,
    specs: Specs,
    gpu: Option<&'a Arc<Gpu>>,
    scope: Scope,
) -> Vec<Candidate<'a>> {
    let variants =
        [sm90::variants, sm80::variants, portable::variants].into_iter().flat_map(|list| list(problem, &specs, scope));
    let candidate = |variant: Variant| Candidate {
        name: variant.name.clone(),
        cost: variant.cost,
        sources: Launcher::sources(problem, &variant).into_iter().flatten().collect(),
        build: Box::new(move || {
            let gpu = gpu.ok_or_else(|| invalid(Mistake::Device, "gpu", "a GPU to load the kernel on", "none"))?;
            Ok(Box::new(Launcher::new(gpu, problem, variant)?))
        }),
    };
    variants.map(candidate).collect()
}
