//! The GPU's kernels. To add one: a CUDA file, a module that lists its variants, and a line in [`variants`].

mod cost;
mod decode;
mod factors;
mod launcher;
mod outclassed;
mod params;
mod portable;
mod sm80;
mod sm90;
mod variant;

use flashcore_runtime::check::invalid;
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Backend, Candidate, Device, Mistake, Operation, Result, Scope};

use self::launcher::Launcher;
pub(super) use self::launcher::Pass;
pub(super) use self::params::DeviceResults;
pub use self::sm90::SERIAL_COST;
pub(super) use self::variant::Variant;
use crate::problem::{Call, Problem};
use crate::schedule::{Trace, trace};

pub(super) fn variants(problem: &Problem, specs: &Specs, scope: Scope) -> Vec<Variant> {
    let mut variants = sm90::variants(problem, specs, scope);
    variants.extend(sm80::variants(problem, specs, scope));
    variants.extend(decode::variants(problem, specs, scope));
    variants.push(portable::variant(problem, specs));
    variants
}

pub(super) fn candidates(problem: &Problem, specs: Specs, scope: Scope) -> Vec<Candidate<'_, Problem>> {
    let candidate = |variant: Variant| {
        let sources = Launcher::sources(problem, &variant);
        Candidate::on_gpu(variant.name.clone(), variant.rank, sources, move |gpu| Launcher::new(gpu, problem, variant))
    };
    let mut variants = variants(problem, &specs, scope);
    if scope == Scope::All {
        outclassed::demote(problem, &mut variants);
    }
    variants.into_iter().map(candidate).collect()
}

/// How a GPU of `specs` would schedule `call`, with the kernel that the cost model gives its class of sizes. The call's
/// tables are read on `device`, which may be any GPU; Q, K and V are not read.
pub fn trace_default_schedule(device: &Device, specs: Specs, call: &Call) -> Result<Trace> {
    let Backend::Cuda(gpu) = Backend::of(device) else {
        return Err(invalid(Mistake::Device, "device", "a GPU", device));
    };
    let variants = variants(&call.problem.rounded_up(), &specs, Scope::Defaults);
    let chosen = variants.into_iter().min_by_key(|variant| variant.rank).expect("the portable kernel is there");
    trace(device, gpu, specs, call, chosen.tiling, chosen.name)
}
