//! The kernels that serve a problem. A new one needs a CUDA file, a module that lists its variants, and a line in
//! [`variants`].

use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Candidate, Result, Scope};

use super::launcher::Launcher;
use super::variant::Variant;
use super::{portable, sm80, sm90, workspace};
use crate::backward::problem::Backward;

pub(super) fn variants(problem: &Backward, specs: &Specs, scope: Scope) -> Vec<Variant> {
    let mut variants = sm90::variants(problem, specs, scope);
    variants.extend(sm80::variants(problem, specs, scope));
    variants.push(portable::variant(problem, specs));
    variants
}

pub(crate) fn candidates(problem: &Backward, specs: Specs, scope: Scope) -> Result<Vec<Candidate<'_, Backward>>> {
    workspace::expect_countable(problem)?;
    let candidate = |variant: Variant| {
        let sources = Launcher::sources(problem, &variant);
        Candidate::on_gpu(variant.name.clone(), variant.rank, sources, move |gpu| Launcher::new(gpu, problem, variant))
    };
    Ok(variants(problem, &specs, scope).into_iter().map(candidate).collect())
}
