//! The plain kernel, `backward_portable.cu`.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{PORTABLE, Rank, View};

use super::params::Params;
use super::scheme::Scheme;
use super::tables;
use super::variant::Variant;
use crate::backward::call::GradientViews;
use crate::backward::problem::Backward;
use crate::gpu::FILES;

const WARPS: usize = 4;
/// It has no tiles, but its rows' statistics lie in records, and this is the smallest.
const RECORD_ROWS: usize = 16;

pub(super) fn variant(problem: &Backward, specs: &Specs) -> Variant {
    let mut scheme = Scheme::new(&problem.forward, specs, [RECORD_ROWS, 1]);
    scheme.is_exact = true;
    scheme.cuts = false;
    scheme.last_keys_first = false;
    scheme.tiling.classes_masks = false;
    scheme.tiling.pdl = false;
    let source = Source::new::<Params>("backward_portable", FILES, 32 * WARPS, 0);
    let source = tables::configure(Params::configure(source, &problem.forward, &scheme), problem);
    Variant::plain(PORTABLE.into(), Rank::PORTABLE, scheme, source)
}

pub(super) fn refine_source(problem: &Backward, scheme: &Scheme) -> Source {
    Params::configure(Source::new::<Params>("refine_portable", FILES, 32 * WARPS, 0), &problem.forward, scheme)
        .set("refines_deltas", problem.refines_deltas())
}

fn rows(view: &View) -> usize {
    view.shape()[..3].iter().product()
}

pub(super) fn refine_blocks(gradients: &GradientViews) -> usize {
    rows(&gradients.d_q).div_ceil(WARPS)
}

pub(super) fn blocks(gradients: &GradientViews) -> usize {
    let mask_entries = gradients.d_mask.map_or(0, |d_mask| d_mask.shape().iter().product());
    (rows(&gradients.d_q) + rows(&gradients.d_k) + mask_entries).div_ceil(WARPS)
}
