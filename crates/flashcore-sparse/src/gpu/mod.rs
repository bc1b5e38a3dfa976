//! The GPU's kernels. To add one: a CUDA file, a module that lists its [`Variant`]s, and a line in [`candidates`].

mod csr;
mod launcher;
mod params;
mod portable;
mod sm80;
mod sm90;
mod tiling;

use std::collections::HashMap;
use std::rc::Rc;

use flashcore_runtime::compile::{File, Source};
use flashcore_runtime::cuda::{Function, Specs};
use flashcore_runtime::{Candidate, Result, Scope, Stream, cuda_file};

use self::launcher::Launcher;
use self::params::Params;
use self::tiling::{Load, Tiling};
use crate::schedule::Schedule;
use crate::{Operands, Problem};

/// Every CUDA source of this crate.
pub const FILES: &[File] = &[
    cuda_file!("matmul_csr.cu"),
    cuda_file!("matmul_portable.cu"),
    cuda_file!("matmul_sm80.cu"),
    cuda_file!("matmul_sm90.cu"),
    cuda_file!("sum_parts.cu"),
    cuda_file!("matmul/epilogue.cuh"),
    cuda_file!("matmul/fragment.cuh"),
    cuda_file!("matmul/tile.cuh"),
];

const DEFAULTS_PER_KERNEL: usize = 3;

/// Launches a kernel's blocks, with whatever its parameter holds beyond [`Params`].
///
/// # Safety
/// `params` was made from the operands, for the tiling that the function was compiled with.
type Launch = unsafe fn(&Function, &Stream, usize, &Operands, &Tiling, Params) -> Result<()>;

/// One kernel in one configuration.
struct Variant {
    name: String,
    cost: f64,
    tiling: Tiling,
    source: Source,
    launch: Launch,
}

/// The launch of a kernel that takes [`Params`] alone.
const LAUNCH_PLAIN: Launch = |function, stream, blocks, _, _, params| {
    // SAFETY: as for `Launch`.
    unsafe { function.launch(stream, blocks, &params) }
};

pub(crate) fn candidates(problem: &Problem, specs: Specs, scope: Scope) -> Result<Vec<Candidate<'_, Problem>>> {
    let schedule = Rc::new(Schedule::new(problem)?);
    let (product, load) = (&problem.product, Load::of(&schedule));
    let mut variants = sm90::variants(product, &load, &specs);
    // Until both are measured, Hopper prefers its own kernel wherever that serves.
    let handicap = if variants.is_empty() { 1.0 } else { 1e3 };
    let others =
        [sm80::variants, csr::variants, portable::variants].into_iter().flat_map(|list| list(product, &load, &specs));
    variants.extend(others.map(|variant| Variant { cost: handicap * variant.cost, ..variant }));
    variants.sort_by(|a, b| a.cost.total_cmp(&b.cost));
    let least = variants[0].cost;
    variants.retain(|variant| variant.cost == least || variant.cost.is_infinite() || !variant.tiling.is_wasteful());
    if scope == Scope::Defaults {
        // The model's last choices would only lengthen the list.
        let mut kept = HashMap::new();
        variants.retain(|variant| {
            *kept.entry(variant.source.entry()).and_modify(|count| *count += 1).or_insert(1) <= DEFAULTS_PER_KERNEL
        });
    }
    let candidate = |variant: Variant| {
        let schedule = schedule.clone();
        let mut sources = vec![variant.source.clone()];
        sources.extend(launcher::summing(&variant.tiling).map(|(_, source)| source));
        Candidate::on_gpu(variant.name.clone(), variant.cost, sources, move |gpu| {
            Launcher::new(gpu, Rc::unwrap_or_clone(schedule), variant)
        })
    };
    Ok(variants.into_iter().map(candidate).collect())
}
