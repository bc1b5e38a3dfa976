//! The plain kernel, `attention_portable.cu`.

use flashcore_runtime::Scope;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;

use super::{FILES, Params, Tiling, Variant, launch_plain};
use crate::Problem;

const WARPS: usize = 4;

pub(super) fn variants(problem: &Problem, _: &Specs, _: Scope) -> Vec<Variant> {
    let tiling = Tiling::new(WARPS, 1, problem.storage.value_dim, 1);
    let source = Source::new::<Params>("attention_portable", FILES, 32 * WARPS, 0);
    let source = Params::configure(source, problem, &tiling);
    vec![Variant {
        name: flashcore_runtime::PORTABLE.into(),
        cost: f64::INFINITY,
        tiling,
        source,
        launch: launch_plain,
    }]
}
