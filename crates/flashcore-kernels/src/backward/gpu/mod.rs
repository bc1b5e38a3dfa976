//! The GPU's kernels. To add one: a CUDA file, a module that lists its variants, and a line in [`variants`].

mod launcher;
mod params;
mod portable;
mod sm80;
mod sm90;
mod tables;
mod variant;
mod walk;
mod workspace;

use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Candidate, Result, Scope};

use self::launcher::Launcher;
use self::variant::Variant;
pub use self::walk::{BackwardWalk, WalkedUnit, walk_backward_schedule};
use super::problem::Backward;

fn variants(problem: &Backward, specs: &Specs, scope: Scope) -> Vec<Variant> {
    let mut variants = sm90::variants(problem, specs, scope);
    variants.extend(sm80::variants(problem, specs, scope));
    variants.push(portable::variant(problem, specs));
    variants
}

pub(super) fn candidates(problem: &Backward, specs: Specs, scope: Scope) -> Result<Vec<Candidate<'_, Backward>>> {
    workspace::expect_countable(problem)?;
    let candidate = |variant: Variant| {
        let sources = Launcher::sources(problem, &variant);
        Candidate::on_gpu(variant.name.clone(), variant.rank, sources, move |gpu| Launcher::new(gpu, problem, variant))
    };
    Ok(variants(problem, &specs, scope).into_iter().map(candidate).collect())
}
