//! Hopper's kernels. Each has a module that lays out its shared memory and lists its configurations.

mod column_split;
mod cost;
mod feed;
mod fp8;
mod general;
mod latent;
mod launch;
mod layout;
mod resources;
mod tunings;
mod wide;

use flashcore_runtime::Scope;
use flashcore_runtime::cuda::Specs;

pub use self::cost::SERIAL_COST;
use super::variant::Variant;
use crate::problem::Problem;

pub(super) fn variants(problem: &Problem, specs: &Specs, scope: Scope) -> Vec<Variant> {
    if !specs.target.has_wgmma() {
        return Vec::new();
    }
    let mut variants = general::variants(problem, specs, scope);
    variants.extend(fp8::variants(problem, specs, scope));
    variants.extend(latent::variants(problem, specs));
    variants.extend(wide::variants(problem, specs));
    variants
}
